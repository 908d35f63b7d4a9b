"""A Compose project as Compose itself resolves it: files merged, `extends` followed and variables filled in."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from autotune.engine.secrets import Scrubber
from autotune.errors import InputError

Service = dict[str, Any]

_FILES = ("-f", "--file")
_OF_THE_PROJECT = (*_FILES, "-p", "--project-name", "--project-directory", "--env-file", "--profile")
_WITH_VALUE = (
    *(*_OF_THE_PROJECT, "--ansi", "--progress", "--parallel", "--pull", "-t", "--timeout", "--wait-timeout"),
    *("--scale", "--exit-code-from", "--attach", "--no-attach"),
)
_TIMEOUT_S = 60


def is_compose(words: list[str]) -> bool:
    return bool(re.match(r"(\S*/)?(docker|podman)[- ]compose( |$)", " ".join(words[:2])))


@dataclass(frozen=True)
class ComposeCommand:
    program: list[str]
    options: list[tuple[str, str]]
    """Those that say which project is meant."""
    rest: list[str]
    """From its verb on."""
    services: list[str]
    folder: Path
    variables: Mapping[str, str]

    @classmethod
    def parse(cls, words: list[str], folder: Path, variables: Mapping[str, str]) -> Self:
        length = 1 + (words[1:2] == ["compose"])
        options, rest, names, remaining = [], list[str](), list[str](), iter(words[length:])
        for word in remaining:
            name, assigns, value = word.partition("=")
            following = [next(remaining, "")] if name in _WITH_VALUE and not assigns else []
            if name in _OF_THE_PROJECT and not rest:
                options.append((name, "".join(following) or value))
            elif rest or not word.startswith("-"):
                names += [word] * bool(rest and not word.startswith("-"))
                rest += [word, *following]
        return cls(words[:length], options, rest, names, folder, variables)

    @property
    def client(self) -> str:
        """Compose's own program may lie anywhere."""
        return self.program[0] if len(self.program) > 1 else Path(self.program[0]).name.removesuffix("-compose")

    @property
    def start(self) -> list[str]:
        """Up to its verb."""
        return [*self.program, *(word for option in self.options for word in option)]

    @property
    def home(self) -> Path:
        """The folder that names the project, and that its paths are relative to."""
        files = (Path(value).parent for name, value in self.options if name in _FILES)
        return (self.folder / (dict(self.options).get("--project-directory") or next(files, ""))).resolve()

    def from_input(self) -> list[str]:
        """The same command, for a project that is piped to it whole."""
        others = (
            word for option in self.options if option[0] not in (*_FILES, "--project-directory") for word in option
        )
        return [*self.program, "--project-directory", str(self.home), "--file", "-", *others, *self.rest]

    def config(self, *options: str) -> dict[str, Any]:
        """In its texts, `$$` stands for `$`. It may hold secrets."""
        # A service that is named starts whatever its profile is.
        env = {**self.variables, **({"COMPOSE_PROFILES": "*"} if self.services else {})}
        argv = [*self._installed(), *self.start[len(self.program) :], "config", *options]
        try:
            done = subprocess.run(
                argv, cwd=self.folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
            )
            project = None if done.returncode else yaml.safe_load(done.stdout)
        except (OSError, subprocess.TimeoutExpired, yaml.YAMLError) as error:
            raise InputError(
                f"`{' '.join(self.program)} config` gave no answer ({type(error).__name__}).",
                "Install Compose, which reads the file, or paste the `docker run` that does the same.",
            ) from None
        if not isinstance(project, dict) or not project.get("services"):
            cause = _complaint(done.stderr.decode(errors="replace")) if done.returncode else "it describes no services"
            raise InputError(
                f"Compose cannot read the project: {cause}.",
                f"Correct that; `{' '.join(self.program)} config` checks it.",
            )
        return project

    def service_in(self, project: Mapping[str, Any]) -> str:
        """The one that is named, or else the one that runs vLLM."""
        services = project["services"]

        def runs_vllm(name: str) -> bool:
            return any("vllm" in str(services[name].get(key)) for key in ("image", "entrypoint", "command"))

        candidates = self.services or list(services)
        if all(name in services for name in candidates):
            chosen = candidates if len(candidates) == 1 else list(filter(runs_vllm, candidates))
            if len(chosen) == 1:
                return chosen[0]
        raise InputError(
            f"It is not clear which service runs vLLM. The Compose file has: {', '.join(services)}.",
            "Name one of them after `up`.",
        )

    def name_of(self, project: Mapping[str, Any]) -> str:
        """The first Compose does not print it."""
        given = (value for name, value in self.options if name in ("-p", "--project-name"))
        name = project.get("name") or next(given, self.variables.get("COMPOSE_PROJECT_NAME") or self.home.name)
        return re.sub(r"[^a-z\d_-]", "", name.lower())

    def _installed(self) -> list[str]:
        """Some distributions have Compose as a program of its own, and not as the client's plugin."""
        apart = f"{Path(self.client).name}-compose"
        if len(self.program) == 1 or not shutil.which(apart):
            return self.program
        has_plugin = (
            shutil.which(self.client) and not subprocess.run([*self.program, "version"], capture_output=True).returncode
        )
        return self.program if has_plugin else [apart]


def _complaint(text: str) -> str:
    """Without Compose's warnings, and without the line of an env file that it may quote."""
    lines = [line.strip() for line in text.splitlines() if not re.search("level=warning|^WARN|is not set. Def", line)]
    said = re.sub(r"(variable name|quoted value) .*", r"\1", " ".join(lines))
    return Scrubber((), os.environ)(said)[:500].rstrip(". ")
