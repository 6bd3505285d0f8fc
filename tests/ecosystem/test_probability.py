"""TensorFlow Probability: a layer, which is Keras 2, and a sampler."""

import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from support import RETREATS, assert_close, assert_compiles_whole, ids, normal

from keras_xla_guard import XlaGuard, report


def test_a_model_that_ends_in_a_distribution():
    def train(*callbacks):
        tf_keras.utils.set_random_seed(0)
        hidden = [tf_keras.layers.Dense(8, "tanh"), tf_keras.layers.Dense(2)]
        model = tf_keras.Sequential([*hidden, tfp.layers.IndependentNormal(1)])
        model.compile("adam", lambda y, distribution: -distribution.log_prob(y))
        history = model.fit(normal(32, 3), normal(32, 1), 8, 2, 0, list(callbacks), shuffle=False)
        return model, [history.history, model.get_weights()]

    model, actual = train(XlaGuard(mode="xla"))
    assert_close(actual, train()[1], 2e-4, 1e-5)
    assert report(model).functions[0].verified and not ids(model) & RETREATS


def test_nuts_compiles_whole():
    target = tfp.distributions.MultivariateNormalDiag(tf.zeros(3), tf.range(1.0, 4.0))

    def sample(seed):
        kernel = tfp.mcmc.NoUTurnSampler(target.log_prob, step_size=0.5)
        return tfp.mcmc.sample_chain(5, tf.ones([2, 3]), kernel=kernel, trace_fn=None, seed=seed)

    assert_compiles_whole(sample, tf.constant([1, 2]), tf.constant([3, 4]), rtol=1e-3, atol=1e-3)
