"""Tells the user what a running study does, from the changes that are stored."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.narration import plan
from autotune.report.text.caveats import SALT_WARNING, too_few
from autotune.report.text.lines import metric_name, percent, settings_of
from autotune.study.listener import Listener, Opening
from autotune.units import format_duration
from autotune.verdict.finalist import next_finalist
from autotune.verdict.judge import judge
from autotune.verdict.standing import under_way, untried

if TYPE_CHECKING:  # Commands that only read a study are spared Optuna's import.
    from autotune.report.dashboard.mirror import Mirror


class Narrator(Listener, ABC):
    """It also keeps the dashboard's copy up to date."""

    def __init__(self) -> None:
        self._opening: Opening | None = None
        self._mirror: Mirror | None = None
        self._told: set[str] = set()

    @abstractmethod
    def plan(self, title: str, rows: plan.Rows) -> None: ...

    @abstractmethod
    def result(self, study: Study, measurement: Measurement) -> None: ...

    def opened(self, study: Study, opening: Opening) -> None:
        self._opening = opening
        self.plan(f"Study {study.name}", plan.outline(study, opening))
        self._remark(study, opening)
        if study.work:
            self._show_work(study, opening)
        if study.trials:
            # This run may have other limits.
            self._copy(study, opening)
        else:
            self._mirror_of(opening).make_room(study)

    def stored(self, before: Study, study: Study) -> None:
        added = (*study.trials[len(before.trials) :], *study.checks[len(before.checks) :])
        for measurement in added:
            self.result(study, measurement)
        if not (opening := self._opening):
            return
        if before.spec.estimator != study.spec.estimator:
            self.note("The stored trials' throughput is worked out again from their timings, as that of a long job.")
        if study.spec.live_set_aside and not before.spec.live_set_aside:
            self.warn("Real launches contradict the trials that had no restart, so the search goes on without those.")
        if added or study.spec is not before.spec or study.work is not before.work:
            self._remark(study, opening)
        if study.work and not before.work:
            self._show_work(study, opening)
        if _timed_launches(before) == 1 and _timed_launches(study) == 2 and study.work and not study.confirmations:
            # The first launch may also have downloaded and compiled.
            self.note(f"With a second launch timed, the rest takes {plan.time_left(opening.planner.budget(study))}.")
        if len(study.confirmations) > len(before.confirmations):
            self._announce(study)
        elif added and (terms := under_way(study)) and added[-1].round > terms.rounds:
            self._once("The gain is a close call, so it gets more rounds.")
        if len(study.trials) > len(before.trials):
            self._show_leader(study, opening)
        if len(study.trials) > len(before.trials) or study.confirmations != before.confirmations:
            self._copy(study, opening)

    def ended(self, study: Study) -> None:
        assert self._opening
        budget = self._opening.planner.budget(study)
        if not study.spec.budget_s or budget.site.confirm_only:
            return
        if under_way(study) or next_finalist(study):
            why = "The budget cannot hold the confirmation."
        elif budget.time_left <= 0:
            why = "The time budget ran out."
        else:
            return
        self.note(f"{why} To go on, run the same command with a larger budget, such as {plan.enough_budget(budget)}.")

    def closed(self, study: Study) -> None:
        if self._opening and study.trials:
            self._copy(study, self._opening, running=False)

    def _show_leader(self, study: Study, opening: Opening) -> None:
        """When the lead has changed."""
        verdict, latest = judge(study), study.trials[-1]
        if not verdict or verdict.confirmation or verdict.answer == "no answer yet":
            return
        if verdict.at_max_load and verdict.winner.number == latest.number:
            standing = "That is the highest load sustained so far"
        elif verdict.at_max_load:
            return
        elif verdict.answer == "keep":
            standing = f"Your own command is the best so far, at {study.load_of(verdict.winner.load)}"
        elif verdict.winner.number == latest.number:
            gain, name = verdict.decision.gain, metric_name(study, verdict.metric)
            standing = "That is the best so far" + (
                f", with {name} {percent(gain.ratio, verdict.metric)}" if gain else ""
            )
        else:
            return
        if verdict.answer == "use" or standing not in self._told:
            self._told.add(standing)
            left_s = opening.planner.budget(study).remaining_s()
            self.note(f"  {standing}, unconfirmed." + (f" About {format_duration(left_s)} to go." if left_s else ""))

    def _announce(self, study: Study) -> None:
        if untried(study) and not study.spec.recheck and self._opening and self._opening.planner.budget(study).is_done:
            self._once("The search ends here: nothing untried promises enough for its time.")
        finalist = study.trials[study.confirmations[-1].finalist]
        self.note(f"Confirming trial {finalist.number}: {settings_of(study, finalist)}.")

    def _show_work(self, study: Study, opening: Opening) -> None:
        assert study.work
        self.plan("Every trial does this work", plan.detail(study, study.work, opening.planner))
        for warning in (*study.work.warnings, *too_few(study, [])):
            self.warn(warning)

    def _remark(self, study: Study, opening: Opening) -> None:
        ignores_salt = any(launch.ignores_salt for launch in study.launches)
        for warning in (*study.spec.changes, *[SALT_WARNING] * ignores_salt):
            self._once(warning, warn=True)
        for remark in opening.planner.remarks(study):
            self._once(remark)

    def _once(self, text: str, warn: bool = False) -> None:
        if text not in self._told:
            self._told.add(text)
            (self.warn if warn else self.note)(text)

    def _copy(self, study: Study, opening: Opening, running: bool = True) -> None:
        self._mirror_of(opening).update(study, running)

    def _mirror_of(self, opening: Opening) -> "Mirror":
        from autotune.report.dashboard.mirror import Mirror

        self._mirror = self._mirror or Mirror(opening.store)
        return self._mirror


def _timed_launches(study: Study) -> int:
    return sum(launch.start_s is not None for launch in study.launches)
