"""Whether a stored recommendation still stands, after as few rounds as can tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import Literal

from autotune.core.gain import Gain, paired_gain, ratio
from autotune.core.measurement import Attempt, Measurement
from autotune.core.objective import NEAR_BEST, Metric
from autotune.core.recheck import Recheck
from autotune.core.study import Study
from autotune.replay.metrics import queue_grew
from autotune.verdict.replication import repeats, with_known_noise

Finding = Literal[
    # It stands.
    "gain",
    "baseline unfit",
    "runs",  # There is nothing to compare it with.
    # It does not.
    "no gain",
    "unproven",
    "misses",
    "fails",
    "dead flags",
]
Pair = tuple[Measurement, Measurement]

# Each round is another look, so each takes less than a confirmation's risk.
_RISK = 0.01
_WORTHWHILE, _CLOSE_CALL, _FAR_OVER = 1.02, 1.05, 1.5


@dataclass(frozen=True)
class Conclusion:
    finding: Finding
    rounds: int = 0
    gain: Gain | None = None
    borrows_noise: bool = False
    """Whether the gain's interval comes from the noise of the study's rounds."""

    @property
    def is_favourable(self) -> bool:
        return self.finding in ("gain", "baseline unfit", "runs")


def conclude(study: Study) -> Conclusion | None:
    """None while it needs more."""
    terms = terms_of(study)
    if terms.is_moot:
        return Conclusion("dead flags")
    if failure_of(study, terms.ours):
        return Conclusion("fails")
    ours = rounds_of(study, terms.ours)
    if (is_fit := _is_fit(study, ours)) is None:
        return None
    if not is_fit:
        return Conclusion("misses", len(ours))
    if owes_burst(study):
        return None
    if not terms.theirs:
        return Conclusion("runs", len(ours))
    if failure_of(study, terms.theirs):
        return Conclusion("baseline unfit", len(ours))
    pairs = pairs_of(study, terms.ours, terms.theirs)
    looks = (_look(study, terms, pairs[:made]) for made in range(1, len(pairs) + 1))
    return next(filter(None, looks), None)


def stands(study: Study, conclusion: Conclusion) -> bool:
    """A command with a dead flag must be changed, even if the rest of it still gains."""
    return conclusion.is_favourable and not any(flag.is_refused for flag in terms_of(study).dead)


def engines_gain(study: Study) -> Gain | None:
    """Of the new engine over the old. None while it needs more rounds, or if it can have none."""
    terms = terms_of(study)
    pairs = pairs_of(study, terms.ours, terms.old) if terms.old else []
    if len(pairs) < 2 or len(ratios := _ratios(study, pairs, terms.claim.metric)) < 2:
        return None
    gain = paired_gain(ratios)
    is_clear = gain.is_above(1) or (gain.high or math.inf) < 1
    return gain if is_clear or len(pairs) >= study.spec.rounds else None


def terms_of(study: Study) -> Recheck:
    assert study.spec.recheck
    return study.spec.recheck


def rounds_of(study: Study, side: Attempt) -> list[Measurement]:
    """Whole commands are compared, since two engines can be given the same flags."""
    own = (each for each in study.checks if (each.command, each.load) == (side.command, side.load))
    return [each for each in own if each.purpose != "burst" and each.state in ("complete", "stopped")]


def pairs_of(study: Study, ours: Attempt, theirs: Attempt) -> list[Pair]:
    others = {(each.round, each.run): each for each in rounds_of(study, theirs)}
    return [(each, others[key]) for each in rounds_of(study, ours) if (key := (each.round, each.run)) in others]


def failure_of(study: Study, side: Attempt) -> Measurement | None:
    own = (each for each in study.mishaps if each.command == side.command)
    return next((each for each in own if each.load <= side.load or each.purpose == "burst" or _at_start(each)), None)


def owes_burst(study: Study) -> bool:
    has_survived = any(check.purpose == "burst" and not check.failure for check in study.checks)
    return bool(terms_of(study).burst) and not has_survived


def misses(study: Study, measurement: Measurement) -> bool:
    """A long replay is stopped once it cannot meet the limits."""
    if measurement.failure:
        return True
    result = measurement.result
    has_backlog = result.metrics.kept_up is False or (not result.window and queue_grew(result.timings))
    return result.excess(study.spec.objective) > 0 or (study.seeks_capacity and study.has_arrivals and has_backlog)


def _at_start(mishap: Measurement) -> bool:
    return bool(mishap.failure and mishap.failure.at_start)


def _is_fit(study: Study, rounds: Sequence[Measurement]) -> bool | None:
    """One round over a limit may be chance, so then most of them decide. Answers that drift are no chance."""
    drifts = (each.observed.drift for each in rounds if each.observed)
    if any(drift and drift.net > study.spec.objective.max_drift for drift in drifts):
        return False
    missed = sum(misses(study, each) for each in rounds)
    return True if 2 * missed < len(rounds) else False if missed > 1 and 2 * missed > len(rounds) else None


def _look(study: Study, terms: Recheck, pairs: Sequence[Pair]) -> Conclusion | None:
    made, claim, most = len(pairs), terms.claim, study.spec.rounds
    ratios = _ratios(study, pairs, claim.metric)
    if _is_baseline_unfit(study, pairs):
        return Conclusion("baseline unfit", made, Gain(geometric_mean(ratios)) if ratios else None)
    if not ratios:
        return Conclusion("unproven", made) if made >= most else None
    gain = paired_gain(ratios)
    keeps_throughput = (
        not claim.keeps_throughput or geometric_mean(_ratios(study, pairs, "throughput")) >= 1 - NEAR_BEST
    )
    if keeps_throughput and paired_gain(ratios, _RISK).is_above(1) and gain.ratio > _WORTHWHILE:
        return Conclusion("gain", made, gain)
    if keeps_throughput and claim.gain and repeats(claim.gain, ratios):
        return Conclusion("gain", made, with_known_noise(claim.gain, gain, len(ratios)), borrows_noise=True)
    if len(ratios) > 1 and (max(ratios) < _WORTHWHILE or (gain.high or math.inf) < 1 + NEAR_BEST):
        return Conclusion("no gain", made, gain)
    is_close_call = study.spec.second_look and keeps_throughput and median(ratios) > _CLOSE_CALL
    return Conclusion("unproven", made, gain) if made >= most * (2 if is_close_call else 1) else None


def _is_baseline_unfit(study: Study, pairs: Sequence[Pair]) -> bool:
    theirs = [each for _, each in pairs]
    if not all(misses(study, each) for each in theirs):
        return False
    return len(theirs) > 1 or bool(theirs[0].failure) or theirs[0].result.strain(study.spec.objective) > _FAR_OVER


def _ratios(study: Study, pairs: Sequence[Pair], metric: Metric) -> list[float]:
    whole = ((ours, theirs) for ours, theirs in pairs if not (ours.failure or theirs.failure))
    return [ratio(ours.result, theirs.result, metric, study.spec.objective.latency) for ours, theirs in whole]
