"""`advance`: takes an event into the state, and returns the work that is due, if any."""

from __future__ import annotations

from keras_xla_guard._schedule import bets
from keras_xla_guard._schedule.backoff import Backoff
from keras_xla_guard._schedule.events import (
    BatchRefused,
    Bucketed,
    Coverage,
    Event,
    HeldBack,
    InputsKept,
    Interrupted,
    JobEnded,
    KeptShape,
    Planned,
    Priority,
    Recalled,
    StepBegins,
    StepsRan,
    StepTimed,
    Task,
    Work,
    WorkDone,
)
from keras_xla_guard._schedule.race import MARGIN, Race
from keras_xla_guard._schedule.routes import steps_to_spot_check
from keras_xla_guard._schedule.state import State, Strategy
from keras_xla_guard._schedule.variants import MOST_XLA, PLAIN, Shape, Variant

# Where no clock may decide, this many steps are taken to pay for a compilation.
STEPS_THAT_PAY = 500
# `mode="xla"` compiles this many shapes at first sight, and later ones when they recur.
_SHAPES_AT_FIRST_SIGHT = 8
_TIMES_BEFORE_A_BET = 2
# A step that is held back is right all the same. So where trials take longer, it must recur before
# several are spent on finding its cause.
_SECONDS_OF_A_QUICK_TRIAL = 0.5


def advance(state: State, event: Event) -> Work | None:
    """After work that has held a step up, that same step is to begin again."""
    work = None
    match event:
        case StepBegins():
            work = _begin_step(state, event)
        case HeldBack():
            work = _hold_back(state, event)
        case InputsKept():
            work = _look_at_kept_inputs(state, event)
        case StepsRan():
            _count(state, event)
        case StepTimed():
            _take_time(state, event)
        case BatchRefused():
            state.held_back, state.investigations = Backoff(), Backoff()
        case Planned():
            _charge(state, event.seconds)
            state.learn(first_guess=event.first_guess, families=event.families)
            state.is_planned = True
        case Bucketed():
            _charge(state, event.seconds)
            state.may_pad, state.is_bucketed = False, event.is_possible
        case WorkDone():
            _finish_work(state, event)
        case Interrupted():
            _stake(state, 0.0)
            state.work = state.last_attempt = None
        case Recalled():
            state.search = event.search
        case JobEnded():
            state.has_ended = True
    if work is not None:
        needs_a_plan = work.variant.uses_xla and not state.is_planned and work.task is not Task.PAD
        work = work._replace(task=Task.PLAN) if needs_a_plan else work
        state.work, state.work_shape = work, state.step.shape
    return work


def is_due_at_sight(sightings: int, compiled: int) -> bool:
    """For `mode="xla"`, with that many shapes `compiled` already."""
    return sightings > 1 or compiled < _SHAPES_AT_FIRST_SIGHT


def _begin_step(state: State, step: StepBegins) -> Work | None:
    if state.start is None:
        state.start = step.now
        state.ledger.unguarded += state.costs.tracing_seconds
    if step.outlook.job != state.step.outlook.job:
        state.steps_in_job = state.room_in_a_block = 0
    state.step, state.has_ended = step, False
    room = max(step.room_in_a_block, state.room_in_a_block)
    # A GPU would idle while a block is gathered. Its single steps are pipelined instead.
    state.room_in_a_block = room if state.costs.is_on_a_cpu and not step.outlook.why_single else 0
    if state.work is not None or step.priority is Priority.NEVER:
        return None
    if state.has_one_plan and not state.is_planned:
        # Its function has to run the very first step, or none.
        return None if state.total.steps else Work(Task.PLAN, MOST_XLA)
    if _is_time_to_pad(state):
        return Work(Task.PAD, MOST_XLA)
    if work := _by_rule(state):
        return work
    if state.race is not None:
        _go_on_racing(state, state.race)
        return None
    champion = state.champion(step.shape)
    champion = champion if state.costs.compiles_blocks else champion.single
    # Gates keep samples as the step runs, and a block is checked on its own batches.
    is_checkable = (
        step.room_in_a_block if champion.is_merged else not state.coverage_of(champion).has_gates
    )
    if is_checkable and steps_to_spot_check(state, champion) == 0:
        return Work(Task.SPOT_CHECK, champion)
    is_measured = len(state.total.times) >= _TIMES_BEFORE_A_BET or _is_slow(state)
    if state.strategy is Strategy.TIMED and is_measured and state.plain_can_run:
        return _place_a_bet(state)
    return None


