"""A running study in the terminal: a live status line for each launch, or plain lines where there is no terminal."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from autotune.cli.console import err, out, printable, say, warn
from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.narration.narrator import Narrator
from autotune.report.text.lines import axes_of, result_line
from autotune.report.text.marks import legend, remarks
from autotune.units import format_duration

STATE_STYLES = {
    "complete": "",
    "unsafe": "red",
    "failed": "red",
    "invalid": "dim",
    "stopped": "dim",
    "interrupted": "yellow",
}
_PLAIN_EVERY_S = 60


def print_rows(title: str, rows: Sequence[tuple[str, str]]) -> None:
    say(f"\n{title}", "bold")
    if out.is_terminal:
        grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        grid.add_column(style="cyan", no_wrap=True, min_width=9)
        grid.add_column(overflow="fold")
        for label, text in rows:
            grid.add_row(label, Text(printable(text)))
        with contextlib.suppress(OSError):
            out.print(grid)
    else:
        width = max(9, *(len(label) for label, _ in rows))
        for label, text in rows:
            say(f"  {label:<{width}}  {text}")
    say()


@dataclass
class _Line:
    text: str
    since: float
    spinner: Spinner = field(default_factory=lambda: Spinner("dots", style="cyan"))


class Progress(Narrator):
    def __init__(self) -> None:
        super().__init__()
        self._lines: dict[str, _Line] = {}
        self._explained = set[str]()
        self._began = self._said = time.monotonic()

    def __rich__(self) -> Group:
        return Group(*(line.spinner for _, line in sorted(self._lines.copy().items())))

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        live = Live(self, console=out, refresh_per_second=4, transient=True)
        if out.is_terminal:
            live.start()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # The terminal may be gone.
                live.stop()

    def plan(self, title: str, rows: Sequence[tuple[str, str]]) -> None:
        print_rows(title, rows)

    def note(self, text: str) -> None:
        say(text)

    def warn(self, text: str) -> None:
        # Only the console that draws the status line can print above it.
        warn(text, to=out if out.is_terminal and err.is_terminal else err)

    def activity(self, text: str, done: int = 0, total: int = 0, worker: str = "") -> None:
        now, before = time.monotonic(), self._lines.get(worker)
        if not text:
            self._lines.pop(worker, None)
            return
        new = before is None or text != before.text
        line = self._lines[worker] = _Line(text, now) if new or before is None else before
        status = (f"{worker}: " if worker else "") + (f"{text}, {done} of {total} requests" if total > 1 else text)
        if out.is_terminal:
            clocks = f"  {now - line.since:.0f} s, {format_duration(round(now - self._began) or 1)} in all"
            line.spinner.update(text=Text.assemble(printable(status), (clocks, "dim")))
        elif (new and text.startswith(("Launching", "Waiting", "Sampling"))) or now - self._said > _PLAIN_EVERY_S:
            self._said = now
            say(f"{status}..." if new else f"{status} ({now - line.since:.0f} s so far)...")

    def status(self, text: str) -> None:
        now = time.monotonic()
        if out.is_terminal:
            self._lines.setdefault("", _Line(text, now)).spinner.update(text=Text(text))
        elif now - self._said > _PLAIN_EVERY_S:
            self._said = now
            say(text)

    def result(self, study: Study, measurement: Measurement) -> None:
        self._said = time.monotonic()
        say(result_line(study, measurement), STATE_STYLES[measurement.state])
        axes = [] if measurement.failure else axes_of(study)
        for word, meaning in legend(study, remarks(study, measurement), axes).items():
            if word not in self._explained:
                self._explained.add(word)
                say(f"  {word}: {meaning}", "dim")
