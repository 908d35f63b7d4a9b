"""Runs a scenario through autotune's own loop."""

import contextlib
import itertools
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.core.study import Study
from autotune.engine.flags import FlagSpec
from autotune.guard.budget import Accountant
from autotune.guard.machine import described_machine
from autotune.planner.planner import Planner
from autotune.planner.site import Site
from autotune.runner.driver import Driver
from autotune.runner.launch import Launch
from autotune.runner.launcher import Context, Line
from autotune.runner.workers.local import Worker
from autotune.study.loop import tune
from autotune.study.recheck_terms import spec_of_check
from autotune.study.resuming import closing_entries, resumed_spec
from autotune.study.warm_start import warm_start_from
from autotune.study.widening import widened
from autotune.verdict.judge import judge
from simulated.engine import AVAILABLE, Mishap, SimulatedLaunch, World

STOP_S = 5


class Killed(Exception):
    pass


class SimulatedWorker(Worker):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def run(self, task, *args):
        """The one task that needs no launch looks at the memory and the GPUs."""
        return AVAILABLE, ()

    def open(self, order, log, tick):
        self._launch = SimulatedLaunch(self._world, order, tick)

    def call(self, task, *args):
        is_method = getattr(Launch, task.__name__, None) is task
        return getattr(self._launch, task.__name__)(*args) if is_method else task(self._launch, *args)

    @property
    def status(self):
        return self._launch.status

    def stop(self, hurry):
        self._world.now += STOP_S


class SimulatedPool(contextlib.AbstractContextManager):
    """One worker, with autotune's own driver. A job runs at once, and its events are then handed out in order."""

    def __init__(self, world, context, mishaps):
        self._world, self._mishaps, self._events, self._job = world, mishaps, deque(), None
        line = Line(self._report, lambda *_: None, lambda *_: contextlib.nullcontext())
        self._driver = Driver(SimulatedWorker(world), context, line)

    def __exit__(self, *_):
        pass

    @property
    def busy(self):
        return bool(self._events)

    def idle(self):
        return [] if self.busy else [""]

    def running(self):
        return [self._job] if self.busy and self._job else []

    def submit(self, worker, job):
        self._job, self._world.mishap = job, (job and self._mishaps(job.attempt)) or Mishap()
        self._driver.run(job) if job else self._driver.stop()

    def next_event(self):
        self._world.now, entries = self._events.popleft()
        return entries

    def _report(self, entries):
        self._events.append((self._world.now, entries))


class Simulation:
    """One study of a scenario, over as many runs as the caller likes. `mishaps` takes each job's attempt."""

    def __init__(self, scenario, seed=0, mishaps=lambda attempt: None, earlier=(), checked=None):
        """`earlier` are the studies that give hints. With `checked`, this is a check of that study's verdict."""
        self.scenario, self.mishaps = scenario, mishaps
        self.world = World(scenario.engine, seed, [row["output_tokens"] for row in scenario.traffic.rows()])
        self._spec = replace(scenario.spec(), seed=seed)
        if checked:
            self._spec = spec_of_check(checked, judge(checked), self._spec, ())
        self._spec = replace(self._spec, warm_start=warm_start_from(earlier, self._spec, scenario.workload))
        self.study, self.steps = None, 0

    def run(self, *, kill_after=None, retry=False, confirm_only=False, watch=lambda study: None, **changes):
        """`kill_after` counts what is stored, and `watch` sees it. `changes` are to the spec, for later runs too."""
        self._spec, self._steps_left, self._watch = replace(self._spec, **changes), kill_after, watch
        scenario, world, machine = self.scenario, self.world, described_machine(self.scenario.machine)
        if study := self.study:
            worker = Worker()
            study = study.with_entries(closing_entries(study, "It was killed.", {worker.host: worker.boot_id}))
            self.study = study.with_entries([resumed_spec(study, self._spec, retry)])
        else:
            self.study = Study(scenario.name, replace(self._spec, ending="open"))
        self.planner = Planner(
            Site(
                accountant=Accountant(machine, self._spec.floor, scenario.shape),
                flags=dict.fromkeys(("scheduler-cls", *scenario.flags), FlagSpec()),
                prompt_tokens=float(scenario.workload.sizes.mean()),
                relaunch=scenario.relaunch,
                confirm_only=confirm_only,
            )
        )
        context = Context(
            workload=scenario.workload,
            machine=machine,
            secrets={},
            log_path=lambda launch: Path(),
            widened=partial(widened, self.planner.site, scenario.workload),
            now=lambda: world.now,
            launch_numbers=itertools.count(len(self.study.launches)),
        )
        with contextlib.suppress(Killed):
            tune(self.study, self.planner, SimulatedPool(world, context, self.mishaps), self._append)
        return self.study

    def _append(self, study, entries):
        if self._steps_left == 0:
            raise Killed
        self._steps_left = self._steps_left and self._steps_left - 1
        self.study, self.steps = study.with_entries(entries), self.steps + 1
        self._watch(self.study)
        return self.study
