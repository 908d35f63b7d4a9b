"""From the command that the user runs today to the nearest one that is safe to measure."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.engine.command import ServeCommand, describe_settings
from autotune.engine.devices import VISIBLE, on_devices
from autotune.engine.flags import Catalogue
from autotune.engine.installation import carried_variables
from autotune.engine.memory import COMPILERS
from autotune.engine.parse import parse_command
from autotune.engine.secrets import Secrets, hide_secrets
from autotune.engine.space import parse_space
from autotune.errors import InputError
from autotune.guard.budget import Accountant
from autotune.manifest.launching import command_of
from autotune.study.options import Options, manifest_of, model_beside


@dataclass(frozen=True)
class Given:
    written: ServeCommand
    """With only the variables that the user wrote down."""
    command: ServeCommand
    """With those of the environment too."""
    secrets: Secrets
    warnings: list[str]


def read_given(options: Options, study_file: Path | None, named_model: str | None = None) -> Given:
    """Takes the baseline from a manifest, a command, a model, or the model that the workload names."""
    folder = study_file.parent if study_file else Path()
    if manifest := manifest_of(options):
        written, warnings = command_of(manifest, on_local_engine=bool(options.vllm))
    elif options.command:
        written, warnings = parse_command(options.command, folder)
    elif model := options.model or named_model:
        written, warnings = ServeCommand(model), []
    else:
        raise InputError(
            "Nothing names the model to serve.",
            "Add the command that you run today, as in `-- vllm serve MODEL ...`, or --model MODEL.",
        )
    if not written.container:
        written = replace(written, model=model_beside(folder, written.model))
    env = {name: str(int(value) if isinstance(value, bool) else value) for name, value in (options.env or {}).items()}
    for name, value in env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z_0-9]*", name) or "\0" in value:
            raise InputError(
                f"`env` has {name.partition('=')[0]!r}, which cannot be a variable.",
                "Use letters, digits and underscores for its name, and text for its value.",
            )
    env |= written.env
    if options.vllm and written.container:
        warnings.append("--vllm is ignored, because the engine is the one in the image.")
    elif options.vllm:
        written = replace(written, executable=str(options.vllm))
    written = replace(written, env=env)
    # A container inherits nothing, and on a cluster Ray chooses the GPUs.
    carried = {} if written.container else carried_variables()
    carried = {name: value for name, value in carried.items() if not (options.ray and name == VISIBLE)}
    command = replace(written, env=carried | written.env)
    if options.gpus is not None:
        written, command = (on_devices(each, ",".join(gpu_list(options))) for each in (written, command))
    command, secrets = hide_secrets(command, parse_space(options.tune or (), None))
    return Given(replace(command, env={name: command.env[name] for name in written.env}), command, secrets, warnings)


def gpu_list(options: Options) -> list[str]:
    given = options.gpus
    names = [str(name).strip() for name in (str(given).split(",") if isinstance(given, str | int) else given or ())]
    if not all(name.isdecimal() or name.startswith(("GPU-", "MIG-")) for name in names) or len(set(names)) < len(names):
        raise InputError(f"--gpus is {given!r}, which is not a list of different GPUs.", "Write it like 0,1.")
    return names


def require_own_share(command: ServeCommand, accountant: Accountant) -> None:
    """A launch that may not fit is tried under the watchdog, but never beside another."""
    budget, machine = accountant.budget(command), accountant.machine
    if machine.launches > 1 and machine.unified and budget and (excess := budget.too_much() or budget.uncounted()):
        raise InputError(f"{machine.launches} launches do not fit side by side. {excess}", "Lower --parallel.")


def make_safe(command: ServeCommand, accountant: Accountant, flags: Catalogue | None) -> tuple[ServeCommand, list[str]]:
    """The nearest safe command, and a sentence for each change that the user should know of."""
    budget, changes = accountant.budget(command), []
    if budget and (error := budget.impossible()):
        require_own_share(command, accountant)
        raise error
    cap = accountant.safe_cap(command)
    safe = command.with_settings(cap if flags is None or cap.keys() <= flags.keys() else {})
    require_own_share(safe, accountant)
    changed, after = describe_settings(safe.changes_from(command)), accountant.budget(safe)
    if after and (remaining := after.too_much()):
        lowered = f" The baseline has {changed}, the least that can start." if changed else ""
        changes.append(
            f"Your command is unsafe here, and no memory cap cures that.{lowered} {remaining} "
            "It is tried under the watchdog."
        )
    elif changed:
        excess = budget and budget.too_much()
        why = (
            f"Your command is unsafe here. {excess}"
            if excess
            else "The engine's memory is host RAM, so it needs a cap."
        )
        if (launches := accountant.machine.launches) > 1:
            why += f" {launches} launches share the host's memory."
        changes.append(f"{why} The baseline is the nearest safe command, with {changed}.")
    if after and (gap := after.uncounted()):
        changes.append(f"Your command may be unsafe here. {gap} It is tried under the watchdog.")
    if share := accountant.share_that_is_free(safe):
        safe = safe.with_settings(share)
        changes.append(
            "vLLM starts only if its share of the memory is free, even with a cache of fixed size. "
            f"So the baseline has {describe_settings(share)}."
        )
    return safe.with_env({COMPILERS: str(accountant.compiler_jobs(safe))}), changes
