"""What `study`, `confirm` and `run` share: a run in the terminal or in the background, and its verdict."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from typer import Exit

from autotune.cli.background import Detached, interrupt_on_signals, raise_if_interrupted
from autotune.cli.console import say

if TYPE_CHECKING:
    from autotune.cli.progress import Progress
    from autotune.study.run import Run


def run_to_verdict(given: dict[str, Any], detach: bool, *, is_stored: bool = False) -> None:
    """`given` are the fields of `Options`. With `is_stored`, the study itself has the rest."""
    detached = Detached() if detach else None
    interrupt_on_signals()

    from autotune.cli.progress import Progress
    from autotune.cli.results import print_status, print_verdict
    from autotune.report.text.advice import command_on
    from autotune.study.intake import take_in_study
    from autotune.study.options import Options
    from autotune.study.revisit import take_in_confirmation
    from autotune.study.run import open_run
    from autotune.verdict.judge import judge

    progress = Progress()
    with (
        open_run(Options(**given), progress, take_in_confirmation if is_stored else take_in_study) as run,
        in_progress(run, progress, detached, "trials"),
    ):
        ended = run.go()
    say()
    print_status(ended)
    print_verdict(ended)
    if not judge(ended):
        raise Exit(1)
    export = command_on(ended, "export") if given.get("db") or given.get("name") else "autotune export"
    say(f"\nNext: `{export}` prints the command; `autotune report` and `autotune dashboard` show why.", "dim")


@contextlib.contextmanager
def in_progress(run: "Run", progress: "Progress", detached: Detached | None, kept: str) -> Iterator[None]:
    """`kept` names what an interruption does not lose."""
    if detached:
        with run.store.database.explained():
            detached.leave(run.store.file("run.log"))
    try:
        with progress.live():
            yield
        raise_if_interrupted()
    except KeyboardInterrupt:
        say(f"\nInterrupted. Finished {kept} are kept; run the same command to resume.", "yellow")
        raise
