"""The plan that a user sees: once before the first launch, and again when that has fixed the work."""

import math
from collections import Counter

from autotune.core.spec import Spec
from autotune.core.study import Study
from autotune.core.work import Work
from autotune.engine.live import SEQS, TOKENS
from autotune.engine.space import describe_space, size
from autotune.engine.speculation import SPECULATION, drafter_of
from autotune.estimates.batch import family, most_sequences
from autotune.guard.budget import Accountant
from autotune.planner.budget import TimeBudget
from autotune.planner.planner import Planner
from autotune.planner.site import is_live
from autotune.replay.calls import DEFAULT_MAX_TOKENS
from autotune.replay.models import describe_mix
from autotune.report.text.caveats import each_trial
from autotune.report.text.lines import briefly
from autotune.study.listener import Opening
from autotune.units import count, format_duration, format_size
from autotune.verdict.goals import goal_of

Rows = list[tuple[str, str]]
_LATER = "chosen after the first launch"


def outline(study: Study, opening: Opening) -> Rows:
    accountant, presets = opening.planner.site.accountant, opening.presets
    spec, workload = study.spec, study.spec.workload
    timing = f"over {format_duration(workload.span_s)}" if workload.span_s else "untimed"
    sessions = f" in {count(workload.sessions, 'session')}" if workload.sessions else ""
    rows = [
        ("Workload", f"{workload.path}: {count(workload.requests, 'request')}{sessions}, {workload.format}, {timing}"),
        *([("Models", describe_mix(workload.models, workload.requests))] if workload.models else []),
        ("Engine", f"vLLM {spec.engine_version} on {spec.hardware}"),
        ("Baseline", spec.baseline.shell()),
        ("Goal", goal_of(study).words.format(spec.objective.latency.words)),
        ("Limits", ", ".join(f"{slo} ({slo.axis.words})" for slo in spec.objective.slos) or "none"),
        ("Guard", guard(study, accountant)),
        ("Store", f"{opening.store.database}, seed {spec.seed}"),
    ]
    if spec.allow_lossy or spec.checkpoints or spec.quality_check:
        rows.append(
            ("Quality", f"answers may drift {spec.objective.max_drift:.1%} from the baseline's, beyond its own noise")
        )
    if workers := opening.workers:
        shared = accountant.machine.launches > 1
        share = f"; each has {format_size(accountant.machine.room(spec.floor))} of its host's memory" if shared else ""
        rows.append(("Workers", f"{count(len(workers), 'launch')} at once, on {' and '.join(workers)}{share}"))
    if study.work:
        return rows
    bound = spec.max_tokens or DEFAULT_MAX_TOKENS
    pilot = f"from the workload, else from a pilot of at most {bound:,} tokens an answer"
    budget = f", within a budget of {format_duration(spec.budget_s)}" if spec.budget_s else ""
    return [
        *rows,
        ("Search", "; ".join(describe_space(spec.space)) or f"{SEQS} and {TOKENS}, with ranges {_LATER}"),
        *([("Presets", "; ".join(describe_space(presets)))] if presets else []),
        *(("Left out", text) for text in opening.left_out),
        *(
            [("Parameters", _parameters_to_come(spec))]
            if spec.chooses_parameters or spec.checkpoints or spec.drafters
            else []
        ),
        *(("Left out", text) for text in _narrowed(spec)),
        ("Loads", _loads(study, spec.loads) or _LATER),
        *([("Today", f"the baseline at {study.load_of(spec.own_load)}")] if spec.own_load else []),
        ("Requests", f"{spec.requests:,} a trial" if spec.requests else _LATER),
        ("Answers", f"{spec.output_tokens:,} tokens" if spec.output_tokens else pilot),
        *(("Earlier", text) for text in _warm_start(study)),
        ("Time", f"estimated once the first launch is timed{budget}"),
    ]


