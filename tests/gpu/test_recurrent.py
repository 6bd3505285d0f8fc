"""Recurrent layers keep cuDNN on a GPU, and the rest of their model runs in XLA around it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gpu import simulated_gpu
from support import RETREATS, assert_close, ids, normal, only_function, run_python

from keras_xla_guard import export, guard, report
from keras_xla_guard._executors.compiled import Compiled
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._runtime.trace import Trace

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Layer.*mask")]

_RANDOM = np.random.default_rng(0)
# Padded on the right, as cuDNN needs it.
TOKENS = _RANDOM.integers(1, 10, (24, 5)) * (np.arange(5) < _RANDOM.integers(1, 6, (24, 1)))
X, Y = normal(4, 5, 3), normal(24, 1)
RECURRENT = {
    "lstm": lambda layers, **options: layers.LSTM(4, **options),
    "gru": lambda layers, **options: layers.GRU(4, **options),
    "both ways": lambda layers, **options: layers.Bidirectional(layers.LSTM(4, **options)),
}


@pytest.fixture
def keras_2():
    return pytest.importorskip("tf_keras")


@pytest.fixture(params=["keras", "tf_keras"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def layouts(monkeypatch):
    found, make = [], Compiled.__init__

    def spy(self, executable, feeding):
        found.append(executable.layout)
        make(self, executable, feeding)

    monkeypatch.setattr(Compiled, "__init__", spy)
    return found


def build(library, kind, masked=False, dropout=0.0):
    """It reads the outputs at masked steps, where cuDNN differs from the generic loop."""
    library.utils.set_random_seed(0)
    layers, tokens = library.layers, library.Input((5,), dtype="int64")
    x = layers.Embedding(10, 3, mask_zero=masked)(tokens)
    x = RECURRENT[kind](layers, return_sequences=True, dropout=dropout)(x)
    x = layers.Dropout(dropout)(layers.Flatten()(x))
    model = library.Model(tokens, layers.Dense(1)(layers.Dense(6, "tanh")(x)))
    model.compile("adam", "mse")
    return model


def trained(model, tokens=TOKENS):
    """Its logs and weights, and how often a later epoch calls cuDNN."""

    def fit():
        return model.fit(tokens, Y, 8, shuffle=False, verbose=0).history

    logs, calls = fit(), simulated_gpu.cudnn_calls(fit)
    return [logs, model.get_weights()], calls


def assert_trains_alike(make, mode="xla", tokens=TOKENS):
    expected, plain_calls = trained(make(), tokens)
    model = guard(make(), mode=mode, verbose=0)
    actual, calls = trained(model, tokens)
    assert_close(actual, expected, 2e-4, 1e-5)
    assert calls >= plain_calls and bool(calls) == bool(plain_calls)
    assert not ids(model) & RETREATS, report(model)
    if mode == "xla":
        assert all(each.regions and each.verified for each in report(model).functions), report(
            model
        )
    return plain_calls


@pytest.mark.parametrize(
    ("library", "kind", "masked", "dropout"),
    [
        ("keras", "gru", False, 0.0),
        ("keras", "both ways", True, 0.25),
        ("tf_keras", "both ways", False, 0.25),
    ],
    indirect=["library"],
)
def test_fit_keeps_cudnn_amid_xla_in_one_atomic_step(library, kind, masked, dropout, layouts):
    assert assert_trains_alike(lambda: build(library, kind, masked, dropout))
    assert set(layouts) == {Layout.ATOMIC}


def test_keras_2_takes_cudnn_or_its_loop_by_each_batchs_mask(keras_2):
    tokens = np.concatenate([TOKENS[:16], TOKENS[16:, ::-1]])
    assert assert_trains_alike(lambda: build(keras_2, "gru", True), tokens=tokens) == 4


def test_the_plain_steps_of_a_seeded_keras_2_model_keep_cudnn(keras_2):
    assert assert_trains_alike(lambda: build(keras_2, "lstm", dropout=0.25), mode="auto")


def test_keras_3_refuses_such_a_mask_and_changes_nothing():
    model = guard(build(keras, "gru", True), mode="xla", verbose=0)
    model.train_on_batch(TOKENS, Y)
    before = model.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match="right-padded"):
        model.train_on_batch(TOKENS[:, ::-1], Y)
    assert_close(model.get_weights(), before, 0, 0)


def test_a_step_around_cudnn_waits_no_more_than_the_plain_one(library):
    layer, x = library.layers.LSTM(4), tf.identity(X)
    layer.build(X.shape)
    step, waits = gradient_of(lambda x: layer(tf.tanh(x * x + 1) * x), layer), []
    for function in (tf.function(step), guard(step, mode="xla", verify=False, verbose=0)):
        for _ in range(3):
            function(x)
        waits.append(simulated_gpu.waits(lambda f=function: f(x)))
    assert only_function(function).regions and waits[1] <= waits[0]


def masked_lstm(keras_2):
    layer = keras_2.layers.LSTM(3, return_sequences=True)
    layer.build(X.shape)
    return layer, lambda x: tf.tanh(layer(x, mask=tf.sequence_mask([5, 1, 3, 4])) * 2 + 1)


def gradient_of(function, layer):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(function(x)))
        return loss, tape.gradient(loss, layer.trainable_weights)

    return step


def assert_calls_alike(plain, guarded):
    """Returns how often one call runs cuDNN."""
    x = tf.constant(X)
    assert_close([guarded(x) for _ in range(3)], [plain(x)] * 3, 2e-4, 1e-5)
    calls = simulated_gpu.cudnn_calls(lambda: plain(x))
    assert simulated_gpu.cudnn_calls(lambda: guarded(x)) == calls
    return calls


def on_the_cpu(function):
    def pinned(x):
        with tf.device("CPU:0"):
            return function(x)

    return pinned


def in_a_branch(function):
    return lambda x: tf.cond(tf.reduce_max(x) > 0, lambda: function(x), lambda: x)


@pytest.mark.parametrize(("around", "calls"), [(tf.function, 2), (on_the_cpu, 0), (in_a_branch, 0)])
def test_keras_2_gets_cudnn_just_where_grappler_swaps_it_in(keras_2, around, calls):
    layer, function = masked_lstm(keras_2)
    step = gradient_of(around(function), layer)
    guarded = guard(step, mode="xla", verbose=0)
    assert assert_calls_alike(tf.function(step), guarded) == calls
    assert not ids(guarded) & RETREATS, report(guarded)


@pytest.mark.parametrize("tapes", ["persistent", "nested", "none"])
def test_gradients_of_gradients_are_those_of_the_unguarded_function(keras_2, tapes):
    layer = keras_2.layers.GRU(3, return_sequences=True)
    layer.build(X.shape)

    def step(x):
        x, weights = x * tf.random.uniform([4, 1, 1]), layer.trainable_weights
        if tapes == "none":
            (slope,) = tf.gradients(layer(x), x)
            return tf.gradients(tf.reduce_sum(slope**2), weights)
        if tapes == "persistent":
            with tf.GradientTape(persistent=True) as tape:
                y = layer(x, mask=tf.sequence_mask([5, 1, 3, 4]))
            return y, tape.gradient(y, weights)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = layer(x)
            penalty = tf.reduce_sum(inner.gradient(y, x) ** 2)
        return outer.gradient(penalty, weights)

    outcomes = []
    for wrap in (tf.function, guard(mode="xla", verbose=0)):
        tf.random.set_seed(0)
        function = wrap(step)
        outcomes.append([function(tf.constant(X)) for _ in range(2)])
    assert_close(outcomes[1], outcomes[0], 2e-4, 1e-5)
    assert not ids(function) & RETREATS, report(function)


def test_an_exported_model_with_a_mask_gives_the_same_for_any_batch_size(keras_2, tmp_path):
    model = build(keras_2, "lstm", masked=True)
    export(model, tmp_path / "served", TOKENS[:8], verbose=0)
    loaded, expected = tf.saved_model.load(tmp_path / "served"), model.predict(TOKENS, verbose=0)
    for rows in (8, 3):
        assert_close(loaded.serve(TOKENS[:rows]), expected[:rows], 2e-4, 1e-5)


def test_a_tape_around_the_function_gets_the_loop_as_it_does_unguarded(keras_2):
    layer, function = masked_lstm(keras_2)
    plain, guarded = tf.function(function), guard(function, mode="xla", verbose=0)
    assert assert_calls_alike(gradient_of(plain, layer), gradient_of(guarded, layer)) == 0
    assert not ids(guarded) & RETREATS, report(guarded)


@pytest.mark.parametrize("devices", [("CPU:0", "GPU:0"), ("GPU:0", "CPU:0")])
def test_one_function_follows_each_device(keras_2, devices):
    _, function = masked_lstm(keras_2)
    plain, guarded = tf.function(function), guard(function, mode="xla", verbose=0)
    for device in devices:
        with tf.device(device):
            assert assert_calls_alike(plain, guarded) == (device == "GPU:0")
    assert not ids(guarded) & RETREATS, report(guarded)


def test_a_loaded_model_keeps_cudnn(keras_2, tmp_path):
    module = tf.Module()
    module.layer, function = masked_lstm(keras_2)
    module.run = tf.function(function, input_signature=[tf.TensorSpec(X.shape)])
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)

    def step(x):
        return tf.sin(loaded.run(x)) * 2

    guarded = guard(step, mode="xla", verbose=0)
    assert assert_calls_alike(tf.function(step), guarded) == 1
    assert not ids(guarded) & RETREATS, report(guarded)


@pytest.mark.parametrize("mode", ["auto", "xla"])
def test_a_traced_direct_call_keeps_cudnn(library, mode):
    plain, model = build(library, "lstm", True), build(library, "lstm", True)
    guard(model, mode=mode, trace_calls=True, verbose=0)
    tokens = tf.constant(TOKENS)
    assert assert_calls_alike(lambda _: plain(tokens), lambda _: model(tokens)) == 1
    assert not ids(model) & RETREATS, report(model)
    assert mode == "auto" or only_function(model).regions


def test_a_direct_call_keeps_cudnn_under_a_tape(library):
    plain, model = build(library, "lstm"), build(library, "lstm")
    guard(model, mode="xla", trace_calls=True, verbose=0)
    tokens = tf.constant(TOKENS)
    steps = [gradient_of(lambda _, m=each: m(tokens), each.layers[2]) for each in (plain, model)]
    model(tokens)
    assert assert_calls_alike(*steps) == 2
    assert not ids(model) & RETREATS, report(model)


def test_a_transparent_model_is_traced_unasked():
    plain, model = (
        build(keras, "gru", True),
        guard(build(keras, "gru", True), mode="xla", verbose=0),
    )
    tokens = tf.constant(TOKENS)
    for _ in range(20):
        model(tokens)
    assert assert_calls_alike(lambda _: plain(tokens), lambda _: model(tokens)) == 1
    assert only_function(model).regions and "call-eager" not in ids(model), report(model)


def test_keras_2_races_its_own_step_with_the_updates_that_it_compiles(keras_2, monkeypatch):
    monkeypatch.delattr(Trace, "_plain_on_states")  # That would make the guard's own plain step.
    model = keras_2.Sequential([keras_2.layers.LSTM(1, input_shape=(5, 3))])
    model.compile("adam", "mse")
    model.optimizer.jit_compile = True
    guard(model, verbose=0).fit(X, Y[:4], verbose=0)
    assert ids(model) == {"too-short"}, report(model)


def test_keras_2_trains_with_cudnn_where_its_optimizer_finds_no_compiler(keras_2):
    code = """
        import numpy as np, tf_keras
        from keras_xla_guard import guard

        model = tf_keras.Sequential([tf_keras.layers.LSTM(1, input_shape=(5, 3))])
        model.compile("adam", "mse")
        model.optimizer.jit_compile = True
        guard(model, verbose=0).fit(np.ones((8, 5, 3)), np.ones((8, 1)), 4, verbose=0)
        print("steps:", int(model.optimizer.iterations))
        """
    assert "steps: 2" in run_python(code, SIMULATED_WITHOUT_XLA="1")


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize(
    ("library", "mode"), [("keras", "xla"), ("tf_keras", "auto")], indirect=["library"]
)
def test_two_devices_train_as_they_do_unguarded(library, mode):
    def make():
        with simulated_gpu.mirrored().scope():
            return build(library, "lstm", masked=library is keras)

    assert assert_trains_alike(make, mode) == 12
