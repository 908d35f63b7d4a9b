"""Stores studies with known figures, with no engine, for the tests of what reads them."""

import itertools
from dataclasses import replace

from autotune.engine.command import ServeCommand
from autotune.replay.calls import Sampling, Slot
from autotune.replay.metrics import Timing, summarise
from autotune.replay.watch import EngineUse
from autotune.runner.outcome import Outcome
from autotune.store.location import open_database
from autotune.store.records import LaunchRecord, Trial
from autotune.store.store import Store
from autotune.study.pace import Pace
from autotune.study.record import Record
from autotune.study.rule import Rule
from autotune.study.spec import Setup, Spec, WorkloadFacts
from autotune.units import GIB

MARKUP = '</script><script>window.ran=1</script><img src=x onerror="window.ran=1"><a href="#x">é</a> %{x} {{7*7}} <!--'
LOADS = (1, 4, 16)
SPACE = {"max-num-seqs": (4, 16), "max-num-batched-tokens": (512, 2048)}
PACE = Pace(step_s=0.02, token_s=0.0002)


def measured(load, seqs=16, prompt=20, answer=40, slower=1.0, requests=32, **engine):
    """A pass through an engine whose steps cost what PACE says."""
    batch = min(load, seqs)
    prefill = slower * (PACE.step_s + batch * prompt * PACE.token_s)
    wave = prefill + slower * (answer - 1) * (PACE.step_s + batch * PACE.token_s)
    timings = []
    for line in range(requests):
        start, due = line // batch * wave, max(0, (line - load) // batch + 1) * wave
        timings.append(Timing(line, due, 0, start - due + prefill, start - due + wave, prompt, answer))
    metrics = summarise(timings, steady=None, scheduled=False, peak_in_flight=load, cpu_s=0.05)
    use = replace(EngineUse(0.1, batch, load - batch, 0, None, requests * prompt, requests * answer), **engine)
    return Outcome("complete", metrics=metrics, engine=use, lowest_memory=9 * GIB, timings=tuple(timings))


def empty_study(folder, name="demo", slo=None, model="org/model", db=None):
    baseline = ServeCommand(model).with_settings({"max-num-seqs": 2})
    workload = folder / "work.csv"
    workload.write_text("prompt\nHello\n")
    spec = Spec(
        given=baseline,
        baseline=baseline,
        workload=WorkloadFacts(str(workload), "0" * 64, "plain", 64, None, False, 40),
        engine_version="0.32.0",
        hardware="a test's machine",
        load_kind="concurrency",
        rule=Rule("throughput").changed(None, None, slo),
        floor=2 * GIB,
        stall_timeout=120,
        rounds=4,
    )
    record = Record(Store(open_database(db or folder / "autotune.db", create=True), name), spec)
    record.save_spec(spec)
    slots = tuple(Slot(line, line, 20, 40) for line in range(32))
    fixed = {"slots": slots, "held_out": slots, "longest": slots[:1], "loads": LOADS, "space": SPACE}
    record.save_setup(Setup(**fixed, sampling=Sampling(), pace=PACE, kv_tokens=None, lengths="the workload"))
    return record


def add_launch(record, settings, outcomes, lowest=9 * GIB, **more):
    """`outcomes` is by load."""
    command, number = record.spec.baseline.with_settings(settings), len(record.launches)
    memory = ((0, 20 * GIB), (20, 12 * GIB), (40, lowest + GIB), (60, lowest))
    launch = LaunchRecord(number, command, "search", "", "", 2 * GIB, 0, seconds=60, memory=memory, ended=True)
    record.store.log_path(number).write_text(f"The engine's log of launch {number}\n")
    for load, outcome in outcomes.items():
        record.add(Trial(0, settings, command, load, outcome, launch=number, **more), launch=launch)


def searched_study(folder, **keywords):
    """Trials 0 to 2 are the baseline, 3 to 14 a grid in which only max-num-seqs matters, and 15 to 18 aborted."""
    record = empty_study(folder, **keywords)
    add_launch(record, {"max-num-seqs": 2}, {load: measured(load, 2) for load in LOADS}, baseline=True)
    for seqs, tokens in itertools.product(*SPACE.values()):
        outcomes = {load: measured(load, seqs, slower=1 + tokens / 1e5) for load in LOADS}
        add_launch(record, {"max-num-seqs": seqs, "max-num-batched-tokens": tokens}, outcomes)
    unsafe = Outcome("unsafe", "Available memory fell to 1.5 GiB, below the floor.")
    add_launch(record, {"max-num-seqs": 512}, {16: unsafe}, lowest=3 * GIB // 2)
    add_launch(record, {"max-num-seqs": 64}, {16: Outcome("failed", f"=1+1 {MARKUP}")})
    add_launch(record, {"max-num-seqs": 3}, {16: replace(measured(16, slower=0.01), state="stopped", reason="Slow.")})
    add_launch(record, {"max-num-seqs": 8192}, {16: Outcome("invalid", "Too many sequences.", at_start=True)})
    return record


def confirm(record):
    noise = itertools.cycle((1.0, 1.02, 0.99, 1.01, 0.98))
    while todo := record.verdict().todo:
        for check in todo:
            outcome = measured(min(check.load, 16), check.command.get("max-num-seqs"), slower=next(noise))
            record.add(replace(check, outcome=outcome))
    return record
