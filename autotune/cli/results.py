"""A study's trials, front and verdict in the terminal."""

from collections import Counter
from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from autotune.cli.console import out, printable, say
from autotune.cli.progress import STATE_STYLES
from autotune.engine.rules import gpus_used
from autotune.report.summary import choices
from autotune.store.records import Trial
from autotune.study.record import Record
from autotune.study.rule import throughput
from autotune.study.words import drift_marks, explain, marks
from autotune.units import count, format_duration

_SHOWN_TRIALS = 200


def print_status(record: Record) -> None:
    states = Counter(trial.outcome.state for trial in record.trials)
    tally = ", ".join(f"{number} {state}" for state, number in states.most_common()) or "no trials"
    spent = f"{count(len(record.launches), 'launch')}, {format_duration(record.engine_s)} of engine time"
    say(f"Study {record.store.name}: {tally}; {spent}", "bold")


def print_trials(record: Record) -> None:
    shown = record.trials[-_SHOWN_TRIALS:]
    feasible = {trial.number for trial in record.field.feasible()}
    notes = {trial.number: ["over the limits"] for trial in record.field.measured() if trial.number not in feasible}
    _print_table(record, "Trials" if shown == record.trials else f"The last {len(shown)} trials", shown, notes)
    for trial in shown:
        if trial.outcome.reason:
            say(
                f"Trial {trial.number} is {trial.outcome.state}: {trial.outcome.reason}",
                STATE_STYLES[trial.outcome.state],
            )


def print_verdict(record: Record) -> None:
    notes: dict[int, list[str]] = {}
    verdict = record.verdict()
    for name, trial in (({"verdict": verdict.winner} if verdict else {}) | choices(record)).items():
        notes.setdefault(trial.number, []).append(name)
    _print_table(record, "Front: no other trial beats these on both counts", record.field.front(), notes)
    words = explain(record)
    say()
    say(words.headline, "bold green" if verdict else "bold red")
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


def _print_table(record: Record, title: str, trials: Sequence[Trial], notes: dict[int, list[str]]) -> None:
    if not trials:
        return
    flags = list(dict.fromkeys(name for trial in trials for name in trial.settings))
    per_gpu = any(gpus_used(trial.command) > 1 for trial in trials)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in (
        "trial",
        *(flag.removeprefix("max-num-") for flag in flags),
        record.spec.load_kind,
        "tokens/s",
        *["per GPU"] * per_gpu,
        str(record.spec.rule.latency),
    ):
        table.add_column(Text(printable(heading)), justify="right", overflow="fold")
    table.add_column("")
    for trial in trials:
        outcome = trial.outcome
        complete = outcome.state == "complete"
        remarks = ["baseline"] * trial.baseline + [outcome.state] * (not complete) + notes.get(trial.number, [])
        cells = [
            str(trial.number),
            *(str(trial.settings.get(flag, "default")) for flag in flags),
            f"{trial.load:g}",
            f"{throughput(outcome):,.1f}" if complete else "",
            *[f"{throughput(outcome) / gpus_used(trial.command):,.1f}" if complete else ""] * per_gpu,
            format_duration(record.field.latency(trial)) if complete else "",
            ", ".join(remarks + drift_marks(record, outcome) + marks(trial)),
        ]
        style = "bold" if "verdict" in remarks else STATE_STYLES[outcome.state]
        table.add_row(*(Text(printable(cell)) for cell in cells), style=style)
    say(f"\n{title}", "bold")
    if not out.is_terminal:
        out.width = max(out.width, 160)
    out.print(table)
