"""Timing on a device that works behind the host, with plain numbers."""

import threading

from keras_xla_guard._runtime.stopwatch import Stopwatch


class Machine:
    def __init__(self):
        self.now = self.idle_at = self.waits = 0

    def wait(self):
        self.now, self.waits = max(self.now, self.idle_at), self.waits + 1

    def times(self, steps, overlaps, host=0.01, device=0.01):
        stopwatch, laps = Stopwatch(self.wait, lambda: self.now), []
        for _ in range(steps):
            stopwatch.start("plan")
            self.now += host
            self.idle_at = max(self.now, self.idle_at) + device
            self.now = self.now if overlaps else self.idle_at
            laps.append(stopwatch.stop(1))
        return [round(lap, 4) for lap in laps if lap is not None]


def test_a_lost_overlap_counts_against_its_plan():
    assert Machine().times(9, overlaps=True) == [0.0125, 0.0125]
    assert Machine().times(9, overlaps=False) == [0.02, 0.02]


def test_the_steps_inside_a_lap_do_not_wait():
    machine = Machine()
    machine.times(9, overlaps=True)
    assert machine.waits == 5


def test_a_slow_step_is_a_lap_of_its_own():
    assert Machine().times(3, overlaps=False, device=2) == [2.01] * 3


def test_a_change_of_plan_starts_a_new_lap():
    machine = Machine()
    stopwatch = Stopwatch(machine.wait, lambda: machine.now)
    for plan, seconds in [("a", 9), ("b", 9), ("a", 0.1), *[("b", 0.01)] * 4]:
        stopwatch.start(plan)
        machine.now += seconds
        lap = stopwatch.stop(1)
    assert round(lap, 4) == 0.01


def test_calls_that_overlap_on_two_threads_have_their_own_times():
    machine = Machine()
    stopwatch = Stopwatch(None, lambda: machine.now)
    stopwatch.start("plan")
    machine.now += 1
    other = threading.Thread(target=stopwatch.start, args=["plan"])
    other.start()
    other.join()
    machine.now += 1
    assert stopwatch.stop(1) == 2
