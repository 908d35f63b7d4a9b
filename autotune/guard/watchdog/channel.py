"""The socket between the watchdog and its owner.

The owner sends one line of JSON, the launch, and after the answer only single bytes: a signal for the top
process, or KILL_ALL. The watchdog sends lines of JSON, each a list that starts with its kind:

    ["started"]
    ["refused", errno]          the command could not be executed
    ["memory", time, lowest]    the lowest available bytes since the last of these
    ["segments", ...]           the name and inode of each of the tree's files in /dev/shm
    ["ending", cause, reason]   the tree has been sent SIGKILL, or was never started
    ["ended", status]           it is gone, and so are its files
"""

import json
import select
import socket
from contextlib import suppress
from typing import Any

KILL_ALL = 0
# Points are this many seconds apart.
REPORT_INTERVAL = 0.25


class Channel:
    """The watchdog's end. An owner who does not read, being suspended say, never holds it up."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self._unsent = b""

    def receive_launch(self) -> dict[str, Any] | None:
        """None if the owner died before it had sent all of it."""
        with suppress(OSError), self._socket.makefile("rb") as lines:
            if (line := lines.readline()).endswith(b"\n"):
                return dict(json.loads(line))
        return None

    def receive_orders(self, timeout: float) -> bytes:
        """Waits up to `timeout` seconds for orders. An owner who has gone has ordered KILL_ALL."""
        if not self._poll.poll(max(0.0, timeout) * 1000):
            return b""
        try:
            return self._socket.recv(256, socket.MSG_DONTWAIT) or bytes([KILL_ALL])
        except OSError:
            return bytes([KILL_ALL])

    def send(self, *message: object) -> None:
        self._unsent += json.dumps(message).encode() + b"\n"
        self.flush()

    def flush(self) -> bool:
        """Sends what fits. True if nothing is left waiting."""
        if self._unsent:
            with suppress(OSError):
                sent = self._socket.send(self._unsent, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                self._unsent = self._unsent[sent:]
        return not self._unsent

    def close(self) -> None:
        """Waits until the owner has taken the last messages or has gone."""
        with suppress(OSError), self._socket:
            self._socket.sendall(self._unsent, socket.MSG_NOSIGNAL)
