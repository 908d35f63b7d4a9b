"""A `vllm serve` command as a value."""

import json
import math
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

Value = bool | int | float | str
Settings = dict[str, Value]
"""Engine flags by their full names, without the leading dashes."""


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
class ServeCommand:
    """Holds no secret: a word that is `${NAME}`, for a name in `secrets`, stands for one."""

    model: str
    flags: tuple[Flag, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    executable: str = "vllm"
    secrets: tuple[str, ...] = ()

    def get(self, name: str) -> Value | None:
        """The flag's value, or None if the engine's default applies. As in vLLM, the last one wins."""
        for flag in reversed(self.flags):
            if flag.subject == name:
                return parse_value(flag.values[0]) if flag.values else flag.name == name
        return None

    def number(self, name: str) -> float | None:
        value = self.get(name)
        return None if value is None else to_number(value)

    def values(self, name: str) -> tuple[str, ...]:
        return next((flag.values for flag in reversed(self.flags) if flag.name == name), ())

    def without(self, *names: str) -> Self:
        return replace(self, flags=tuple(flag for flag in self.flags if flag.subject not in names))

    def with_settings(self, settings: Mapping[str, Value]) -> Self:
        changed = {name: value for name, value in settings.items() if not same(self.get(name), value)}
        added = tuple(Flag.of(name, value) for name, value in changed.items())
        return replace(self, flags=self.without(*changed).flags + added)

    def with_env(self, env: Mapping[str, str]) -> Self:
        return replace(self, env={**self.env, **env})

    def changes_from(self, other: "ServeCommand") -> Settings:
        """The flags that this command sets differently."""
        values = {flag.subject: self.get(flag.subject) for flag in self.flags}
        return {name: value for name, value in values.items() if value is not None and not same(other.get(name), value)}

    @property
    def argv(self) -> list[str]:
        return [self.executable, "serve", self.model, *(word for flag in self.flags for word in flag.words)]

    @property
    def key(self) -> str:
        """Equal for commands that give the engine the same arguments, however they are spelt."""
        return json.dumps([self.model, sorted((flag.name, flag.values) for flag in self.flags)])

    @property
    def served_name(self) -> str:
        return (*self.values("served-model-name"), self.model)[0]

    @property
    def plain_env(self) -> dict[str, str]:
        """The variables that hold no secret."""
        return {name: value for name, value in self.env.items() if not self.secret_in(value)}

    def secret_in(self, word: str) -> str | None:
        """The name of the variable that this word stands for, if it does."""
        return next((name for name in self.secrets if word == f"${{{name}}}"), None)

    def quote(self, words: Iterable[str]) -> str:
        """Words for a POSIX shell, which refuses to start the server while a secret is unset."""
        return " ".join(f'"${{{name}:?}}"' if (name := self.secret_in(word)) else shlex.quote(word) for word in words)

    def shell(self, *, wrap: bool = False) -> str:
        """The command with its variables, on one line or, with `wrap`, a flag to a line."""
        parts = [f"{name}={self.quote([value])}" for name, value in self.env.items()]
        parts += [self.quote(self.argv[:3]), *(self.quote(flag.words) for flag in self.flags)]
        if not wrap:
            return " ".join(parts)
        head = len(self.env) + 1
        return " \\\n".join([*parts[:head], *(f"  {part}" for part in parts[head:])])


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


def describe_settings(settings: Mapping[str, Value]) -> str:
    return " ".join(shlex.join(Flag.of(name, value).words) for name, value in settings.items())