def detail(study: Study, work: Work, planner: Planner) -> Rows:
    spec, budget, live = study.spec, planner.budget(study), is_live(study, planner.site)
    answers = max(slot.answers for slot in work.slots)
    each = "" if work.window_s or work.pass_s else " a trial"
    cache = f"; the KV cache holds {work.kv_tokens:,} tokens" if work.kv_tokens else ""
    more = (
        " (two for a large gain, more for a close call)"
        if spec.interim_analyses and budget.rounds == spec.rounds
        else ""
    )
    rounds = f"{count(budget.rounds, 'round')} against the baseline{more}, then a burst that tests memory"
    rounds += ", and long replays that find the highest load" * study.seeks_capacity
    if not spec.rounds:
        rounds = "skipped by --confirm 0, so the verdict will be unconfirmed"
    elif not budget.rounds:
        needed_s = budget.confirmation_s(spec.rounds)
        rounds = (
            f"{count(spec.rounds, 'round')} would take about {format_duration(needed_s)}, which the "
            "budget cannot hold beside the search, so the verdict will be unconfirmed; "
            f"{enough_budget(budget)} would do"
        )
    return [
        ("Search", f"{'; '.join(describe_space(work.space))} ({size(work.space):,} settings)"),
        *(("Parameter", text) for text in _parameters(study, work)),
        *(("Left out", text) for text in work.left_out),
        ("Loads", _ladder(study, work) if work.ladder or study.seeks_capacity else _loads(study, work.loads)),
        *([("Trial", f"{each_trial(work).lower()}; end-to-end times are projected")] if work.window_s else []),
        *([("Trial", each_trial(work))] if work.pass_s else []),
        ("Requests", f"{len(work.slots):,}{each}, with prompts of {work.means.prompt:,.0f} tokens on average{cache}"),
        *_sent_to(study, work),
        ("Answers", work.lengths + (f"; up to {answers} of them a request" if answers > 1 else "")),
        (
            "Launches",
            "batch limits are lowered in the running engine, with no restart" if live else "one for each setting",
        ),
        ("Confirm", rounds),
        *_gain(study, budget),
        *_payback(study, work, budget),
        ("Time", f"{time_left(budget)}; a launch takes {format_duration(budget.costs.launch_s(study))}"),
    ]


def _narrowed(spec: Spec) -> list[str]:
    """What an option takes from a default study."""
    parameters = "speculation, kernels and the other parameters of a default study"
    lines = {
        f"every other flag, with {parameters}, because of --tune": spec.space and not spec.presets,
        f"{parameters}, because of --preset": spec.presets,
        "every other load, because loads are listed": spec.loads and spec.objective.goal != "capacity",
        "windows, because of --requests: each trial waits for all of its answers": spec.requests,
    }
    return [text for text, applies in lines.items() if applies]


def _gain(study: Study, budget: TimeBudget) -> Rows:
    """The belief knows batch limits, loads and drafting. What other flags gain is seen only in their trials."""
    if study.seeks_capacity or study.confirmations or not budget.is_ranked:
        return []
    if not (predicted := budget.predicted):
        unknown = any(family(each.command) != family(study.spec.baseline) for each in budget.trials_ahead)
        return [("Gain", "none is predicted" + ", unless a parameter pays" * unknown + "; the study will test that")]
    finalist, factor = predicted
    what = f"{briefly(study.changes(finalist.command)) or 'your command'} at {study.load_of(finalist.load)}"
    size = f"{factor - 1:.0%} more" if factor < 2 else f"{factor:.0f} times the"
    is_speed = (
        study.spec.objective.goal == "throughput" and not study.spec.objective.slos and not study.traffic.has_arrivals
    )
    return [("Gain", f"predicted: {f'about {size} throughput' if is_speed else 'a better result'}, from {what}")]


def _payback(study: Study, work: Work, budget: TimeBudget) -> Rows:
    """For a batch job whose file has its texts, if the predicted gain cannot make up for the study's own time."""
    facts, tuning_s = study.spec.workload, study.spent_s + budget.remaining_s()
    if not study.is_batch_job or facts.synthetic or facts.sessions or study.confirmations or study.spec.objective.slos:
        return []
    batch = min(study.own_load or work.loads[-1], most_sequences(study, study.spec.baseline))
    job_s, (_, factor) = facts.requests * work.pace.request_s(work.means, batch), budget.predicted or (None, 1)
    if job_s * (1 - 1 / factor) >= tuning_s:
        return []
    return [
        (
            "Payback",
            f"not on this file, which takes about {format_duration(job_s)} as it is; if its answers are what you want, "
            "`autotune run` makes them and tunes on the way",
        )
    ]


