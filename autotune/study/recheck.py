"""Takes in `autotune check`: a stored recommendation, and the engine and the workload to measure it on again."""

import contextlib
import itertools
import shutil
from dataclasses import replace
from pathlib import Path

from autotune.core.spec import Spec
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.installation import Installation, inspect_installation
from autotune.engine.rules import gpus_used
from autotune.engine.secrets import Secrets, complete_secrets, hub_token
from autotune.errors import InputError
from autotune.manifest.document import Document
from autotune.manifest.launching import as_written, differences
from autotune.manifest.reader import service_in
from autotune.runner.workers.local import Worker
from autotune.store.store import Store, study_specs
from autotune.study.intake import Intake, facts_of
from autotune.study.listener import Listener
from autotune.study.named import check_words, digest_of, read_named
from autotune.study.options import Options, manifest_of
from autotune.study.placement import Placement
from autotune.study.recheck_terms import dead_flags, spec_of_check
from autotune.study.revisit import as_found, on_engine, place, stored_study, stored_workload
from autotune.units import GIB
from autotune.verdict.judge import Verdict, judge
from autotune.verdict.recheck import terms_of
from autotune.workload import ReadOptions, Workload

# What is free moves by this much, and by half of the margin for start-up, with nothing else running.
_SLACK = GIB
OLD = "old"
"""As the engine to compare with: the one that the study ran on."""


def take_in_recheck(
    image: str | None, against: str | None, options: Options, listener: Listener, stack: contextlib.ExitStack
) -> Intake:
    store, study = stored_study(options)
    stored, verdict = study.spec, _recommendation(study)
    image = image or _image_of_manifest(study, verdict, options, listener)
    _require_kind_of_engine(stored, image, options)
    workload, read_with = _workload(store, study, options)
    check = check_words(options.quality_check, is_remote=bool(options.ray))
    if stored.quality_check and not check and study.gated_changes(verdict.winner.command):
        raise InputError(
            "The recommendation had to pass your check of quality, whose command was not stored.",
            "Give it again with --quality-check.",
        )
    recommended = study.exported(verdict.winner)
    secrets = complete_secrets(recommended, {})
    old = _old_command(stored, recommended, against) if against else None

    baseline, gpus = on_engine(stored, stored.baseline, image or options.vllm), gpus_used(recommended)
    placement = place(
        stored, baseline, secrets, max(gpus, gpus_used(baseline)), options, listener, stack, drops_dead_flags=True
    )
    found = placement.found
    now = replace(
        as_found(stored, found, secrets),
        baseline=found.command,
        workload=facts_of(workload, read_with, stored.output_tokens),
    )
    spec = spec_of_check(study, verdict, now, dead_flags(study, verdict, found.installation))
    if old:
        spec = _with_old_engine(spec, old, against == OLD, placement, secrets)
    spec = replace(
        spec,
        objective=spec.objective.changed(None, None, options.slo),
        quality_check=digest_of(check),
        floor=found.machine.floor(str(options.memory_floor)) if options.memory_floor else spec.floor,
        rounds=options.confirm or spec.rounds,
        interim_analyses=spec.interim_analyses and not options.confirm,
    )
    named = read_named(placement, spec.checkpoints, spec.drafters, hub_token(baseline, secrets), listener)
    intake = Intake(options, workload, spec, placement, secrets, _store_for(store, spec), named, check)
    _require_room(intake)
    return intake


def _recommendation(study: Study) -> Verdict:
    if not (verdict := judge(study)) or verdict.answer == "no answer yet":
        raise InputError(
            f"The study {study.name} has no recommendation to check.",
            "Resume it, or choose another with --name. `autotune list` shows them.",
        )
    return verdict


def _image_of_manifest(study: Study, verdict: Verdict, options: Options, listener: Listener) -> str | None:
    """Raises unless its command is one of the two that a check measures."""
    if not (manifest := manifest_of(options)):
        return None
    service, given = service_in(Document.read(Path(manifest.path)), manifest.service), study.spec.given
    measured = (given, given.with_settings(study.changes(verdict.winner.command)))
    if changed := min((differences(as_written(service, manifest), each) for each in measured), key=len):
        raise InputError(
            f"{manifest.path} is neither what the study began with nor what it found: see {', '.join(changed)}.",
            "Run a study of it, which starts from what this one learnt.",
        )
    if not given.container and not options.vllm:
        listener.warn("The study ran on a local `vllm`, so the check does too, whatever the manifest's image.")
    return service.image or None if given.container else None


