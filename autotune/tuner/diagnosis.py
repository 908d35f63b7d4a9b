"""What can be said about a command without launching it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from autotune.engine.command import ServeCommand
from autotune.engine.devices import visible_devices
from autotune.engine.flags import problem_with
from autotune.engine.installation import Installation, inspect_installation
from autotune.engine.model import ModelShape, read_model
from autotune.engine.rules import context_length, why_invalid
from autotune.engine.secrets import hub_token
from autotune.errors import InputError
from autotune.guard.budget import Accountant, Budget
from autotune.guard.machine import described_machine, this_machine
from autotune.tuner.baseline import make_safe, read_given
from autotune.tuner.options import Options
from autotune.units import format_size


@dataclass
class Diagnosis:
    budget: list[tuple[str, str]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """What keeps the command from starting, or does nothing."""
    safer: ServeCommand | None = None


def diagnose(options: Options, described: str | None, tell: Callable[[str], None]) -> Diagnosis:
    if not options.command:
        raise InputError("There is no command to check.", "Give it after `--`: autotune doctor -- vllm serve MODEL")
    machine = described_machine(described) if described else None
    given, found = read_given(options, None), Diagnosis()
    command = given.written if machine else given.command
    found.warnings += given.warnings
    installation = _installation(command, options, found, tell)
    if machine is None:
        version = installation.version if installation else ""
        machine = this_machine(version, visible_devices(command), options.unified_memory)
    elif options.unified_memory is not None:
        machine = replace(machine, unified=options.unified_memory)
    floor = machine.floor(None if options.memory_floor is None else str(options.memory_floor))
    shape = _shape(command, hub_token(given.command, given.secrets), found, here=not described)
    accountant, flags = Accountant(machine, floor, shape), installation.flags if installation else None

    problems = {flag.subject: problem for flag in command.flags if (problem := problem_with(flag, flags))}
    found.errors += map(str, problems.values())
    command = command.without(*problems)
    found.errors += filter(None, [why_invalid(command, shape, machine.gpu_count)])
    budget = accountant.budget(command)
    kind = "The engine's memory is host RAM" if machine.unified else "The GPUs have memory of their own"
    found.budget = [("Machine", f"{described or machine.hardware}. {kind}.")]
    found.budget += [("Host", f"{format_size(machine.available)} available, with a floor of {format_size(floor)}")]
    if budget is None:
        found.safer = replace(command, env=given.written.env) if problems else None
        found.remarks.append("The GPU's memory cannot be read, so nothing is budgeted. Try --machine gpu:24GiB.")
        return found
    found.budget += _rows(budget, command, shape)
    try:
        safe, _ = make_safe(command, accountant, flags)
    except InputError as error:
        found.errors.append(str(error))
        return found
    found.errors += filter(None, [budget.too_little()])
    if excess := budget.too_much():
        risk = " On unified memory that can freeze the host, with no log." if machine.unified else ""
        found.warnings.append(f"This command is unsafe. {excess}{risk}")
    elif safe.flags != command.flags:
        found.warnings.append("This command sets no memory cap, and newer vLLM then takes all that is free.")
    if safe.flags != command.flags or problems:
        found.safer = replace(safe, env={name: safe.env[name] for name in (*given.written.env, "MAX_JOBS")})
    if (after := accountant.budget(safe)) and after.too_much():
        found.warnings.append("No memory cap leaves the full margin. Use a smaller model or a shorter context.")
    if safe.env["MAX_JOBS"] != command.env.get("MAX_JOBS") and machine.gpus:
        found.remarks.append(
            f"Set MAX_JOBS={safe.env['MAX_JOBS']}: otherwise kernel compilation can start twenty jobs of 3 to 8 GiB."
        )
    return found


def _installation(
    command: ServeCommand, options: Options, found: Diagnosis, tell: Callable[[str], None]
) -> Installation | None:
    try:
        return inspect_installation(command, tell)
    except InputError as error:
        if options.vllm:
            raise
        remedy = "" if command.container else "; --vllm names one"
        found.remarks.append(f"{error.message} So only flags that are known to be dead are caught{remedy}.")
        return None


def _shape(command: ServeCommand, token: str | None, found: Diagnosis, *, here: bool) -> ModelShape | None:
    cause = f"The size of {command.model} cannot be read."
    try:
        if shape := read_model(command, token):
            return shape
    except InputError as error:
        if here:
            found.warnings.append(str(error))
            return None
        cause = error.message
    found.remarks.append(f"{cause} Only the memory cap is budgeted; a folder with its config.json gives the rest.")
    return None


def _rows(budget: Budget, command: ServeCommand, shape: ModelShape | None) -> list[tuple[str, str]]:
    rows = [("Engine", f"{format_size(budget.engine)} of {budget.pool}, by its memory cap")]
    if shape and budget.weights is not None and budget.cache is not None:
        cache, context = max(budget.cache, 0), context_length(command, shape)
        each = f"{shape.token_bytes(command):,} bytes a token"
        each += f" and {format_size(shape.state_bytes)} a sequence" if shape.state_bytes else ""
        if context and budget.one_request:
            each += f": {cache // budget.one_request:,} requests of the full {context:,} tokens at once"
        rows += [
            ("  weights", format_size(budget.weights)),
            ("  activations", format_size(budget.activations)),
            ("  KV cache", f"{format_size(cache)}, at {each}"),
        ]
    if budget.margin:
        rows.append(("Margin", f"{format_size(budget.margin)}, for start-up and the server's other processes"))
    spare = budget.room - budget.need
    verdict = f"{format_size(spare)} to spare" if spare >= 0 else f"{format_size(-spare)} too much"
    return [
        *rows,
        ("Total", f"{format_size(budget.need)} against room for {format_size(budget.room)}: {verdict}"),
    ]
