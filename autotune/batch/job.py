"""The loop of a job: launch, pass the gate, serve a shift, and recover from whatever ends it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from autotune.batch.backlog import Backlog
from autotune.batch.controller import Controller
from autotune.batch.feeder import Feeder, Reply
from autotune.batch.gate import passed_gate, with_baselines_answers
from autotune.batch.ledger import KILLS_ENGINE, Ledger
from autotune.batch.progress import Reporter
from autotune.batch.ramp import LOADS, Ramp, load_below
from autotune.batch.shift import Books, Shift
from autotune.batch.starts import Known, Start, next_start, safe_load
from autotune.batch.work import FirstRows
from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt, Measurement
from autotune.core.outcome import Failure
from autotune.core.spec import Retried
from autotune.core.study import Activity, Entry, Study
from autotune.errors import AutotuneError
from autotune.planner.amendments import amendment
from autotune.planner.retries import reviewed
from autotune.runner.aborted import Aborted
from autotune.runner.launch import Launch
from autotune.runner.launcher import Launcher, Line
from autotune.runner.workers.local import Worker
from autotune.study.loop import Setting
from autotune.verdict.answers import is_unchecked

# Isolating one row takes three launches, or about ten if it kills the engine only midway through its answer.
_MOST_LOSSES_IN_A_ROW, _MOST_KILLERS_IN_A_ROW = 16, 3
# A trial at this share of the best one need not be waited out.
_CLEARLY_BEHIND = 0.75


class Job:
    """It runs on the caller's thread, so each step is stored before it is taken."""

    def __init__(
        self,
        setting: Setting,
        backlog: Backlog,
        ledger: Ledger,
        connect: Callable[[Worker], Feeder],
        known: Known | None = None,
        most_in_flight: int | None = None,
    ) -> None:
        self._setting, self._study, self._site = setting, setting.study, setting.planner.site
        self._backlog, self._ledger, self._connect, self._known = backlog, ledger, connect, known
        self._books = Books(backlog, ledger, FirstRows(), setting.context.now, self._study.spec.stall_timeout)
        self._reporter = Reporter(setting.listener, setting.context.now, lambda text: self._store([Activity(text)]))
        line = Line(self._store, lambda text, *_: self._reporter.doing(text), lambda *_: contextlib.nullcontext())
        self._launcher = Launcher(setting.workers[0], setting.context, line)
        self._most = self._ceiling = most_in_flight or LOADS[-1]
        self._probation = float("inf")
        self._start: Start | None = None
        self._is_settled = False
        self._before_suspicion = Retried()
        self._losses = self._killers = self._answers_at_loss = 0

    def run(self) -> Study:
        try:
            while self._backlog.has_work():
                try:
                    self._serve(self._start or self._next_start())
                except Aborted as abort:
                    self._recover(abort.failure)
            self._launcher.stop()
        except BaseException:
            self._launcher.abandon()
            raise
        finally:
            with contextlib.suppress(AutotuneError):
                spec = self._study.spec
                self._store([replace(spec, job=spec.job and replace(spec.job, tally=self._ledger.tally))])
        self._store([replace(self._study.spec, ending="finished")])
        return self._study

    def unfinished(self) -> list[LaunchRecord]:
        return [self._launcher.launch] if self._launcher.launch else []

    def looked(self, shift: Shift) -> None:
        point, trial = self._point(shift), self._trial_of(self._point(shift))
        if (launch := self._launcher.launch) and launch.attempt != point:
            self._launcher.update(attempt=point, loaded=True)
        self._launcher.beat()
        if not trial and self._backlog.unsent and not shift.is_draining and self._has_seen_enough(shift, point):
            trial, self._is_settled = self._measured(shift, point), False
        left_s = self._left_s(trial) if trial else None
        if trial and left_s and not (self._is_settled or shift.is_draining):
            self._tune(shift, trial, left_s)
        spare = None if self._is_remote else self._available() - self._study.spec.floor
        self._reporter.serving(self._ledger.tally, shift, len(self._backlog.in_flight), left_s, spare)

    def refused(self, reply: Reply) -> None:
        self._reporter.refused(reply)

    def overloaded(self, shift: Shift) -> None:
        """The server has asked for less."""
        assert self._start
        self._ceiling = load_below(min(shift.ramp.load, len(self._backlog.in_flight)))
        self._begin(shift, replace(self._start, point=replace(self._start.point, load=self._ceiling)))

    def _next_start(self) -> Start:
        while entry := amendment(self._study, self._site):
            self._store([entry])
        return next_start(self._study, self._site, self._known, self._ceiling)

    def _serve(self, start: Start) -> None:
        launcher, point, self._start = self._launcher, start.point, start
        if not start.drift and is_unchecked(self._study, point) and not self._has_reference():
            self._start = None
            return
        if not launcher.launch or launcher.launch.command.key != point.command.key:
            launcher.launch_for(self._study.spec, point)
        if not start.drift and is_unchecked(self._study, point):
            if not (drift := passed_gate(launcher, self._study, self._setting.context, point)):
                self._start = None
                return
            start = replace(start, drift=drift)
        with self._connect(launcher.worker) as feeder:
            shift = Shift(feeder, self._books, self, Ramp(self._study.spec.floor, self._available()), self._available)
            shift.probation = self._probation
            self._begin(shift, start)
            if not self._study.work:
                shift.time_lone_steps()
            launcher.update(attempt=self._point(shift), loaded=True)
            shift.run()
            if not self._study.measured and self._books.first_rows:
                # The job was too short for a trial of its own.
                shift.meter.restart(from_launch=True)
                self._measured(shift, self._point(shift))
        self._backlog.recall()
        self._probation = shift.probation
        launcher.update(attempt=None)

    def _has_reference(self) -> bool:
        """It is taken from the engine that is about to be replaced."""
        study, launch = self._study, self._launcher.launch
        if study.work and launch and not study.work.has_reference:
            self._store([with_baselines_answers(self._launcher, study, self._setting.context)])
        return bool(self._study.work and self._study.work.has_reference)

    def _begin(self, shift: Shift, start: Start) -> None:
        self._start = self._serving = start
        self._is_settled = False
        top = int(start.point.load)
        shift.aim(shift.first_load(top) if start.is_open else top)

    def _point(self, shift: Shift) -> Attempt:
        """A load that the engine's queue keeps from rising to its aim is as good as that."""
        start = self._serving
        return replace(start.point, load=shift.ramp.load) if start.is_open else start.point

    def _trial_of(self, point: Attempt) -> Measurement | None:
        return next((each for each in self._study.measured if each.point == point.point), None)

    def _has_seen_enough(self, shift: Shift, point: Attempt) -> bool:
        meter, work = shift.meter, self._study.work
        if not (work and meter.has_metrics and meter.seconds > (work.window_s or 0)):
            return meter.is_enough()
        best = max((each.result.throughput for each in self._study.measured), default=0)
        return meter.is_enough() or meter.tokens_per_s(work) < _CLEARLY_BEHIND * best

    def _measured(self, shift: Shift, point: Attempt) -> Measurement | None:
        study, launcher, context = self._study, self._launcher, self._setting.context
        assert launcher.launch
        status, load, work = launcher.worker.status, int(point.load), study.work
        if not work and not self._books.first_rows:
            return None
        if not work:
            length = launcher.worker.call(Launch.context)
            work = self._books.first_rows.work(study.spec, context, status, shift.meter, length, load)
        elif all(each.launch == launcher.launch.number for each in study.measured):
            work = replace(work, pace=shift.meter.pace())
        work = replace(work, loads=tuple(sorted({*work.loads, load})))
        lowest = min((level for _, level in status.memory), default=None)
        result = replace(shift.meter.result(work, load, lowest), drift=self._serving.drift)
        launcher.update(work, replace(point, natural=work.drafts).ended(result, launcher.launch.number))
        return self._study.trials[-1]

    def _left_s(self, trial: Measurement) -> float:
        assert self._study.work
        rows = self._backlog.unsent + len(self._backlog.in_flight) / 2
        return rows * self._study.work.means.answer / trial.result.throughput

    def _tune(self, shift: Shift, trial: Measurement, left_s: float) -> None:
        study = self._study

        def is_allowed(point: Attempt) -> bool:
            return point.load <= min(self._ceiling, safe_load(study, point.command))

        move, self._is_settled = Controller(study, self._site, trial, left_s, is_allowed).move(), True
        if not move:
            return
        self._reporter.moving(study, move, left_s)
        to = move.to
        point = Attempt(
            command=to.command, load=to.load, settings=to.settings, baseline=to.baseline, run=study.spec.run
        )
        if not move.cost_s:
            self._begin(shift, Start(point))
            return
        # A new engine finds its own load, unless the gate must know that beforehand or a higher one has lost.
        has_lost = any(each.load > trial.load and each.command == trial.command for each in study.measured)
        is_open = not (isinstance(to, Measurement) or study.gated_changes(to.command) or has_lost)
        top = min(self._ceiling, safe_load(study, to.command))
        self._start = Start(replace(point, load=top), is_open=True) if is_open else Start(point)
        shift.drain()

    def _recover(self, failure: Failure) -> None:
        study, launcher, rows = self._study, self._launcher, list(self._backlog.in_flight.values())
        attempt, self._start = launcher.launch and launcher.launch.attempt, None
        launcher.require_cure(failure, study.spec)
        if rows and attempt:
            # A crash of the user's own command says nothing against it, since there is no other to turn to.
            state = "interrupted" if attempt.baseline and failure.state == "failed" else failure.state
            failure = replace(failure, state=state, at_start=False)
        launcher.lose(failure)
        if rows and attempt and failure.cause != "watchdog lost":
            self._suspect(study, failure, attempt, is_repeat=any(row.crashes for row in rows))
        self._backlog.recall()
        self._require_progress(failure)

    def _suspect(self, before: Study, failure: Failure, attempt: Attempt, is_repeat: bool) -> None:
        backlog, rows = self._backlog, list(self._backlog.in_flight.values())
        if not is_repeat:
            self._before_suspicion = Retried(len(before.trials), len(before.checks), len(before.launches))
            if failure.state == "interrupted":
                self._ceiling = load_below(attempt.load)
        if len(rows) > 1 or not is_repeat:
            self._probation = max(1, len(rows) // 2) if is_repeat else float("inf")
            backlog.suspect()
            return
        (row,), study = rows, self._study
        self._ledger.failed(row, KILLS_ENGINE, f"The engine was lost twice with this row, then alone. {failure.reason}")
        self._reporter.isolated(row)
        backlog.settle(row)
        backlog.acquit()
        self._ceiling, self._probation, self._killers = (
            self._most,
            float("inf"),
            self._killers + (row.number not in self._ledger.killers),
        )
        if all(each.number >= self._before_suspicion.trials for each in study.failures):
            # The row was the cause, so the settings are not.
            self._store(
                [replace(study.spec, retried=Retried(len(study.trials), len(study.checks), len(study.launches)))]
            )

    def _require_progress(self, failure: Failure) -> None:
        if (answers := self._ledger.tally.succeeded) > self._answers_at_loss:
            self._answers_at_loss, self._losses, self._killers = answers, 0, min(self._killers, 1)
        self._losses += 1
        if self._backlog.has_work() and (
            self._losses > _MOST_LOSSES_IN_A_ROW or self._killers >= _MOST_KILLERS_IN_A_ROW
        ):
            raise AutotuneError(
                f"The engine is lost again and again, and answers nothing. {failure.reason}",
                "`autotune show --json` names each launch's log. The same command resumes the job.",
            )

    @property
    def _is_remote(self) -> bool:
        return bool(self._study.spec.url)

    def _available(self) -> int:
        return self._launcher.worker.status.available

    def _store(self, entries: Sequence[Entry]) -> None:
        """A launch that fails gets a second chance as in a study, since a first one compiles."""
        study = self._study

        def weighed(entry: Entry) -> Entry:
            is_start = isinstance(entry, Measurement) and entry.failure and entry.failure.at_start and entry.baseline
            return reviewed(study, entry) if is_start and isinstance(entry, Measurement) else entry

        self._study = self._setting.append(study, list(map(weighed, entries)))
