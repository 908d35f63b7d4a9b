"""Stores studies with known figures, with no engine, for the tests of what reads them."""

import contextlib
import itertools
import math
import threading
from dataclasses import dataclass, replace

from made_up import limited, made_up_study
from simulated.pool import Simulation

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.core.outcome import Failure, Result
from autotune.core.spec import WorkloadFacts
from autotune.core.study import Study
from autotune.core.work import Pace
from autotune.engine.command import ServeCommand
from autotune.estimates.costs import Costs
from autotune.planner.answers import takes_gate
from autotune.planner.confirmation import next_step
from autotune.replay.calls import Slot
from autotune.replay.drift import Drift
from autotune.replay.metrics import Timing, summarise
from autotune.replay.watch import EngineUse
from autotune.store.location import open_database
from autotune.store.store import Store
from autotune.study.resuming import closing_entries
from autotune.units import GIB

MARKUP = '</script><script>window.ran=1</script><img src=x onerror="window.ran=1"><a href="#x">é</a> %{x} {{7*7}} <!--'
LOADS = (1, 4, 16)
SPACE = {"max-num-seqs": (4, 16), "max-num-batched-tokens": (512, 2048)}
PACE = Pace(step_s=0.02, token_s=0.0002)
UNCHANGED = Drift(distance=0, agreement=1, steps=256)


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
    speed = metrics.output_tokens_per_s
    return Result(throughput=speed, metrics=metrics, engine=use, lowest_memory=9 * GIB, timings=tuple(timings))


@dataclass
class Stored:
    study: Study
    store: Store

    def append(self, *entries):
        self.study = self.store.append(self.study, entries)

    def resume_with(self, **changes):
        self.append(replace(self.study.spec, run=self.study.spec.run + 1, **changes))

    def limited_to(self, slo):
        return Stored(self.study.judged_by(limited(slo)), self.store)


def empty_study(folder, name="demo", slo=None, model="org/model", db=None):
    baseline = ServeCommand(model).with_settings({"max-num-seqs": 2})
    workload = folder / "work.csv"
    workload.write_text("prompt\nHello\n")
    draft = made_up_study(
        SPACE,
        LOADS,
        given=baseline,
        baseline=baseline,
        workload=WorkloadFacts(str(workload), "0" * 64, "plain", 64, None, False, 40),
        objective=limited(*filter(None, [slo])),
        floor=2 * GIB,
        rounds=4,
    )
    store = Store(open_database(db or folder / "autotune.db", create=True), name)
    stored, slots = Stored(store.create(draft.spec), store), tuple(Slot(line, line, 20, 40) for line in range(32))
    stored.append(replace(draft.work, slots=slots, held_out=slots, pace=PACE, lengths="the workload"))
    return stored


def add_launch(stored, settings, outcomes, lowest=9 * GIB, **more):
    """`outcomes` is by load."""
    command, number = stored.study.command_for(settings), len(stored.study.launches)
    memory = ((0, 20 * GIB), (20, 12 * GIB), (40, lowest + GIB), (60, lowest))
    stored.store.log_path(number).write_text(f"The engine's log of launch {number}\n")
    attempts = (Attempt(settings=settings, command=command, load=load, **more) for load in outcomes)
    stored.append(
        LaunchRecord(number=number, command=command, floor=2 * GIB, seconds=60, memory=memory, ended=True),
        *(attempt.ended(outcomes[attempt.load], number) for attempt in attempts),
    )


def searched_study(folder, **keywords):
    """Trials 0 to 2 are the baseline, 3 to 14 a grid in which only max-num-seqs matters, and 15 to 18 aborted."""
    stored = empty_study(folder, **keywords)
    add_launch(stored, {"max-num-seqs": 2}, {load: measured(load, 2) for load in LOADS}, baseline=True)
    for seqs, tokens in itertools.product(*SPACE.values()):
        outcomes = {load: measured(load, seqs, slower=1 + tokens / 1e5) for load in LOADS}
        add_launch(stored, {"max-num-seqs": seqs, "max-num-batched-tokens": tokens}, outcomes)
    unsafe = Failure("unsafe", "host memory", "Available memory fell to 1.5 GiB, below the floor.")
    stopped = Failure("stopped", "pruned", "Slow.", partial=measured(16, slower=0.01))
    add_launch(stored, {"max-num-seqs": 512}, {16: unsafe}, lowest=3 * GIB // 2)
    add_launch(stored, {"max-num-seqs": 64}, {16: Failure("failed", "crash", f"=1+1 {MARKUP}")})
    add_launch(stored, {"max-num-seqs": 3}, {16: stopped})
    add_launch(stored, {"max-num-seqs": 8192}, {16: Failure("invalid", "excluded", "Too many.", at_start=True)})
    return stored


def simulated_study(folder, scenario, name="demo", **keywords):
    """A whole study of the simulated engine. `keywords` are for its run."""
    study = Simulation(scenario).run(**keywords)
    store = Store(open_database(folder / "autotune.db", create=True), name)
    stored = Stored(store.create(study.spec), store)
    stored.append(*filter(None, [study.work]), *study.launches, *study.trials, *study.checks, *study.confirmations)
    return stored


def cut_short(stored, settings, killed=False):
    """Ends the run during a trial of these settings, as Ctrl-C does, or else as a kill does."""
    attempt = Attempt(settings=settings, command=stored.study.command_for(settings), load=16)
    number = len(stored.study.launches)
    stored.append(LaunchRecord(number=number, command=attempt.command, attempt=attempt, boot_id="boot", seconds=9))
    if not killed:
        stored.append(*closing_entries(stored.study, "The run was interrupted.", {"host": "boot"}))
    return stored


@contextlib.contextmanager
def dashboard(store):
    """Yields the address of the study's page."""
    from autotune.report.dashboard.server import dashboard_server

    server, address = dashboard_server(store, 0)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield address
        finally:
            server.shutdown()


def confirm(stored):
    noise = itertools.cycle((1.0, 1.02, 0.99, 1.01, 0.98))
    while step := next_step(stored.study, Costs(None), "", math.inf):
        if isinstance(step, Attempt):
            result = measured(min(step.load, 16), step.command.get("max-num-seqs"), slower=next(noise))
            step = step.ended(replace(result, drift=UNCHANGED) if takes_gate(stored.study, step) else result)
        stored.append(step)
    return stored
