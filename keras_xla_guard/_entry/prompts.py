"""Pads the prompt of `generate` to a bucket, where the model's own mask hides that exactly."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_xla_guard._schedule.buckets import Buckets

# These take a token's position from the mask. An encoder's prompt is padded at its end instead.
PADDED_ON_THE_LEFT = frozenset({"TFGPT2LMHeadModel", "TFOPTForCausalLM"})
# With any other value, the search counts a decoder's prompt, or looks at its tokens.
_BLIND_TO_THE_PROMPT = {
    "forced_bos_token_id": None,
    "forced_decoder_ids": None,
    "min_length": 0,
    "num_beams": 1,
    "penalty_alpha": None,
    "repetition_penalty": 1.0,
}
Tensors = dict[str, tf.Tensor]


class Prompts:
    """Those of one set of options."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self._options, self._is_encoded = options, model.config.is_encoder_decoder
        is_blind = all(options[name] == value for name, value in _BLIND_TO_THE_PROMPT.items())
        is_on_the_left = type(model).__name__ in PADDED_ON_THE_LEFT and is_blind
        self._can_pad = self._is_encoded or (is_on_the_left and options["max_new_tokens"])
        self._can_pad = self._can_pad and not options["penalty_alpha"]
        self._longest = getattr(model.config, "max_position_embeddings", None) or tf.int32.max
        self._longest -= 0 if self._is_encoded else options["max_new_tokens"] or 0
        self._buckets = Buckets({}, (False,), lambda _, bucket: bucket[0] <= self._longest, False)

    def padded(self, tensors: Tensors) -> tuple[Tensors, int]:
        """Also returns how many columns the result will have ahead of the true ones."""
        name = "inputs" if "inputs" in tensors else "input_ids"
        prompt = tensors[name]
        # Without a token for padding, transformers picks one, and then infers a mask from that.
        is_masked = "attention_mask" in tensors or not isinstance(
            self._options["eos_token_id"], list
        )
        if (
            not (self._can_pad and is_masked)
            or not 0 < (length := prompt.shape[1]) <= self._longest
        ):
            return tensors, 0
        (bucket,) = self._buckets.for_lengths((length,)) or (length,)
        margins = [[0, 0], [0, bucket - length] if self._is_encoded else [bucket - length, 0]]
        mask = tensors["attention_mask"] if "attention_mask" in tensors else self._mask_of(prompt)
        padded = {name: tf.pad(prompt, margins), "attention_mask": tf.pad(mask, margins)}
        return {**tensors, **padded}, margins[1][0]

    def _mask_of(self, prompt: tf.Tensor) -> tf.Tensor:
        """As transformers infers it."""
        pad = self._options["pad_token_id"]
        if pad is None or pad == self._options["eos_token_id"]:
            return tf.ones_like(prompt, tf.int32)
        return tf.cast(prompt != pad, tf.int32)
