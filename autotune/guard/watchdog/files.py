"""Counters in the kernel's text files."""

import os
from pathlib import Path


class KernelFile:
    """A file kept open, so that reading it takes one system call. It reads as empty if it is missing."""

    def __init__(self, path: Path) -> None:
        self._descriptor: int | None
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            self._descriptor = None

    def read(self) -> bytes:
        try:
            return b"" if self._descriptor is None else os.pread(self._descriptor, 16384, 0)
        except OSError:
            return b""

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def field(text: bytes, name: bytes) -> int | None:
    """The number on the line that starts with the word `name`."""
    _, found, rest = (b"\n" + text).partition(b"\n" + name + b" ")
    return int(rest.split(None, 1)[0]) if found else None
