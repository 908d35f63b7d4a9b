"""The verdict: the stored decision that stands, or else the best trial so far."""

from dataclasses import dataclass
from typing import Literal

from autotune.core.confirmation import Confirmation, Decision
from autotune.core.gain import Gain
from autotune.core.measurement import Measurement
from autotune.core.objective import Metric
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.verdict.decision import holds_throughput
from autotune.verdict.finalist import best_of, is_worth_rounds
from autotune.verdict.front import lead
from autotune.verdict.headroom import highest_hope, tried_speeds
from autotune.verdict.standing import baseline_point, contenders, has_answer, standing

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

    @property
    def claimed(self) -> bool:
        return self.decision.finding == "gain"

    @property
    def confirmed(self) -> bool:
        return bool(self.burst) and self.decision.finding != "one round" and holds_throughput(self.decision)


def judge(study: Study) -> Verdict | None:
    """None if no trial can be recommended."""
    stored = [_stored(study, *each) for each in standing(study)] if has_answer(study) else []
    return ([each for each in stored if each.burst] or stored)[-1] if stored else _so_far(study)


def burst_of(study: Study, trial: Measurement) -> Measurement | None:
    """A burst that the trial's command survived, of at least the requests that the trial had in flight."""
    bursts = (check for check in study.checks if check.purpose == "burst" and check.command.key == trial.command.key)
    survived = [check for check in bursts if not check.failure and study.counts(check)]
    # Format 1 confirmed with smaller bursts, and its verdicts stand.
    least = 0 if study.spec.estimator == "format 1" else in_flight(study, trial)
    return next((check for check in survived if check.load >= least), None)


def in_flight(study: Study, trial: Measurement) -> int:
    return int(trial.load) if study.spec.load_kind == "concurrency" else trial.result.metrics.peak_in_flight


def live_misled(decision: Decision) -> bool:
    return decision.live_gap is not None and not 1 / _LARGE_GAP < decision.live_gap < _LARGE_GAP


def _stored(study: Study, terms: Confirmation, decision: Decision) -> Verdict:
    assert decision.winner is not None
    winner = study.trials[decision.winner]
    figures = tuple(study.checks[number].result for number in decision.ours)
    headroom = _untested_headroom(study, winner)
    if terms.tests_headroom:
        speed, borne_out = highest_hope(study, winner) or (None, False)
        headroom = speed if borne_out else winner.load if all(each.metrics.kept_up for each in figures) else None
    return Verdict(
        answer="keep" if winner.baseline else "use",
        winner=winner,
        baseline=None if terms.baseline is None else study.trials[terms.baseline],
        metric=terms.metric,
        decision=decision,
        figures=figures,
        against=tuple(study.checks[number].result for number in decision.theirs),
        confirmation=terms,
        burst=burst_of(study, winner),
        headroom=headroom,
        headroom_tested=terms.tests_headroom,
    )


def _so_far(study: Study) -> Verdict | None:
    if not (winner := best_of(study, contenders(study))):
        return None
    if study.work and study.work.window_s and not is_worth_rounds(study, winner):
        # So slight a lead will not even be tested.
        winner = baseline_point(study) or winner
    baseline = None if winner.baseline else baseline_point(study)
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
    )


def _untested_headroom(study: Study, winner: Measurement) -> float | None:
    speeds = (trial.load for trial in tried_speeds(study, winner) if trial.result.metrics.kept_up)
    return next(speeds, None) if study.spec.load_kind == "speed" else None
