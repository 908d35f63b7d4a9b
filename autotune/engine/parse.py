"""Reads a pasted `vllm serve` command the way vLLM would."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from autotune.engine.command import Container, Flag, ServeCommand
from autotune.engine.docker import host_path, is_client, parse_run
from autotune.engine.secrets import is_secret
from autotune.engine.shell import split_words
from autotune.errors import InputError

_ALIASES = {
    "O": "optimization-level",
    "ac": "attention-config",
    "asc": "api-server-count",
    "cc": "compilation-config",
    "dcp": "decode-context-parallel-size",
    "device-memory-utilization": "gpu-memory-utilization",
    "dc": "diffusion-config",
    "dp": "data-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpm": "data-parallel-multi-port-external-lb",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "ep": "enable-expert-parallel",
    "n": "nnodes",
    "pcp": "prefill-context-parallel-size",
    "pp": "pipeline-parallel-size",
    "q": "quantization",
    "r": "node-rank",
    "sc": "speculative-config",
    "tp": "tensor-parallel-size",
}
_SWITCH = re.compile(r"(enable|disable|no|enforce|trust|async)-")
_PREFIXES = ("$", "env", "exec", "export", "nohup")
_MODULES = (["-m", "vllm.entrypoints.openai.api_server"], ["-m", "vllm.entrypoints.cli.main", "serve"])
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
    while words and (words[0] in _PREFIXES or re.match(r"[A-Za-z_]\w*=", words[0])):
        name, assigns, value = words.pop(0).partition("=")
        if assigns:
            env[name] = value
    container, warnings = None, []
    if words and is_client(words[0]):
        executable, outer = words[0], env
        container, env, words = parse_run(words, outer, folder)
        container, words = _split_entry(container, words)
        for name in outer.keys() - env.keys():
            warnings.append(f"{name} is set for {executable} and never reaches the container, so it is left out.")
    else:
        executable, words = _split_program(words)
    model = words.pop(0) if words and not _is_flag(words[0]) else None
    flags, ignored = _expand_config(_flags(words), folder, container)
    named = [flag.values[0] for flag in flags if flag.name == "model" and flag.values]
    flags = [flag for flag in flags if flag.name != "model"]
    model = model or (named[-1] if named else _take_trailing_model(flags))
    if not model:
        raise InputError("The command names no model.", "Put the model right after `vllm serve`.")
    return ServeCommand(model, tuple(flags), env, executable, container=container), warnings + ignored


def _words(command: str | Sequence[str]) -> list[str]:
    words = [command] if isinstance(command, str) else list(command)
    words = split_words(words[0]) if len(words) == 1 else words
    for word in words:
        if "\0" in word:
            raise InputError("The command holds a NUL character.", "Remove it.")
        if pasted := re.match(r"-?[\u2010-\u2015\u2212]+-?([A-Za-z][\w.-]*)(=|$)", word):
            raise InputError(
                f"The command has a typographic dash before `{pasted[1]}`.", f"Write --{pasted[1]}, with two hyphens."
            )
    return words


def _split_program(words: list[str]) -> tuple[str, list[str]]:
    if words[1:2] == ["serve"]:
        return words[0], words[2:]
    for module in _MODULES:
        if words[1 : len(module) + 1] == module:
            return str(Path(words[0]).parent / "vllm"), words[len(module) + 1 :]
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


def _split_entry(container: Container, words: list[str]) -> tuple[Container, list[str]]:
    """Takes what starts vLLM off the words after the image."""
    entrypoint = container.option("entrypoint")
    program = [entrypoint, *words] if entrypoint else words
    if program and Path(program[0]).name in ("sh", "bash"):
        raise InputError(
            "The container starts vLLM through a shell, which hides its flags.",
            "Write `IMAGE vllm serve MODEL ...`, with `--entrypoint=` before the image if that has an entry point.",
        )
    if not entrypoint and program[1:2] not in (["serve"], ["-m"]):
        return container, words
    executable, rest = _split_program(program)
    if not entrypoint:
        return replace(container, entry=(executable, "serve")), rest
    if executable != entrypoint:
        container = container.without("entrypoint").with_options(Flag("entrypoint", (executable,)))
    return replace(container, entry=("serve",)), rest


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
    return bool(awaited) and not word.startswith("--") and short not in _ALIASES


def _check_hyphens(written: str) -> None:
    """A short name takes one hyphen and a long one two, and vLLM rejects the other spelling."""
    head = written.lstrip("-").partition(".")[0]
    if written.startswith("--") and head in _ALIASES and len(head) <= 3:
        raise InputError(f"vLLM has no flag --{head}.", f"Write -{head}, or --{_ALIASES[head]}.")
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


def _expand_config(flags: list[Flag], folder: Path, container: Container | None) -> tuple[list[Flag], list[str]]:
    files = [flag for flag in flags if flag.name == "config"]
    if not files:
        return flags, []
    if len(files) > 1 or len(files[0].values) != 1:
        raise InputError("vLLM's --config takes one file, once.", "Write it as `--config FILE.yaml`.")
    if not (found := host_path(container, files[0].values[0]) if container else Path(files[0].values[0])):
        raise InputError(
            f"vLLM's config file {files[0].values[0]} is inside the container, where autotune cannot read it.",
            "Mount it from the host, or write its flags into the command.",
        )
    path = folder / found
    given = [flag for flag in flags if flag.name != "config"]
    overridden = {flag.subject for flag in given}
    expanded, warnings = [], []
    if len(files[0].words) == 1:
        warnings.append("vLLM ignores `--config=FILE`. autotune reads it as `--config FILE`.")
    for key, value in _read_yaml(path).items():
        name = flag_name(str(key))
        if name.removeprefix("no-") in overridden or value is None or value == []:
            continue
        if value is False and name.startswith("no-"):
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
    return json.dumps(item, default=str, skipkeys=True) if isinstance(item, dict) else str(item)


def _read_yaml(path: Path) -> dict[object, object]:
    try:
        content = yaml.safe_load(path.read_bytes())
        json.dumps(content, default=str, skipkeys=True)  # Raises on an anchor that contains itself.
    except OSError as error:
        raise InputError(
            f"Cannot read vLLM's config file {path}: {error.strerror}.", "Check the path after --config."
        ) from None
    except yaml.reader.ReaderError:
        raise InputError(f"{path} is not plain UTF-8 text.", "Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else str(path)
        remedy = "Write `flag: value` with plain spaces, and quote a value that has a colon."
        raise InputError(f"{where} is not valid YAML.", remedy) from None
    if not isinstance(content, dict | None):
        raise InputError(f"{path} is not a mapping of flags to values.", "Write lines like `port: 8000`.")
    return content or {}
