"""One adapter for each generation of Keras's loops. No other code knows a version."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_xla_guard._compat import function_hooks, keras_adapters, keras_internals, tf_internals
from keras_xla_guard._faults import let_through
from keras_xla_guard._keras import pipelines, shuffling
from keras_xla_guard._keras.sources import ArraySource, DatasetSource, Source

_RELEASE = tuple(int(each) for each in keras.__version__.split(".")[:2])
# Takes Keras's object that counts a job's batches, as soon as there is one.
Found = Callable[[Any], None]


class Generation:
    """Keras 3.4 to 3.15, whose training and evaluation steps fetch their batch inside the graph."""

    adapter = keras_adapters.ADAPTERS[0]
    # The local variable of a loop that counts its batches, and where `fit` keeps its validation's.
    data_variable, validation_attribute = "epoch_iterator", "_eval_epoch_iterator"
    dataset_attribute = "_distributed_dataset"

    def batch_count(self, data: Any) -> int | None:
        count = data.num_batches
        return int(count) if count is not None and count > 0 else None

    def passes_batches(self, mode: str) -> bool:
        """Whether the loop takes each batch itself, and passes it in a list."""
        return mode == "predict"

    def fetches_in_graph(self, mode: str) -> bool:
        return not self.passes_batches(mode)

    def shares_traces(self, keras_function: Any, mode: str) -> bool:
        """Whether `on_batch` finds the traces of Keras's function, and so need not run the step's
        Python again. Those of a training step are in a `tf.function` within the outer one.
        """
        found = keras_internals.tf_functions_in(keras_function)
        return not self.fetches_in_graph(mode) or len(found) > 1

    def traced_iterators(self, keras_function: Any) -> list[tf.data.IteratorSpec]:
        """The iterators that Keras's function has a trace for."""
        found = keras_internals.tf_functions_in(keras_function)
        specs = (spec for each in found for spec in function_hooks.first_arguments(each))
        return [each for each in specs if type(each) is tf.data.IteratorSpec]

    def on_batch(self, keras_function: Any, mode: str, spec: Any) -> Any:
        """The `tf.function` that takes one batch, and is traced for the shapes that plain's is."""
        if self.passes_batches(mode):
            return keras_function
        is_traced = isinstance(keras_function, function_hooks.FunctionType)
        step = keras_function.python_function if is_traced else keras_function

        def one_step_on_batch(batch: Any) -> Any:
            return tf_internals.converted_by_autograph(step)(iter([batch]))

        tf_internals.hide_from_autograph(one_step_on_batch)
        signature = [tf.nest.map_structure(tf_internals.spec_or_none, spec)]
        return tf.function(one_step_on_batch, input_signature=signature, autograph=is_traced)

    def call_on_batch(self, keras_function: Any, mode: str, batch: Any) -> Any:
        """Runs one step by Keras's own function alone."""
        if self.passes_batches(mode):
            return keras_function([batch])
        return keras_function(iter(tf.data.Dataset.from_tensors(batch)))

    def replacements(self, names: Mapping[str, Any], found: Found) -> dict[str, Any]:
        """What Keras's method, whose globals are `names`, is to use in place of its own classes."""
        lazy = _without_a_pipeline(names["TFEpochIterator"])
        return {"TFEpochIterator": functools.partial(lazy, self, found)}

    def source_of(self, data: Any) -> Source | None:
        """For the pipeline that Keras has built. None if the guard has no source for it."""
        dataset = getattr(data, self.dataset_attribute)
        # Keras's pipeline has its copies of the arrays by now, and those serve.
        source = self.array_source(data.data_adapter, lambda _: pipelines.arrays_in(dataset))
        return source or DatasetSource.of(dataset)

    def array_source(self, adapter: Any, arrays_of: Callable[[Any], Any]) -> ArraySource | None:
        is_sharded = getattr(adapter, "_num_data_shards", 1) > 1
        if not _holds_arrays(adapter) or is_sharded:
            return None
        arrays = functools.partial(arrays_of, adapter)
        return _dense_source(arrays, adapter._batch_size, adapter._shuffle, self._orders, 1)

    def _orders(self, rows: int) -> Callable[[], shuffling.Orders] | None:
        """Each iterator has its own kernel, so under a seed every epoch has the same order."""
        seed = tf_internals.global_seed()
        if seed is None:
            is_refused = tf_internals.is_deterministic()
            return None if is_refused else functools.partial(shuffling.random_orders, rows)
        return functools.partial(itertools.repeat, next(shuffling.seeded_orders(rows, seed)))


class EagerFetches(Generation):
    """From Keras 3.16 on, the batch is fetched ahead of the step, which sees its exact shapes."""

    def fetches_in_graph(self, mode: str) -> bool:
        return False

    def on_batch(self, keras_function: Any, mode: str, spec: Any) -> Any:
        found = keras_internals.tf_functions_in(keras_function)
        return found[0] if self.passes_batches(mode) else _named(found, "one_step_on_data")

    def _orders(self, rows: int) -> Callable[[], shuffling.Orders] | None:
        return functools.partial(itertools.repeat, shuffling.fixed_order(rows))


