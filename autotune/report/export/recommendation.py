"""What an export holds, in any format."""

from dataclasses import dataclass, replace

from autotune.core.spec import Spec
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.errors import AutotuneError, InputError
from autotune.report.text.caveats import LIVE_WARNING, about_flags, failed_checks
from autotune.report.text.client import client_advice, client_timeout_s, job_seconds
from autotune.report.text.marks import remarks
from autotune.report.text.verdict import explain
from autotune.report.variables import portable
from autotune.verdict.judge import judge
from autotune.verdict.news import is_confirmed


@dataclass(frozen=True)
class Recommendation:
    spec: Spec
    command: ServeCommand
    trial: int
    load: float
    timeout_s: int
    job_s: float | None
    confirmed: bool
    advice: list[str]
    caveats: list[str]
    env_reasons: dict[str, str]
    """Why the command has each variable that the user did not write and that was not tuned."""
    host_env: dict[str, str]
    """What it was also measured with, but belongs to the host that ran the study."""

    @property
    def on_this_host(self) -> ServeCommand:
        return replace(self.command, env=self.host_env | self.command.env)

    @property
    def about_env(self) -> list[str]:
        return [f"{name} is set because {reason}." for name, reason in self.env_reasons.items()]

    def comments(self, *more: str) -> str:
        """Each line is marked, so that no text can leave its comment."""
        lines = (line for text in (*self.advice, *self.about_env, *self.caveats, *more) for line in text.splitlines())
        printable = ("".join(char if char.isprintable() else " " for char in line) for line in lines)
        return "".join(f"# {line.rstrip().rstrip(chr(92))}\n" for line in printable)


def recommend(study: Study, number: int | None) -> Recommendation:
    """The verdict, or the trial with this number."""
    verdict, words = judge(study), explain(study)
    if study.spec.url:
        raise InputError(
            f"The job ran on {study.spec.url}, whose command autotune does not know.", "`autotune show` gives its load."
        )
    if verdict and number in (None, verdict.winner.number):
        trial, results, confirmed, caveats = (
            verdict.winner,
            verdict.at_load,
            is_confirmed(study),
            words.caveats,
        )
    elif number is None:
        raise AutotuneError(
            f"There is nothing to export. {words.headline}", " ".join(words.details) or "Run the study."
        )
    else:
        if not 0 <= number < len(study.trials):
            raise InputError(f"The study has no trial {number}.", "`autotune show` lists its trials.")
        trial = study.trials[number]
        if trial.failure:
            raise InputError(f"Trial {number} is {trial.state}: {trial.failure.reason}", "Export a complete trial.")
        results, confirmed = (trial.result,), False
        caveats = [f"Unconfirmed: trial {number} is one measurement of the search, and not the verdict."]
        caveats += [LIVE_WARNING] if trial.live else []
        if not study.is_feasible(trial):
            misses = trial.result.misses(study.spec.objective) or remarks(study, trial)
            caveats.append(f"It misses the study's limits: {' and '.join(misses)}.")
        caveats += about_flags(study, trial) + failed_checks(study, trial.command)
    load = verdict.load if verdict and trial is verdict.winner else trial.load
    exported = portable(study, trial)
    return Recommendation(
        study.spec,
        exported.command,
        trial.number,
        load,
        client_timeout_s(study, results),
        job_seconds(study, results),
        confirmed,
        client_advice(study, load, results),
        caveats,
        exported.reasons,
        exported.left_out,
    )
