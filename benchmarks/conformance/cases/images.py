"""Resizing, patches, colours and boxes."""

from __future__ import annotations

from benchmarks.conformance.case import EXACT, FLOATS, REALS, STEPS, case, data, positive, raw

_IMAGES, _COLOURS = data(2, 6, 7, 2), data(2, 5, 7, 3, within=(0.05, 0.95))
# The plain kernel for the hue never finishes on a huge amount.
_AMOUNT = data(within=(0.1, 0.9), dtype="float32", kinds=("zeros", "ones", "halves", "negative"))
_BOXES, _SCORES = data(9, 4), positive(9)
_GRIDS = {"corners": {"align_corners": True}, "centres": {"half_pixel_centers": True}, "legacy": {}}

CASES = [
    *(
        case(
            f"{ops}/{grid} to {size[0]}x{size[1]}",
            raw(ops.split()[0], size=size, **attrs),
            _IMAGES,
            dtypes=(*FLOATS, "uint8", "int32") if size == (12, 14) else ("float32",),
            **options,
        )
        for ops, options in [
            ("ResizeBilinear ResizeBilinearGrad", {}),
            ("ResizeNearestNeighbor", EXACT),
        ]
        for grid, attrs in _GRIDS.items()
        for size in [(12, 14), (11, 13), (4, 3), (6, 7), (1, 41), (74, 82)]
    ),
    *(
        case(
            f"ExtractImagePatches/{size} by {stride} {padding}",
            raw(
                "ExtractImagePatches",
                ksizes=[1, size, size, 1],
                strides=[1, stride, stride, 1],
                rates=[1, rate, 1, 1],
                padding=padding,
            ),
            _IMAGES,
            dtypes=REALS,
            **EXACT,
        )
        for size, stride, rate, padding in [
            (2, 2, 1, "VALID"),
            (3, 2, 2, "SAME"),
            (9, 1, 1, "SAME"),
        ]
    ),
    case("RGBToHSV", raw("RGBToHSV"), _COLOURS, **STEPS),
    case("HSVToRGB", raw("HSVToRGB"), _COLOURS),
    *(
        case(op, raw(op), _COLOURS, _AMOUNT)
        for op in ("AdjustContrastv2", "AdjustHue", "AdjustSaturation")
    ),
    *(
        case(
            op,
            raw(op, max_output_size=4, iou_threshold=0.5, score_threshold=0.0),
            *(_BOXES, _SCORES),
            dtypes=("float32",),
        )
        for op in ("NonMaxSuppressionV3", "NonMaxSuppressionV4")
    ),
]
