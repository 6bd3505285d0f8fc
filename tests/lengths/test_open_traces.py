"""A function that meets changing sizes is traced once more, and not once for each."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal

from keras_xla_guard import guard, report

pytestmark = pytest.mark.core
CALLS = [normal(2, size, 3, seed=size) for size in (4, 6, 7, 5, 9, 4)]


def counted(function, traces):
    def step(x, scale):
        traces.append(1)
        return function(x, scale)

    return step


def traces_of(make, calls=CALLS, **options):
    """Compares with `tf.function`. Returns the guarded function, and how often it was traced."""
    outcomes = []
    for wrap in (tf.function, guard(verbose=0, **options)):
        tf.random.set_seed(0)
        traces = []
        wrapped = wrap(counted(make(), traces))
        outcomes.append([wrapped(each, scale=2.0) for each in calls])
    assert_close(outcomes[1], outcomes[0], atol=1e-5)
    assert "guard-fault" not in ids(wrapped), report(wrapped)
    return wrapped, len(traces)


@pytest.mark.parametrize("mode", ["auto", "xla"])
@pytest.mark.parametrize("convert", [np.asarray, tf.constant])
def test_one_open_trace_serves_every_length_and_updates_once_a_call(mode, convert):
    def make():
        total = tf.Variable(tf.zeros([3]))
        return lambda x, scale: (
            total.assign_add(tf.reduce_mean(x, [0, 1]) / x.shape[-1]) * x * scale
        )

    step, traces = traces_of(make, list(map(convert, CALLS)), mode=mode)
    assert traces == 2 and ("lengths-padded" in ids(step)) == (mode == "xla")


def test_the_batch_size_opens_too_unless_the_code_needs_it():
    calls = [*CALLS, *(normal(rows, 5, 3) for rows in (3, 4, 5))]
    assert traces_of(lambda: lambda x, scale: tf.cumsum(x, 1), calls)[1] == 2
    assert traces_of(lambda: lambda x, scale: x / x.shape[0])[1] == 3


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda x, scale: x * 2 if x.shape[1] == 9 else x, "reads a size"),
        (lambda x, scale: x / (x.shape.as_list()[1] or 4), "reads a size"),
        (lambda x, scale: tf.add_n(tf.unstack(x, axis=1)), "raises"),
        (lambda x, scale: x + tf.random.normal([3]), "random numbers"),
        (lambda x, scale: x + float(tf.get_static_value(tf.size(x)) is None), "other results"),
    ],
)
def test_code_that_needs_its_sizes_keeps_exact_traces(function, reason):
    step, _ = traces_of(lambda: function)
    (finding,) = [each for each in report(step).findings if each.id == "traced-for-each-shape"]
    assert reason in finding.detail
