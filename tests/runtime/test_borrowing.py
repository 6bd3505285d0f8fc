"""A trial uses the real variables only where nothing else can touch them.

Each test has a process of its own, since a test runner has threads, and tests leave pipelines.
"""

import pytest
from support import run_python

WHO_BORROWS = """
    import threading, tensorflow as tf
    from keras_xla_guard import _host as host, guard, report
    from keras_xla_guard._runtime import background, room
    from keras_xla_guard._trial import copies

    room.fits_beside_steps = lambda *arguments: False
    put_back, calls = copies._put_back, []
    copies._put_back = lambda *given: (calls.append(0), put_back(*given))
    total = tf.Variable(tf.zeros(4))

    def borrows():
        calls.clear()
        expected = total + tf.sin(1.0)
        step = guard(lambda x: total.assign_add(tf.sin(x)), mode="xla", verbose=0)
        tf.debugging.assert_near(step(tf.ones(4)), expected)
        assert report(step).functions[0].verified
        return bool(calls)

    background.submit(lambda: None).result()
    assert borrows()

    stop = threading.Event()
    thread = threading.Thread(target=stop.wait, daemon=True)
    thread.start()
    assert not borrows()
    stop.set()
    thread.join()

    stop.clear()
    work = background.submit(lambda: stop.wait(60))
    assert not borrows()
    stop.set()
    work.result()

    numbers = tf.data.Dataset.range(9)
    for function, is_harmless in [
        (lambda n: total + 1, False),
        (lambda n: tf.py_function(abs, [n], tf.int64), False),
        (lambda n: n + 1, True),
    ]:
        iterator = iter(numbers.map(function).prefetch(1))
        assert borrows() == is_harmless

    host.free_bytes = lambda: 20
    assert not borrows()
"""
BESIDE_A_THREAD = """
    import sys, threading, tensorflow as tf
    from keras_xla_guard import guard, report

    threading.Thread(target=threading.Event().wait, daemon=True).start()
    weights = [tf.Variable(tf.ones((1024, 1024))) for _ in range(16)]

    @tf.function(jit_compile=True)
    def step(rate):
        for each in weights:
            each.assign_sub(rate * tf.tanh(each))

    step = guard(step) if sys.argv[1] == "guard" else step
    for _ in range(3):
        step(tf.constant(0.1))
    if sys.argv[1] == "guard":
        (function,) = report(step).functions
        assert function.regions == 1 and "guard-fault" not in str(function.findings), report(step)
    peak = tf.config.experimental.get_memory_info("CPU:0")["peak"] / 2**20
    print("RESULT", float(weights[-1][0, 0]), peak)
"""


def test_not_beside_a_thread_or_a_pipeline_that_could_read_them_nor_without_room():
    run_python(WHO_BORROWS)


@pytest.mark.slow  # TensorFlow waits 10 s before it gives up on each allocation.
def test_where_copies_do_not_fit_the_step_runs_as_it_does_unguarded():
    def run(contender, **limit):
        settings = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_ENABLE_ONEDNN_OPTS": "0", **limit}
        said = run_python(BESIDE_A_THREAD, contender, **settings)
        return map(float, said.split("RESULT")[1].split()[:2])

    expected, peak = run("stock")
    value, _ = run("guard", TF_CPU_BFC_MEM_LIMIT_IN_MB=str(int(1.2 * peak)))
    assert abs(value - expected) < 1e-6
