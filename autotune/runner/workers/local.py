"""A place for one launch at a time. This one is autotune's own process; `remote` has the others."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from autotune.guard.guarded import boot_id
from autotune.runner.launch import Launch, Order, Status, Tick

P = ParamSpec("P")
T = TypeVar("T")


class Worker:
    """Tasks and their arguments may be pickled, so a task is a function of a module or of a class."""

    def __init__(self, name: str = "", devices: str | None = None) -> None:
        self.name = name
        self.devices = devices
        """Its GPUs, where the command's own do not apply."""
        self.host, self.boot_id = socket.gethostname(), boot_id()
        self.alive = True
        self._launch: Launch | None = None

    def run(self, task: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs a task on the worker's machine."""
        return task(*args, **kwargs)

    def open(self, order: Order, log: Path, tick: Tick) -> None:
        self._launch = Launch(order, log, tick).__enter__()

    def call(self, task: Callable[Concatenate[Launch, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs a task on the open launch."""
        assert self._launch
        return task(self._launch, *args, **kwargs)

    @property
    def status(self) -> Status:
        """Of the latest launch."""
        assert self._launch
        return self._launch.status()

    def stop(self, hurry: bool) -> None:
        """Ends the open launch. Stopping it again does nothing."""
        if self._launch:
            self._launch.stop(hurry)

    def release(self) -> None:
        self.stop(hurry=True)