def _is_time_to_pad(state: State) -> bool:
    step, steps = state.step, state.total.steps
    is_usual = state.usage(step.shape).steps > steps / 2
    if is_usual or not (state.may_pad and state.plain_can_run):
        return False
    shapes = state.steps_by_shape
    if state.strategy is Strategy.MOST_XLA:
        # On a GPU, the one compilation that this saves is not worth a mask in every step.
        is_foreseen = step.outlook.has_a_short_batch and state.costs.is_on_a_cpu and not steps
        rows: set[Shape] = {tuple(each[1:] for each in shape) for shape in shapes}  # type: ignore[attr-defined]
        return is_foreseen or len(rows) > 1 or len(shapes) > 2
    if len(shapes) < _SHAPES_AT_FIRST_SIGHT:
        return False
    if state.strategy is Strategy.COUNTED:
        return max(step.outlook.steps_sure, steps) >= STEPS_THAT_PAY
    return bets.on_buckets(state) is not None


def earns_exact_code(steps: int, of_all: int) -> bool:
    """Whether a shape that has been padded for that many steps is common enough to stop that."""
    return steps >= STEPS_THAT_PAY and steps >= of_all / _SHAPES_AT_FIRST_SIGHT


def _is_slow(state: State) -> bool:
    return any(seconds > state.costs.compiling_seconds for _, seconds in state.total.times)


def _by_rule(state: State) -> Work | None:
    """Work that needs no estimate of its gain. The step waits for it."""
    search, shape = state.search, state.step.shape
    variant = search.fastest(may_merge=False) or search.first_guess or MOST_XLA
    variant = MOST_XLA if state.strategy is Strategy.MOST_XLA else variant
    coverage, usage = state.coverage_of(variant), state.usage(shape)
    if not (variant.uses_xla and coverage.lacks(shape)):
        return None
    if _is_due(state, usage.steps + 1, len(coverage.ready), state.frequency(shape)):
        task = Task.PREPARE
    elif not usage.steps and shape in search.compiled.get(variant, ()):
        task = Task.REUSE
    elif state.strategy is not Strategy.TIMED and variant in state.coverage:
        task = Task.SURVEY
    else:
        return None
    if task is Task.SURVEY and not coverage.wants_a_survey(shape):
        return None
    if task is Task.REUSE and state.strategy is Strategy.COUNTED:
        return None  # Whether a cache is warm must not change how a run rounds.
    if state.is_planned and not _is_first_attempt_in_this_step(state, variant):
        return None
    if state.is_planned and not search.times:
        state.learn(times={variant: 1.0})  # It is the champion until a race says otherwise.
    return Work(task, variant)


def _is_first_attempt_in_this_step(state: State, variant: Variant) -> bool:
    """A step that begins again must not repeat work that has just failed on its batch."""
    if state.last_attempt == (variant, state.total.steps):
        return False
    state.last_attempt = variant, state.total.steps
    return state.usage(state.step.shape).attempts[variant].grants()


def _is_due(state: State, sightings: int, compiled: int, frequency: float) -> bool:
    if state.strategy is Strategy.MOST_XLA:
        return is_due_at_sight(sightings, compiled)
    if state.step.priority is Priority.NOW or not state.plain_can_run:
        return True
    steps = max(state.step.outlook.steps_sure, state.total.steps)
    return state.strategy is Strategy.COUNTED and frequency * steps >= STEPS_THAT_PAY


