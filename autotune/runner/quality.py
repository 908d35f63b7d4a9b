"""The quality gate: an engine that could answer differently must answer nearly as the baseline does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from autotune.core.outcome import Failure
from autotune.core.spec import Spec
from autotune.core.work import Reference, Work
from autotune.engine.command import CHECKPOINT, ServeCommand, Value
from autotune.engine.rules import can_corrupt
from autotune.engine.speculation import SPECULATION, drafter_of
from autotune.errors import InputError
from autotune.replay.answers import NoAnswer, Question, Reply
from autotune.replay.drift import Drift, compare, with_score, worst_drift
from autotune.runner.aborted import Aborted
from autotune.runner.calls import Calls
from autotune.runner.exam import exam
from autotune.runner.launch import Launch
from autotune.runner.workers.local import Worker

_MOST_IN_FLIGHT = 256
# Below this share of quoted words, too few drafts would be found.
_QUOTING = 0.2


def with_gate(
    worker: Worker, spec: Spec, calls: Calls, in_flight: int, check: Sequence[str], doing: Callable[[str], None]
) -> Work:
    """The work with the baseline's answers, if any setting needs them, and without the levers that they rule out."""
    work, questions = calls.work, exam(calls)
    if lookups := [each for each in work.levers.get(SPECULATION, ()) if _looks_up(spec.baseline, each)]:
        doing("Seeing whether answers quote their prompts")
        long_ones = [replace(each, scored=False) for each in questions if each.part == "long answers"]
        replies = worker.call(Launch.answers, long_ones, min(in_flight, len(long_ones)))
        if (share := fmean(reply.quoted for reply in replies)) < _QUOTING:
            reason = f"n-gram drafting, since only {share:.0%} of the answers' words are quoted from their prompts"
            work = _without(work, SPECULATION, lookups, reason)
    required = spec.allow_lossy or check or CHECKPOINT in work.levers
    if not (required or any(map(can_corrupt, work.space | work.levers))):
        return work
    doing("Recording the baseline's answers")
    try:
        return replace(work, reference=worker.call(_take_reference, questions, in_flight, check))
    except NoAnswer as error:
        if required:
            remedy = "Remove what keeps the baseline from giving log-probabilities, such as --max-logprobs."
            remedy = "Run it by hand with a server's URL." if "your check" in str(error) else remedy
            raise InputError(f"The quality of answers cannot be checked: {error}.", remedy) from None
        for name in filter(can_corrupt, work.levers):
            work = _without(work, name, work.levers[name], "its answers cannot be checked")
        return replace(work, warnings=(*work.warnings, f"The quality of answers cannot be checked: {error}."))


def measure_drift(
    launch: Launch, questions: Sequence[Question], in_flight: int, reference: Reference, check: Sequence[str]
) -> Drift:
    theirs = list(map(Reply, reference.answers, reference.parses or [False] * len(questions)))
    try:
        ours = launch.answers(questions, min(in_flight, _MOST_IN_FLIGHT))
        drift = worst_drift([each.part for each in questions], theirs, ours, reference.noise)
        return drift if reference.score is None else with_score(drift, reference.score, launch.score(check))
    except NoAnswer as error:
        raise Aborted(Failure("failed", "refused", f"Its quality cannot be checked: {error}.", at_start=True)) from None


def _take_reference(launch: Launch, questions: Sequence[Question], in_flight: int, check: Sequence[str]) -> Reference:
    """The beginnings are also asked one at a time, since rounding depends on the shape of the batch."""
    replies = launch.answers(questions, min(in_flight, _MOST_IN_FLIGHT))
    again = launch.answers([each for each in questions if each.part == "beginnings"], 1)
    noise = compare([reply.steps for reply in replies[: len(again)]], [reply.steps for reply in again]).distance
    answers, parses = tuple(reply.steps for reply in replies), tuple(reply.parses for reply in replies)
    return Reference(answers, noise, parses, launch.score(check) if check else None)


def _looks_up(baseline: ServeCommand, config: Value) -> bool:
    drafter = drafter_of(baseline.with_settings({SPECULATION: config}))
    return bool(drafter and drafter.looks_up and not drafter_of(baseline))


def _without(work: Work, name: str, values: Sequence[Value], reason: str) -> Work:
    levers = work.levers | {name: tuple(each for each in work.levers[name] if each not in values)}
    return replace(
        work,
        levers={flag: rest for flag, rest in levers.items() if rest},
        left_out=(*work.left_out, f"{name}: {reason}"),
    )
