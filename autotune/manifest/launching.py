"""The command that does on this machine what a manifest's service does in its cluster."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from autotune.engine.command import CHECKPOINT, Flag, ServeCommand, is_variable
from autotune.engine.parse import parse_command
from autotune.engine.switch import ask_daemon
from autotune.errors import InputError
from autotune.manifest.document import Document
from autotune.manifest.reader import service_in
from autotune.manifest.service import Manifest, Mount, Service
from autotune.manifest.variables import Variables, variables_of

_UNITS = {"": 1} | {unit + i: (1024 if i else 1000) ** at for at, unit in enumerate("KMGT", 1) for i in ("", "i")}


def command_of(manifest: Manifest, on_local_engine: bool) -> tuple[ServeCommand, list[str]]:
    """In its own image if Docker has that, and else on the local `vllm`. It still holds any secrets."""
    service = service_in(Document.read(Path(manifest.path)), manifest.service)
    for each in manifest.volumes:
        if not (path := each.partition("=")[2]) or not os.path.exists(Path(path).expanduser()):  # noqa: PTH110
            raise InputError(f"--volume {each} names nothing on this machine.", "Write it as NAME=PATH.")
    is_local = on_local_engine or not service.image or (bool(shutil.which("vllm")) and not _is_pulled(service.image))
    variables, folders = variables_of(service, os.environ), _folders(service, manifest, is_local)
    command, warnings = _as_container(service, variables, folders)
    for mount in (each for each in service.mounts if each.path not in folders):
        command, remarks = _without_mount(command, mount)
        warnings += remarks
    if is_local and service.image and not on_local_engine:
        warnings.append(f"Docker does not have {service.image}, so the local `vllm` runs. To use the image, pull it.")
    return _on_the_host(command, folders) if is_local else command, [*service.warnings, *variables.warnings, *warnings]


def as_written(service: Service, manifest: Manifest) -> ServeCommand:
    """With the cluster's own paths, and nothing of this machine. It is never launched."""
    return _as_container(service, variables_of(service, None), _folders(service, manifest, is_local=True))[0]


def differences(written: ServeCommand, stored: ServeCommand) -> list[str]:
    """The settings in which a manifest is not a stored command. A path or a secret says nothing, since ours differ."""

    def is_telling(name: str) -> bool:
        texts = [str(each.get(name)) for each in (written, stored)]
        is_ours = any(re.search(r"""(^|[="])\.*/|\$\{""", each) for each in texts)
        return not (is_ours or is_variable(name) or name in ("host", "port", "served-model-name"))

    moved = replace(written, model=stored.model)
    names = [*[CHECKPOINT] * (written.model != stored.model), *moved.changes_from(stored)]
    return ["the model" if name == CHECKPOINT else f"--{name}" for name in filter(is_telling, names)]


def _is_pulled(image: str) -> bool:
    return bool(shutil.which("docker")) and not ask_daemon(["docker", "image", "inspect", "--", image]).returncode


def _folders(service: Service, manifest: Manifest, is_local: bool) -> dict[str, str]:
    """What stands for each volume here, by its mount's path. In a pod like the service's, that is there already."""
    given = dict(each.partition("=")[::2] for each in manifest.volumes)
    names = dict.fromkeys(each.name for each in service.mounts)
    for name in given.keys() - names.keys():
        remedy = f"Write it as NAME=PATH, with one of: {', '.join(names)}." if names else "Leave --volume out."
        raise InputError(f"The service has no volume {name}.", remedy)
    found = {}
    for mount in service.mounts:
        source = given.get(mount.name, mount.host_path)
        if source and os.path.exists(path := Path(source, mount.sub_path).expanduser().absolute()):  # noqa: PTH110
            found[mount.path] = str(path)
        elif is_local and mount.name not in given and os.path.exists(mount.path):  # noqa: PTH110
            found[mount.path] = mount.path
    return found


def _as_container(service: Service, variables: Variables, folders: Mapping[str, str]) -> tuple[ServeCommand, list[str]]:
    entry, arguments = ([*map(variables.expanded, each)] for each in (service.entrypoint, service.arguments))
    if service.image.startswith("-"):
        raise InputError(f"The image of {service.name} is no image's name.", "Correct it.")
    words = ["docker", "run", "--ipc=host", *[f"--gpus={service.gpus}"] * bool(service.gpus)]
    if size := re.fullmatch(r"(\d+(?:\.\d+)?)([kKMGT]i?)?", service.memory):
        words.append(f"--memory={float(size[1]) * _UNITS[(size[2] or '').capitalize()] // 2**20:.0f}m")
    words += [f"--volume={folder}:{path}" for path, folder in folders.items()]
    words += [f"--env={name}={value}" for name, value in variables.values.items() if name != "VLLM_ADDITIONAL_ARGS"]
    words += [f"--entrypoint={each}" for each in entry[:1]]
    return parse_command([*words, service.image or "image", *entry[1:], *arguments])


def _within(path: str) -> re.Pattern[str]:
    return re.compile(rf"""(?<![\w./-]){re.escape(path)}(?![^/"',])""")


def _without_mount(command: ServeCommand, mount: Mount) -> tuple[ServeCommand, list[str]]:
    """A cache can be done without, and a variable that points into it is dropped."""
    inside, option = _within(mount.path), f"--volume {mount.name}=PATH"
    what = f"the volume {mount.name} ({mount.source}, at {mount.path})"
    command = command.without("download-dir") if inside.search(str(command.get("download-dir"))) else command
    if any(map(inside.search, (command.model, *(value for flag in command.flags for value in flag.values)))):
        raise InputError(f"The command reads from {what}, which is not on this machine.", f"Name a copy with {option}.")
    command = replace(command, env={name: value for name, value in command.env.items() if not inside.search(value)})
    return command, [f"Trials run without {what}. To supply it, add {option}."] * (mount.source != "emptyDir")


def _on_the_host(command: ServeCommand, folders: Mapping[str, str]) -> ServeCommand:
    def here(text: str) -> str:
        path = max((each for each in folders if _within(each).search(text)), key=len, default=None)
        return _within(path).sub(lambda _: folders[path], text) if path else text

    flags = (
        flag if (values := tuple(map(here, flag.values))) == flag.values else Flag(flag.name, values)
        for flag in command.flags
    )
    env = {name: here(value) for name, value in command.env.items()}
    if cache := next((folder for path, folder in folders.items() if path.endswith("/.cache/huggingface")), None):
        env = {"HF_HOME": cache} | env
    is_renamed = here(command.model) != command.model and not command.values("served-model-name")
    named = [Flag("served-model-name", (command.model,))] * is_renamed
    return ServeCommand(here(command.model), (*flags, *named), env)
