"""A study's trials, front and verdict in the terminal."""

from collections import Counter
from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from autotune.cli.console import out, printable, say
from autotune.cli.progress import STATE_STYLES
from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.rules import gpus_used
from autotune.report.summary import choices
from autotune.report.text.lines import axis_name, drift_marks, marks
from autotune.report.text.verdict import explain
from autotune.units import count, format_duration
from autotune.verdict.front import front
from autotune.verdict.judge import judge

_SHOWN_TRIALS = 200


def print_status(study: Study) -> None:
    states = Counter(trial.state for trial in study.trials)
    tally = ", ".join(f"{number} {state}" for state, number in states.most_common()) or "no trials"
    spent = f"{count(len(study.launches), 'launch')}, {format_duration(study.engine_s)} of engine time"
    say(f"Study {study.name}: {tally}; {spent}", "bold")


def print_trials(study: Study) -> None:
    shown = study.trials[-_SHOWN_TRIALS:]
    notes = {trial.number: ["over the limits"] for trial in study.measured if not study.is_feasible(trial)}
    _print_table(study, "Trials" if len(shown) == len(study.trials) else f"The last {len(shown)} trials", shown, notes)
    for trial in shown:
        if trial.failure:
            say(
                f"Trial {trial.number} is {trial.state}: {trial.failure.reason}",
                STATE_STYLES[trial.state],
            )


def print_verdict(study: Study) -> None:
    notes: dict[int, list[str]] = {}
    verdict = judge(study)
    for name, trial in (({"verdict": verdict.winner} if verdict else {}) | choices(study)).items():
        notes.setdefault(trial.number, []).append(name)
    _print_table(study, "Front: no other trial beats these on both counts", front(study), notes)
    words = explain(study)
    say()
    say(
        words.headline,
        "bold red" if not verdict else "bold yellow" if verdict.answer == "no answer yet" else "bold green",
    )
    for line in words.details:
        say(line)
    if words.command:
        say()
        say(words.command.shell(wrap=True), "cyan")
        say()
    for line in words.client:
        say(line)
    for caveat in words.caveats:
        say(f"Note: {caveat}", "yellow")


def _print_table(study: Study, title: str, trials: Sequence[Measurement], notes: dict[int, list[str]]) -> None:
    if not trials:
        return
    flags = list(dict.fromkeys(name for trial in trials for name in trial.settings))
    per_gpu = any(gpus_used(trial.command) > 1 for trial in trials)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in (
        "trial",
        *(flag.removeprefix("max-num-") for flag in flags),
        study.spec.load_kind,
        "tokens/s",
        *["per GPU"] * per_gpu,
        axis_name(study),
    ):
        table.add_column(Text(printable(heading)), justify="right", overflow="fold")
    table.add_column("")
    for trial in trials:
        complete = not trial.failure
        remarks = ["baseline"] * trial.baseline + [trial.state] * (not complete) + notes.get(trial.number, [])
        cells = [
            str(trial.number),
            *(str(trial.settings.get(flag, _own(study, flag))) for flag in flags),
            f"{trial.load:g}",
            f"{trial.result.throughput:,.1f}" if complete else "",
            *[f"{trial.result.throughput / gpus_used(trial.command):,.1f}" if complete else ""] * per_gpu,
            format_duration(study.latency(trial.result)) if complete else "",
            ", ".join(remarks + drift_marks(study, trial) + marks(trial)),
        ]
        style = "bold" if "verdict" in remarks else STATE_STYLES[trial.state]
        table.add_row(*(Text(printable(cell)) for cell in cells), style=style)
    say(f"\n{title}", "bold")
    if not out.is_terminal:
        out.width = max(out.width, 160)
    out.print(table)


def _own(study: Study, flag: str) -> object:
    """What a trial that does not change the flag runs with."""
    value = study.spec.baseline.get(flag)
    return "default" if value is None else value
