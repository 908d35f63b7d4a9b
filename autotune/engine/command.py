"""A `vllm serve` command as a value."""

import json
import math
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

Value = bool | int | float | str
Settings = dict[str, Value]
"""Engine flags by their full names, without the leading dashes, and variables by theirs, in capitals."""
UNSET = "unset"
"""The value of a setting that is left out of the command."""
CHECKPOINT = "checkpoint"
"""The name of the setting that is the model itself."""
SPECULATION = "speculative-config"
REVISIONS = ("revision", "code_revision")
# These describe one checkpoint's files, and would be wrong for another's.
_OF_A_CHECKPOINT = ("revision", "code-revision", "tokenizer-revision", "hf-config-path", "quantization")


def is_variable(name: str) -> bool:
    return len(name) > 1 and name.isupper() and name.isascii() and name.isidentifier()


@dataclass(frozen=True)
class Flag:
    name: str
    values: tuple[str, ...] = ()
    spelling: tuple[str, ...] = ()
    """The words as the user wrote them, which pass through untouched."""

    @classmethod
    def of(cls, name: str, value: Value) -> Self:
        if isinstance(value, bool):
            # Of the spellings that switch a flag off, every vLLM accepts this one.
            return cls(name if value else f"no-{name}")
        return cls(name, (str(value),))

    @property
    def subject(self) -> str:
        """What the flag sets: the same for `--x` and `--no-x`."""
        return self.name.removeprefix("no-")

    @property
    def words(self) -> tuple[str, ...]:
        return self.spelling or (f"--{self.name}", *self.values)


@dataclass(frozen=True)
class ComposeService:
    """What a Compose service has beside its `docker run`, for an export."""

    name: str
    keys: str = "{}"
    networks: str = "{}"
    """Both are JSON. The second declares the networks that the first names."""
    left_out: tuple[str, ...] = ()
    """The keys that are not kept."""


@dataclass(frozen=True)
class Container:
    """The `docker run` or `podman run` around a serve command, without its variables."""

    image: str
    options: tuple[Flag, ...] = ()
    entry: tuple[str, ...] = ()
    """The words between the image and the model: none if the image's entry point is `vllm serve`."""
    image_id: str = ""
    python_path: str = ""
    """The image's own PYTHONPATH."""
    image_user: str = ""
    service: ComposeService | None = field(default=None, compare=False)

    def option(self, name: str) -> str | None:
        return next((each.values[0] for each in reversed(self.options) if each.name == name and each.values), None)

    def without(self, *names: str) -> Self:
        return replace(self, options=tuple(each for each in self.options if each.name not in names))

    def with_options(self, *options: Flag) -> Self:
        return replace(self, options=self.options + options)


