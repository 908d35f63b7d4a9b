"""Studies with made-up figures, for the parts that are pure functions of a study."""

from dataclasses import replace

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.core.objective import Objective
from autotune.core.outcome import Result
from autotune.core.spec import Spec, WorkloadFacts
from autotune.core.study import Study
from autotune.core.work import Pace, Work
from autotune.engine.command import ServeCommand
from autotune.engine.flags import FlagSpec
from autotune.guard.budget import Accountant
from autotune.guard.machine import described_machine
from autotune.planner.site import Site
from autotune.replay.calls import Sampling, Slot
from autotune.replay.metrics import Spread, Timing, summarise

BASELINE = ServeCommand("model")
SITE = Site(
    accountant=Accountant(described_machine("h100"), 0, None), flags={"scheduler-cls": FlagSpec()}, prompt_tokens=100
)


def measured(speed, latency, **figures):
    """A result in which every latency is the same."""
    timings = (Timing(1, 0, 0, latency, latency, 10, 10),)
    metrics = summarise(timings, steady=None, scheduled=False, peak_in_flight=1, cpu_s=0)
    same = Spread(latency, latency, latency, latency)
    figures = {"output_tokens_per_s": speed, "ttft": same, "tpot": same, "e2e": same} | figures
    return Result(throughput=speed, metrics=replace(metrics, **figures), timings=timings)


def limited(*slo, goal="throughput", latency=None):
    return Objective(goal).changed(None, latency, slo)


def made_up_study(space=None, loads=(1,), **changes):
    """`changes` are to the spec."""
    slots = (Slot(0, 1, 10, 10),)
    spec = Spec(
        given=BASELINE,
        baseline=BASELINE,
        workload=WorkloadFacts("work.jsonl", "", "plain", 1, None, False, 0),
        engine_version="0.32.0",
        hardware="a test's machine",
        load_kind="concurrency",
        objective=limited(),
        floor=0,
        stall_timeout=1,
        rounds=0,
    )
    work = Work(
        slots=slots,
        held_out=slots,
        longest=slots,
        loads=tuple(loads),
        space=space or {"max-num-seqs": (4, 8)},
        sampling=Sampling(),
        pace=Pace(0.01, 0.001),
        kv_tokens=None,
        lengths="",
    )
    return Study("made-up", replace(spec, **changes), work)


def attempt_of(study, load=1, **flags):
    settings = {name.replace("_", "-"): value for name, value in flags.items()}
    return Attempt(command=study.command_for(settings), load=load, settings=settings, baseline=not settings)


def with_trial(study, outcome, load=1, **flags):
    """With one more trial, on a launch of its own."""
    attempt, number = attempt_of(study, load, **flags), len(study.launches)
    launch = LaunchRecord(number=number, command=attempt.command, ended=True)
    return study.with_entries([launch, attempt.ended(outcome, number)])
