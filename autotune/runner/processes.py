"""The processes of one launch, whether they are the watchdog's descendants or a container's."""

import contextlib
import socket
import time

import psutil

from autotune.engine.command import ServeCommand
from autotune.engine.container import top_process
from autotune.guard.guarded import Guarded

_ASK_EVERY_S = 1


class Processes:
    def __init__(self, guarded: Guarded, command: ServeCommand, name: str) -> None:
        self._guarded, self._command, self._name = guarded, command, name
        self._top: int | None = None
        self._asked = time.monotonic()

    def pids(self) -> list[int]:
        """For reading only: a container is ended by its name."""
        pids = self._guarded.pids()
        if self._command.container and not self._top and time.monotonic() > self._asked + _ASK_EVERY_S:
            self._top, self._asked = top_process(self._command.executable, self._name), time.monotonic()
        if self._top:
            with contextlib.suppress(psutil.Error):
                pids += [self._top, *(child.pid for child in psutil.Process(self._top).children(recursive=True))]
        return list(dict.fromkeys(pids))

    def own_port(self, port: int) -> bool:
        with socket.socket() as probe:
            # Looking through the processes is dear, and a launch may take many minutes to listen.
            if probe.connect_ex(("127.0.0.1", port)):
                return False
        pids, container = self.pids(), self._command.container
        # A container does not start unless its published port is free.
        if self._top and container and container.option("network") != "host":
            return True
        for pid in pids:
            try:
                sockets = psutil.Process(pid).net_connections("tcp")
            except psutil.AccessDenied:
                # Root's sockets are hidden from other users.
                if pid == self._top:
                    return True
            except psutil.Error:
                pass
            else:
                if any(each.status == "LISTEN" and each.laddr.port == port for each in sockets):
                    return True
        return False

    def cpu_s(self) -> float:
        total = 0.0
        for pid in self.pids():
            with contextlib.suppress(psutil.Error):
                total += sum(psutil.Process(pid).cpu_times()[:4])
        return total