@dataclass(frozen=True)
class ServeCommand:
    """Holds no secret: a word that is `${NAME}`, for a name in `secrets`, stands for one."""

    model: str
    flags: tuple[Flag, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    """The engine's variables, in its container if it has one."""
    executable: str = "vllm"
    """For a container, the client that starts it."""
    secrets: tuple[str, ...] = ()
    container: Container | None = None

    def get(self, name: str) -> Value | None:
        """The flag's value, or None if the engine's default applies. As in vLLM, the last one wins."""
        if name == CHECKPOINT:
            return self.model
        if is_variable(name):
            return parse_value(self.env[name]) if name in self.env else None
        for flag in reversed(self.flags):
            if flag.subject == name:
                return parse_value(flag.values[0]) if flag.values else flag.name == name
        return None

    def number(self, name: str) -> float | None:
        value = self.get(name)
        return None if value is None else to_number(value)

    def values(self, name: str) -> tuple[str, ...]:
        return next((flag.values for flag in reversed(self.flags) if flag.name == name), ())

    def config(self, name: str) -> dict[str, Any] | None:
        """A flag's JSON, given whole or key by key. None if it is hidden as a secret, or is no JSON object."""
        config: dict[str, Any] = {}
        for flag in self.flags:
            head, *keys = flag.name.split(".")
            if head != name or not flag.values:
                continue
            try:
                value = json.loads(flag.values[0])
            except (ValueError, RecursionError):
                value = flag.values[0]
            for key in reversed(keys):
                value = {key: value}
            if self.secret_in(flag.values[0]) or not isinstance(value, dict):
                return None
            config = merged(config, value)
        return config

    def without(self, *names: str) -> Self:
        return replace(self, flags=tuple(flag for flag in self.flags if flag.subject not in names))

    def with_settings(self, settings: Mapping[str, Value]) -> Self:
        if (model := str(settings.get(CHECKPOINT, self.model))) != self.model:
            drafting = {name: value for name, value in settings.items() if name == SPECULATION}
            others = {name: value for name, value in settings.items() if name != SPECULATION}
            return self.with_settings(drafting).with_checkpoint(model).with_settings(others)
        changed = {name: value for name, value in settings.items() if not same(self.setting(name), value)}
        added = {name: value for name, value in changed.items() if value != UNSET}
        flags = tuple(Flag.of(name, value) for name, value in added.items() if not is_variable(name))
        env = {name: value for name, value in self.env.items() if name not in changed}
        env |= {name: str(value) for name, value in added.items() if is_variable(name)}
        return replace(self, flags=self.without(*changed).flags + flags, env=env)

    def with_checkpoint(self, model: str) -> Self:
        """It answers to the name that clients call today."""
        named = () if self.values("served-model-name") else (Flag("served-model-name", (self.model,)),)
        moved = replace(self, model=model, flags=self.without(*_OF_A_CHECKPOINT).flags + named)
        # A head that is part of the checkpoint has its revision too.
        drafting = (self.get(SPECULATION) and self.config(SPECULATION)) or {}
        if "model" in drafting or not drafting.keys() & REVISIONS:
            return moved
        return moved.with_settings({SPECULATION: compact({k: v for k, v in drafting.items() if k not in REVISIONS})})

    def with_env(self, env: Mapping[str, str]) -> Self:
        return replace(self, env={**self.env, **env})

    def setting(self, name: str) -> Value:
        value = self.get(name)
        return UNSET if value is None else value

    def changes_from(self, other: "ServeCommand") -> Settings:
        """The flags and variables that this command sets differently, or leaves out."""
        if self.model != other.model:
            return {CHECKPOINT: self.model} | self.changes_from(other.with_checkpoint(self.model))
        names = [flag.subject for flag in self.flags + other.flags] + [*filter(is_variable, self.env | other.env)]
        return {name: self.setting(name) for name in names if not same(other.get(name), self.get(name))}

    @property
    def outer_env(self) -> dict[str, str]:
        """The variables to start `argv` with. A container's client needs only the secrets, which it passes on."""
        plain = self.plain_env if self.container else {}
        return {name: value for name, value in self.env.items() if name not in plain}

    @property
    def argv(self) -> list[str]:
        return [word for phrase in self._phrases for word in phrase]

    @property
    def _phrases(self) -> list[tuple[str, ...]]:
        flags = [flag.words for flag in self.flags]
        if not (container := self.container):
            return [(self.executable, "serve", self.model), *flags]
        return [*self.run_phrases, (container.image, *container.entry, self.model), *flags]

    @property
    def run_phrases(self) -> list[tuple[str, ...]]:
        """A container's command up to its image."""
        assert self.container
        variables = [("-e", name if self.secret_in(value) else f"{name}={value}") for name, value in self.env.items()]
        return [(self.executable, "run"), *(option.words for option in self.container.options), *variables]

    @cached_property
    def key(self) -> str:
        """Equal for commands that give the engine the same arguments and variables, however they are spelt."""
        flags = sorted((flag.name, flag.values) for flag in self.flags)
        return json.dumps([self.model, flags, sorted(self.env.items())])

    @property
    def served_name(self) -> str:
        return (*self.values("served-model-name"), self.model)[0]

    @property
    def plain_env(self) -> dict[str, str]:
        """The variables that hold no secret."""
        return {name: value for name, value in self.env.items() if not self.secret_in(value)}

    @property
    def needed(self) -> list[str]:
        """The variables that must be set to start it."""
        return list(dict.fromkeys(filter(None, map(self.secret_in, [*self.env.values(), *self.argv]))))

    def secret_in(self, word: str) -> str | None:
        """The name of the variable that this word stands for, if it does."""
        return next((name for name in self.secrets if word == f"${{{name}}}"), None)

    def quote(self, words: Iterable[str]) -> str:
        """Words for a POSIX shell, which refuses to start the server while a secret is unset."""
        return " ".join(f'"${{{name}:?}}"' if (name := self.secret_in(word)) else shlex.quote(word) for word in words)

    def shell(self, *, wrap: bool = False) -> str:
        """The command with its variables, on one line or, with `wrap`, a flag to a line."""
        parts = [f"{name}={self.quote([value])}" for name, value in self.outer_env.items()]
        head = len(parts) + 1
        parts += map(self.quote, self._phrases)
        if not wrap:
            return " ".join(parts)
        return " \\\n".join([*parts[:head], *(f"  {part}" for part in parts[head:])])


def merged(config: Any, override: Any) -> Any:
    if not (isinstance(config, dict) and isinstance(override, dict)):
        return override
    return config | {key: merged(config.get(key), value) for key, value in override.items()}


def compact(config: Mapping[str, Any]) -> str:
    return json.dumps(config, separators=(",", ":"))


def parse_value(text: str) -> Value:
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d*\.\d+", text) else text


def to_number(value: Value) -> float | None:
    """Reads vLLM's suffixes: `8k` is 8,000 and `8K` is 8,192."""
    if not isinstance(value, str):
        return None if isinstance(value, bool) else value
    if match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgtKMGT])", value):
        base = 1024 if match[2].isupper() else 1000
        return int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
    try:
        number = float(value)
    except ValueError:
        return None
    return None if not math.isfinite(number) else int(number) if number.is_integer() else number


def same(first: Value | None, second: Value | None) -> bool:
    if first is None or second is None:
        return first is second
    numbers = to_number(first), to_number(second)
    return str(first) == str(second) if None in numbers else numbers[0] == numbers[1]


def spelt(name: str, value: Value) -> Value:
    """A number of bytes as a person writes it, if vLLM reads that as the very same number: 32G."""
    if not name.endswith("-bytes") or isinstance(value, bool) or not isinstance(value, int) or value <= 0:
        return value
    units = {"G": 2**30, "g": 10**9, "M": 2**20, "m": 10**6}
    return next((f"{value // size}{unit}" for unit, size in units.items() if value % size == 0), value)


def describe_settings(settings: Mapping[str, Value]) -> str:
    def describe(name: str, value: Value) -> str:
        if name == CHECKPOINT:
            return f"the checkpoint {shlex.quote(str(value))}"
        if value == UNSET:
            return f"({name} unset)"
        return f"{name}={shlex.quote(str(value))}" if is_variable(name) else shlex.join(Flag.of(name, value).words)

    return " ".join(describe(name, spelt(name, value)) for name, value in settings.items())
