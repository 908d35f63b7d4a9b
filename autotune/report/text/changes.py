"""What each change to the command was worth, what quality it cost, and which parameters were not tried."""

from collections.abc import Sequence

from autotune.core.gain import ratio
from autotune.core.measurement import Measurement
from autotune.core.objective import Metric
from autotune.core.study import Study
from autotune.engine.command import Value, describe_settings, same
from autotune.engine.rules import lossy_changes
from autotune.engine.speculation import drafter_of
from autotune.estimates.drafting import drafting_of, measured_use
from autotune.estimates.priors import prior
from autotune.report.text.advice import command_on
from autotune.report.text.caveats import changes_speculation
from autotune.report.text.ending import state_of
from autotune.report.text.lines import briefly, change, metric_name, percent
from autotune.report.text.marks import over_limits
from autotune.report.worth import Worth, worths
from autotune.units import count
from autotune.verdict.answers import drift_at, is_unchecked
from autotune.verdict.exclusions import ruled_out
from autotune.verdict.finalist import best_of
from autotune.verdict.former import was_beaten
from autotune.verdict.front import choose, eligible
from autotune.verdict.goals import goal_of
from autotune.verdict.judge import Verdict
from autotune.verdict.standing import baseline_point, contenders

# A single trial that is this far ahead is worth a word.
_HELPS = 1.1
# What drafting one token adds to a step, as a share of a lone request's.
_DRAFT_COST = 0.05
# A prior under this is the reason why a flag got no launch.
_SLIGHT = 0.1


def about_worth(study: Study, verdict: Verdict) -> list[str]:
    if len(changes := study.changes(verdict.winner.command)) < 2:
        return []
    each = (
        f"{briefly({name: changes[name]})}: {worth_text(study, verdict, worth)}"
        for name, worth in worths(study, verdict).items()
    )
    return [f"What each change adds to the others: {'; '.join(each)}."]


def worth_text(study: Study, verdict: Verdict, worth: Worth) -> str:
    without, parts = worth.without, []
    if worth.gain:
        basis = f"in {count(worth.rounds, 'round')}" if worth.rounds else "by single trials"
        basis = f"over {briefly(worth.instead)}, {basis}" if worth.instead else basis
        basis += f" at {study.load_of(verdict.winner.load)}" * verdict.at_max_load
        parts.append(f"{metric_name(study, verdict.metric, worth.axis)} {change(worth.gain, verdict.metric)} {basis}")
    if without and without.failure:
        parts.append(f"without it, trial {without.number} is {without.state}")
    elif without and (missed := over_limits(study, without.result)):
        parts.append(f"without it, trial {without.number} {' and '.join(missed)}")
    is_alone = len(study.changes(verdict.winner.command)) < 2
    return ", and ".join(parts) or f"not measured {'without it at this load' if is_alone else 'apart from the others'}"


def best_of_each_kind(study: Study) -> tuple[Measurement | None, Measurement | None]:
    """The best lossless trial, and the best lossy one that passed the gate."""
    checked = [trial for trial in contenders(study) if not is_unchecked(study, trial)]
    lossy = [trial for trial in checked if lossy_changes(trial.command, study.spec.baseline)]
    numbers = {trial.number for trial in lossy}
    return best_of(study, [trial for trial in checked if trial.number not in numbers]), choose(study, lossy)


def about_loss(study: Study, winner: Measurement, metric: Metric) -> list[str]:
    (lossless, lossy), baseline, name = best_of_each_kind(study), baseline_point(study), metric_name(study, metric)
    lossy = winner if lossy_changes(winner.command, study.spec.baseline) else lossy
    if not (lossless and lossy and (drift := drift_at(study, lossy.command, lossy.load))):
        return []

    def lead(ours: Measurement, theirs: Measurement) -> str:
        return percent(ratio(ours.result, theirs.result, metric, study.spec.objective.latency), metric)

    flags = describe_settings(study.changes(lossless.command)) or "your own"
    gain = f", with {name} {lead(lossless, baseline)}" if baseline and not lossless.baseline else ""
    export = command_on(study, "export", "--trial", str(lossless.number))
    changed = describe_settings(lossy_changes(lossy.command, study.spec.baseline))
    return [
        f"The best lossless command is {flags}{gain}: `{export}`.",
        f"The best lossy one, trial {lossy.number} ({changed}), changes {name} by a further {lead(lossy, lossless)}, "
        f"for a drift of {drift.net:.1%}. These are single trials.",
    ]


