"""A Compose project: its files merged, its variables filled in, and its long forms made short."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar

import yaml
from dotenv import dotenv_values

from autotune.engine.config_file import read_yaml
from autotune.engine.credentials import is_secret
from autotune.engine.secrets import REFERENCE
from autotune.engine.shell import VARIABLE, value_of
from autotune.errors import InputError

_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_REPLACED = ("command", "entrypoint")

Service = dict[str, Any]


class _TextLoader(yaml.SafeLoader):
    """Leaves `0.90`, `no` and `22:22` as they are written."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        start: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


@dataclass(frozen=True)
class Project:
    name: str
    folder: Path
    services: dict[str, Service]
    volumes: dict[str, Any]
    variables: Mapping[str, str]

    def service(self, name: str) -> Service:
        """With its variables filled in, and its ports and volumes as `run` writes them."""
        service: Service = self._filled({key: value for key, value in self.services[name].items() if value is not None})
        env = service.get("environment", {})
        service["environment"] = {key: self.variables.get(key) if env[key] is None else env[key] for key in env}
        service["ports"] = [_port(each) for each in service.get("ports", ())]
        mounts = service.get("volumes", ())
        in_memory = [each for each in mounts if isinstance(each, dict) and each.get("type") == "tmpfs"]
        service["volumes"] = [self._volume(each) for each in mounts if each not in in_memory]
        if in_memory:
            service["tmpfs"] = [*service.get("tmpfs", ()), *(each["target"] for each in in_memory)]
        return service

    def _filled(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._filled(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._filled(each) for each in value]
        if value is None or self._is_exported_secret(value):
            return value
        return re.sub(rf"\$\$|{VARIABLE.pattern}", lambda match: self._value(match[0]), value)

    def _is_exported_secret(self, text: str) -> bool:
        """Such a reference is kept, so that an export names the user's own variable."""
        name = reference[1] or reference[2] if (reference := REFERENCE.fullmatch(text)) else ""
        return is_secret(name, os.environ.get(name, "")) and os.environ[name] == self.variables[name]

    def _value(self, reference: str) -> str:
        if reference == "$$":
            return "$"
        # Unlike a shell under `set -u`, Compose reads a variable that is not set as empty.
        plain = re.fullmatch(r"\$\{?([A-Za-z_]\w*)\}?", reference)
        return self.variables.get(plain[1], "") if plain else value_of(reference, self.variables)

    def _volume(self, mount: Any) -> str:
        if isinstance(mount, dict):
            mode = ["ro"] if mount.get("read_only") == "true" else []
            mount = ":".join(filter(None, [mount.get("source"), mount["target"], *mode]))
        source, colon, rest = mount.partition(":")
        if not colon:
            return str(mount)
        if source.startswith(("/", ".", "~")):
            return f"{os.path.normpath(self.folder / Path(source).expanduser())}:{rest}"
        declared = self.volumes.get(source) or {}
        return f"{declared.get('name') or (source if declared.get('external') else f'{self.name}_{source}')}:{rest}"


def read_project(
    folder: Path, *, files: Sequence[str], env_files: Sequence[str], name: str | None, variables: Mapping[str, str]
) -> Project:
    paths = [folder / file for file in files] or _default_files(folder)
    home = paths[0].parent.absolute()
    content = reduce(
        _merged, (_with_mapped_variables(read_yaml(path, "the Compose file", _TextLoader)) for path in paths)
    )
    services = content.get("services")
    if not isinstance(services, dict) or not services or not all(isinstance(each, dict) for each in services.values()):
        raise InputError(f"{paths[0]} describes no services.", "Name the Compose file with `-f FILE`.")
    named = [str((folder / file).absolute()) for file in env_files]
    variables = {**read_variables(named or [{"path": ".env", "required": "false"}], home), **variables}
    name = name or variables.get("COMPOSE_PROJECT_NAME") or content.get("name") or home.resolve().name
    return Project(
        re.sub(r"[^a-z\d_-]", "", str(name).lower()), home, services, content.get("volumes") or {}, variables
    )


def read_variables(files: Any, folder: Path) -> dict[str, str]:
    """From what `env_file` names."""
    found: dict[str, str] = {}
    for entry in [files] if isinstance(files, str) else files or ():
        path = folder / (entry if isinstance(entry, str) else entry["path"])
        if isinstance(entry, dict) and entry.get("required") == "false" and not path.is_file():
            continue
        try:
            with path.open(encoding="utf-8-sig") as file:
                found |= {name: value for name, value in dotenv_values(stream=file).items() if value is not None}
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise InputError(f"Cannot read the variables in {path}: {cause}.", "Check that file.") from None
    return found


def _default_files(folder: Path) -> list[Path]:
    if not (path := next((folder / name for name in _FILES if (folder / name).is_file()), None)):
        raise InputError(f"There is no Compose file in {folder.absolute()}.", "Name it: docker compose -f FILE up")
    return [path, *sorted(folder.glob(f"{path.stem}.override.y*ml"))[:1]]


def _with_mapped_variables(content: dict[str, Any]) -> dict[str, Any]:
    """`environment` may be a list or a mapping, and files merge by the variable."""
    services = content.get("services")
    for service in services.values() if isinstance(services, dict) else ():
        if isinstance(service, dict) and isinstance(listed := service.get("environment"), list):
            pairs = (str(entry).partition("=") for entry in listed)
            service["environment"] = {name: value if assigns else None for name, assigns, value in pairs}
    return content


def _merged(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {
            key: value if key in _REPLACED else _merged(first.get(key), value) for key, value in second.items()
        }
    if isinstance(first, list) and isinstance(second, list):
        return first + [each for each in second if each not in first]
    return second


def _port(port: Any) -> str:
    if isinstance(port, str):
        return port
    return ":".join(filter(None, [port.get("host_ip"), port.get("published"), port["target"]]))
