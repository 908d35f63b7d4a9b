"""How a running study tells its user what happens."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.study import Study
from autotune.engine.space import Space
from autotune.planner.planner import Planner
from autotune.store.store import Store


@dataclass(frozen=True)
class Opening:
    """What is known of a run before its first launch."""

    store: Store
    planner: Planner
    workers: Sequence[str]
    """Their names, if there are several."""
    presets: Space
    left_out: Sequence[str]


class Listener:
    """Says nothing. The report's `Narrator` overrides these."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def activity(self, text: str, done: int = 0, total: int = 0, worker: str = "") -> None:
        """Called many times a second, from any thread, while a worker waits. With no text, the worker is idle."""

    def status(self, text: str) -> None:
        """How far a job has come. Called about once a second."""

    def opened(self, study: Study, opening: Opening) -> None:
        pass

    def stored(self, before: Study, study: Study) -> None:
        pass

    def ended(self, study: Study) -> None:
        """The loop has found nothing more to do."""

    def closed(self, study: Study) -> None:
        """The run is over, for whatever reason."""
