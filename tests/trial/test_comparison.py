"""A large result is compared by its fold, in which no error with a pattern may cancel."""

import numpy as np
import pytest
import tensorflow as tf
from support import normal

from keras_xla_guard._trial.comparison import _WIDTHS, Digest, Precision, disagreements

WIDTH = _WIDTHS[0]
SHAPES = [
    (40, 25),
    (32, 32, 32, 3),
    (64, 32, 32, 3),
    (16, 128, 128),
    (3, 224, 224, 3),
    *((rows, 1 << 14) for rows in (2, 6, 12, 34)),
    # A column of these would be a column of a fold of the usual width.
    *((rows, WIDTH) for rows in (2, 3, 6, 12, 17, 64, 97)),
]
DRAWN = np.random.default_rng(0).integers([2, 8, 2], [48, 900, 24], (8, 3))
SHAPES += [tuple(shape) for shape in DRAWN.tolist()]


def differ(expected, actual, before=None):
    digests = ([Digest.of(tf.constant(each), before)] for each in (expected, actual))
    return bool(disagreements(*digests, Precision.of(tf.as_dtype(expected.dtype))))


def moved(x, place, by):
    x = x.copy()
    x[place] += by
    return x


def swapped(x, first, second):
    x = x.copy()
    x[[first, second]] = x[[second, first]]
    return x


def mistakes(x, rng):
    places = np.arange(x.size).reshape(x.shape)
    element = tuple(rng.integers(x.shape))
    yield "offset", x + 5
    yield "small offset", x + 0.01
    yield "scale", x * 1.01
    yield "sign", -x
    yield "swapped rows", swapped(x, *rng.choice(len(x), 2, replace=False))
    yield "swapped halves", np.roll(x, len(x) // 2, 0)
    yield "reversed channels", x[..., ::-1]
    yield "row", moved(x, element[0], 1)
    yield "channel", moved(x, (..., element[-1]), 1)
    yield "element", moved(x, element, 5)
    for period in (1, x[0].size, 1 << 14, WIDTH, 32 * WIDTH):
        yield f"signs that turn every {period}", x + (1 - places // period % 2 * 2).astype(x.dtype)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_planted_mistake_shows_at_about_its_own_size(shape):
    x = normal(*shape)
    expected = Digest.of(tf.constant(x))
    for name, wrong in mistakes(x, np.random.default_rng(shape)):
        actual = Digest.of(tf.constant(wrong))
        assert disagreements([expected], [actual], Precision.of(tf.float32)), name
        assert 0.49 < expected.distance(actual) / np.linalg.norm(wrong - x) < 1.51, name


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("shape", SHAPES[:8], ids=str)
def test_rounding_passes_and_an_offset_does_not(shape, dtype):
    x, before = normal(*shape, dtype=dtype), normal(*shape, seed=1, dtype=dtype)
    steps = np.random.default_rng(2).integers(-2, 3, shape)
    rounded = (x * (1 + steps * float(np.finfo(dtype).eps))).astype(dtype)
    for old in (None, before):
        assert not differ(x, rounded, old)
        assert differ(x, x + np.ones_like(x), old)


@pytest.mark.parametrize("rows", [2, 6, 12, 40])
def test_two_elements_of_one_column_of_the_fold_that_change_places(rows):
    rng = np.random.default_rng(rows)
    for column in rng.integers(WIDTH, size=12):
        x = moved(np.zeros(rows * WIDTH + 1, "float32"), column, 1)
        assert differ(x, swapped(x, column, column + min(rows - 1, 32) * WIDTH))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [1, 6, 40])
def test_huge_numbers_hide_no_mistake(rows, dtype):
    x, largest = normal(rows, WIDTH, dtype=dtype), np.finfo(dtype).max
    for column in range(6):
        assert differ(x, moved(x, (0, column), largest))
    huge = np.full_like(x, largest / 2 if dtype == "float32" else 1e200)
    assert differ(huge, huge / 2) and not differ(huge, huge)
