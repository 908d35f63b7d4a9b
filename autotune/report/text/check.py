"""A check in plain words: its plan, its rounds, and whether the recommendation stands."""

from collections.abc import Sequence

from autotune.core.measurement import Attempt, Measurement
from autotune.core.outcome import Result
from autotune.core.recheck import Conclusion
from autotune.core.study import Study
from autotune.engine.command import describe_settings
from autotune.estimates.costs import Costs
from autotune.report.text.findings import finding_of
from autotune.report.text.lines import change, figures, metric_name, percent
from autotune.report.text.marks import marks, remarks
from autotune.report.text.quality import about_answers
from autotune.report.text.verdict import Words
from autotune.units import count, format_duration
from autotune.verdict.answers import drift_at
from autotune.verdict.recheck import engines_gain, failure_of, rounds_of, terms_of


def check_plan(study: Study) -> list[tuple[str, str]]:
    spec, terms = study.spec, terms_of(study)
    claim, flags = terms.claim, describe_settings(study.changes(terms.ours.command))
    was = f", where the study had {claim.engine_version}" * (claim.engine_version != spec.engine_version)
    gain = f"{metric_name(study, claim.metric)} {percent(claim.gain.ratio, claim.metric)}" if claim.gain else ""
    return [
        ("Study", claim.study),
        ("Claim", ", ".join(filter(None, [flags or "your command", str(study.load_of(terms.ours.load)), gain]))),
        ("Changed", " and ".join(terms.changed) or "nothing that autotune can see"),
        ("Engine", f"vLLM {spec.engine_version}{was}"),
        *([("Against", f"vLLM {terms.old_version}")] if terms.old else []),
        ("Workload", f"{spec.workload.path}: {count(spec.workload.requests, 'request')}"),
        ("Limits", ", ".join(map(str, spec.objective.slos)) or "none"),
        *(("Dead flag", flag.reason) for flag in terms.dead),
    ]


def time_ahead(study: Study) -> str:
    terms, costs = terms_of(study), Costs(None)
    sides = [side for side in (terms.theirs, terms.ours, terms.old) if side]
    round_s = sum(costs.job_s(study, side, launch=True) for side in sides)
    return f"A round takes about {format_duration(round_s)}. A clear result needs two, a slight gain more."


def round_line(study: Study, measurement: Measurement) -> str:
    failure, side = measurement.failure, _side_name(study, measurement)
    ending = failure and f"{failure.state}. {failure.reason}"
    if measurement.purpose == "burst":
        return f"Burst of {measurement.load} at once, {side}: {ending or 'survived'}"
    title = "Round 1" if measurement.purpose == "trial" else measurement.title
    notes = "".join(f" ({remark})" for remark in remarks(study, measurement) if "sustained" not in remark)
    outcome = ending or figures(study, [measurement.result]) + notes
    return f"{title}, {side}, {study.load_of(measurement.load)}: {outcome}"


def explain_check(study: Study) -> Words:
    terms = terms_of(study)
    if not (conclusion := terms.conclusion):
        return Words("The check is not finished. Run the same command to go on.")
    needs_edit = conclusion.is_favourable and not terms.stands
    details = [flag.reason for flag in terms.dead] + _sides(study) + _about_engines(study)
    if conclusion.borrows_noise:
        details.append("The interval assumes the noise of the study's own rounds.")
    if drift := drift_at(study, terms.ours.command, terms.ours.load):
        details += about_answers(study, drift)
    if study.launches:
        details.append(f"The check took {count(len(study.launches), 'launch')} and {format_duration(study.spent_s)}.")
    if needs_edit:
        details.append("This is the command that was measured:")
    elif not conclusion.is_favourable:
        details.append(_advice(study, conclusion))
    marked = dict.fromkeys(mark for check in study.checks if check.purpose != "burst" for mark in marks(check))
    caveats = [f"Some rounds are marked: {', '.join(marked)}."] * bool(marked)
    return Words(finding_of(study), details, terms.ours.command if needs_edit else None, caveats=caveats)


def results_of(study: Study, side: Attempt | None) -> list[Result]:
    return [each.result for each in rounds_of(study, side) if not each.failure] if side else []


def _sides(study: Study) -> list[str]:
    terms, lines = terms_of(study), []
    for side in filter(None, (terms.ours, terms.theirs, terms.old)):
        name = _side_name(study, side)
        name = name[0].upper() + name[1:]
        if (failed := failure_of(study, side)) and failed.failure:
            lines.append(f"{name} is {failed.state}: {failed.failure.reason}".replace("is failed", "failed", 1))
        elif results := results_of(study, side):
            lines.append(f"{name}, at {study.load_of(side.load)}: {_over_rounds(study, results)}.")
    if not terms.theirs and results_of(study, terms.ours) and "the workload" not in terms.changed:
        lines.append(f"The study measured {terms.claim.throughput:,.1f} tokens/s, at another time.")
    return lines


def _over_rounds(study: Study, results: Sequence[Result]) -> str:
    return f"{figures(study, results)}, in {count(len(results), 'round')}"


def _about_engines(study: Study) -> list[str]:
    terms = terms_of(study)
    if not (gain := engines_gain(study)):
        return []
    metric, versions = terms.claim.metric, f"vLLM {study.spec.engine_version} against {terms.old_version}"
    doubt = "" if gain.is_above(1) or (gain.high or 1) < 1 else ", which is no proven difference"
    return [f"{versions}, interleaved: {metric_name(study, metric)} {change(gain, metric)}{doubt}."]


def _advice(study: Study, conclusion: Conclusion) -> str:
    more = f"The same command with --rounds {2 * conclusion.rounds} looks closer. " * (conclusion.finding == "unproven")
    return (
        f"{more}Run `autotune study` again with this store: it starts from what {terms_of(study).claim.study} learnt."
    )


def _side_name(study: Study, attempt: Attempt) -> str:
    terms = terms_of(study)
    if terms.old and attempt.command == terms.old.command:
        return f"the recommendation on vLLM {terms.old_version}"
    if attempt.purpose == "answers":
        return "the baseline"
    is_same_command = bool(terms.theirs and terms.theirs.command == terms.ours.command)
    is_ours = attempt.command == terms.ours.command and not (is_same_command and attempt.load != terms.ours.load)
    return "the recommendation" if is_ours or attempt.purpose == "burst" else "the baseline"
