"""Ops that round floats to a grid."""

from __future__ import annotations

import tensorflow as tf

from benchmarks.conformance.case import FLOATS, STEPS, case, data, raw

_VALUES = data(29, 7)
_OPTIONS = {"dtypes": ("float32",), **STEPS}
_GRIDS = {"8 bits": {}, "4 bits, narrow": {"num_bits": 4, "narrow_range": True}}
_LOW, _HIGH = {"within": (-1.5, -0.5)}, {"within": (0.5, 1.5)}
_ROUNDINGS = {
    "own range": {"range_given": False},
    "given range": {"range_given": True},
    "unsigned": {"range_given": True, "signed_input": False, "num_bits": 4},
    "narrow, by channel": {"range_given": False, "narrow_range": True, "axis": 1},
}

CASES = [
    *(
        case(
            f"FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient/{grid}, {low} to {high}",
            raw("FakeQuantWithMinMaxArgs", min=low, max=high, **attrs),
            _VALUES,
            **_OPTIONS,
        )
        for grid, attrs in _GRIDS.items()
        for low, high in [(-6, 6), (-1, 1), (0, 255), (0.5, 2)]
    ),
    *(
        case(
            f"{op} {op}Gradient/{grid}",
            raw(op, **attrs),
            *(_VALUES, data(*shape, **_LOW), data(*shape, **_HIGH)),
            **_OPTIONS,
        )
        for op, shape in [
            ("FakeQuantWithMinMaxVars", ()),
            ("FakeQuantWithMinMaxVarsPerChannel", (7,)),
        ]
        for grid, attrs in _GRIDS.items()
    ),
    *(
        case(
            f"{op}/{name}",
            raw(op, **{"num_bits": 8, **attrs}),
            *(_VALUES, data(*shape, **_LOW), data(*shape, **_HIGH)),
            dtypes=FLOATS,
            **STEPS,
        )
        for op in (f"QuantizeAndDequantizeV{version}" for version in (2, 3, 4))
        for name, attrs in _ROUNDINGS.items()
        for shape in [(7,) * ("axis" in attrs)]
    ),
    *(
        case(
            f"Dequantize/{mode} {stored.name}",
            lambda x, low, high, mode=mode, stored=stored: raw("Dequantize", mode=mode)(
                tf.bitcast(x, stored), low, high
            ),
            *(data(23, dtype="uint8"), data(**_LOW), data(**_HIGH)),
            dtypes=("float32",),
            gradient=False,
        )
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED")
        for stored in (tf.quint8, tf.qint8)
    ),
]
