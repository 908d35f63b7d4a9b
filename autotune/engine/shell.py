"""Splits a command that no shell has read, such as one in a study file, as a shell would have. Nothing is run."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from autotune.engine.credentials import is_secret
from autotune.engine.secrets import REFERENCE
from autotune.errors import InputError

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_BRACED = r"\$\{(?:[^{}]|\{[^{}]*\})*\}"
VARIABLE = re.compile(rf"\$[\w@*]\w*|{_BRACED}")
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
OPERATOR = r"&&|&>>?|\d?>&\d|\d?>>?|[;|&<]"
TOKEN = re.compile(
    rf"""\\\r?\n|\#[^\n]*|\n|{OPERATOR}|(?:{_QUOTED}|{_BRACED}|\\\r\n|\\.|[^\s'"\\;|&<>])+|\S""", re.DOTALL
)
_PART = re.compile(rf"""{_QUOTED}|\\\r\n|\\.|(?:{_BRACED}|[^'"\\])+""", re.DOTALL)
_EXPANDABLE = re.compile(rf"""\\\r?\n|\\([$`"\\])|({VARIABLE.pattern})|(\$\(|`)""")
# Where the output goes, and whether the shell waits, changes nothing in the server.
_ENDING = re.compile(r"(?:(?:&>>?|\d?>>?)\0[^\0]+\0|\d?>&\d\0|<\0/dev/null\0|\|\0tee\0(?:-a\0)?[^\0]+\0)*(?:[&;]\0)?")


def split_words(text: str, variables: Mapping[str, str] | None = None) -> list[str]:
    """Drops comments and a final redirection, and expands `~` and variables.

    `variables` are a container's. Otherwise they are ours, and one that stands where a secret belongs is kept.
    """
    known = dict(own_variables() if variables is None else variables)
    words: list[str] = []
    flag, tokens = "", _tokens(text)
    for at, token in enumerate(tokens):
        if token in ("\n", ";", "&&") and all(word == "export" or ASSIGNMENT.match(word) for word in words):
            known |= dict(word.split("=", 1) for word in words if word != "export")
        elif re.fullmatch(OPERATOR, token):
            if not _ENDING.fullmatch("".join(f"{each}\0" for each in tokens[at:] if each != "\n")):
                raise _only_a_shell(token)
            break
        elif token != "\n":
            name = token.partition("=")[0]
            flag = name if name.startswith("-") else flag
            # Once expanded, a secret would be exported under a name of our choosing rather than the user's.
            kept = variables is None and _refers_to_a_secret(token, flag or name, known)
            words += shlex.split(token) if kept else _expand_word(token, known)
    return words


def own_variables() -> dict[str, str]:
    return {**os.environ, "PWD": str(Path.cwd()), "HOME": str(Path.home())}


def value_of(reference: str, variables: Mapping[str, str]) -> str:
    """Of `$NAME`, `${NAME}`, `${NAME:-default}` and their like."""
    inside = reference[2:-1] if reference.startswith("${") else reference[1:]
    if not (match := re.fullmatch(r"([A-Za-z_]\w*)(?:(:?)([-=?+])(.*))?", inside, re.DOTALL)):
        start = re.match(r"\$\{?\W?\w*", reference)
        raise InputError(
            f"The command has `{start and start[0]}...`, which only a shell can expand.", "Write its value instead."
        )
    name, colon, operator, other = match.groups()
    is_set = bool(variables.get(name)) if colon else name in variables
    if operator == "+":
        return _expand_parts(other, variables) if is_set else ""
    if is_set:
        return variables[name]
    if operator in ("-", "="):
        return _expand_parts(other, variables)
    raise InputError(f"The command needs the variable {name}, which is not set.", f"Export {name}.")


def _tokens(text: str) -> list[str]:
    tokens = [token for token in TOKEN.findall(text) if not token.startswith("#") and token.rstrip() != "\\"]
    if quote := next((token for token in tokens if token in ("'", '"')), None):
        raise InputError(f"The command has a {quote} that is never closed.", "Check its quotes.")
    return tokens


def _refers_to_a_secret(token: str, place: str, known: Mapping[str, str]) -> bool:
    _, assigns, value = token.partition("=")
    if not (reference := REFERENCE.fullmatch((value if assigns else token).strip('"'))):
        return False
    name = reference[1] or reference[2]
    return is_secret(place, token) and known.get(name) == os.environ.get(name)


def _expand_word(token: str, variables: Mapping[str, str]) -> list[str]:
    word = _expand_parts(token, variables)
    # A variable that stands alone and unquoted holds any number of words.
    return word.split() if VARIABLE.fullmatch(token) else [word]


def _expand_parts(text: str, variables: Mapping[str, str]) -> str:
    def substitute(match: re.Match[str]) -> str:
        escaped, reference, program = match.groups()
        if program:
            raise _only_a_shell(program)
        return value_of(reference, variables) if reference else escaped or ""

    def expand(part: str) -> str:
        if part.startswith("'"):
            return part[1:-1]
        if part.startswith("\\"):
            return part[1:].strip("\r\n")
        return _EXPANDABLE.sub(substitute, part[1:-1] if part.startswith('"') else part)

    # The folder that the command is read in is the one that it runs in.
    text = re.sub(r"\$\(pwd\)|`pwd`", "${PWD}", text) if "'" not in text else text
    text = re.sub(rf"^({ASSIGNMENT.pattern})?~(?=/|$)", r"\1${HOME}", text)
    word = "".join(map(expand, _PART.findall(text)))
    return os.path.expanduser(word) if text.startswith("~") else word  # noqa: PTH111 (not a path)


def _only_a_shell(operator: str) -> InputError:
    return InputError(
        f"The command has a `{operator}`, which only a shell can run.",
        "Give the `vllm serve` command alone, with values in place of what computes them, or quote the value that "
        "has it.",
    )
