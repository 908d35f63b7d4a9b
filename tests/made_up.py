"""Studies made in memory, for the parts that are pure functions of trials."""

from dataclasses import replace

from autotune.engine.command import ServeCommand
from autotune.replay.calls import Sampling, Slot
from autotune.replay.metrics import Spread, Timing, summarise
from autotune.runner.outcome import Outcome
from autotune.store.records import Trial
from autotune.study.pace import Pace
from autotune.study.record import Record
from autotune.study.rule import Rule
from autotune.study.spec import Setup, Spec, WorkloadFacts

BASELINE = ServeCommand("model")


def measured(speed, latency, **figures):
    """A complete outcome in which every latency is the same."""
    timings = (Timing(1, 0, 0, latency, latency, 10, 10),)
    metrics = summarise(timings, steady=None, scheduled=False, peak_in_flight=1, cpu_s=0)
    same = Spread(latency, latency, latency, latency)
    figures = {"output_tokens_per_s": speed, "ttft": same, "tpot": same, "e2e": same} | figures
    return Outcome("complete", metrics=replace(metrics, **figures), timings=timings)


def memory_record(
    baseline=BASELINE, space=None, loads=(1,), slots=None, kind="concurrency", rounds=0, rule=None, seed=0
):
    slots = tuple(slots or [Slot(0, 1, 10, 10)])
    spec = Spec(
        given=baseline,
        baseline=baseline,
        workload=WorkloadFacts("work.jsonl", "", "plain", len(slots), None, False, 0),
        engine_version="",
        hardware="",
        load_kind=kind,
        rule=rule or Rule("throughput"),
        floor=0,
        stall_timeout=1,
        rounds=rounds,
        seed=seed,
    )
    setup = Setup(
        slots=slots,
        held_out=slots,
        longest=slots,
        loads=tuple(loads),
        space=space or {},
        sampling=Sampling(),
        pace=Pace(0.01, 0.001),
        kv_tokens=None,
        lengths="",
    )
    return Record(None, spec, setup)


def add_trial(record, outcome, load=1, live=False, **flags):
    settings = {name.replace("_", "-"): value for name, value in flags.items()}
    command = record.spec.baseline.with_settings(settings)
    trial = Trial(len(record.trials), settings, command, load, outcome, not settings, launch=0, live=live)
    record.trials.append(trial)
    return trial
