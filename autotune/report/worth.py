"""What each change to the command was worth: by the rounds where they measured that, or else by single trials."""

from dataclasses import dataclass

from autotune.core.gain import Gain, paired_gain, ratio
from autotune.core.measurement import Measurement
from autotune.core.objective import Axis
from autotune.core.study import Study
from autotune.engine.command import Settings, to_number
from autotune.verdict.goals import goal_of
from autotune.verdict.judge import Verdict
from autotune.verdict.rounds import whole_rounds


@dataclass(frozen=True)
class Worth:
    """Of one change, on top of all the others."""

    gain: Gain | None
    axis: Axis
    """The latency that a gain in latency is of."""
    rounds: int
    """0 if it rests on single trials."""
    without: Measurement | None
    """The trial of the same command without it."""
    instead: Settings | None = None
    """Where there is none, the other value of the flag that the gain is over."""


def worths(study: Study, verdict: Verdict) -> dict[str, Worth]:
    return {name: _worth(study, verdict, name) for name in study.changes(verdict.winner.command)}


def worth_of_load(study: Study, verdict: Verdict) -> Worth:
    """Of the recommended load over the baseline's own, under the baseline's flags."""
    axis, baseline = study.spec.objective.latency, verdict.baseline
    if gain := verdict.decision.from_load:
        return Worth(gain, axis, len(verdict.figures), None)
    control = next((each for each in study.measured if each.baseline and each.load == verdict.winner.load), None)
    gain = Gain(ratio(control.result, baseline.result, verdict.metric, axis)) if control and baseline else None
    return Worth(gain, axis, 0, None)


def _worth(study: Study, verdict: Verdict, name: str) -> Worth:
    winner, terms, decision = verdict.winner, verdict.confirmation, verdict.decision
    others = {flag: value for flag, value in study.changes(winner.command).items() if flag != name}
    trials = study.by_command.get((study.command_for(others) if others else study.spec.baseline).key, ())
    alike = (each for each in trials if each.load == winner.load or (each.failure and each.failure.at_start))
    without = min(alike, key=lambda each: bool(each.failure), default=None)
    axis = (terms or study.spec).objective.latency
    if terms and not others and (gain := decision.from_flags or decision.gain):
        return Worth(gain, axis, len(verdict.figures), without)
    if not without:
        return _over_another_value(study, verdict, name)
    if without.failure:
        return Worth(None, axis, 0, without)
    ratios = [
        ratio(sides[winner.number].result, sides[without.number].result, verdict.metric, axis)
        for sides in (whole_rounds(study, terms) if terms else ())
        if without.number in sides and sides[winner.number].number in decision.ours
    ]
    if ratios:
        return Worth(paired_gain(ratios), axis, len(ratios), without)
    if verdict.at_max_load:
        axis = goal_of(study).axis(without)
    return Worth(Gain(ratio(winner.result, without.result, verdict.metric, axis)), axis, 0, without)


def _over_another_value(study: Study, verdict: Verdict, name: str) -> Worth:
    """That which is nearest to the baseline's. The command without the change may lie outside the space."""
    winner, axis, own = verdict.winner, study.spec.objective.latency, study.spec.baseline.number(name) or 0
    alike = (each for each in study.measured if each.load == winner.load)
    others = [each for each in alike if each.command.changes_from(winner.command).keys() == {name}]
    if not others:
        return Worth(None, axis, 0, None)
    other = min(others, key=lambda each: abs((to_number(each.command.setting(name)) or 0) - own))
    gain = Gain(ratio(winner.result, other.result, verdict.metric, axis))
    return Worth(gain, axis, 0, None, {name: other.command.setting(name)})
