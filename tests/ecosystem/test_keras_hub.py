"""A keras-hub causal model, small and untrained, with its preprocessor attached."""

import string

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf
from support import RETREATS, assert_close, ids, only_function

from keras_xla_guard import explain, guard, report

TEXTS = ["the cat sat", "a dog ran off", "the dog sat", "a cat ran"] * 2


def build(sampler="greedy"):
    keras.utils.set_random_seed(0)
    tokens = ["<|endoftext|>", "Ġ", *string.ascii_lowercase, "th", "at"]
    tokenizer = keras_hub.models.GPT2Tokenizer({t: n for n, t in enumerate(tokens)}, ["t h", "a t"])
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=16)
    backbone = keras_hub.models.GPT2Backbone(len(tokens), 2, 2, 16, 32, max_sequence_length=16)
    backbone.enable_lora(2)
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor)
    model.compile(keras.optimizers.Adam(0.01), sampler=sampler, jit_compile=False)
    return model


def test_lora_fit_and_generate():
    def use(model):
        history = model.fit(TEXTS, batch_size=4, epochs=2, verbose=0, shuffle=False).history
        weights = [each.numpy() for each in model.trainable_weights]
        return [history, weights], [model.generate(["the", "a d"]) for _ in range(2)]

    expected, expected_texts = use(build())
    model = guard(build(), mode="xla")
    actual, texts = use(model)
    assert_close(actual, expected, 1e-3, 1e-4)
    assert texts == expected_texts
    functions = report(model).functions
    assert [each.name for each in functions] == ["train", "generate"]
    assert all(each.regions and each.verified for each in functions) and not ids(model) & RETREATS


class PythonSampler(keras_hub.samplers.Sampler):
    def get_next_token(self, probabilities):
        second_best = lambda p: np.argsort(p)[:, -2].astype("int32")  # noqa: E731
        return tf.reshape(tf.numpy_function(second_best, [probabilities], tf.int32), [-1])


@pytest.mark.parametrize("make", [PythonSampler, lambda: keras_hub.samplers.TopKSampler(seed=1)])
def test_generate_alone_with_a_sampler(make):
    plain = build(make())
    expected = [plain.generate(["the", "a d"]) for _ in range(3)]
    generate = guard(build(make()).generate, mode="xla")
    assert [generate(["the", "a d"]) for _ in range(3)] == expected
    assert only_function(generate).regions and not ids(generate) & RETREATS


def test_explain_takes_texts():
    (function,) = explain(build(), TEXTS).functions
    assert function.name == "train" and function.verified
