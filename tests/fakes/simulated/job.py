"""Runs a scenario's whole file through `autotune run`'s own loop, on an engine that takes requests as they come."""

import contextlib
import heapq
import itertools
import tempfile
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.batch.backlog import Backlog
from autotune.batch.feeder import Reply
from autotune.batch.job import Job
from autotune.batch.ledger import Ledger
from autotune.batch.rows import rows_of
from autotune.batch.starts import known_verdict
from autotune.core.outcome import Failure
from autotune.core.spec import BatchJob
from autotune.core.study import Study
from autotune.engine.endpoint import Counters
from autotune.engine.flags import FlagSpec
from autotune.guard.budget import Accountant
from autotune.guard.machine import described_machine
from autotune.planner.planner import Planner
from autotune.planner.site import Site
from autotune.runner.aborted import Aborted
from autotune.runner.launcher import Context
from autotune.study.listener import Listener
from autotune.study.loop import Setting
from autotune.study.widening import widened
from simulated.engine import World
from simulated.pool import SimulatedWorker
from simulated.scheduler import BLOCK, Sequence


class Batcher:
    """The rules of `scheduler.play`, one step at a time. Like vLLM, it counts a prompt only once it is read whole."""

    def __init__(self, engine, command):
        self.engine, self.limits = engine, engine.batching(command)
        self.waiting, self.reading, self.decoding = deque(), deque(), []
        self.steps = self.used = self.context = self.prompts = self.decodes = self.firsts = self.preemptions = 0

    def __bool__(self):
        return bool(self.waiting or self.reading or self.decoding)

    def add(self, number, prompt, answer):
        steps = 1 + round((answer - 1) / self.limits.growth)
        self.waiting.append(Sequence(number, prompt, steps, to_read=prompt))

    def counters(self):
        accepted = tuple(share * self.decodes for share in self.engine.acceptance[: self.engine.drafts])
        return Counters(
            running=len(self.reading) + len(self.decoding),
            waiting=len(self.waiting),
            kv_use=min(1, self.used / self.limits.kv_tokens),
            preemptions=self.preemptions,
            prompt_tokens=self.prompts,
            output_tokens=self.firsts + self.decodes + sum(accepted),
            drafts=self.decodes * bool(accepted),
            accepted=accepted,
        )

    def step(self):
        """Its seconds, and the numbers of the requests that it ends."""
        self._make_room()
        prefill, growth, batch = self._admit(), self.limits.growth, len(self.decoding)
        seconds = self.engine.cost(batch, self.context, prefill)
        self.steps, self.decodes = self.steps + 1, self.decodes + batch
        self.used, self.context = self.used + batch * growth, self.context + batch * growth
        while self.reading and prefill >= self.reading[0].to_read:
            sequence = self.reading.popleft()
            prefill -= sequence.to_read
            self.prompts, self.firsts = self.prompts + sequence.prompt * (not sequence.made), self.firsts + 1
            sequence.made, sequence.since = sequence.made + 1, self.steps
            self.context += sequence.prompt + sequence.made * growth
            ends = self.steps + sequence.answer - sequence.made
            heapq.heappush(self.decoding, (ends, self.firsts, sequence))
        if self.reading:
            self.reading[0].to_read -= prefill
        ended = []
        while self.decoding and self.decoding[0][0] <= self.steps:
            ended.append(self._release(heapq.heappop(self.decoding)[2]).number)
        return seconds, ended

    def _release(self, sequence):
        grown, growth = self.steps - sequence.since, self.limits.growth
        sequence.made += grown
        self.used -= sequence.held + grown * growth
        self.context -= sequence.prompt + sequence.made * growth
        return sequence

    def _make_room(self):
        while self.used > self.limits.kv_tokens and len(self.decoding) > 1:
            self.decoding.remove(victim := max(self.decoding, key=lambda entry: entry[1]))
            heapq.heapify(self.decoding)
            sequence = self._release(victim[2])
            sequence.to_read = sequence.prompt + round(sequence.made * self.limits.growth)
            self.waiting.appendleft(sequence)
            self.preemptions += 1

    def _admit(self):
        limits, waiting = self.limits, self.waiting
        budget, unread = limits.tokens - len(self.decoding), sum(each.to_read for each in self.reading)
        while waiting and unread < budget and len(self.reading) + len(self.decoding) < limits.seqs:
            room = -(-(waiting[0].to_read + BLOCK) // BLOCK) * BLOCK + limits.state_tokens
            if self.used + room > limits.kv_tokens and (self.reading or self.decoding):
                break
            waiting[0].held, self.used, unread = room, self.used + room, unread + waiting[0].to_read
            self.reading.append(waiting.popleft())
        return max(0, min(budget, unread))


def lengths_of(scenario):
    answers = (row["output_tokens"] for row in scenario.traffic.rows())
    return list(zip(scenario.workload.sizes.tolist(), answers, strict=True))


def plain_job_s(scenario, settings=(), in_flight=None, in_batches=False):
    """With its launch, and no noise. `in_flight` None queues every row. `in_batches`, each waits for its slowest."""
    command = scenario.spec().baseline.with_settings(dict(settings))
    engine, rows = scenario.engine.under(command), deque(enumerate(lengths_of(scenario)))
    batcher, seconds, open_rows = Batcher(engine, command), 0, 0
    while rows or batcher:
        free = 0 if in_batches and open_rows else (in_flight or len(rows) + open_rows) - open_rows
        for _ in range(min(free, len(rows))):
            number, lengths = rows.popleft()
            batcher.add(number, *lengths)
            open_rows += 1
        step_s, ended = batcher.step()
        seconds, open_rows = seconds + step_s, open_rows - len(ended)
    return engine.cold_s + engine.compile_s + seconds * engine.slowness(command)


class SimulatedFeeder(contextlib.AbstractContextManager):
    def __init__(self, job, worker):
        launch = worker.call(lambda launch: launch)
        self.server, self._job, self._command = self, job, launch._order.command
        self._batcher, self._rows, self._is_dead = Batcher(launch._engine, self._command), {}, False
        self._slowness = launch._noise * launch._engine.slowness(self._command)
        self._seen, self._step_ends, self._ended = self._batcher.counters(), None, []

    def __exit__(self, *_):
        pass

    def send(self, row):
        self._rows[row.number] = row
        self._batcher.add(row.number, *self._job.lengths[row.request.index])

    def counters(self):
        return self._seen

    def require_life(self):
        if self._is_dead:
            raise Aborted(self._is_dead)

    require_health = require_life

    def replies(self, timeout):
        world, batcher = self._job.world, self._batcher
        until = world.now + timeout
        while (batcher or self._step_ends) and not self._is_dead:
            if self._step_ends is None:
                seconds, self._ended = batcher.step()
                self._step_ends = world.now + seconds * self._slowness * world.drift()
                self._is_dead = self._job.fault(self._command, batcher)
            if self._step_ends > until or self._is_dead:
                break
            world.now, self._step_ends, self._seen = self._step_ends, None, batcher.counters()
            if self._ended:
                return list(map(self._reply, self._ended))
        world.now = until
        return []

    def _reply(self, number):
        row = self._rows.pop(number)
        prompt, answer = self._job.lengths[row.request.index]
        choices = [{"message": {"content": self._command.key}, "finish_reason": "stop"}]
        return Reply(row, 200, {"choices": choices, "usage": {"prompt_tokens": prompt, "completion_tokens": answer}})


def no_fault(command, batcher):
    return batcher.engine.crashes(command) and Failure("failed", "crash", "The engine died.")


class SimulatedJob(Listener):
    """`fault(command, batcher)` may return a failure that ends the engine. Each answer names its command."""

    def __init__(self, scenario, seed=0, fault=no_fault, earlier=()):
        self.scenario, self.fault, self.lengths, self.said = scenario, fault, lengths_of(scenario), []
        self.world = World(scenario.engine, seed, [answer for _, answer in self.lengths])
        spec = replace(scenario.spec(), seed=seed, rounds=0, interim_analyses=False, job=BatchJob("answers.jsonl"))
        self.study, self._known = Study(scenario.name, spec), known_verdict(earlier, spec)

    def note(self, text):
        self.said.append((self.world.now, text))

    warn = note

    def run(self):
        scenario, spec, machine = self.scenario, self.study.spec, described_machine(self.scenario.machine)
        site = Site(
            accountant=Accountant(machine, spec.floor, scenario.shape),
            flags=dict.fromkeys(scenario.flags, FlagSpec()),
            prompt_tokens=float(scenario.workload.sizes.mean()),
            relaunch=True,
        )
        context = Context(
            workload=scenario.workload,
            machine=machine,
            secrets={},
            log_path=lambda launch: Path(),
            widened=partial(widened, site, scenario.workload),
            now=lambda: self.world.now,
            launch_numbers=itertools.count(),
            shape=scenario.shape,
        )
        workers = [SimulatedWorker(self.world)]
        setting = Setting(self.study, Planner(site), context, workers, None, self, self._append)
        with tempfile.TemporaryDirectory() as folder, Ledger(Path(folder, "out"), "0" * 8, len(self.lengths)) as ledger:
            ledger.sync = lambda: None
            backlog = Backlog(rows_of(scenario.workload, spec), ledger)
            Job(setting, backlog, ledger, partial(SimulatedFeeder, self), self._known).run()
            self.lines = list(ledger.lines_of(range(1, len(self.lengths) + 1)))
        return self

    def _append(self, study, entries):
        self.study = study.with_entries(entries)
        return self.study
