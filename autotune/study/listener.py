"""How a running study tells its user what happens."""

from collections.abc import Sequence

from autotune.store.records import Check, Trial
from autotune.study.record import Record


class Listener:
    """Says nothing. The command line overrides these."""

    def plan(self, title: str, rows: Sequence[tuple[str, str]]) -> None:
        pass

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def activity(self, text: str, done: int = 0, total: int = 0, seat: str = "") -> None:
        """Called many times a second, from any thread, while a seat waits. With no text, the seat is idle."""

    def result(self, record: Record, result: Trial | Check) -> None:
        pass
