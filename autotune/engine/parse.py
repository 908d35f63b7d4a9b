"""Reads a pasted `vllm serve` command the way vLLM would."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from pathlib import Path

from autotune.engine.command import Container, Flag, ServeCommand
from autotune.engine.compose import service_as_run
from autotune.engine.compose_file import is_compose
from autotune.engine.config_file import expand_config
from autotune.engine.credentials import is_secret
from autotune.engine.docker import is_client, parse_run
from autotune.engine.shell import ASSIGNMENT, own_variables, split_words
from autotune.engine.spelling import ALIASES, flag_name, in_full
from autotune.engine.systemd import is_unit, read_unit
from autotune.errors import InputError

_SWITCH = re.compile(r"(enable|disable|no|enforce|trust|async)-")
_PREFIXES = ("$", "env", "/usr/bin/env", "/bin/env", "exec", "export", "nohup")
_MODULES = (["-m", "vllm.entrypoints.openai.api_server"], ["-m", "vllm.entrypoints.cli.main", "serve"])
_PYTHON_OPTIONS = re.compile(r"( -[bBEIOqsSuP]+| -[WX] ?\S+)*")
_EXAMPLE = "Give the command that you run today after `--`, e.g. `-- vllm serve Qwen/Qwen3-8B`."


def parse_command(command: str | Sequence[str], folder: Path = Path()) -> tuple[ServeCommand, list[str]]:
    """The command, with any `--config` file (relative to `folder`) written out as flags, and warnings.

    The result still holds any secrets: pass it to `hide_secrets` next.
    """
    words = [command] if isinstance(command, str) else list(command)
    if words and is_unit(words[0]):
        return _parse_unit(" ".join([words[0], *map(shlex.quote, words[1:])]), folder)
    return _parse_words(split_words(words[0]) if len(words) == 1 else words, folder)


def _parse_unit(text: str, folder: Path) -> tuple[ServeCommand, list[str]]:
    service = read_unit(text)
    assignments = [f"{name}={value}" for name, value in service.env.items()]
    command, warnings = _parse_words([*assignments, *service.words], service.folder or folder)
    path = str((service.folder or Path()) / command.model)
    if service.folder and not command.container and path != command.model and os.path.exists(path):  # noqa: PTH110
        # Clients call it by the name that the unit gives it.
        named = () if command.values("served-model-name") else (Flag("served-model-name", (command.model,)),)
        command = replace(command, model=path, flags=command.flags + named)
    return command, warnings


def _parse_words(words: list[str], folder: Path) -> tuple[ServeCommand, list[str]]:
    _check_characters(words)
    env, words = _split_variables(_without_guard(words))
    if script := _script(words):
        inner, words = _split_variables(split_words(script, own_variables() | env))
        env |= inner
    container = service = None
    warnings: list[str] = []
    if is_compose(words):
        words, service, warnings = service_as_run(words, own_variables() | env, folder)
        env = {}
    if words and is_client(words[0]):
        executable, outer = words[0], env
        container, env, words = parse_run(words, outer, folder)
        for name in outer.keys() - env.keys():
            warnings.append(f"{name} is set for {executable} and never reaches the container, so it is left out.")
        container, inner, words = _split_entry(replace(container, service=service), env, words)
        env |= inner
    else:
        executable, words = _split_program(words)
    model = words.pop(0) if words and not _is_flag(words[0]) else None
    flags, ignored = expand_config(list(map(in_full, _flags(words))), folder, container)
    named = [flag.values[0] for flag in flags if flag.name == "model" and flag.values]
    flags = [flag for flag in flags if flag.name != "model"]
    model = model or (named[-1] if named else _take_trailing_model(flags))
    if not model:
        raise InputError("The command names no model.", "Put the model right after `vllm serve`.")
    return ServeCommand(model, tuple(flags), env, executable, container=container), warnings + ignored


def _check_characters(words: list[str]) -> None:
    for word in words:
        if "\0" in word:
            raise InputError("The command holds a NUL character.", "Remove it.")
        if pasted := re.match(r"-?[\u2010-\u2015\u2212]+-?([A-Za-z][\w.-]*)(=|$)", word):
            raise InputError(
                f"The command has a typographic dash before `{pasted[1]}`.", f"Write --{pasted[1]}, with two hyphens."
            )


def _without_guard(words: list[str]) -> list[str]:
    """An exported unit starts the server through `autotune guard --`."""
    head = list(takewhile(lambda word: word != "--", words))
    if not any(Path(word).name == "autotune" and after == "guard" for word, after in pairwise(head)):
        return words
    return [*takewhile(ASSIGNMENT.match, head), *words[len(head) + 1 :]]


def _split_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    before = list(takewhile(lambda word: word in _PREFIXES or ASSIGNMENT.match(word), words))
    return dict(word.split("=", 1) for word in before if "=" in word), words[len(before) :]


def _script(words: list[str]) -> str | None:
    """The text that `bash -c` is given."""
    if not words or Path(words[0]).name not in ("sh", "bash"):
        return None
    if not re.fullmatch(r"(-[elux]+ )*-[elux]*c[elux]*", " ".join(words[1:-1])):
        raise InputError(
            "The command starts vLLM through a shell script, which hides its flags.",
            "Write the `vllm serve` command itself, or give it as the one word after `bash -c`.",
        )
    return words[-1]


def _split_program(words: list[str]) -> tuple[str, list[str]]:
    if words[1:2] == ["serve"]:
        return words[0], words[2:]
    if "-m" in words and _PYTHON_OPTIONS.fullmatch(" ".join(["", *words[1 : (at := words.index("-m"))]])):
        for module in _MODULES:
            if words[at : at + len(module)] == module:
                return str(Path(words[0]).parent / "vllm"), words[at + len(module) :]
    if words[:1] == ["sudo"] and any(map(is_client, words)):
        raise InputError(
            "The watchdog cannot end a container through `sudo`.",
            "Leave `sudo` out, and run autotune as root or as a member of the docker group.",
        )
    if "serve" in words and words[words.index("serve") - 1].endswith("vllm"):
        raise InputError(
            f"The command starts with `{words[0]}`, and autotune starts vLLM itself.",
            "Start it at `vllm serve`, and name an engine in another environment with --vllm /path/to/bin/vllm.",
        )
    raise InputError("The command does not start with `vllm serve`.", _EXAMPLE)


def _split_entry(
    container: Container, env: dict[str, str], words: list[str]
) -> tuple[Container, dict[str, str], list[str]]:
    """Takes what starts vLLM off the words after the image, with any variables that are set there."""
    entrypoint = container.option("entrypoint")
    inner, program = _split_variables([entrypoint, *words] if entrypoint else words)
    if script := _script(program):
        more, program = _split_variables(split_words(script, {"HOME": "/root"} | env | inner))
        inner |= more
    elif not entrypoint and program[1:2] != ["serve"] and "-m" not in program:
        return container, {}, words
    executable, rest = _split_program(program)
    if not entrypoint:
        return replace(container, entry=(executable, "serve")), inner, rest
    if executable != entrypoint:
        container = container.without("entrypoint").with_options(Flag("entrypoint", (executable,)))
    return replace(container, entry=("serve",)), inner, rest


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z][^\s=]*(=|$)", word))


def _flags(words: list[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if level := re.fullmatch(r"-O(\d)", word):
            flags.append(Flag("optimization-level", (level[1],), (word,)))
        elif _is_flag(word) and not _is_misread_secret(word, flags):
            name, assigns, value = word.partition("=")
            _check_hyphens(name)
            flags.append(Flag(flag_name(name), (value,) if assigns else (), (word,)))
        elif flags:
            last = flags[-1]
            flags[-1] = Flag(last.name, (*last.values, word), (*last.spelling, word))
        else:
            raise InputError(
                f"The command has a stray word after the model: {word.partition('=')[0]!r}.",
                "Remove it. If it is meant as a flag, start it with two plain hyphens.",
            )
    return flags


def _is_misread_secret(word: str, before: list[Flag]) -> bool:
    """A random key can start with a hyphen, and must not be quoted as an unknown flag."""
    short = word.lstrip("-").partition("=")[0].partition(".")[0]
    awaited = before and not before[-1].values and is_secret(before[-1].name, word)
    return bool(awaited) and not word.startswith("--") and short not in ALIASES


def _check_hyphens(written: str) -> None:
    """A short name takes one hyphen and a long one two, and vLLM rejects the other spelling."""
    head = written.lstrip("-").partition(".")[0]
    if written.startswith("--") and head in ALIASES and len(head) <= 3:
        raise InputError(f"vLLM has no flag --{head}.", f"Write -{head}, or --{ALIASES[head]}.")
    if not written.startswith("--") and len(head) > 3:
        raise InputError(f"vLLM has no flag -{head}.", f"Write --{head}, with two hyphens.")


def _take_trailing_model(flags: list[Flag]) -> str | None:
    """vLLM also accepts the model after a flag, where it looks like one value too many."""
    for position, flag in enumerate(flags):
        takes = 0 if _SWITCH.match(flag.name) else 1
        if len(flag.values) == takes + 1 and flag.name not in ("served-model-name", "api-key"):
            flags[position] = replace(flag, values=flag.values[:-1], spelling=flag.spelling[:-1])
            return flag.values[-1]
    return None
