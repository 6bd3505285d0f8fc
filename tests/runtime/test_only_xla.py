"""A script that asks for XLA runs, also where the plain graph cannot. oneDNN has more kernels."""

import pytest
from support import run_python

pytestmark = pytest.mark.core

SCRIPT = """
    import sys, keras, numpy as np, tensorflow as tf
    from keras_xla_guard import _host, guard, report

    _host.share_of_mappings_in_use = lambda: float(sys.argv[1])

    def normal(*shape):
        return np.random.default_rng(0).normal(size=shape).astype("float32")

    def fit(wrap, optimizer, offset=0, **arguments):
        keras.utils.set_random_seed(0)
        pool = keras.layers.Lambda(lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID", "NCHW"), (2, 2, 2))
        layers = [keras.Input((2, 4, 4)), pool, keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile(optimizer(), "mse", jit_compile=True, **arguments)
        x = normal(16, 2, 4, 4)
        wrap(model).fit(x, normal(16, 1) + offset, 4, shuffle=False, verbose=0)
        x[5] = np.nan
        return model, model.predict(x, 4, verbose=0)

    def convolve(wrap):
        kernel = tf.Variable(normal(3, 3, 2, 4))

        def step(x):
            tf.debugging.assert_less(x, 9.0)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.nn.conv2d(x, kernel, 1, "SAME", "NCHW") ** 2)
            kernel.assign_sub(0.01 * tape.gradient(loss, kernel))

        step = wrap(tf.function(step, jit_compile=True, autograph=False))
        for rows, scale in [(2, 1), (2, 10), (3, 1)]:
            step(tf.constant(normal(rows, 2, 4, 4) * scale))
        return step, kernel.numpy()

    sgd = keras.optimizers.SGD
    for job in (
        lambda wrap: fit(wrap, lambda: keras.optimizers.LossScaleOptimizer(sgd(), 2.0**125), 9),
        lambda wrap: fit(wrap, sgd, steps_per_execution=2),
        convolve,
    ):
        (_, expected), (guarded, actual) = job(lambda target: target), job(guard)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
        found = {finding.id for finding in report(guarded).findings}
        assert "not-verified" in found and "guard-fault" not in found, report(guarded)
    print("agreed")
"""


@pytest.mark.parametrize("share_of_mappings", [0.0, 0.9])
def test_skipped_steps_nans_and_first_batches_run_in_stock_xla(share_of_mappings):
    assert "agreed" in run_python(SCRIPT, share_of_mappings, TF_ENABLE_ONEDNN_OPTS="0")
