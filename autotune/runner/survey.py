"""What a worker's machine offers a command: its engine, its hardware and its model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.engine.command import ServeCommand
from autotune.engine.container import seen_from_host
from autotune.engine.devices import visible_devices
from autotune.engine.flags import problem_with, problems_in
from autotune.engine.installation import Installation, inspect_installation, tool_path
from autotune.engine.model import read_model
from autotune.engine.secrets import Secrets, hub_token
from autotune.engine.shape import ModelShape
from autotune.engine.spelling import spelt_out
from autotune.errors import InputError
from autotune.guard.machine import Machine, this_machine


@dataclass(frozen=True)
class Survey:
    command: ServeCommand
    """With the engine as it was found there."""
    installation: Installation
    machine: Machine
    shape: ModelShape | None
    model_size: tuple[int, ...]
    """For a local folder, whose contents can change under the same name."""
    warnings: tuple[str, ...]

    @property
    def kind(self) -> str:
        """Equal where measurements can share a front."""
        image = self.command.container.image_id.removeprefix("sha256:")[:12] if self.command.container else ""
        engine = f"vLLM {self.installation.version} ({image or self.command.executable})"
        model = f", with a model of {self.model_size[0]:,} bytes" if self.model_size else ""
        return f"{engine} on {self.machine.hardware}{model}"


def survey(
    command: ServeCommand,
    secrets: Secrets,
    unified: bool | None,
    devices: str | None = None,
    tell: Callable[[str], None] | None = None,
    drops_dead_flags: bool = False,
) -> Survey:
    installation = inspect_installation(command, tell or (lambda _: None), secrets)
    command = replace(command, executable=installation.executable, container=installation.container)
    command = spelt_out(command, installation.flags)
    if drops_dead_flags:
        command = replace(
            command, flags=tuple(each for each in command.flags if not problem_with(each, installation.flags))
        )
    for problem in problems_in(command, installation.flags):
        raise problem
    machine = this_machine(installation.version, devices or visible_devices(command), unified)
    if machine.gpus and "PATH" not in command.env and not command.container:
        command = command.with_env(tool_path(command.executable))
    try:
        shape = read_model(command, hub_token(command, secrets))
        warnings = () if shape else (f"Cannot read the size of {command.model}, so only its memory cap is budgeted.",)
    except InputError as error:
        # A wrapper may start the engine where other files and models exist.
        if installation.packaged:
            raise
        shape, warnings = None, (f"{error.message} The engine is a wrapper that may know better, so it is asked.",)
    outside = seen_from_host(command)
    local = shape and outside and Path(outside.model).is_dir()
    size = (shape.stored_bytes, shape.hidden) if shape and local else ()
    return Survey(command, installation, machine, shape, size, warnings)
