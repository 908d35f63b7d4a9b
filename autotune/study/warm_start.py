"""Gathers what the store's other studies learnt of a model on a machine."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from autotune.core.gain import KnownGain
from autotune.core.launch import LaunchRecord
from autotune.core.spec import Spec
from autotune.core.study import Study
from autotune.core.warm_start import KnownAnswers, Unsafe, WarmStart, Winner
from autotune.engine.command import ServeCommand, is_variable, same
from autotune.engine.logs import Facts
from autotune.engine.space import Space
from autotune.engine.speculation import SPECULATION, drafter_of
from autotune.errors import InputError
from autotune.replay.calls import DEFAULT_MAX_TOKENS
from autotune.runner.sample import PILOT_REQUESTS
from autotune.store.database import Database
from autotune.store.store import Store, study_specs
from autotune.verdict.exclusions import culprit
from autotune.verdict.judge import Verdict, judge
from autotune.verdict.replication import known_gain
from autotune.workload import Workload

_LATEST = 8
_ENGINE = {"the engine version", "the image"}


def earlier_studies(database: Database, spec: Spec) -> list[Study]:
    """Of this model on this hardware, the latest first."""
    names = (name for name, each in reversed(study_specs(database).items()) if _is_kin(spec, each))
    studies = []
    for name in islice(names, _LATEST):
        # A study that cannot be read costs a new one only its warm start.
        with contextlib.suppress(InputError):
            studies.append(Store(database, name).load())
    return studies


def warm_start_from(studies: Sequence[Study], spec: Spec, workload: Workload) -> WarmStart:
    """`spec` has its safe baseline. A study that differs in less comes first, and then the later one."""
    nearest = sorted(studies, key=lambda study: len(set(spec.differences(study.spec)) - _ENGINE))
    return WarmStart(
        winner=next(filter(None, (_winner(study, spec) for study in nearest)), None),
        unsafe=tuple(each for study in studies for each in _unsafe(study, spec)),
        answers=next(filter(None, (_answers(study, spec, workload) for study in nearest)), None),
        probed=next(filter(None, (_probed(study, spec) for study in nearest)), ()),
    )


def _is_kin(spec: Spec, other: Spec) -> bool:
    return not other.recheck and not {"the model", "the hardware"} & set(spec.differences(other))


def _winner(study: Study, spec: Spec) -> Winner | None:
    if not (verdict := judge(study)) or verdict.answer == "no answer yet":
        return None
    settings, differences = study.changes(verdict.winner.command), set(spec.differences(study.spec)) - _ENGINE
    if study.spec.load_kind != spec.load_kind or (spec.traffic.is_recorded and "the workload" in differences):
        return Winner(study.name, settings, None)
    terms = verdict.confirmation
    rivals = [study.trials[side] for side in terms.rivals] if terms else [verdict.baseline or verdict.winner]
    loads = tuple(dict.fromkeys(trial.load for trial in (*rivals, verdict.winner) if trial.baseline))
    winner = Winner(study.name, settings, verdict.winner.load, loads)
    was_cut_short = study.trials_used >= (study.spec.trials or float("inf")) or study.spec.budget_s != spec.budget_s
    if differences or was_cut_short or not verdict.confirmed or not spec.objective.asks_the_same(study.spec.objective):
        return winner
    return replace(winner, is_answer=True, gain=_gain(study, verdict), beaten=_beaten(study, verdict.winner.command))


def _gain(study: Study, verdict: Verdict) -> KnownGain | None:
    """For capacity the rounds compare latencies at the highest load, which say little of the next engine's."""
    if verdict.winner.baseline or verdict.at_max_load:
        return None
    return known_gain(verdict.figures, verdict.against, verdict.metric, study.spec.objective.latency)


def _beaten(study: Study, winner: ServeCommand) -> Space:
    """A parameter that crashed or drifted gets another chance, since engines are mended."""
    has_lost = (each for each in study.counted if each.launch is not None and each.state in ("complete", "stopped"))
    ran = [trial.command for trial in has_lost if not study.drift_against(trial.command)]
    drafters = {drafter.name for command in ran if (drafter := drafter_of(command))}

    def has_run(name: str, value: str | float) -> bool:
        drafter = drafter_of(study.command_for({name: value})) if name == SPECULATION else None
        return drafter.name in drafters if drafter else any(same(each.setting(name), value) for each in ran)

    parameters = study.work.parameters if study.work else {}
    beaten = {
        name: tuple(each for each in values if has_run(name, each) and not same(winner.setting(name), each))
        for name, values in parameters.items()
    }
    return {name: values for name, values in beaten.items() if values}


def _unsafe(study: Study, spec: Spec) -> Iterator[Unsafe]:
    """A load says something only of the same requests, and a trip only of a floor that is no lower."""
    differences = set(spec.differences(study.spec))
    is_same_load = study.spec.load_kind == spec.load_kind and not {"the workload", "the output lengths"} & differences
    for failed in study.failures:
        failure = failed.failure
        if (
            not failure
            or failure.state != "unsafe"
            or (failure.cause == "host memory" and spec.floor < study.spec.floor)
        ):
            continue
        if failure.at_start or is_same_load:
            load = 0 if failure.at_start or failed.purpose == "burst" else failed.load
            yield Unsafe(study.name, _here(study, spec, culprit(study, failed)), load)


def _answers(study: Study, spec: Spec, workload: Workload) -> KnownAnswers | None:
    if not study.work or {"the workload", "the output lengths", "the command"} & set(spec.differences(study.spec)):
        return None
    unknown = (slot for slot in study.work.slots if workload.output_tokens[slot.index] <= 0 and not spec.output_tokens)
    lengths = {slot.index: slot.output_tokens for slot in islice(unknown, PILOT_REQUESTS) if slot.output_tokens}
    bound = study.work.sampling.default_bound
    were_cut_shorter = bound < DEFAULT_MAX_TOKENS and bound in lengths.values()
    if not lengths or study.work.lengths_guessed or were_cut_shorter:
        return None
    return KnownAnswers(study.name, tuple(lengths.items()))


def _probed(study: Study, spec: Spec) -> tuple[LaunchRecord, ...]:
    if "the command" in spec.differences(study.spec):
        return ()
    return tuple(
        LaunchRecord(
            number=-1 - at,
            command=_here(study, spec, launch.command),
            probes=launch.probes,
            facts=launch.facts and Facts(launch.facts.kv_tokens),
        )
        for at, launch in enumerate(study.probed)
    )


def _here(study: Study, spec: Spec, command: ServeCommand) -> ServeCommand:
    """As this study would launch it: the memory cap and the variables follow the machine's state."""
    changes = study.changes(command)
    if "the command" not in spec.differences(study.spec):
        return spec.baseline.with_settings(changes)
    variables = {name: value for name, value in changes.items() if is_variable(name)}
    return replace(command, env=spec.baseline.env).with_settings(variables)