class Keras2(Generation):
    adapter = keras_adapters.ADAPTERS[1]
    data_variable, validation_attribute = "data_handler", "_eval_data_handler"
    dataset_attribute = "_dataset"

    def batch_count(self, data: Any) -> int | None:
        return None if data.inferred_steps is None else int(data.inferred_steps)

    def passes_batches(self, mode: str) -> bool:
        return False

    def shares_traces(self, keras_function: Any, mode: str) -> bool:
        return False

    def replacements(self, names: Mapping[str, Any], found: Found) -> dict[str, Any]:
        module = names["data_adapter"]

        def select(has_class_weights: bool, x: Any, y: Any) -> Any:
            chosen = module.select_data_adapter(x, y)
            if chosen is not module.TensorLikeDataAdapter:
                return chosen
            # Keras maps class weights over a dataset.
            make = chosen if has_class_weights else functools.partial(self._array_adapter, module)
            return functools.partial(_on_the_host, make)

        def make(*args: Any, **kwargs: Any) -> Any:
            data = object.__new__(module.DataHandler)
            has_class_weights = bool(kwargs.get("class_weight"))
            own = {"select_data_adapter": functools.partial(select, has_class_weights)}
            keras_internals.with_globals(module.DataHandler.__init__, own)(data, *args, **kwargs)
            found(data)
            return data

        return {"data_adapter": types.SimpleNamespace(**{**vars(module), "get_data_handler": make})}

    def _array_adapter(self, module: Any, x: Any, y: Any, **options: Any) -> Any:
        """Keras's adapter for arrays, with a source in place of its pipeline."""
        source = None
        with contextlib.suppress(ValueError, TypeError, KeyError):  # Keras words those itself.
            source = self._source_for(module, x, y, **options)
        if source is None:
            return module.TensorLikeDataAdapter(x, y, **options)
        adapter = object.__new__(module.TensorLikeDataAdapter)
        adapter._dataset, adapter._batch_size = source, source.batch_size
        adapter._size = -(-source.rows // source.batch_size)
        adapter._partial_batch_size = source.rows % source.batch_size
        return adapter

    def _source_for(
        self, module: Any, x: Any, y: Any, *, batch_size: Any, steps: Any, **options: Any
    ) -> ArraySource | None:
        x, y, weights = module._process_tensorlike((x, y, options["sample_weights"]))
        weights = module.training_utils.handle_partial_sample_weights(y, weights, None, True)[0]
        inputs = module.pack_x_y_sample_weight(x, y, weights)
        module._check_data_cardinality(inputs)
        rows = next(each for each in tf.nest.flatten(inputs) if each is not None).shape[0]
        size = batch_size or (-(-rows // steps) if steps else 32)
        shuffle, passes = options["shuffle"], options["epochs"]
        return _dense_source(lambda: inputs, size, shuffle, self._orders, passes)

    def source_of(self, data: Any) -> Source | None:
        return DatasetSource.of(getattr(data, self.dataset_attribute))

    def _orders(self, rows: int) -> Callable[[], shuffling.Orders] | None:
        """One iterator serves all epochs, and its kernel draws a new order for each."""
        seed = tf_internals.global_seed()
        if seed is None:
            return super()._orders(rows)
        return functools.partial(shuffling.seeded_orders, rows, seed)


_KERAS_3, _KERAS_2 = EagerFetches() if _RELEASE >= (3, 16) else Generation(), Keras2()


def generation_of(model: Any) -> Generation:
    return _KERAS_2 if keras_adapters.is_of_keras_2(model) else _KERAS_3


def _named(functions: list[Any], name: str) -> Any:
    return next(each for each in functions if each.__name__ == name)


def _holds_arrays(adapter: Any) -> bool:
    return type(adapter).__name__ == "ArrayDataAdapter"


def _on_the_host(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keras turns whole arrays into tensors, which on a GPU would have to fit its memory."""
    with tf.device("CPU:0"):
        return make(*args, **kwargs)


@functools.cache
def _without_a_pipeline(epoch_iterator: type) -> type:
    class ArraysOrPipeline(epoch_iterator):  # type: ignore[misc, valid-type]
        """Keras's iterator over epochs, which builds no `tf.data` pipeline for arrays."""

        def __init__(
            self, generation: Generation, found: Found, distribute_strategy: Any, **options: Any
        ) -> None:
            super(epoch_iterator, self).__init__(**options)  # type: ignore[arg-type]
            self._distribute_strategy, self._steps_seen, source = distribute_strategy, 0, None
            make_pipeline = self.data_adapter.get_tf_dataset
            try:
                if _holds_arrays(self.data_adapter):
                    make_pipeline = functools.partial(_on_the_host, make_pipeline)
                source = generation.array_source(self.data_adapter, _cast_arrays)
            except Exception as error:
                let_through(error)  # Keras's own pipeline takes the input, or words the error.
            self._distributed_dataset = source or make_pipeline()
            found(self)

    return ArraysOrPipeline


def _cast_arrays(adapter: Any) -> Any:
    """Those of Keras 3's adapter, with the types and the nesting that its pipeline gives them."""
    slicing = inspect.getmodule(adapter).array_slicing  # type: ignore[union-attr]
    cast = slicing.convert_to_sliceable(adapter._inputs, target_backend="tensorflow")
    return keras.tree.lists_to_tuples(cast)


def _dense_source(
    arrays: Callable[[], Any],
    batch_size: Any,
    shuffle: Any,
    orders_for: Callable[[int], Callable[[], Iterator[Any]] | None],
    passes: int,
) -> ArraySource | None:
    """None where Keras's pipeline is needed, or is faster."""
    if isinstance(shuffle, str) or not hasattr(batch_size, "__index__") or batch_size < 1:
        return None
    nest = arrays()
    leaves = [each for each in tf.nest.flatten(nest) if each is not None]
    is_composite = (isinstance(each, tf.__internal__.CompositeTensor) for each in leaves)
    if not leaves or any(is_composite) or not leaves[0].shape[0]:
        return None
    with tf.device("CPU:0"):
        nest = tf.nest.map_structure(lambda x: x if x is None else tf.convert_to_tensor(x), nest)
    orders = orders_for(int(leaves[0].shape[0])) if shuffle else lambda: None
    if orders is None:
        return None
    source = ArraySource(nest, int(batch_size), orders, passes)
    return None if source.is_worth_prefetching else source
