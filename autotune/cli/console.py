"""The terminal. Results go to `out`, everything else to `err`, and users' text is never markup."""

import contextlib
import json
import os
import re

from rich.console import Console
from rich.text import Text


class _Console(Console):
    def __init__(self, stderr: bool) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, stderr=stderr)

    def on_broken_pipe(self) -> None:
        """A study outlives the reader of its output."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


out, err = _Console(stderr=False), _Console(stderr=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters spelt out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "", style: str = "", *, to: Console = out) -> None:
    """Prints without adding line breaks, so that commands can be copied and logs searched."""
    # A full disk or a lost terminal must not end a study that can still store its trials.
    with contextlib.suppress(OSError):
        to.print(Text(printable(text), style), soft_wrap=True)


def reopen() -> None:
    """Looks again at where the output goes, after that has changed."""
    for console, stderr in ((out, False), (err, True)):
        _Console.__init__(console, stderr)


def warn(text: str, *, to: Console = err) -> None:
    say(f"Warning: {text}", "yellow", to=to)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))
