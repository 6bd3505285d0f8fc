"""A `tf.data` pipeline is read ahead only if all that it does is known."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_xla_guard import guard
from keras_xla_guard._graph.datasets import can_be_read_ahead

pytestmark = pytest.mark.core
Dataset = tf.data.Dataset


def numbers():
    return Dataset.range(8)


def from_python():
    return Dataset.from_generator(lambda: range(8), output_signature=numbers().element_spec)


def capturing(make, use):
    captured = make()
    return use(captured)


class Wrapped(type(numbers())):
    pass


def table():
    pairs = tf.lookup.KeyValueTensorInitializer(np.arange(3), np.arange(3))
    return tf.lookup.StaticHashTable(pairs, 0)


KNOWN = {
    "list": lambda: tf.data.experimental.from_list([1, 2]),
    "ragged batches": lambda: numbers().map(tf.range).ragged_batch(2),
    "inner enumerate": lambda: numbers().interleave(lambda n: Dataset.range(n).enumerate()),
    "usual stages": lambda: numbers().cache().shuffle(4).repeat().batch(2).prefetch(1),
    "zip": lambda: Dataset.zip(Dataset.from_tensors(1), Dataset.from_tensor_slices([1])).take(1),
    "random map": lambda: numbers().map(lambda x: tf.random.uniform([x]), 2).padded_batch(2),
    "files": lambda: Dataset.from_tensor_slices(["a"]).interleave(tf.data.TFRecordDataset),
    "lines": lambda: tf.data.TextLineDataset("a").map(tf.io.read_file).map(tf.io.decode_image),
    "table": lambda: capturing(table, lambda t: numbers().map(t.lookup)),
    "unbatch": lambda: numbers().batch(2).unbatch().filter(lambda x: x > 1),
}
OTHERS = {
    "generator": from_python,
    "stateless Python": lambda: numbers().map(
        lambda x: tf.numpy_function(abs, [x], tf.int64, stateful=False)
    ),
    "variable": lambda: capturing(lambda: tf.Variable(1), lambda v: numbers().map(lambda _: v + 1)),
    "clock": lambda: numbers().map(lambda _: tf.timestamp()),
    "captured dataset": lambda: capturing(from_python, lambda d: numbers().flat_map(lambda _: d)),
    "captured iterator": lambda: capturing(
        lambda: iter(from_python()), lambda i: numbers().map(lambda _: i.get_next())
    ),
    "nested dataset": lambda: Dataset.from_tensors(from_python()).flat_map(lambda d: d),
    "variant": lambda: tf.data.experimental.from_variant(
        tf.data.experimental.to_variant(from_python()), numbers().element_spec
    ),
    "subclass": lambda: Wrapped(8),
}


@pytest.mark.parametrize("name", [*KNOWN, *OTHERS])
def test_only_known_pipelines_are_read_ahead(name):
    dataset = {**KNOWN, **OTHERS}[name]().take(4)
    assert can_be_read_ahead(dataset) == (name in KNOWN)


def test_a_table_that_the_step_writes_is_read_in_its_turn():
    def script(wrap):
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
        key = tf.constant(0, tf.int64)

        class Counting(keras.Model):
            def train_step(self, batch):
                table.insert(key, batch[0] + 1)
                return {"seen": batch[0]}

        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        data = tf.data.Dataset.range(12).map(lambda _: table.lookup(key)[None])
        model = Counting()
        model.compile(jit_compile=False)
        return wrap(model).fit(data.with_options(options), shuffle=False, verbose=0).history

    assert script(guard) == script(lambda model: model)


@pytest.mark.parametrize("caches_in_a_file", [False, True])
def test_a_pass_ends_on_another_thread_unless_it_locks_a_file(
    caches_in_a_file, tmp_path, monkeypatch
):
    def losses(wrap):
        keras.utils.set_random_seed(0)
        rows = Dataset.from_tensor_slices((np.eye(8, 4, dtype="float32"), np.ones(8, "float32")))
        rows = rows.cache(str(tmp_path / wrap.__name__) if caches_in_a_file else "")
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        data = rows.shuffle(2).batch(2).prefetch(1)
        return wrap(model).fit(data, epochs=4, shuffle=False, verbose=0).history["loss"]

    expected, threads, start = losses(lambda model: model), [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (threads.append(self), start(self)))
    np.testing.assert_allclose(losses(guard), expected, rtol=1e-5)
    assert bool(threads) != caches_in_a_file
    for thread in threads:
        thread.join()
