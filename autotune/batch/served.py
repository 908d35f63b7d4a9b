"""A server that somebody else runs, in the place of a launch. autotune neither starts, guards nor ends it."""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from autotune.core.outcome import Failure
from autotune.engine.command import ServeCommand
from autotune.engine.endpoint import Endpoint
from autotune.engine.installation import Installation
from autotune.engine.secrets import Secrets
from autotune.errors import AutotuneError
from autotune.guard.machine import Machine
from autotune.runner.aborted import Aborted
from autotune.runner.launch import Order, Status, Tick
from autotune.runner.survey import Survey
from autotune.runner.workers.local import Worker
from autotune.study.listener import Listener
from autotune.study.options import Options
from autotune.study.placement import Placement
from autotune.units import format_duration

# A server that restarts gets this many stall timeouts to come back.
_PATIENCE = 5


def checkpoint_of(endpoint: Endpoint) -> str:
    """What its model was loaded from, which outlasts a change of the served name."""
    return next(
        (str(card.get("root") or card["id"]) for card in endpoint.models() if card.get("id") == endpoint.model),
        endpoint.model,
    )


@dataclass(frozen=True)
class _Elsewhere(Machine):
    @property
    def hardware(self) -> str:
        return f"the server at {self.processor}"

    def floor(self, wanted: str | None) -> int:
        return 0


class ServedPlacement(Placement):
    remote = True

    def __init__(self, options: Options, listener: Listener, endpoint: Endpoint) -> None:
        super().__init__(options, listener)
        self._endpoint = endpoint

    def take(self, command: ServeCommand, secrets: Secrets, gpus_each: int) -> None:
        version = "of unknown version"
        with contextlib.suppress(ValueError, LookupError, TypeError):
            version = str(json.loads(self._endpoint.fetch("/version")[1])["version"])
        machine = _Elsewhere(0, 0, False, urlsplit(self._endpoint.url).netloc, 1)
        self.found = Survey(
            command, Installation(command.executable, version, {}, packaged=False), machine, None, (), ()
        )
        self.workers = [_Served(self._endpoint)]

    def machine(self) -> Machine:
        return self.found.machine


class _Served(Worker):
    """It is its own launch, with those methods of `Launch` that a job calls."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        # If this machine reboots, that says nothing of the server's load.
        self.endpoint, self.host, self.boot_id = endpoint, urlsplit(endpoint.url).netloc, ""
        self._patience_s = 0.0

    def run(self, task: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The one task that needs no launch looks at the memory and the GPUs."""
        return 0, ()

    def open(self, order: Order, log: Path, tick: Tick) -> None:
        self._patience_s = _PATIENCE * order.stall_timeout

    def call(self, task: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        own = getattr(self, task.__name__, None)
        return own(*args, **kwargs) if own else task(self, *args, **kwargs)

    @property
    def status(self) -> Status:
        return Status(start_s=0, alive=True)

    def context(self) -> int | None:
        return self.endpoint.context()

    def wait_until_ready(self, during: str | None = None) -> None:
        deadline = time.monotonic() + self._patience_s
        while not self._is_healthy():
            if time.monotonic() > deadline:
                raise AutotuneError(
                    f"{self.endpoint.url} has not answered for {format_duration(self._patience_s)}.",
                    "Start the server, and run the same command to resume.",
                )
            time.sleep(0.5)

    def require_life(self) -> None:
        pass

    def require_health(self) -> None:
        if not self._is_healthy():
            raise Aborted(Failure("failed", "crash", "The server stopped answering."))

    def _is_healthy(self) -> bool:
        """A gateway may not pass the question on, and then says that it knows no such path."""
        return 0 < self.endpoint.fetch("/health")[0] < 500
