"""Pretrained Hugging Face models, which are Keras 2."""

import numpy as np
import tensorflow as tf
import tf_keras
import transformers
from support import RETREATS, assert_close, ids, only_function

from keras_xla_guard import XlaGuard, export, guard, report

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
TEXTS = ["a fine film", "dull and far too long", "i loved it", "never again"] * 4
LABELS = np.array([1, 0, 1, 0] * 4)


def test_fine_tuning_with_the_callback_and_exporting(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="np"))

    def fine_tune(*callbacks):
        tf_keras.utils.set_random_seed(0)
        model = transformers.TFAutoModelForSequenceClassification.from_pretrained(ENCODER)
        model.compile(tf_keras.optimizers.Adam(3e-5))
        history = model.fit(batch, LABELS, 4, 2, 0, list(callbacks), shuffle=False).history
        return model, [history, model.predict(batch, verbose=0).logits]

    _, expected = fine_tune()
    model, actual = fine_tune(XlaGuard(mode="xla"))
    assert_close(actual, expected, 1e-3, 1e-4)
    training = report(model).functions[0]
    assert training.name == "train" and training.verified and not ids(model) & RETREATS
    assert training.ops_in_xla > 20 * training.ops_outside
    assert export(model, tmp_path, batch).functions[0].verified
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.serve(batch)["logits"], actual[1], 1e-3, 1e-4)


def tiny_encoder():
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    return transformers.TFBertModel(transformers.BertConfig(vocab_size=12, **sizes))


def encoded(*shape):
    tokens = np.random.default_rng(0).integers(1, 12, shape)
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


def test_direct_calls_are_traced_on_the_users_word():
    model, batch = tiny_encoder(), tf.nest.map_structure(tf.constant, encoded(2, 9))
    expected = model(batch).pooler_output
    guard(model, mode="xla", trace_calls=True)
    for _ in range(4):
        assert_close(model(batch).pooler_output, expected, 1e-3, 1e-4)
    assert any(each.regions for each in report(model).functions) and not ids(model) & RETREATS


def test_a_file_takes_the_lengths_that_the_model_declares(tmp_path):
    model = tiny_encoder()
    assert export(model, tmp_path, encoded(2, 9)).functions[0].verified
    loaded = tf.saved_model.load(str(tmp_path))
    for each in (encoded(2, 9), encoded(2, 5), encoded(3, 11)):
        assert_close(loaded.serve(each)["pooler_output"], model(each).pooler_output, 1e-3, 1e-4)


def test_generate_needs_its_own_line_and_the_report_gives_it():
    model = transformers.TFAutoModelForCausalLM.from_pretrained(DECODER)
    prompt = transformers.AutoTokenizer.from_pretrained(DECODER)("The weather", return_tensors="tf")
    assert "guard(model.generate)" in str(report(guard(model)))
    options = {"max_new_tokens": 8, "pad_token_id": 50256}
    generate = guard(model.generate, mode="xla")
    for _ in range(2):
        assert_close(generate(**prompt, **options), model.generate(**prompt, **options))
    assert only_function(generate).regions and not ids(generate) & RETREATS
