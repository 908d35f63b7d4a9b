"""Stands in for Docker's and Podman's clients under `autotune guard`, and gives each container the dead man's switch.

It comes first on the guarded command's PATH, so that it also meets the containers that a script starts.
"""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from autotune.engine import switch
from autotune.engine.compose import words_of
from autotune.engine.compose_file import ComposeCommand, is_compose
from autotune.engine.container import container_name, removal, top_process
from autotune.engine.docker import after_run, split_options
from autotune.engine.installation import cache_folder
from autotune.errors import AutotuneError, InputError

_CLIENTS = ("docker", "podman", "docker-compose", "podman-compose")


@dataclass(frozen=True)
class Clients:
    """Those of one guarded command."""

    folder: Path
    mark: int

    @classmethod
    def of(cls, identity: str, mark: int) -> "Clients":
        return cls(cache_folder() / f"guard-{identity[:16]}", mark)

    def installed(self, argv: list[str]) -> tuple[list[str], dict[str, str], list[list[str]]]:
        """The command to guard, its environment, and what tidies up after it."""
        found, env = {name: path for name in _CLIENTS if (path := shutil.which(name))}, dict(os.environ)
        if not (found or Path(argv[0]).name in _CLIENTS):
            return argv, env, []
        if _is_detached(argv) or (
            (words := after_run(argv)) and any(each.name == "interactive" for each in split_options(words)[0])
        ):
            raise InputError("A guarded container must run in the foreground, with no input.", "Remove -d and -i.")
        try:
            self.folder.mkdir(mode=0o700, parents=True)
            for name, path in found.items():
                (self.folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(self._in_place_of(path))} "$@"\n')
                (self.folder / name).chmod(0o700)
        except OSError as error:
            raise InputError(
                f"Cannot write {self.folder}: {error.strerror}.", "Set XDG_CACHE_HOME to a folder of yours."
            ) from None
        if Path(argv[0]).name in _CLIENTS and (path := shutil.which(argv[0])):
            argv = [*self._in_place_of(path), *argv[1:]]
        env["PATH"] = os.pathsep.join([str(self.folder), *os.get_exec_path()])
        return argv, env, [[switch.SHELL, str(self._farewells)], ["rm", "-rf", str(self.folder)]]

    def guarded(self, argv: list[str]) -> list[str]:
        """A client's command, with the switch if it starts a container."""
        if _is_detached(argv):
            print("autotune guard: a detached container is not guarded.", file=sys.stderr)
            return argv
        if is_compose(argv):
            command = ComposeCommand.parse(argv, Path(), os.environ)
            return self._up(command) if command.rest[:1] == ["up"] else argv
        return self._run(argv, words) if (words := after_run(argv)) and "--help" not in words[:1] else argv

    def _run(self, argv: list[str], words: list[str]) -> list[str]:
        options, (image, *_) = split_options(words)
        if not (name := next((each.values[0] for each in options if each.name == "name"), None)):
            argv = [*argv[: -len(words)], "--name", name := container_name(secrets.token_hex(8)), *words]
        elif top_process(argv[0], name):
            raise InputError(f"A container named {name} is running already.", "Stop it, or choose another --name.")
        _require_image(argv[0], image)
        is_kept = all(each.name != "rm" for each in options)
        for words in removal(argv[0], name)[: 1 if is_kept else 2]:
            self._at_the_end(words)
        return switch.switched(argv, self._new_pipe(), self.mark)

    def _up(self, command: ComposeCommand) -> list[str]:
        """Only vLLM's service is guarded. The others may be running already, and may have data to lose."""
        project, pipe = command.config(), self._new_pipe()
        service = project["services"][name := command.service_in(project)]
        client = shutil.which(command.client) or command.client
        self._at_the_end([*command.start, "kill", name])
        if image := service.get("image"):
            _require_image(client, image)
        if not (image and (config := switch.prepared(client, image, pipe))):
            return [*command.start, *command.rest]
        # The project's own texts have their escapes already.
        config = {key: [word.replace("$", "$$") for word in words or ()] for key, words in config.items()}
        entry = None if service.get("entrypoint") is None else words_of(service["entrypoint"])
        option, script, *rest = switch.wrapped(config, entry, words_of(service.get("command")))
        service |= {
            "entrypoint": [switch.SHELL],
            "command": [option, script.replace("$", "$$"), *rest],
            "restart": "no",
        }
        service.setdefault("volumes", []).append({"type": "bind", "source": str(pipe), "target": switch.PIPE})
        service.setdefault("ulimits", {})["locks"] = self.mark
        # It may hold secrets, so it reaches Compose through memory.
        with os.fdopen(os.memfd_create("compose"), "w") as file:
            print(json.dumps(project, default=str), file=file, flush=True)
            file.seek(0)
            os.dup2(file.fileno(), 0)
        return switch.holding(pipe, command.from_input())

    @property
    def _farewells(self) -> Path:
        return self.folder / "farewells"

    def _at_the_end(self, argv: list[str]) -> None:
        """For a container that could not have the switch, or was created and never started."""
        with self._farewells.open("a") as file:
            print(
                f"cd {shlex.quote(str(Path.cwd()))}; PATH={shlex.quote(os.environ['PATH'])} {shlex.join(argv)}",
                file=file,
            )

    def _new_pipe(self) -> Path:
        return self.folder / f"{os.getpid()}.switch"

    def _in_place_of(self, client: str) -> list[str]:
        return [sys.executable, "-P", "-m", __spec__.name, str(self.folder), str(self.mark), client]


def _is_detached(argv: list[str]) -> bool:
    if is_compose(argv):
        rest = ComposeCommand.parse(argv, Path(), {}).rest
        return rest[:1] == ["up"] and not {"-d", "--detach", "--wait"}.isdisjoint(rest)
    words = after_run(argv)
    return bool(words and words[0] != "--help" and any(each.name == "detach" for each in split_options(words)[0]))


def _require_image(client: str, image: str) -> None:
    """`run` would pull it, but the switch needs its entry point first."""
    if switch.ask_daemon([client, "image", "inspect", image]).returncode:
        subprocess.run([client, "pull", image], stdin=subprocess.DEVNULL, stdout=sys.stderr, check=False)


def main(folder: str, mark: str, *argv: str) -> None:
    os.environ["PATH"] = os.pathsep.join(each for each in os.get_exec_path() if each != folder)
    try:
        guarded = Clients(Path(folder), int(mark)).guarded(list(argv))
    except AutotuneError as error:
        print(f"Error: {error.message}\n{error.remedy}", file=sys.stderr)
        sys.exit(error.exit_status)
    os.execv(guarded[0], guarded)


if __name__ == "__main__":
    main(*sys.argv[1:])
