"""The terminal. Results go to `out`, everything else to `err`, and users' text is never markup."""

import contextlib
import json
import os
import re
import textwrap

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
# What reads badly across two lines: a command, a flag and its value, a limit, a figure and its unit.
_PHRASE = re.compile(
    r"`[^`]+`|--[\w.-]+ [\d'(]\S*|(?:\S+\.(?:p[\d.]+|mean) (?:<= )?)?[\d.,]+ (?:m?s|min|h|[GM]iB|tokens/s)\b"
)


def printable(text: str) -> str:
    """The text with control characters spelt out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "", style: str = "", *, to: Console = out) -> None:
    """On a terminal it breaks lines between words. Elsewhere it adds no break, so that logs can be searched."""
    say_verbatim(wrapped(printable(text), to.width) if to.is_terminal else text, style, to=to)


def wrapped(text: str, width: int, hang: int = 2) -> str:
    """For printable text. A line's further lines are indented by `hang` more than it is."""

    def joined(phrase: re.Match[str]) -> str:
        # Printable text has no NUL, so that can stand for a space at which no line may break.
        return phrase[0].replace(" ", "\0") if len(phrase[0]) < 0.75 * width else phrase[0]

    lines = []
    for line in text.split("\n"):
        indent = " " * (len(line) - len(line.lstrip(" ")) + hang)
        wrapper = textwrap.TextWrapper(width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
        lines += wrapper.wrap(_PHRASE.sub(joined, line)) or [""]
    return "\n".join(lines).replace("\0", " ")


def say_verbatim(text: str, style: str = "", *, to: Console = out) -> None:
    """Adds no line break, so that a command can be copied."""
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
