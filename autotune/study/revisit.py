"""Takes up a stored study without its command line: to confirm its verdict, and what a check shares with that."""

import contextlib
from dataclasses import replace
from pathlib import Path

from autotune.core.confirmation import DEFAULT_ROUNDS
from autotune.core.spec import Spec
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.rules import gpus_used
from autotune.engine.secrets import Secrets, complete_secrets, fingerprints, hub_token
from autotune.errors import AutotuneError, InputError
from autotune.runner.survey import Survey
from autotune.store.database import DEFAULT_DB
from autotune.store.location import open_database
from autotune.store.store import Store, find_study
from autotune.study.intake import Intake
from autotune.study.listener import Listener
from autotune.study.named import read_named
from autotune.study.options import Options, reading
from autotune.study.placement import Placement, RayPlacement
from autotune.verdict.front import nearest_miss
from autotune.verdict.standing import contenders
from autotune.workload import ReadOptions, Workload, read_workload
from autotune.workload.wording import texts_of, with_texts


def take_in_confirmation(options: Options, listener: Listener, stack: contextlib.ExitStack) -> Intake:
    store, study = stored_study(options)
    stored = study.spec
    if not study.measured:
        raise InputError(
            f"The study {study.name} has no complete trial to confirm.",
            "Run the `autotune study` command that made it, to go on with the search.",
        )
    objective = stored.objective.changed(options.goal, options.latency, options.slo)
    objective = objective.priced(options.target_rate, options.price)
    _require_candidate(study.judged_by(objective))
    workload, _ = stored_workload(store, stored, options)
    if workload.digest != stored.workload.digest:
        raise InputError(
            f"{workload.path} is not the workload of the study {study.name}.",
            "Name that file with --workload, or measure the recommendation on this one with `autotune check`."
            if stored.workload.reading
            else "If it is, give its --template again, or run the `autotune study` command that made it.",
        )
    secrets = complete_secrets(stored.baseline, {})
    baseline = on_engine(stored, stored.baseline, options.vllm)
    gpus = max(gpus_used(trial.command) for trial in study.measured)
    placement = place(stored, baseline, secrets, gpus, options, listener, stack)
    spec = as_found(stored, placement.found, secrets)
    if changed := spec.differences(stored):
        raise InputError(
            f"Since the study {study.name}, {' and '.join(changed)} changed, so its trials no longer apply.",
            "`autotune check` measures a recommendation anew. If the engine has only moved, name it with --vllm.",
        )
    keeps_rounds = options.confirm is None and stored.rounds > 0
    spec = replace(
        spec,
        workload=replace(stored.workload, path=str(workload.path)) if options.workload else stored.workload,
        objective=objective,
        floor=placement.found.machine.floor(str(options.memory_floor)) if options.memory_floor else stored.floor,
        rounds=stored.rounds if keeps_rounds else options.confirm or DEFAULT_ROUNDS,
        interim_analyses=stored.interim_analyses if keeps_rounds else options.confirm is None,
    )
    named = read_named(placement, spec.checkpoints, spec.drafters, hub_token(baseline, secrets), listener)
    return Intake(options, workload, spec, placement, secrets, store, named, (), searches=False)


def _require_candidate(study: Study) -> None:
    if contenders(study):
        return
    miss = nearest_miss(study)
    missed = miss and " and ".join(miss.result.misses(study.spec.objective))
    nearest = f" In trial {miss.number}, the nearest, {missed}." if miss and missed else ""
    raise AutotuneError(
        f"No trial of the study {study.name} can be recommended under these limits, so it is left as it was.{nearest}",
        "Give other limits, or search under these with the `autotune study` command that made it.",
    )


def stored_study(options: Options) -> tuple[Store, Study]:
    store = find_study(open_database(options.db or DEFAULT_DB, create=True), options.name)
    if url := (study := store.load()).spec.url:
        raise InputError(
            f"The job {study.name} ran on {url}, whose command autotune does not know.",
            "Give that command to `autotune study`.",
        )
    return store, study


def stored_workload(store: Store, spec: Spec, options: Options) -> tuple[Workload, ReadOptions]:
    """The study's file, read as it was. Any option for reading but the prompt's texts takes the place of all."""
    path = Path(options.workload).absolute() if options.workload else _folder(spec) / spec.workload.path
    if not options.workload and not path.exists():
        raise InputError(f"The study's workload {path} is gone.", "Name it with --workload FILE.")
    read_with, stored = reading(options), spec.workload.reading
    if stored and with_texts(read_with, {}) == ReadOptions():
        texts = {name: store.text(name) or "" for name in texts_of(stored)} | texts_of(read_with)
        if lost := next((name.replace("_", "-") for name, text in texts.items() if not text), None):
            raise InputError(f"The study's {lost} was not kept here.", f"Give it again with --{lost}.")
        read_with = with_texts(stored, texts)
    return read_workload(path, read_with), read_with


def on_engine(spec: Spec, command: ServeCommand, engine: str | Path | None) -> ServeCommand:
    """`engine` is an executable, or for a container an image. None is whatever the study's own name finds now."""
    if command.container:
        return replace(command, container=replace(command.container, image=str(engine or command.container.image)))
    if not engine:
        return replace(command, executable=spec.baseline.executable)
    # A PATH that autotune added leads to the study's engine.
    env = {name: value for name, value in command.env.items() if name != "PATH" or name in spec.given.env}
    return replace(command, executable=str(Path(engine).absolute() if "/" in str(engine) else engine), env=env)


def place(
    spec: Spec,
    command: ServeCommand,
    secrets: Secrets,
    gpus: int,
    options: Options,
    listener: Listener,
    stack: contextlib.ExitStack,
    drops_dead_flags: bool = False,
) -> Placement:
    """One worker, in the study's folder, to which the paths in its command are relative."""
    stack.enter_context(contextlib.chdir(_folder(spec)))
    options = replace(options, parallel=1, unified_memory=spec.unified or None)
    placement = (RayPlacement if options.ray else Placement)(options, listener, drops_dead_flags)
    stack.callback(placement.close)
    placement.take(command, secrets, gpus)
    if (found := placement.found).machine.hardware == spec.hardware:
        # The user may have told the study that its memory is not unified, against what was detected.
        placement.found = replace(found, machine=replace(found.machine, unified=spec.unified))
    return placement


def as_found(spec: Spec, found: Survey, secrets: Secrets) -> Spec:
    return replace(
        spec,
        model_size=found.model_size,
        engine_version=found.installation.version,
        hardware=found.machine.hardware,
        fingerprints=fingerprints(secrets),
        baseline=replace(spec.baseline, executable=found.command.executable, container=found.command.container),
    )


def _folder(spec: Spec) -> Path:
    """If it is gone, the study has most likely moved here with its files."""
    return Path(spec.folder).absolute() if Path(spec.folder).is_dir() else Path.cwd()
