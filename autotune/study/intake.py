"""Checks all that the user gave, before any engine time is spent."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.engine.command import ServeCommand
from autotune.engine.flags import problems_in
from autotune.engine.installation import Installation, inspect_installation, tool_path
from autotune.engine.model import ModelShape, read_model
from autotune.engine.rules import context_length, why_invalid
from autotune.engine.secrets import Secrets, complete_secrets, hub_token
from autotune.errors import InputError
from autotune.guard.budget import Accountant
from autotune.guard.machine import this_machine
from autotune.replay.calls import too_long
from autotune.replay.load import choose_loads
from autotune.replay.watch import DEFAULT_STALL_S
from autotune.store.database import DEFAULT_DB, Database
from autotune.store.store import Store, from_json, study_specs
from autotune.study.baseline import read_given
from autotune.study.listener import Listener
from autotune.study.options import Options, complete, reading
from autotune.study.rule import Rule
from autotune.study.space import parse_space
from autotune.study.spec import Spec, WorkloadFacts
from autotune.study.verdict import DEFAULT_ROUNDS
from autotune.units import count, parse_duration
from autotune.workload import Workload, read_workload


@dataclass(frozen=True)
class Intake:
    options: Options
    workload: Workload
    spec: Spec
    """Its baseline is still the user's own command."""
    installation: Installation
    shape: ModelShape | None
    secrets: Secrets
    store: Store

    def accountant(self) -> Accountant:
        visible = self.spec.baseline.env.get("CUDA_VISIBLE_DEVICES")
        return Accountant(
            this_machine(self.spec.engine_version, visible, self.spec.unified), self.spec.floor, self.shape
        )


def take_in(options: Options, listener: Listener) -> Intake:
    """The quick checks come first, so that a typo does not wait for the engine to be asked."""
    own_command = bool(options.command)
    options, study_file = complete(options)
    if study_file:
        listener.note(f"Reading {study_file}.")
    if not options.workload:
        raise InputError("No workload is given.", "Name a file of requests with --workload FILE.")
    workload = read_workload(Path(options.workload), reading(options))
    kind, loads = choose_loads(options.concurrency, options.speed, options.rate, workload.timed)
    rule = Rule("latency" if kind == "speed" else "throughput").changed(options.goal, options.latency, options.slo)
    budget_s = None if options.budget is None else parse_duration(str(options.budget), "--budget")
    stall = DEFAULT_STALL_S if options.stall_timeout is None else options.stall_timeout
    stall_s = parse_duration(str(stall), "--stall-timeout")
    given = read_given(options, None if own_command else study_file, workload.model)
    secrets = complete_secrets(given.command, given.secrets)

    installation = inspect_installation(given.command.executable, given.command.plain_env, listener.note)
    command = replace(given.command, executable=installation.executable)
    for problem in problems_in(command, installation.flags):
        raise problem
    space = parse_space(options.tune or (), installation.flags)
    machine = this_machine(installation.version, command.env.get("CUDA_VISIBLE_DEVICES"), options.unified_memory)
    if machine.gpus and "PATH" not in command.env:
        command = command.with_env(tool_path(command.executable))
    floor = machine.floor(None if options.memory_floor is None else str(options.memory_floor))
    shape = _shape(command, installation, secrets, listener)
    if reason := why_invalid(command, shape, len(machine.gpus)):
        raise InputError(f"vLLM would refuse this command. {reason}", "Correct the command.")
    for warning in (*given.warnings, *_cautions(command, shape, workload)):
        listener.warn(warning)

    spec = Spec(
        given=given.written,
        model_size=(shape.stored_bytes, shape.kv_values, shape.hidden)
        if shape and Path(command.model).is_dir()
        else (),
        workload=WorkloadFacts(
            str(workload.path),
            workload.digest,
            workload.format,
            len(workload),
            workload.span_s,
            workload.synthetic,
            options.output_tokens or max(0, int(workload.output_tokens.max())),
        ),
        engine_version=installation.version,
        hardware=machine.hardware,
        load_kind=kind,
        loads=loads,
        space=space,
        requests=options.requests,
        output_tokens=options.output_tokens,
        max_tokens=options.max_tokens,
        temperature=options.temperature,
        seed=options.seed or 0,
        baseline=command,
        folder=str(Path.cwd()),
        unified=machine.unified,
        rule=rule,
        floor=floor,
        stall_timeout=stall_s,
        rounds=DEFAULT_ROUNDS if options.confirm is None else options.confirm,
        second_look=options.confirm is None,
        trials=options.trials,
        budget_s=budget_s,
    )
    database = Database(options.db or DEFAULT_DB, create=True)
    if database.on_network_disk():
        listener.warn(f"{database.path} is on a network disk, where SQLite can corrupt. Prefer a local --db.")
    store = Store(database, _name(database, spec, options.name, listener))
    return Intake(options, workload, spec, installation, shape, secrets, store)


def _shape(
    command: ServeCommand, installation: Installation, secrets: Secrets, listener: Listener
) -> ModelShape | None:
    try:
        shape = read_model(command, hub_token(command, secrets))
    except InputError as error:
        # A wrapper may start the engine where other files and models exist.
        if installation.packaged:
            raise
        listener.warn(f"{error.message} The engine is a wrapper that may know better, so it is asked.")
        return None
    if shape is None:
        listener.warn(f"Cannot read the size of {command.model}, so only its memory cap is budgeted.")
    return shape


def _cautions(command: ServeCommand, shape: ModelShape | None, workload: Workload) -> list[str]:
    cautions = []
    if workload.skipped:
        first = workload.skipped[0]
        cautions.append(
            f"{count(len(workload.skipped), 'row')} of the workload held no request, the first at "
            f"{workload.unit} {first.line}: {first.reason.rstrip('.')}. `autotune inspect` lists them."
        )
    context = context_length(command, shape)
    if context and workload.synthetic and workload.sizes.min() >= context:
        raise too_long(context)
    if command.get("disable-log-stats"):
        cautions.append("--disable-log-stats hides the engine's progress, so a long prefill can look like a stall.")
    return cautions


def _name(database: Database, spec: Spec, wanted: str | None, listener: Listener) -> str:
    """The study that this one continues, or a name for a new one. Unlike trials never share a study."""
    stored = {name: from_json(Spec, each) for name, each in study_specs(database).items()}
    if wanted:
        if wanted in stored and (changed := spec.differences(stored[wanted])):
            raise InputError(
                f"The study {wanted} cannot be resumed, because {' and '.join(changed)} changed.",
                "Choose another --name for a new study, or restore what changed.",
            )
        return wanted
    for name in reversed(stored):
        if not spec.differences(stored[name]):
            return name
    parts = Path(spec.given.model).name, Path(spec.workload.path).name.partition(".")[0]
    name = stem = re.sub(r"[^\w.-]+", "-", "-".join(parts))[:150]
    taken = [name for name in stored if re.fullmatch(rf"{re.escape(stem)}(-\d+)?", name)]
    suffix = 1
    while name in stored:
        suffix += 1
        name = f"{stem}-{suffix}"
    if taken:
        changed = spec.differences(stored[taken[-1]])
        listener.note(f"Since the study {taken[-1]}, {' and '.join(changed)} changed, so this is a new one: {name}.")
    return name
