"""Log lines in vLLM's format."""

import time


class Log:
    def __init__(self, process: str, pid: int) -> None:
        self._prefix = f"({process} pid={pid})"

    def info(self, text: str) -> None:
        self._write("INFO", text)

    def error(self, text: str) -> None:
        self._write("ERROR", text)

    def _write(self, level: str, text: str) -> None:
        for line in text.splitlines():
            print(f"{self._prefix} {level} {time.strftime('%m-%d %H:%M:%S')} [core.py:1] {line}", flush=True)