def _require_kind_of_engine(spec: Spec, image: str | None, options: Options) -> None:
    if spec.baseline.container and options.vllm:
        raise InputError("The study ran in a container, so its engine is an image.", "Name the new one with --image.")
    if image is not None and not spec.baseline.container:
        raise InputError("The study ran no container, so it has no image.", "Name the new engine with --vllm.")
    if image is not None:
        _require_image_name(image, "--image")


def _require_image_name(name: str, option: str) -> None:
    if name.split() != [name] or name.startswith("-") or "://" in name or not name.isprintable():
        raise InputError(f"{option} names no image.", "Write it like vllm/vllm-openai:latest.")


def _workload(store: Store, study: Study, options: Options) -> tuple[Workload, ReadOptions]:
    stored = study.spec
    workload, read_with = stored_workload(store, stored, options)
    is_other = workload.digest != stored.workload.digest
    if is_other and not (stored.workload.reading or options.workload) and read_with == ReadOptions():
        raise InputError(
            f"{workload.path} does not read as it did in the study, whose options for reading it were not kept.",
            "Give them again, such as --template. If the file has changed, name it with --workload.",
        )
    if stored.traffic.is_recorded and not workload.timed:
        raise InputError(
            f"The recommendation is for timed traffic, and {workload.path} has no arrival times.",
            "Use a recording, or run a new study for this workload.",
        )
    return workload, read_with


def _old_command(stored: Spec, recommended: ServeCommand, against: str) -> ServeCommand:
    """An image goes by its id, since its tag may have been pulled again."""
    container = stored.baseline.container
    if container and against != OLD:
        _require_image_name(against, "--against")
    own = container.image_id if container else None
    return on_engine(stored, recommended, own if against == OLD else against)


def _with_old_engine(
    spec: Spec, old: ServeCommand, is_the_studys: bool, placement: Placement, secrets: Secrets
) -> Spec:
    terms = spec.recheck
    assert terms
    worker = placement.workers[0] if placement.remote else Worker()
    engine, new = worker.run(_installation, old, secrets), placement.found.installation
    old = replace(old, executable=engine.executable, container=engine.container)
    if is_the_studys and engine.version != terms.claim.engine_version:
        raise InputError(
            f"The study's engine is now vLLM {engine.version}, and was {terms.claim.engine_version}.",
            "Install the old one in an environment of its own, and give its path to --against.",
        )
    if _place_of(engine) == _place_of(new):
        raise InputError(
            "--against names the engine that is being checked.", "Name the new one with --vllm or --image."
        )
    return replace(spec, recheck=replace(terms, old=replace(terms.ours, command=old), old_version=engine.version))


def _installation(command: ServeCommand, secrets: Secrets) -> Installation:
    return inspect_installation(command, secrets=secrets)


def _place_of(engine: Installation) -> str | Path:
    return engine.container.image_id if engine.container else Path(shutil.which(engine.executable) or engine.executable)


def _store_for(checked: Store, spec: Spec) -> Store:
    """An unfinished check on the same terms goes on, so that one which froze the machine is not simply repeated."""
    database, specs = checked.database, study_specs(checked.database)
    for name, each in reversed(specs.items()):
        is_alike = each.recheck == spec.recheck and not spec.differences(each) and each.objective == spec.objective
        if is_alike and not terms_of((store := Store(database, name)).load()).conclusion:
            return store
    names = (f"{checked.name}-check-{number}" for number in itertools.count(1))
    return Store(database, next(name for name in names if name not in specs))


def _require_room(intake: Intake) -> None:
    """The commands fitted once, so a large shortfall means that something else now holds the memory."""
    terms = intake.spec.recheck
    assert terms
    budget = intake.accountant().budget(terms.ours.command)
    if budget and not terms.is_moot and budget.need > budget.room + _SLACK + budget.margin / 2:
        raise InputError(
            f"The recommended command does not fit now. {budget.too_much()}",
            "Stop the server that is running, or whatever else holds the memory.",
        )
