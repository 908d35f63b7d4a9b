"""Checks all that the user gave, before any engine time is spent."""

import contextlib
import difflib
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.core.confirmation import DEFAULT_ROUNDS
from autotune.core.objective import Objective, parse_drift
from autotune.core.spec import BatchJob, Spec, WorkloadFacts
from autotune.engine.adapters import too_many_adapters
from autotune.engine.command import ServeCommand, is_variable, to_number
from autotune.engine.installation import Installation
from autotune.engine.memory import takes_what_is_free
from autotune.engine.parameters import parse_presets
from autotune.engine.rules import (
    PARALLEL_SIZES,
    beyond_this_host,
    context_length,
    lossy_changes,
    why_invalid,
    why_untunable,
)
from autotune.engine.secrets import Secrets, complete_secrets, fingerprints, hub_token
from autotune.engine.shape import ModelShape
from autotune.engine.space import Space, parse_space
from autotune.engine.speculation import fakes_acceptance
from autotune.errors import InputError
from autotune.guard.budget import Accountant
from autotune.replay.calls import too_long
from autotune.replay.load import choose_loads
from autotune.replay.models import Served
from autotune.runner.survey import Survey
from autotune.store.database import DEFAULT_DB, Database
from autotune.store.location import open_database
from autotune.store.store import Store, study_specs
from autotune.study.baseline import read_given
from autotune.study.listener import Listener
from autotune.study.named import check_words, digest_of, names_of, read_named
from autotune.study.options import Options, complete, manifest_of, reading
from autotune.study.placement import Placement, RayPlacement
from autotune.units import count, parse_duration
from autotune.workload import ReadOptions, Workload, read_workload
from autotune.workload.wording import texts_of, with_texts


@dataclass(frozen=True)
class Intake:
    options: Options
    workload: Workload
    spec: Spec
    """Its baseline is still the user's own command."""
    placement: Placement
    secrets: Secrets
    store: Store
    named: dict[str, ModelShape | None]
    """The other checkpoints and the drafters."""
    quality_check: tuple[str, ...] = field(repr=False)
    searches: bool = True

    @property
    def found(self) -> Survey:
        return self.placement.found

    def accountant(self) -> Accountant:
        found = self.found
        return Accountant(
            self.placement.machine(),
            self.spec.floor,
            found.shape,
            takes_what_is_free(found.installation.flags),
            self.named,
        )


def take_in_study(options: Options, listener: Listener, stack: contextlib.ExitStack) -> Intake:
    """The quick checks come first, so that a typo does not wait for the engine to be asked."""
    options, path, study_file = completed(options, listener)
    workload, placement = read_workload(path, reading(options)), (RayPlacement if options.ray else Placement)
    return take_in_workload(options, study_file, workload, placement(options, listener), listener, stack)


def completed(options: Options, listener: Listener) -> tuple[Options, Path, Path | None]:
    """With the workload, and the study file if the command is that file's."""
    own_command = options.names_engine
    options, study_file = complete(options)
    if study_file:
        listener.note(f"Reading {study_file}.")
    if not options.workload:
        raise InputError("No workload is given.", "Name a file of requests with --workload FILE.")
    return options, Path(options.workload), None if own_command else study_file


