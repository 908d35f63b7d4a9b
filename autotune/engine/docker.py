"""Reads the `docker run` or `podman run` that is pasted around a serve command."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from autotune.engine.command import Container, Flag
from autotune.errors import InputError

_SHORT = {
    "a": "attach",
    "c": "cpu-shares",
    "d": "detach",
    "e": "env",
    "h": "hostname",
    "i": "interactive",
    "l": "label",
    "m": "memory",
    "p": "publish",
    "P": "publish-all",
    "q": "quiet",
    "t": "tty",
    "u": "user",
    "v": "volume",
    "w": "workdir",
}
# Every other option takes a value.
_SWITCHES = {
    *("detach", "disable-content-trust", "env-host", "http-proxy", "init", "interactive", "no-healthcheck"),
    *("no-hostname", "no-hosts", "oom-kill-disable", "passwd", "privileged", "publish-all", "quiet", "read-only"),
    *("read-only-tmpfs", "replace", "rm", "rmi", "sig-proxy", "tls-verify", "tty", "unsetenv-all", "use-api-socket"),
}


def is_client(word: str) -> bool:
    return Path(word).name in ("docker", "podman")


def after_run(words: list[str]) -> list[str] | None:
    """What follows `CLIENT run`, if the words start so."""
    for verb in (["run"], ["container", "run"]):
        if words and is_client(words[0]) and words[1 : len(verb) + 1] == verb:
            return words[len(verb) + 1 :]
    return None


def split_options(words: list[str]) -> tuple[list[Flag], list[str]]:
    """The options of `run`, and the image with all that follows it."""
    options, rest = [], list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word.startswith("--"):
            name, assigns, value = word[2:].partition("=")
            name = "network" if name == "net" else name
        else:
            # In `-itp80:80`, each letter is an option until one takes a value.
            while len(word) > 2 and word[2] != "=" and _SHORT.get(word[1]) in _SWITCHES:
                options.append(Flag(_SHORT[word[1]], (), (word[:2],)))
                word = "-" + word[2:]
            if word[1:2] not in _SHORT:
                raise InputError(f"`run` has no option {word[:2]}.", "Write a long option with two hyphens.")
            name, assigns, value = _SHORT[word[1]], word[2:3], word[2:].removeprefix("=")
        if assigns or name in _SWITCHES:
            options.append(Flag(name, (value,) if assigns else (), (word,)))
        elif rest:
            options.append(Flag(name, (rest[0],), (word, rest.pop(0))))
    if not rest:
        raise InputError("The container command names no image.", "Put the image after the options of `run`.")
    return options, rest


def parse_run(words: list[str], outer: Mapping[str, str], folder: Path) -> tuple[Container, dict[str, str], list[str]]:
    """The container, the variables that it is given, and the words after its image.

    `outer` holds the variables that were written before the command, which `-e NAME` passes on.
    """
    if not (after := after_run(words)):
        raise InputError(
            f"The command does not go on with `{Path(words[0]).name} run` and an image.",
            "Paste the `run` command that starts vLLM. Set the client's own options through its environment.",
        )
    options, (image, *rest) = split_options(after)
    env = {}
    files = [line for option in options if option.name == "env-file" for line in _lines(folder / option.values[0])]
    for entry in [*files, *(option.values[0] for option in options if option.name == "env")]:
        name, assigns, value = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise InputError("A variable of the container has no proper name.", "Write it as NAME=value.")
        if assigns or name in outer or name in os.environ:
            env[name] = value if assigns else outer.get(name, os.environ.get(name, ""))
    container = Container(image, tuple(option for option in options if option.name not in ("env", "env-file")))
    network = container.option("network") or ""
    if container.option("pod") or network == "none" or network.startswith(("container:", "ns:")):
        raise InputError(
            "The container has no network of its own, so a trial cannot be published on loopback.",
            "Remove --pod or --network for the study.",
        )
    return container, env, rest


def _lines(path: Path) -> list[str]:
    try:
        lines = (line.lstrip() for line in path.read_text(encoding="utf-8-sig").splitlines())
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InputError(f"Cannot read the --env-file {path}: {cause}.", "Check that file.") from None
    return [line for line in lines if line and not line.startswith("#")]


def mounts(container: Container) -> dict[str, str]:
    """The source of each mount, a host path or a volume's name, by its path in the container."""
    found = {}
    for option in container.options:
        if option.name == "volume":
            source, _, target = option.values[0].partition(":")
            found[target.partition(":")[0] or source] = source if target else ""
        elif option.name == "mount":
            keys = dict(part.partition("=")[::2] for part in option.values[0].split(","))
            target = keys.get("target") or keys.get("destination") or keys.get("dst") or ""
            found[target] = keys.get("source") or keys.get("src") or ""
    return {os.path.normpath(target): source for target, source in found.items()}


def host_path(container: Container, path: str) -> Path | None:
    """Where a path in the container lies on the host, if a folder or file is mounted there."""
    inside = PurePosixPath(container.option("workdir") or "", path)
    covering = [(target, source) for target, source in mounts(container).items() if inside.is_relative_to(target)]
    target, source = max(covering, default=("", ""))
    return Path(source, inside.relative_to(target)) if source.startswith(("/", ".")) else None
