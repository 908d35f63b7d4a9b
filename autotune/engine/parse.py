"""Reads a pasted `vllm serve` command the way vLLM would."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from autotune.engine.command import Flag, ServeCommand
from autotune.errors import InputError

_ALIASES = {
    "O": "optimization-level",
    "ac": "attention-config",
    "asc": "api-server-count",
    "cc": "compilation-config",
    "dcp": "decode-context-parallel-size",
    "device-memory-utilization": "gpu-memory-utilization",
    "dp": "data-parallel-size",
    "ep": "enable-expert-parallel",
    "pp": "pipeline-parallel-size",
    "q": "quantization",
    "sc": "speculative-config",
    "tp": "tensor-parallel-size",
}
_SWITCH = re.compile(r"(enable|disable|no|enforce|trust|async)-")
_EXAMPLE = "Give the command that you run today after `--`, e.g. `-- vllm serve Qwen/Qwen3-8B`."


def flag_name(word: str) -> str:
    """The full name behind `--max_num_seqs`, `-tp` or `-cc.mode`. Keys after a dot keep their spelling."""
    head, dot, keys = word.lstrip("-").partition(".")
    head = head.replace("_", "-")
    return _ALIASES.get(head, head) + dot + keys


def parse_command(command: str | Sequence[str], folder: Path = Path()) -> tuple[ServeCommand, list[str]]:
    """The command, with any `--config` file (relative to `folder`) written out as flags, and warnings.

    The result still holds any secrets: pass it to `hide_secrets` next.
    """
    words = _words(command)
    env = {}
    while words and (words[0] == "env" or re.match(r"[A-Za-z_]\w*=", words[0])):
        name, assigns, value = words.pop(0).partition("=")
        if assigns:
            env[name] = value
    executable, words = _split_program(words)
    model = words.pop(0) if words and not _is_flag(words[0]) else None
    flags, warnings = _expand_config(_flags(words), folder)
    named = [flag.values[0] for flag in flags if flag.name == "model" and flag.values]
    flags = [flag for flag in flags if flag.name != "model"]
    model = model or (named[-1] if named else _take_trailing_model(flags))
    if not model:
        raise InputError("The command names no model.", "Put the model right after `vllm serve`.")
    return ServeCommand(model, tuple(flags), env, executable), warnings


def _words(command: str | Sequence[str]) -> list[str]:
    if not isinstance(command, str) and len(command) != 1:
        return list(command)
    text = command if isinstance(command, str) else command[0]
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", text))
    except ValueError as error:
        raise InputError(f"The command cannot be split into words: {error}.", "Check its quotes.") from None


def _split_program(words: list[str]) -> tuple[str, list[str]]:
    if words[1:2] == ["serve"]:
        return words[0], words[2:]
    if words[1:3] == ["-m", "vllm.entrypoints.openai.api_server"]:
        return str(Path(words[0]).with_name("vllm")), words[3:]
    if words[:1] in (["docker"], ["podman"]):
        raise InputError(
            "autotune does not launch containers.",
            "Install autotune inside the container, and give it the `vllm serve` part of the command.",
        )
    raise InputError("The command does not start with `vllm serve`.", _EXAMPLE)


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z][^\s=]*(=|$)", word))


def _flags(words: list[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if level := re.fullmatch(r"-O(\d)", word):
            flags.append(Flag("optimization-level", (level[1],), (word,)))
        elif _is_flag(word):
            name, assigns, value = word.partition("=")
            flags.append(Flag(flag_name(name), (value,) if assigns else (), (word,)))
        elif flags:
            last = flags[-1]
            flags[-1] = Flag(last.name, (*last.values, word), (*last.spelling, word))
        else:
            raise InputError(
                f"The command has a stray word after the model: {word!r}.",
                "Remove it. If it is meant as a flag, start it with two plain hyphens.",
            )
    return flags


def _take_trailing_model(flags: list[Flag]) -> str | None:
    """vLLM also accepts the model after a flag, where it looks like one value too many."""
    for position, flag in enumerate(flags):
        takes = 0 if _SWITCH.match(flag.name) else 1
        if len(flag.values) == takes + 1 and flag.name not in ("served-model-name", "api-key"):
            flags[position] = replace(flag, values=flag.values[:-1], spelling=flag.spelling[:-1])
            return flag.values[-1]
    return None


def _expand_config(flags: list[Flag], folder: Path) -> tuple[list[Flag], list[str]]:
    files = [flag for flag in flags if flag.name == "config"]
    if not files:
        return flags, []
    if len(files) > 1 or len(files[0].values) != 1:
        raise InputError("vLLM's --config takes one file, once.", "Write it as `--config FILE.yaml`.")
    path = folder / files[0].values[0]
    given = [flag for flag in flags if flag.name != "config"]
    overridden = {flag.subject for flag in given}
    expanded, warnings = [], []
    if len(files[0].words) == 1:
        warnings.append("vLLM ignores `--config=FILE`. autotune reads it as `--config FILE`.")
    for key, value in _read_yaml(path).items():
        name = flag_name(str(key))
        if name.removeprefix("no-") in overridden or value is None or value == []:
            continue
        if value is False:
            warnings.append(
                f"vLLM ignores `{key}: false` in {path.name}, so the baseline does too. "
                f"Write `no-{name}: true` to switch it off."
            )
        else:
            items = [] if value is True else value if isinstance(value, list) else [value]
            expanded.append(Flag(name, tuple(_text(item) for item in items)))
    return expanded + given, warnings


def _text(item: object) -> str:
    return json.dumps(item, default=str) if isinstance(item, dict) else str(item)


def _read_yaml(path: Path) -> dict[object, object]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read vLLM's config file {path}: {error.strerror}.", "Check the path after --config."
        ) from None
    except yaml.YAMLError as error:
        # The parser's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else str(path)
        raise InputError(f"{where} is not valid YAML.", "Correct the file.") from None
    if not isinstance(content, dict | None):
        raise InputError(f"{path} is not a mapping of flags to values.", "Write lines like `port: 8000`.")
    return content or {}
