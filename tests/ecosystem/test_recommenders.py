"""A TensorFlow Recommenders retrieval model, in a process where `tf.keras` is Keras 2."""

from support import run_python


def test_a_retrieval_model(tmp_path):
    script = """
        import numpy as np, tensorflow as tf, tensorflow_recommenders as tfrs
        from keras_xla_guard import XlaGuard, report

        users, films = [f"u{n}" for n in range(20)], [f"f{n}" for n in range(120)]
        rng = np.random.default_rng(0)
        rows = {"user": rng.choice(users, 64), "film": rng.choice(films, 64)}
        data = tf.data.Dataset.from_tensor_slices(rows).batch(16)

        def tower(names):
            lookup = tf.keras.layers.StringLookup(vocabulary=names)
            return tf.keras.Sequential([lookup, tf.keras.layers.Embedding(len(names) + 1, 8)])

        class Retrieval(tfrs.Model):
            def __init__(self):
                super().__init__()
                self.users, self.films = tower(users), tower(films)
                candidates = tf.data.Dataset.from_tensor_slices(films).batch(60).map(self.films)
                # Otherwise the right film ties with itself, and rounding decides its rank.
                candidates = candidates.map(lambda embeddings: embeddings * 0.99)
                self.task = tfrs.tasks.Retrieval(metrics=tfrs.metrics.FactorizedTopK(candidates))

            def compute_loss(self, rows, training=False):
                pairs = self.users(rows["user"]), self.films(rows["film"])
                return self.task(*pairs, compute_metrics=not training)

        def train(*callbacks):
            tf.keras.utils.set_random_seed(0)
            model = Retrieval()
            model.compile(tf.keras.optimizers.Adagrad(0.1))
            losses = model.fit(data, epochs=2, verbose=0, callbacks=list(callbacks)).history["loss"]
            return model, [losses, model.evaluate(data, verbose=0), *model.trainable_weights]

        model, actual = train(XlaGuard(mode="xla"))
        for got, want in zip(actual, train()[1], strict=True):
            np.testing.assert_allclose(got, want, 1e-3, 1e-5)
        assert report(model).functions[0].verified
        assert "guard-fault" not in str(report(model))
    """
    assert "the training step runs" in run_python(script, TF_USE_LEGACY_KERAS="1")
