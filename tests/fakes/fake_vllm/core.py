"""The EngineCore child. It computes nothing, but holds memory and outlives a killed parent."""

import contextlib
import json
import os
import signal
import socket
import time
from pathlib import Path

from fake_vllm.log import Log

HOG_PIECE = 8 * 2**20
ORPHAN_S = 300  # Longer than any test waits, and a failed test leaves nothing behind for good.


class EngineCore:
    def __init__(self, listener: socket.socket, *, escape: bool) -> None:
        self.escaped = escape
        self.channel, far_end = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                listener.close()
                self.channel.close()
                if escape:
                    os.setsid()
                _live(far_end)
            finally:
                os._exit(0)
        far_end.close()
        self.log = Log("EngineCore", self.pid)
        self.wait()

    def hog(self, fault: dict) -> None:
        self.channel.sendall(json.dumps([int(fault["bytes"]), fault.get("seconds", 0)]).encode() + b"\n")

    def wait(self) -> bool:
        """Blocks until the child has done what it was last asked. False means that it died."""
        try:
            return bool(self.channel.recv(1))
        except ConnectionError:
            return False

    def kill(self) -> None:
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(self.pid, os.WNOHANG) == (0, 0):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)


def _live(channel: socket.socket) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text("VLLM::EngineCore")
    held = []
    with contextlib.suppress(ConnectionError):
        channel.sendall(b".")
        for line in channel.makefile():
            total, seconds = json.loads(line)
            for start in range(0, total, HOG_PIECE):
                held.append(b"\x01" * min(HOG_PIECE, total - start))
                time.sleep(seconds * len(held[-1]) / total)
            channel.sendall(b".")
    time.sleep(ORPHAN_S)