def _place_a_bet(state: State) -> Work | None:
    step = state.step
    for bet in bets.worthwhile(state):
        if bet.variant.is_merged and not step.room_in_a_block:
            return None  # A block is verified on its own batches, so this waits for them.
        needs_a_plan = bet.variant.uses_xla and not state.is_planned
        if not (needs_a_plan or _is_first_attempt_in_this_step(state, bet.variant)):
            continue
        if bet.task is None:
            has_gates = state.coverage_of(bet.variant).has_gates
            shape = None if has_gates and state.frequency(step.shape) < 0.5 else step.shape
            state.race = Race(state.champion(step.shape), bet.variant, shape)
            return None
        if bet.variant.is_merged:
            state.learn(block=bets.block_size(state))
        _stake(state, bet.stake)
        return Work(bet.task, bet.variant, bet.is_beside_steps)
    return None


def _stake(state: State, stake: float) -> None:
    """It counts as lost at once, so that another trace cannot stake the same seconds."""
    state.ledger.lost += stake - state.stake
    state.stake = stake


def _charge(state: State, seconds: float) -> Work:
    """Replaces the stake of the work that has ended by its cost, and returns that work."""
    work, ledger, state.work = state.work, state.ledger, None
    assert work is not None
    is_asked_for = state.script_uses_xla and state.step.priority is Priority.NOW
    delay = state.costs.delay(seconds) if work.is_beside_steps else seconds
    ledger.waited += 0.0 if work.is_beside_steps else seconds
    ledger.lost += delay * (not is_asked_for) - state.stake
    state.stake = 0.0
    state.paid += delay * (work.task in (Task.PLAN, Task.SURVEY))
    if work.task is not Task.SPOT_CHECK:
        state.start_up_seconds += seconds
    return work


def _finish_work(state: State, done: WorkDone) -> None:
    work, search = _charge(state, done.seconds), state.search
    variant, coverage = work.variant, done.coverage
    if coverage is None:
        state.learn(compiled={})
        return
    if done.is_new_plan or (coverage.is_closed and not coverage.ready):
        state.coverage.pop(variant.merged, None)
        state.learn(unusable=search.unusable - {variant.merged})
        state.held_back, state.investigations = Backoff(), Backoff()
    state.coverage[variant] = coverage
    if coverage.is_closed and not coverage.ready:
        state.learn(unusable=state.search.unusable | {variant})
    if work.task is Task.SPOT_CHECK:
        # The single steps of a block that has failed may be just as wrong.
        is_suspicious = coverage.is_under_suspicion or (variant.is_merged and not coverage.ready)
        state.spot_checks.record(state.total.steps, done.seconds, is_suspicious)
    elif work.task in (Task.PREPARE, Task.REUSE) and variant.uses_xla:
        _note_compilation(state, work, done)


def _note_compilation(state: State, work: Work, done: WorkDone) -> None:
    variant, state.paid = work.variant, 0.0
    state.plain_seconds = max(done.plain_seconds - state.costs.set_up_seconds, 0)
    state.spot_checks.expect(state.plain_seconds)
    was_at_hand = state.work_shape in state.search.compiled.get(variant, ())
    is_compiled = state.costs.compiles_blocks or not variant.is_merged
    if done.coverage and done.coverage.ready and is_compiled and not was_at_hand:
        state.compiling_seconds = done.seconds


def _count(state: State, ran: StepsRan) -> None:
    ledger, search = state.ledger, state.search
    for usage in (state.total, state.usage(ran.shape)):
        usage.steps += ran.steps
    state.steps_in_job += ran.steps
    ledger.steps[state.architecture] += ran.steps
    unguarded = (search.first_guess if state.script_uses_xla else None) or PLAIN
    seconds = ran.steps * state.seconds(ran.variant, ran.shape)
    ratio = search.ratio(unguarded, ran.variant) or 1.0
    ledger.unguarded += seconds * ratio
    ledger.saved += seconds * (ratio - 1)


