"""Samplers. One with a hidden state is listed here only if it stays outside XLA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.conformance.case import FLOATS, Case, case, data, raw

_SHAPE = [5, 7]
_SEED = data(2, dtype="int64")
_KEY, _COUNTER = data(1, dtype="uint64"), data(2, dtype="uint64")
_WORDS = ("int32", "int64", "uint32")
_PHILOX = 1


def _drawing(op: str, dtypes: tuple[str, ...], **attrs: Any) -> Case:
    """The last input only gives the type."""
    state, attrs = (
        ((_KEY, _COUNTER), {**attrs, "alg": _PHILOX}) if "V2" in op else ((_SEED,), attrs)
    )

    def draw(*inputs: tf.Tensor) -> tf.Tensor:
        if op.removesuffix("V2").endswith("UniformInt"):
            return raw(op, shape=_SHAPE, **attrs)(*inputs)
        return raw(op, shape=_SHAPE, dtype=inputs[-1].dtype, **attrs)(*inputs[:-2])

    bounds = data(within=(1, 5)), data(within=(20, 90))
    return case(op, draw, *state, *bounds, dtypes=dtypes, gradient=False)


def _with_a_seed(op: str, draw: Callable[..., Any]) -> Case:
    return case(op, draw, _SEED, dtypes=("float32",), gradient=False)


def _on_a_generator(op: str, arguments: Callable[[], tuple[Any, ...]]) -> Case:
    state = data(3, is_variable=True)
    return case(op, lambda state: raw(op)(state.handle, *arguments()), state, dtypes=("int64",))


CASES = [
    *(
        _drawing(f"Stateless{name}{version}", dtypes)
        for name, dtypes in [
            ("RandomUniform", FLOATS),
            ("RandomNormal", FLOATS),
            ("TruncatedNormal", FLOATS),
            ("RandomUniformInt", _WORDS[:2]),
            ("RandomUniformFullInt", _WORDS),
        ]
        for version in ("", "V2")
    ),
    _with_a_seed("StatelessRandomGetKeyCounter", raw("StatelessRandomGetKeyCounter")),
    _with_a_seed("StatelessRandomGetKeyCounterAlg", raw("StatelessRandomGetKeyCounterAlg")),
    _with_a_seed("StatelessRandomGetAlg", lambda seed: [-seed, raw("StatelessRandomGetAlg")()]),
    _with_a_seed(
        "StatelessMultinomial", lambda seed: raw("StatelessMultinomial")([[0.0, 1]], 5, seed)
    ),
    _with_a_seed(
        "StatelessParameterizedTruncatedNormal",
        lambda seed: raw("StatelessParameterizedTruncatedNormal")(
            _SHAPE, seed, 0.0, 1.0, -1.0, 1.0
        ),
    ),
    *(
        case(op, raw(op, **attrs), data(*shape), dtypes=("float32",), gradient=False)
        for op, shape, attrs in [
            ("Multinomial", (2, 5), {"num_samples": 3}),
            ("RandomShuffle", (9,), {}),
            (
                "ParameterizedTruncatedNormal",
                (),
                {"shape": _SHAPE, "stdevs": 1.0, "minvals": -3.0, "maxvals": 3.0},
            ),
        ]
    ),
    _on_a_generator("RngReadAndSkip", lambda: (_PHILOX, tf.constant(5, tf.uint64))),
    _on_a_generator("RngSkip", lambda: (_PHILOX, 5)),
    _on_a_generator("StatefulStandardNormalV2", lambda: (_PHILOX, _SHAPE)),
    _on_a_generator("StatefulTruncatedNormal", lambda: (_PHILOX, _SHAPE)),
    _on_a_generator("StatefulUniform", lambda: (_PHILOX, _SHAPE)),
    _on_a_generator("StatefulUniformFullInt", lambda: (_PHILOX, _SHAPE)),
    _on_a_generator("StatefulUniformInt", lambda: (_PHILOX, _SHAPE, 0, 9)),
]
