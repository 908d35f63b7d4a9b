"""Tells the user what a running job does. It has no search to foresee, and no confirmation."""

from abc import ABC

from autotune.core.study import Study
from autotune.narration import plan
from autotune.narration.narrator import Narrator
from autotune.study.listener import Opening
from autotune.units import count


class JobNarrator(Narrator, ABC):
    def opened(self, study: Study, opening: Opening) -> None:
        self._opening = opening
        self.plan(f"Job {study.name}", _outline(study, opening))
        self._remark(study, opening)

    def stored(self, before: Study, study: Study) -> None:
        for trial in study.trials[len(before.trials) :]:
            if not (trial.failure and trial.failure.cause == "run ended"):
                self.result(study, trial)
        if self._opening and study.spec is not before.spec:
            self._remark(study, self._opening)

    def ended(self, study: Study) -> None:
        pass


def _outline(study: Study, opening: Opening) -> plan.Rows:
    spec, job = study.spec, study.spec.job
    assert job
    done = f", of which {job.tally.succeeded:,} are done" * bool(job.tally.succeeded)
    first = "the first " * (job.tally.rows < spec.workload.requests)
    bound = (
        f"at most {count(spec.max_tokens, 'token')}" if spec.max_tokens else "as long as each row and the context allow"
    )
    rows = [
        ("Workload", f"{spec.workload.path}: {first}{count(job.tally.rows, 'row')}, {spec.workload.format}{done}"),
        ("Answers", f"{bound}, to {job.out}"),
        ("Engine", f"vLLM {spec.engine_version} on {spec.hardware}"),
    ]
    if job.url:
        return [*rows, ("Tuning", "the load alone; autotune does not guard this server")]
    changes = "flags that pass the quality gate" if spec.allow_lossy or spec.checkpoints else "flags that keep answers"
    return [
        *rows,
        ("Command", spec.baseline.shell()),
        ("Tuning", f"the load first; then {changes}, where a relaunch pays on the rows that are left"),
        ("Guard", plan.guard(study, opening.planner.site.accountant)),
    ]
