"""A study as it stands: everything stored about it, and the only way to add to it."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Self

from autotune.engine.command import UNSET, ServeCommand, Settings
from autotune.engine.rules import DATA, TENSOR
from autotune.replay.load import Load
from autotune.store.records import Check, LaunchRecord, Trial
from autotune.store.store import Store, from_json
from autotune.study.front import Field
from autotune.study.rule import Rule
from autotune.study.spec import Setup, Spec
from autotune.study.verdict import Judge, Verdict


@dataclass
class Record:
    store: Store
    spec: Spec
    setup: Setup | None = None
    activity: str | None = None
    launches: list[LaunchRecord] = dataclasses.field(default_factory=list)
    trials: list[Trial] = dataclasses.field(default_factory=list)
    checks: list[Check] = dataclasses.field(default_factory=list)

    _by_command: dict[str, list[Trial]] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @classmethod
    def load(cls, store: Store) -> Self:
        stored = store.contents()
        setup = from_json(Setup, stored.setup) if stored.setup else None
        spec = from_json(Spec, stored.spec)
        return cls(store, spec, setup, stored.activity, stored.launches, stored.trials, stored.checks)

    def judged_by(self, rule: Rule) -> Self:
        """A view with another goal or other limits. Nothing is stored."""
        return replace(self, spec=replace(self.spec, rule=rule))

    @property
    def field(self) -> Field:
        spec = self.spec
        # The user cannot choose how fast traffic arrives, so only that load can be recommended.
        loads = self.setup.loads if self.setup else spec.loads
        fixed = min(loads, key=lambda load: abs(load - 1)) if spec.load_kind == "speed" and loads else None
        return Field(tuple(self.trials), spec.rule, spec.floor, fixed, spec.live_set_aside)

    @property
    def binding_trials(self) -> list[Trial]:
        """The trials that are not to be made again."""
        return [trial for trial in self.trials if self._binds(trial)]

    def made(self, command: ServeCommand) -> list[Trial]:
        """The binding trials of this command."""
        for trial in self.trials[sum(map(len, self._by_command.values())) :]:
            self._by_command.setdefault(trial.command.key, []).append(trial)
        return [trial for trial in self._by_command.get(command.key, ()) if self._binds(trial)]

    def _binds(self, trial: Trial) -> bool:
        if trial.outcome.state in ("complete", "stopped"):
            return not (trial.live and self.spec.live_set_aside)
        return trial.outcome.state != "interrupted" and trial.number >= self.spec.forgiven[0]

    def trusts_live(self) -> bool:
        verdict = self.verdict()
        return not self.spec.live_set_aside and not (verdict and verdict.live_misled)

    @property
    def binding_checks(self) -> list[Check]:
        return [
            check
            for number, check in enumerate(self.checks)
            if check.outcome.state == "complete"
            or (check.outcome.state != "interrupted" and number >= self.spec.forgiven[1])
        ]

    @property
    def measured(self) -> int:
        """The trials that count towards --trials: those that took engine time and came to an end."""
        return sum(trial.launch is not None for trial in self.binding_trials)

    @property
    def engine_s(self) -> float:
        return sum(launch.seconds for launch in self.launches)

    @property
    def spent_s(self) -> float:
        """What counts against the budget: the time during which any engine ran."""
        spent = until = 0.0
        for launch in sorted(self.launches, key=lambda each: each.started):
            end = launch.started + launch.seconds
            spent, until = spent + max(0, end - max(launch.started, until)), max(until, end)
        return spent

    def suspects(self, command: ServeCommand, cause: str) -> bool:
        """Whether this cause has interrupted the command before."""
        trials, checks = self.spec.forgiven
        earlier: list[Trial | Check] = [*self.trials[trials:], *self.checks[checks:]]
        return any(each.outcome.suspect == cause and each.command.key == command.key for each in earlier)

    def verdict(self) -> Verdict | None:
        return self.judge.verdict()

    @property
    def judge(self) -> Judge:
        mishaps = [trial for trial in self.binding_trials if trial.outcome.state in ("unsafe", "failed")]
        return Judge(self.field, self.binding_checks, self.spec.rounds, self.spec.second_look, mishaps)

    def command_for(self, settings: Settings) -> ServeCommand:
        baseline = self.spec.baseline
        command = baseline.with_settings(settings)
        if self.setup and self.setup.split_gpus:
            replicas = self.setup.split_gpus // int(command.number(TENSOR) or 1)
            return command.with_settings({DATA: replicas if replicas > 1 or baseline.get(DATA) == 1 else UNSET})
        return command

    def command_of(self, trial: Trial) -> ServeCommand:
        """What to export. The engine may have moved since the trial ran."""
        return replace(trial.command, executable=self.spec.baseline.executable)

    def load_of(self, level: float) -> Load:
        return Load(self.spec.load_kind, level)

    def save_spec(self, spec: Spec) -> None:
        self.store.save_spec(
            spec,
            engine_version=spec.engine_version,
            hardware=spec.hardware,
            workload_hash=spec.workload.digest,
        )
        self.spec = spec
        self.store.save(front=[trial.number for trial in self.field.front()])

    def save_setup(self, setup: Setup) -> None:
        self.store.save_setup(setup)
        self.setup = setup

    def add(self, *results: Trial | Check, launch: LaunchRecord | None = None) -> None:
        """Stores a trial or some checks, together with the launch that no longer owes them."""
        trial = next((replace(each, number=len(self.trials)) for each in results if isinstance(each, Trial)), None)
        checks = [each for each in results if isinstance(each, Check)]
        front = replace(self.field, trials=(*self.trials, trial)).front() if trial else None
        self.store.save(
            launch=launch,
            trial=trial,
            checks=enumerate(checks, len(self.checks)),
            front=None if front is None else [each.number for each in front],
        )
        self.trials += [trial] if trial else []
        self.checks += checks
        if launch:
            self.launches[launch.number : launch.number + 1] = [launch]