def _sent_to(study: Study, work: Work) -> Rows:
    sent = Counter(slot.model or study.spec.baseline.served_name for slot in work.slots)
    return [("Sent to", describe_mix(sent))] if study.spec.workload.models else []


def _warm_start(study: Study) -> list[str]:
    warm_start, lines = study.spec.warm_start, []
    if (winner := warm_start.winner) and winner.settings:
        lines.append(f"{briefly(winner.settings)} won in the study {winner.study}, so it goes first where it may")
    if winner and winner.is_answer:
        lines.append(f"if the verdict of {winner.study} holds, the search ends early; --no-hints makes a whole one")
    for name in dict.fromkeys(each.study for each in warm_start.unsafe):
        lines.append(f"what was unsafe in the study {name} is left out; --retry tries it")
    return lines + ["an earlier study's timing of steps, if the engine has the same pace"] * bool(warm_start.probed)


def guard(study: Study, accountant: Accountant) -> str:
    spec, machine = study.spec, accountant.machine
    text = f"stops a trial below {format_size(spec.floor)} of available memory (now {format_size(machine.available)})"
    text += f", or after {format_duration(spec.stall_timeout)} without progress"
    return text + ("; the engine's memory is host RAM" if spec.unified else "")


def _loads(study: Study, loads: tuple[float, ...]) -> str:
    return ", ".join([*(f"{load:g}" for load in loads[:-1]), *(str(study.load_of(top)) for top in loads[-1:])])


def _parameters_to_come(spec: Spec) -> str:
    own = ["speculation, kernels, the layout, and what the command gets wrong, where they could gain"]
    named = (
        f"the {kind} {name}"
        for kind, names in (("checkpoint", spec.checkpoints), ("drafter", spec.drafters))
        for name in names
    )
    return "; ".join([*own * spec.chooses_parameters, *named])


def _parameters(study: Study, work: Work) -> list[str]:
    depths = dict[str, list[str]]()
    for config in work.parameters.get(SPECULATION, ()):
        if drafter := drafter_of(study.command_for({SPECULATION: config})):
            depths.setdefault(drafter.name, []).append("by the load" if drafter.tapers_from else str(drafter.depth))
    others = {name: values for name, values in work.parameters.items() if name != SPECULATION}
    return [
        *(f"drafting with {name}, at depth {', '.join(each)}" for name, each in depths.items()),
        *describe_space(others),
    ]


def _ladder(study: Study, work: Work) -> str:
    if study.seeks_capacity:
        return f"from {study.load_of(work.first_load or work.loads[0])}, up or down to the highest within the limits"
    if study.traffic.is_recorded:
        return "the recorded speed, then doublings of it while the best settings keep up"
    return f"searched from {work.loads[0]:g} to {study.load_of(work.loads[-1])}"


def enough_budget(budget: TimeBudget) -> str:
    minutes = math.ceil(budget.enough_s() / 60)
    return f"--budget {minutes}m" if minutes < 180 else f"--budget {math.ceil(minutes / 60)}h"


def time_left(budget: TimeBudget) -> str:
    limit_s, seconds = budget.study.spec.budget_s, budget.remaining_s()
    if not seconds:
        return "nothing is left to measure"
    limit = f"within a budget of {format_duration(limit_s)}" if limit_s else "with no --budget"
    more = "" if budget.search().space.is_small else ", and more while settings still gain"
    sooner_s = budget.remaining_s(rounds=2) if budget.study.spec.interim_analyses else seconds
    sooner = f" ({format_duration(sooner_s)} if the gain is large)" if sooner_s < 0.8 * seconds else ""
    return f"about {format_duration(seconds)}{sooner}{more}, {limit}"
