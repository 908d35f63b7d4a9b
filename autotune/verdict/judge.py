"""The verdict: the stored decision that stands, or else the best trial so far."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from autotune.core.confirmation import Confirmation, Decision
from autotune.core.gain import Gain
from autotune.core.measurement import Measurement
from autotune.core.objective import Metric
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.replay.drift import Drift
from autotune.verdict.analysis import holds_throughput
from autotune.verdict.answers import drift_at, is_unchecked
from autotune.verdict.finalist import best_of, is_worth_rounds
from autotune.verdict.front import lead
from autotune.verdict.load_search import (
    LoadSearch,
    is_borne_out,
    needs_long_replay,
    replays_the_busiest,
    searched_max_load,
    tested_max_load,
)
from autotune.verdict.standing import baseline_point, compared_with, contenders, has_answer, standing

# The gap is a ratio of four measurements, two of them single ones, so noise alone often makes it 10%.
_LARGE_GAP = 1.25


@dataclass(frozen=True, kw_only=True)
class Verdict:
    answer: Literal["use", "keep", "no answer yet"]
    winner: Measurement
    baseline: Measurement | None
    """What it was compared with."""
    metric: Metric
    decision: Decision
    figures: tuple[Result, ...]
    """The winner's rounds, or else its trial."""
    against: tuple[Result, ...]
    """The same for the baseline."""
    confirmation: Confirmation | None = None
    burst: Measurement | None = None
    headroom: float | None = None
    headroom_tested: bool = False
    headroom_is_estimate: bool = True
    """Unless a long replay of the recording's busiest traffic has shown it."""
    lacks_long_replay: bool = False
    """Whether its limits are promised for a recording, and no long replay has borne them out."""
    max_load: LoadSearch | None = None
    """The winner's, by long tests."""
    baseline_max_load: LoadSearch | None = None
    at_max_load: bool = False
    """Whether the highest load is what is recommended."""
    drift: Drift | None = None
    """Of the winner's answers at the recommended load, if they needed checking."""

    @property
    def load(self) -> float:
        return (
            self.max_load.held.load if self.at_max_load and self.max_load and self.max_load.held else self.winner.load
        )

    @property
    def at_load(self) -> tuple[Result, ...]:
        """The figures at the recommended load."""
        return (
            (self.max_load.held.result,) if self.at_max_load and self.max_load and self.max_load.held else self.figures
        )

    @property
    def claimed(self) -> bool:
        return self.decision.finding == "gain"

    @property
    def confirmed(self) -> bool:
        if self.lacks_long_replay or (self.at_max_load and not (self.max_load and self.max_load.held)):
            return False
        return bool(self.burst) and self.decision.finding != "unproven" and holds_throughput(self.decision)


def judge(study: Study) -> Verdict | None:
    """None if no trial can be recommended."""
    stored = [_stored(study, *each) for each in standing(study)] if has_answer(study) else []
    if not (verdict := ([each for each in stored if each.burst] or stored)[-1] if stored else _so_far(study)):
        return None
    drifts = (drift_at(study, verdict.winner.command, load) for load in (verdict.load, verdict.winner.load))
    return replace(verdict, drift=next(filter(None, drifts), None))


def baseline_at_capacity(study: Study, verdict: Verdict) -> Measurement | None:
    """What a recommended capacity is set beside: the highest long replay that held, or with none made, a trial."""
    if not verdict.at_max_load or verdict.winner.baseline:
        return None
    return (verdict.baseline_max_load or searched_max_load(study, study.spec.baseline)).held


def burst_of(study: Study, trial: Measurement) -> Measurement | None:
    """A burst that the trial's command survived, of at least the requests that the trial had in flight."""
    bursts = (check for check in study.checks if check.purpose == "burst" and check.command.key == trial.command.key)
    survived = [check for check in bursts if not check.failure and study.counts(check)]
    return next((check for check in survived if check.load >= in_flight(study, trial)), None)


def in_flight(study: Study, trial: Measurement) -> int:
    return int(study.traffic.in_flight(trial.load, trial.result.metrics.peak_in_flight))


def live_misled(decision: Decision) -> bool:
    return decision.live_gap is not None and not 1 / _LARGE_GAP < decision.live_gap < _LARGE_GAP


def _stored(study: Study, terms: Confirmation, decision: Decision) -> Verdict:
    assert decision.winner is not None
    winner = study.trials[decision.winner]
    figures = tuple(study.checks[number].result for number in decision.ours)
    headroom, max_load = _untested_headroom(study, winner), tested_max_load(study, winner.command)
    is_estimate, is_shown = max_load.is_estimate, needs_long_replay(study) and is_borne_out(study, winner)
    if terms.tests_headroom and study.traffic.is_recorded:
        in_rounds = all(each.metrics.kept_up for each in figures) and not study.seeks_capacity
        stands = is_shown or (in_rounds and winner.load < (max_load.missed or math.inf))
        headroom = max_load.held.load if max_load.held else winner.load if stands else None
        is_estimate = not ((max_load.held or is_shown) and replays_the_busiest(study))
    against = tuple(study.checks[number].result for number in decision.theirs)
    burst, held = burst_of(study, winner), searched_max_load(study, winner.command).held
    if study.seeks_capacity and held and not study.is_feasible(winner):
        # The rounds ran at another command's highest load, which is beyond this one's.
        winner, figures, against = held, (held.result,), ()
    return Verdict(
        answer="keep" if winner.baseline else "use",
        winner=winner,
        baseline=None if terms.baseline is None else study.trials[terms.baseline],
        metric=terms.metric,
        decision=decision,
        figures=figures,
        against=against,
        confirmation=terms,
        burst=burst,
        headroom=headroom,
        headroom_tested=terms.tests_headroom,
        headroom_is_estimate=is_estimate,
        lacks_long_replay=needs_long_replay(study) and not is_shown,
        max_load=max_load if max_load.tries else None,
        baseline_max_load=own
        if not winner.baseline and (own := tested_max_load(study, study.spec.baseline)).tries
        else None,
        at_max_load=study.seeks_capacity,
    )


def _so_far(study: Study) -> Verdict | None:
    if not (winner := best_of(study, [trial for trial in contenders(study) if not is_unchecked(study, trial)])):
        return None
    if study.work and study.work.window_s and not is_worth_rounds(study, winner):
        # So slight a lead will not even be tested.
        winner = baseline_point(study) or winner
    baseline = compared_with(study, winner)
    metric, factor = lead(study, winner, baseline or winner)
    return Verdict(
        answer="use" if not winner.baseline else "keep" if has_answer(study) else "no answer yet",
        winner=winner,
        baseline=baseline,
        metric=metric,
        decision=Decision(finding="search", winner=winner.number, gain=Gain(factor) if baseline else None),
        figures=(winner.result,),
        against=(baseline.result,) if baseline else (),
        headroom=_untested_headroom(study, winner),
        at_max_load=study.seeks_capacity,
    )


def _untested_headroom(study: Study, winner: Measurement) -> float | None:
    own = (trial for trial in study.by_command.get(winner.command.key, ()) if study.is_feasible(trial))
    speeds = (trial.load for trial in own if trial.result.metrics.kept_up)
    return max(speeds, default=None) if study.traffic.is_recorded else None
