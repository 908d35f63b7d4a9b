"""What a drafter needs of the work: text that it could draft, and answers that end by themselves."""

from dataclasses import replace
from statistics import fmean

from autotune.core.spec import Spec
from autotune.core.work import Work
from autotune.engine.command import ServeCommand, Value
from autotune.engine.rules import speculates
from autotune.engine.speculation import SPECULATION, drafter_of
from autotune.runner.calls import Calls
from autotune.runner.exam import exam
from autotune.runner.launch import Launch
from autotune.runner.workers.local import Worker

# Below this share of quoted words, too few drafts would be found.
_QUOTING = 0.2


def lookups(spec: Spec, work: Work) -> list[Value]:
    """The parameters that find their drafts in the text. A check measures what was recommended, whatever it gains."""
    return [
        each for each in work.parameters.get(SPECULATION, ()) if _looks_up(spec.baseline, each) and not spec.recheck
    ]


def without_idle_lookups(worker: Worker, spec: Spec, calls: Calls, in_flight: int) -> Work:
    work = calls.work
    long_ones = [replace(each, scored=False) for each in exam(calls) if each.part == "long answers"]
    replies = worker.call(Launch.answers, long_ones, min(in_flight, len(long_ones)))
    return without_unquoted_lookups(spec, work, fmean(reply.quoted for reply in replies))


def without_unquoted_lookups(spec: Spec, work: Work, share: float) -> Work:
    """`share` is that of the answers' words which are in their prompts."""
    if share >= _QUOTING or not lookups(spec, work):
        return work
    parameters = work.parameters | {
        SPECULATION: tuple(each for each in work.parameters[SPECULATION] if each not in lookups(spec, work))
    }
    reason = f"n-gram drafting, since only {share:.0%} of the answers' words are quoted from their prompts"
    return replace(
        work,
        parameters={name: values for name, values in parameters.items() if values},
        left_out=(*work.left_out, f"{SPECULATION}: {reason}"),
    )


def with_fair_lengths(spec: Spec, work: Work) -> Work:
    """Text that is forced past its end repeats itself, which flatters a drafter."""
    tuned = ({name: value} for name, values in (work.space | work.parameters).items() for value in values)
    may_draft = speculates(spec.baseline) or any(speculates(spec.baseline.with_settings(each)) for each in tuned)
    if not may_draft or spec.workload.synthetic or spec.output_tokens:
        return work
    return replace(work, drafts=True, lengths=f"{work.lengths}; beside a drafter, answers may end sooner by themselves")


def _looks_up(baseline: ServeCommand, config: Value) -> bool:
    drafter = drafter_of(baseline.with_settings({SPECULATION: config}))
    return bool(drafter and drafter.looks_up and not drafter_of(baseline))