def about_speculation(study: Study) -> list[str]:
    """It helps at one load and hurts at the next, so a verdict at one load does not tell all."""
    drafting = {own.name: trial for trial in study.counted if (own := drafter_of(trial.command))}
    lines = []
    for name, trial in drafting.items():
        if use := measured_use(study, trial.command):
            accepted = ", ".join(f"{share:.0%}" for share in use.acceptance)
            steps = f", in the {use.drafted_share:.0%} of steps that had any" if use.drafted_share < 0.9 else ""
            lines.append(f"Drafts of {name} were accepted {accepted} of the time, by position{steps}.")
    return lines + (
        _measured_reach(study)
        or [_predicted_reach(study, each) for each in drafting.values() if measured_use(study, each.command)]
    )


def _measured_reach(study: Study) -> list[str]:
    objective, baselines = study.spec.objective, {each.load: each.result for each in study.measured if each.baseline}
    metric = goal_of(study).metric
    best: dict[float, float] = {}
    for trial in study.measured:
        if trial.load in baselines and changes_speculation(study, trial.command):
            lead = ratio(trial.result, baselines[trial.load], metric, objective.latency)
            best[trial.load] = max(best.get(trial.load, 0), lead)
    helped = [load for load, lead in best.items() if lead > _HELPS]
    # Of loads that were searched, few were measured on both sides.
    if not helped or (max(helped) == max(best) and study.work and study.work.parameters):
        return []
    top = max(helped)
    return [
        f"Speculation helps up to {study.load_of(top)}{'' if top == max(best) else ', and not above it'}: there one "
        f"trial showed {metric_name(study, metric)} {percent(best[top], metric)}."
    ]


def _predicted_reach(study: Study, trial: Measurement) -> str:
    """The batch at which a step's further tokens cost as much as they yield."""
    assert study.work
    metric = goal_of(study).metric
    if (leads := _leads_of_drafting(study, metric)) and max(leads) <= 1:
        return "No trial with it beat the best one without it."
    pace, drafting = study.work.pace, drafting_of(study, trial.command)
    saved = (drafting.tokens - 1 - _DRAFT_COST * drafting.passes) * pace.step_s
    spent = (1 + drafting.drafts - drafting.tokens) * pace.token_s - (drafting.tokens - 1) * pace.sequence_s
    if saved <= 0:
        return "Predicted: at that rate it helps at no load."
    reach = f"up to about {saved / spent:,.0f} requests in a batch" if spent > 0 else "at every size of batch"
    return f"Predicted: at that rate it helps {reach}."


def _leads_of_drafting(study: Study, metric: Metric) -> list[float]:
    """Of each trial that drafts, over the best that does not."""
    plain = choose(study, [trial for trial in study.measured if not drafter_of(trial.command)])
    drafting = (trial for trial in eligible(study, study.measured) if drafter_of(trial.command))
    return [ratio(each.result, plain.result, metric, study.spec.objective.latency) for each in drafting if plain]


def parameters_left(study: Study, best: Measurement) -> list[str]:
    """Each parameter that has no trial, with the reason."""
    parameters = study.work.parameters if study.work else {}
    return [
        f"{name}: {_why_not_tried(study, best, name, values)}"
        for name, values in parameters.items()
        if not any(same(trial.command.setting(name), value) for trial in study.counted for value in values)
    ]


def _why_not_tried(study: Study, best: Measurement, name: str, values: Sequence[Value]) -> str:
    if (most := prior(study, best, name)).gain < _SLIGHT and most.because:
        return most.because
    if all(was_beaten(study, name, value) for value in values):
        return "it lost in an earlier study"
    commands = (study.command_for(study.changes(best.command) | {name: value}) for value in values)
    if all(reasons := [ruled_out(study, command, best.load) for command in commands]) and (reason := reasons[0]):
        return reason[0].lower() + reason[1:].removesuffix(".")
    return {
        "finished": "it promised too little for the time of a launch",
        "out of budget": "the budget ran out before the search chose it",
        "out of trials": "--trials ran out before the search chose it",
    }.get(state_of(study), "the search has not got to it")
