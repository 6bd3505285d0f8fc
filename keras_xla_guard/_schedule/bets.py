"""The timed strategy: which work is likely to pay, and can be afforded if it does not."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from keras_xla_guard._schedule.costs import SHARE_IN_PYTHON, SHARE_OF_STOCK_XLA
from keras_xla_guard._schedule.events import Task
from keras_xla_guard._schedule.race import FAR_BEHIND
from keras_xla_guard._schedule.state import State
from keras_xla_guard._schedule.variants import MOST_XLA, PLAIN, Family, Shape, Variant

# Ctrl-C and the progress bar wait for the end of a block. Predictions get longer, since cores fall
# idle as each block of them starts and ends.
_SECONDS_IN_A_LOOP, _SECONDS_SIDE_BY_SIDE = 0.15, 0.5
_FEWEST_IN_A_BLOCK, _MOST_IN_A_BLOCK = 4, 32
# Blocks are for a shape that most steps have, where they save at least this share.
_USUAL, LEAST_SAVING = 0.5, 0.05
# A plan this far ahead has beaten the plain kernels, so only more XLA is worth a compilation.
_FAR_AHEAD = 1 / 1.3
# Where shapes vary, a survey may find that this share of the step keeps its sizes.
_SHARE_THAT_MAY_BE_FIXED = 0.25
# A lost race takes about this many of the champion's laps longer.
_LAPS_LOST = 2


class Bet(NamedTuple):
    # None for a variant that is ready, and only has to race.
    task: Task | None
    variant: Variant
    is_beside_steps: bool
    # What the job loses if the variant turns out to gain nothing, and what it is expected to save.
    stake: float
    gain: float


def worthwhile(state: State) -> list[Bet]:
    """For the present step, with the best return for its stake first."""
    shape = state.step.shape
    champion = state.champion(shape)
    if not (seconds := state.seconds(champion, shape)):
        return []
    bets = (_bet_on(state, each, champion, seconds) for each in _candidates(state, champion))
    return sorted(filter(None, bets), key=lambda bet: bet.stake / bet.gain)


def block_size(state: State) -> int:
    """How many steps a block should hold, or 0 if they should stay single."""
    shape = state.step.shape
    if not state.room_in_a_block or state.has_one_plan or state.frequency(shape) <= _USUAL:
        return 0
    limit = _SECONDS_IN_A_LOOP if state.costs.writes else _SECONDS_SIDE_BY_SIDE
    seconds = state.seconds(state.champion(shape), shape)
    most = min(_MOST_IN_A_BLOCK, state.room_in_a_block, limit / max(seconds, 1e-9))
    if most < _FEWEST_IN_A_BLOCK or state.search.block > state.room_in_a_block:
        return 0
    # A power of two, so that the next fold mostly finds the same machine code.
    return state.search.block or 1 << int(math.log2(most))


def _candidates(state: State, champion: Variant) -> Iterator[Variant]:
    search, shape = state.search, state.step.shape
    plans = [PLAIN, search.first_guess or MOST_XLA, *(each.single for each in search.times)]
    has_blocks = block_size(state) > 0
    for plan in dict.fromkeys([*plans, *_next_family(state)]):
        # Where blocks call the code of single steps, that has to come first.
        merges = has_blocks and (state.costs.compiles_blocks or state.runs(plan, shape))
        for variant in (plan, plan.merged)[: 1 + merges]:
            is_open = state.runs(variant, shape) or state.coverage_of(variant).lacks(shape)
            is_new = variant not in search.times and not _has_a_beaten_kin(state, variant)
            # A race gives a time only against a variant that has one.
            can_race = is_new and (champion in search.times or search.unusable >= {*search.times})
            is_faster = variant in search.times and not state.runs(variant, shape)
            if is_open and (can_race or is_faster) and variant not in {champion, *search.unusable}:
                yield variant


def _next_family(state: State) -> Iterator[Variant]:
    """The best plan so far, with one more family of ops moved into XLA or out of it."""
    search, guess = state.search, state.search.first_guess
    timed = [each for each in search.times if each.uses_xla]
    if guess is None or state.has_one_plan or not (timed or guess in search.unusable):
        return
    best = min(timed, key=search.times.__getitem__, default=guess)
    tried = {f for each in (*timed, *search.unusable) for f in each.families ^ guess.families}
    plain = PLAIN.merged if best.is_merged and PLAIN.merged in search.times else PLAIN
    is_far_ahead = (search.ratio(best, plain) or 1) <= _FAR_AHEAD
    for family in search.families:
        variant = Variant(best.families ^ {family})
        # On a GPU the form to beat is XLA's own, however far behind plain is.
        is_stocks_form = family is Family.SPEED_PASSES and not state.costs.is_on_a_cpu
        is_wanted = family in best.outside or is_stocks_form or not is_far_ahead
        if is_wanted and family not in tried and not _has_a_beaten_kin(state, variant):
            yield variant
            return


def _has_a_beaten_kin(state: State, variant: Variant) -> bool:
    """Once a plan has clearly lost to plain, so would any that leaves no more outside XLA."""
    return variant.uses_xla and any(
        each.uses_xla
        and variant.outside <= each.outside
        and variant.is_merged >= each.is_merged
        and (state.search.ratio(each, PLAIN) or 0) > FAR_BEHIND
        for each in state.search.times
    )


def _saving(state: State, variant: Variant, champion: Variant, seconds: float) -> float:
    """What a step is expected to gain over the champion, whose step takes `seconds`."""
    search, costs = state.search, state.costs
    leads_to = (
        variant.merged if not costs.compiles_blocks and variant.merged in search.times else variant
    )
    if (ratio := search.ratio(leads_to if champion.is_merged else variant, champion)) is not None:
        return seconds * (1 - ratio)
    if variant.is_merged and (ratio := search.ratio(variant.single, champion)) is not None:
        saving = seconds - costs.merged_seconds(seconds * ratio)
        return saving if saving >= LEAST_SAVING * seconds else 0.0
    is_first_xla = not any(each.uses_xla for each in search.times) or champion not in search.times
    if champion.uses_xla or not is_first_xla:
        return 0.0 if variant.is_merged else costs.saving_of_a_try(seconds, champion.is_merged)
    single = costs.xla_seconds(seconds * (search.ratio(PLAIN, champion) or 1), False)
    merged = (
        costs.xla_seconds(seconds, True) if champion.is_merged else costs.merged_seconds(single)
    )
    if not costs.compiles_blocks:
        return 0.0 if variant.is_merged else seconds - (merged if champion.is_merged else single)
    if variant.is_merged:
        return seconds - merged if merged <= (1 - LEAST_SAVING) * single else 0.0
    return seconds - single


def _bet_on(state: State, variant: Variant, champion: Variant, seconds: float) -> Bet | None:
    shape, costs = state.step.shape, state.costs
    # Code that was only at hand has yet to show that it beats what the script would run.
    is_unproven = not (state.script_uses_xla or state.compiling_seconds)
    if (variant != PLAIN or is_unproven) and state.runs(variant, shape):
        return Bet(None, variant, False, 0.0, math.inf)  # Its work is paid for.
    saving = _saving(state, variant, champion, seconds)
    if saving <= 0:
        return None
    frequency, task = state.frequency(shape), None if variant == PLAIN else Task.PREPARE
    if not (variant.uses_xla and (costs.compiles_blocks or not variant.is_merged)):
        slower = _LAPS_LOST * max(state.plain_seconds - seconds, 0) * (variant == PLAIN)
        return _if_it_pays(state, task, variant, costs.set_up_seconds + slower, saving * frequency)
    is_to_race = any(state.frequency(each) > frequency for each in state.coverage_of(variant).ready)
    if is_to_race and variant not in state.search.times:
        return None  # The code for a commoner shape will show first whether more is worth having.
    cost = compiling_cost(state, variant, shape)
    bet = _if_it_pays(state, task, variant, cost, saving * frequency)
    may_split = not (variant.is_merged or state.may_pad)
    if bet is None and may_split and state.coverage_of(variant).wants_a_survey(shape):
        return _if_it_pays(state, Task.SURVEY, variant, cost, saving * _SHARE_THAT_MAY_BE_FIXED)
    return bet


def compiling_cost(state: State, variant: Variant, shape: Shape) -> float:
    """The seconds of work that are still needed for `variant` to run `shape`."""
    whole = state.compiling_seconds or state.costs.compiling_seconds
    if shape in state.search.compiled.get(variant, ()):
        return SHARE_IN_PYTHON * whole
    # A verification also runs the step, plain and in XLA, where a long loop takes no time.
    runs = 0 if state.compiling_seconds else 1 if state.costs.has_loops else 2
    return whole + runs * state.seconds(PLAIN, shape)


def on_a_kept_shape(state: State, variant: Variant, frequency: float) -> Bet | None:
    """For one more shape of a region behind a gate, which that share of the steps will have."""
    plain = state.seconds(PLAIN) or state.seconds(variant)
    ratio = state.search.ratio(variant, PLAIN)
    saving = plain - (plain * ratio if ratio else state.costs.xla_seconds(plain, False))
    cost = compiling_cost(state, variant, None)
    return _if_it_pays(state, Task.PREPARE, variant, cost, saving * frequency)


def on_buckets(state: State) -> Bet | None:
    """For the first bucket, which would take most of the steps of rare shapes."""
    steps, seconds = state.total.steps, state.seconds(PLAIN)
    rare = sum(count for count in state.steps_by_shape.values() if count <= steps / 4)
    saving = (seconds - state.costs.xla_seconds(seconds, False)) * rare / max(steps, 1)
    return _if_it_pays(state, Task.PREPARE, MOST_XLA, state.costs.compiling_seconds, saving)


def _if_it_pays(
    state: State, task: Task | None, variant: Variant, cost: float, saving: float
) -> Bet | None:
    """`saving` is in seconds for each step of any shape."""
    costs, outlook = state.costs, state.step.outlook
    seconds = state.seconds(state.champion(state.step.shape))
    # Work on the plain graph takes a moment, and must not queue behind a compilation.
    is_beside_steps = state.step.fits_beside_steps and variant.uses_xla
    delay = costs.delay(cost) if is_beside_steps else cost
    if not seconds or saving <= 0:
        return None
    # The steps that run during the work gain nothing from it.
    meanwhile = (cost - delay) / seconds
    gain = saving * (_steps_expected(state) - meanwhile)
    stake = delay
    if variant not in state.search.times:
        stake += _LAPS_LOST * seconds * (block_size(state) if variant.is_merged else 1) / 2
    # A saving that has been measured is no risk, nor is a compilation that the script would make.
    is_measured = state.search.ratio(variant, PLAIN) is not None
    covered = saving * max(outlook.steps_sure - meanwhile, 0) * is_measured
    is_asked_for = (
        state.script_uses_xla and variant == state.search.first_guess and task is Task.PREPARE
    )
    paid = state.paid * variant.uses_xla + SHARE_OF_STOCK_XLA * cost * is_asked_for
    is_safe = state.ledger.can_afford(stake - covered - paid, outlook.steps_sure * seconds)
    if gain > stake - paid and gain > 0 and (is_safe or is_asked_for):
        return Bet(task, variant, is_beside_steps, stake, gain)
    return None


def _steps_expected(state: State) -> float:
    """What has gone on for a while tends to go on as long again, unless its end is known."""
    outlook = state.step.outlook
    in_earlier_jobs = state.ledger.steps[state.architecture] - state.steps_in_job
    # A job that a callback may stop is taken to get half way.
    likely = outlook.steps_planned / 2 if outlook.steps_planned < math.inf else state.steps_in_job
    return in_earlier_jobs + max(outlook.steps_sure, likely)
