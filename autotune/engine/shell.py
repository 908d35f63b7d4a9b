"""Splits a command that no shell has read, such as one in a study file, as a shell would have."""

import os
import re
import shlex

from autotune.engine.secrets import REFERENCE, is_secret
from autotune.errors import InputError

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_TOKEN = re.compile(rf"""\\\r?\n|\#[^\n]*|(?:{_QUOTED}|\\\r\n|\\.|[^\s'"\\])+|\S""", re.DOTALL)
_PART = re.compile(rf"""{_QUOTED}|\\\r\n|\\.|[^'"\\]+""", re.DOTALL)
_OPERATOR = re.compile(r"\$\(|[;|&<>`]")
_EXPANDABLE = re.compile(rf"""\\\r?\n|\\([$`"\\])|{REFERENCE.pattern}""")


def split_words(text: str) -> list[str]:
    """Drops comments, and expands `~` and variables, except one that stands where a secret belongs."""
    words: list[str] = []
    flag = ""
    for token in _TOKEN.findall(text):
        if token.startswith("#") or token.rstrip() == "\\":
            continue
        if token in ("'", '"'):
            raise InputError(f"The command has a {token} that is never closed.", "Check its quotes.")
        name, assigns, value = token.partition("=")
        flag = name if name.startswith("-") else flag
        # Once expanded, a secret would be exported under a name of our choosing rather than the user's.
        if REFERENCE.fullmatch((value if assigns else token).strip('"')) and is_secret(flag or name, token):
            words += shlex.split(token)
        else:
            word = "".join(map(_expand, _PART.findall(token)))
            words.append(os.path.expanduser(word) if token.startswith("~") else word)  # noqa: PTH111 (not a path)
    return words


def _expand(part: str) -> str:
    if part.startswith("'"):
        return part[1:-1]
    if part.startswith("\\"):
        return part[1:].strip("\r\n")
    if part.startswith('"'):
        return _EXPANDABLE.sub(_value, part[1:-1])
    if operator := _OPERATOR.search(part):
        raise InputError(
            f"The command has a `{operator[0]}`, which only a shell can run.",
            "Give the `vllm serve` command alone, with no pipe, redirection or `&`, or quote the value that has it.",
        )
    return _EXPANDABLE.sub(_value, part)


def _value(match: re.Match[str]) -> str:
    if not (name := match[2] or match[3]):
        return match[1] or ""
    if name not in os.environ:
        raise InputError(f"The command needs the variable {name}, which is not set.", f"Export {name}.")
    return os.environ[name]