def take_in_workload(
    options: Options,
    study_file: Path | None,
    workload: Workload,
    placement: Placement,
    listener: Listener,
    stack: contextlib.ExitStack,
    job: BatchJob | None = None,
) -> Intake:
    kind, loads = choose_loads(options.concurrency, options.speed, options.rate, workload.timed)
    objective = Objective("latency" if kind == "speed" else "throughput")
    objective = objective.changed(options.goal, options.latency, options.slo).priced(options.target_rate, options.price)
    if objective.goal == "capacity" and kind == "concurrency" and not (loads or workload.has_sessions):
        kind = "rate"
    if options.own_load and (loads or kind != "concurrency" or objective.goal == "capacity"):
        raise InputError(
            "--own-load is for a batch job whose load is searched.",
            "Leave it out here. Listed loads, a timed workload and --goal capacity give both sides the same load.",
        )
    budget_s = None if options.budget is None else parse_duration(str(options.budget), "--budget")
    stall_s = parse_duration(str(options.stall_timeout), "--stall-timeout")
    start_s = parse_duration(str(options.start_timeout), "--start-timeout")
    given = read_given(options, study_file, workload.model)
    secrets = complete_secrets(given.command, given.secrets)

    space, presets = parse_space(options.tune or (), None), parse_presets(options.preset)
    if options.max_drift is not None:
        objective = replace(objective, max_drift=parse_drift(options.max_drift))
    checkpoints = names_of(options.checkpoint, "--checkpoint", given.command.model)
    drafters = names_of(options.drafter, "--drafter", given.command.model)
    check = check_words(options.quality_check, is_remote=bool(options.ray))
    if fakes_acceptance(given.command):
        raise InputError("The command fakes the acceptance of drafts.", "Remove `rejection_sample_method`.")

    stack.callback(placement.close)
    placement.take(given.command, secrets, _most_gpus(given.command, space))
    found = placement.found
    command, installation, machine, shape = found.command, found.installation, found.machine, found.shape
    _check_space(parse_space(options.tune or (), installation.flags), command, installation, options, listener)
    floor = machine.floor(None if options.memory_floor is None else str(options.memory_floor))
    if problem := why_untunable(command, shape):
        raise problem
    if reason := why_invalid(command, shape, machine.gpu_count):
        raise InputError(f"vLLM would refuse this command. {reason}", "Correct the command.")
    named = read_named(placement, checkpoints, drafters, hub_token(given.command, secrets), listener)
    for warning in (*found.warnings, *given.warnings, *_mapping(found, workload), *_cautions(found, workload)):
        listener.warn(warning)

    spec = Spec(
        given=given.written,
        model_size=found.model_size,
        workload=facts_of(workload, workload.options, options.output_tokens),
        engine_version=installation.version,
        hardware=machine.hardware,
        load_kind=kind,
        loads=loads,
        own_load=options.own_load,
        space=space,
        presets=presets,
        checkpoints=checkpoints,
        drafters=drafters,
        allow_lossy=bool(options.allow_lossy),
        quality_check=digest_of(check),
        requests=options.requests,
        output_tokens=options.output_tokens,
        max_tokens=options.max_tokens,
        temperature=options.temperature,
        seed=options.seed or 0,
        fingerprints=fingerprints(secrets),
        baseline=command,
        job=job,
        manifest=manifest_of(options),
        folder=str(Path.cwd()),
        unified=machine.unified,
        objective=objective,
        floor=floor,
        stall_timeout=stall_s,
        start_timeout=start_s,
        rounds=DEFAULT_ROUNDS if options.confirm is None else options.confirm,
        interim_analyses=options.confirm is None,
        trials=options.trials,
        budget_s=budget_s,
    )
    database = open_database(options.db or DEFAULT_DB, create=True)
    if database.on_network_disk():
        listener.warn(f"{database} is on a network disk, where SQLite can corrupt. Prefer a local --db.")
    store = Store(database, _name(database, spec, options.name, listener))
    return Intake(options, workload, spec, placement, secrets, store, named, check)


def facts_of(workload: Workload, read_with: ReadOptions, output_tokens: int | None) -> WorkloadFacts:
    return WorkloadFacts(
        str(workload.path),
        workload.digest,
        workload.format,
        len(workload),
        workload.span_s,
        workload.synthetic,
        output_tokens or max(0, int(workload.output_tokens.max())),
        workload.session_count if workload.has_sessions else None,
        with_texts(read_with, dict.fromkeys(texts_of(read_with), "")),
        workload.models,
        workload.largest_bound,
        workload.all_bounded,
    )


def _most_gpus(command: ServeCommand, space: Space) -> int:
    sizes = ([command.number(name), *map(to_number, space.get(name, ()))] for name in PARALLEL_SIZES)
    return math.prod(max(int(size or 1) for size in each) for each in sizes)


def _check_space(
    space: Space, command: ServeCommand, installation: Installation, options: Options, listener: Listener
) -> None:
    for name, values in space.items():
        if not options.allow_lossy and any(lossy_changes(command.with_settings({name: v}), command) for v in values):
            raise InputError(
                f"Tuning {name} changes the model's answers.",
                "Add --allow-lossy, which holds them to the baseline's on your prompts.",
            )
        if any(fakes_acceptance(command.with_settings({name: value})) for value in values):
            raise InputError(f"--tune {name} fakes the acceptance of drafts.", "Remove `rejection_sample_method`.")
        known = installation.variables
        if is_variable(name) and name.startswith("VLLM_") and known and name not in known:
            near = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, n=1))
            listener.warn(f"This vLLM does not list {name}, so tuning it may change nothing.{near}")


def _mapping(found: Survey, workload: Workload) -> list[str]:
    """Raises if an adapter is missing. Where the command does not show them all, the pilot asks the engine."""
    served = Served.by_command(found.command)
    loads_on_demand = "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in found.command.env
    if loads_on_demand or not (found.installation.packaged or served.has_lora):
        return []
    return served.notices(served.mapped(workload.models))


def _cautions(found: Survey, workload: Workload) -> list[str]:
    command, shape = found.command, found.shape
    of_command = [beyond_this_host(command, found.machine.gpu_count), too_many_adapters(command, workload.models)]
    cautions = [*filter(None, of_command), *workload.notices]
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
    stored = study_specs(database)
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
    parts = Path(spec.given.model).name, Path(spec.job.out if spec.job else spec.workload.path).name.partition(".")[0]
    name = stem = re.sub(r"[^\w.-]+", "-", "-".join(parts))[:150]
    taken = [name for name in stored if re.fullmatch(rf"{re.escape(stem)}(-\d+)?", name)]
    suffix = 1
    while name in stored:
        suffix += 1
        name = f"{stem}-{suffix}"
    if taken and not spec.job:
        changed = spec.differences(stored[taken[-1]])
        listener.note(f"Since the study {taken[-1]}, {' and '.join(changed)} changed, so this is a new one: {name}.")
    return name