def _take_time(state: State, timed: StepTimed) -> None:
    seconds, costs, race = timed.seconds, state.costs, state.race
    if timed.variant not in state.has_been_set_up:
        state.has_been_set_up.add(timed.variant)
        # A first call also sets its function up, so it counts only if it took far longer.
        if seconds < 2 * costs.compiling_seconds:
            return
    if race is not None and race.is_for(timed.shape):
        # With the wait for batches, which single steps can overlap with their work.
        race.record(timed.variant, seconds + timed.waited)
        _end_race_if_clear(state, race)
    if race is None or timed.variant != race.challenger:
        for usage in (state.total, state.usage(timed.shape)):
            usage.timed += race is None
            usage.times.append((timed.variant, seconds))


def _go_on_racing(state: State, race: Race) -> None:
    race.starts += state.step.is_quiet
    _end_race_if_clear(state, race)
    needs_blocks = race.champion.is_merged or race.challenger.is_merged
    if race.has_run_out or (needs_blocks and state.step.outlook.why_single):
        state.race = None


def _end_race_if_clear(state: State, race: Race) -> None:
    if (ratio := race.ratio()) is not None:
        champions = state.search.times.get(race.champion, 1.0)
        # Within the margin it has lost.
        challengers = champions * (ratio if ratio < MARGIN else max(ratio, 1.001))
        times = {
            v: time for v, time in state.search.times.items() if v not in state.search.unusable
        }
        state.learn(times={**times, race.champion: champions, race.challenger: challengers})
        state.race, state.has_raced = None, True


def _hold_back(state: State, event: HeldBack) -> Work | None:
    state.held_back.record(state.total.steps)
    if state.race is not None and state.held_back.is_frequent:
        state.race = None
    if event.variant.is_merged and state.held_back.is_frequent:
        # Only single steps can be looked into, and mended by the ladder.
        state.coverage[event.variant] = Coverage(is_closed=True)
    is_costly = state.strategy is Strategy.TIMED and state.plain_seconds > _SECONDS_OF_A_QUICK_TRIAL
    is_odd = (event.is_not_finite and not is_costly) or state.held_back.is_frequent
    can_look = state.checks_results and state.work is None and not event.variant.is_merged
    if is_odd and can_look and state.investigations.grants():
        return Work(Task.INVESTIGATE, event.variant)
    return None


def _look_at_kept_inputs(state: State, event: InputsKept) -> Work | None:
    if state.work is not None:
        return None
    if event.has_samples:
        return Work(Task.SPOT_CHECK, event.variant)
    is_timed = state.strategy is Strategy.TIMED and state.step.priority is not Priority.NOW
    is_beside_steps = is_timed and state.step.fits_beside_steps and state.plain_can_run
    due = [each for each in event.new if _earns_a_trial(state, event.variant, each)]
    due = [each for each in due if state.usage(each.shape).attempts[event.variant].grants()]
    to_survey = [each for each in event.new if each.wants_a_survey and not state.has_one_plan]
    if due or to_survey:
        task, shapes = Task.PREPARE if due else Task.SURVEY, due or to_survey
        return Work(task, event.variant, is_beside_steps, tuple(each.shape for each in shapes))
    if state.strategy is not Strategy.MOST_XLA:
        state.kept_in_vain.record(state.total.steps)
        state.steps_not_kept += state.kept_in_vain.steps_to_wait(state.total.steps + 1)
    return None


def _earns_a_trial(state: State, variant: Variant, kept: KeptShape) -> bool:
    usage = state.usage(kept.shape)
    usage.steps, usage.is_a_regions = usage.steps + 1, True
    watched = max(state.total.steps - state.steps_not_kept, usage.steps)
    frequency = usage.steps / watched if usage.steps > 1 else 0.0
    if state.strategy is Strategy.MOST_XLA:
        # The step's shapes may have come once before the plan had gates to keep anything.
        has_come_back = state.usage(state.step.shape).steps == 2
        return has_come_back or is_due_at_sight(usage.steps, kept.compiled)
    # What has paid for a plan has paid for each region's first shape.
    if not kept.compiled or not state.plain_can_run:
        return True
    if state.strategy is Strategy.COUNTED:
        return frequency * max(state.step.outlook.steps_sure, state.total.steps) >= STEPS_THAT_PAY
    return state.race is None and bets.on_a_kept_shape(state, variant, frequency) is not None
