"""What a job tells its user while it runs."""

import re
from collections.abc import Callable

from autotune.batch.controller import Move
from autotune.batch.feeder import Reply
from autotune.batch.rows import Row
from autotune.batch.shift import Shift
from autotune.core.measurement import Measurement
from autotune.core.spec import Tally
from autotune.core.study import Study
from autotune.replay.refusals import redact, remedy_for
from autotune.report.text.lines import briefly
from autotune.study.listener import Listener
from autotune.units import format_duration, format_size

_STORED_EVERY_S = 5
_MOST_WARNINGS = 10


class Reporter:
    def __init__(self, listener: Listener, now: Callable[[], float], keep: Callable[[str], None]) -> None:
        """`keep` stores the activity, for `autotune show`."""
        self._listener, self._now, self._keep = listener, now, keep
        self._kept, self._kept_at = "", float("-inf")
        self._errors: set[str] = set()

    def doing(self, text: str) -> None:
        self._listener.activity(text)
        if text != self._kept:
            self._keep(text)
            self._kept, self._kept_at = text, float("-inf")

    def serving(self, tally: Tally, shift: Shift, in_flight: int, left_s: float | None, spare: int | None) -> None:
        parts = [
            f"{tally.succeeded + tally.failed:,} of {tally.rows:,} rows"
            + f" ({tally.failed:,} failed)" * bool(tally.failed),
            f"{shift.meter.recent_tokens_per_s():,.0f} tokens/s",
            "draining" if shift.is_draining else f"{in_flight} in flight",
            *([f"{format_duration(max(1, round(left_s)))} left"] if left_s else []),
            *([] if spare is None else [f"{format_size(max(0, spare))} to spare"]),
        ]
        self._listener.status(text := ", ".join(parts))
        if self._now() > self._kept_at + _STORED_EVERY_S:
            self._keep(text)
            self._kept, self._kept_at = text, self._now()

    def moving(self, study: Study, move: Move, left_s: float) -> None:
        flags = briefly(study.changes(move.to.command)) or "your command"
        what = f"{flags} at {study.load_of(move.to.load)}" if move.cost_s else str(study.load_of(move.to.load))
        cost = f" That costs about {format_duration(move.cost_s)} of the {format_duration(left_s)} left." * bool(
            move.cost_s
        )
        if isinstance(move.to, Measurement):
            self._listener.note(f"Going back to {what}, which was {move.lead - 1:.0%} faster.{cost}")
        else:
            hope = f", which may be up to {move.lead - 1:.0%} faster" if move.lead > 1.01 else ""
            self._listener.note(f"Trying {what}{hope}.{cost}")

    def refused(self, reply: Reply) -> None:
        """Once for each kind of error. The output has all of its words, which may quote the row."""
        said = redact(reply.error or "", reply.row.body, None)
        if (kind := re.sub(r"\d+", "0", said)) not in self._errors and len(self._errors) < _MOST_WARNINGS:
            self._errors.add(kind)
            remedy = remedy_for(reply.error or "") or "The job goes on."
            self._listener.warn(f"The row at line {reply.row.line} failed: {said.removesuffix('.')}. {remedy}")

    def isolated(self, row: Row) -> None:
        self._listener.warn(f"The row at line {row.line} kills the engine. It gets an error line, and the job goes on.")
