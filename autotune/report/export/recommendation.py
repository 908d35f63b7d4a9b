"""What an export holds, in any format."""

from dataclasses import dataclass

from autotune.engine.command import ServeCommand
from autotune.errors import AutotuneError, InputError
from autotune.study.record import Record
from autotune.study.spec import Spec
from autotune.study.words import LIVE_WARNING, client_advice, client_timeout_s, explain, job_seconds, lossy_warning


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

    def comments(self, *more: str) -> str:
        """Each line is marked, so that no text can leave its comment."""
        lines = (line for text in (*self.advice, *self.caveats, *more) for line in text.splitlines())
        printable = ("".join(char if char.isprintable() else " " for char in line) for line in lines)
        return "".join(f"# {line.rstrip().rstrip(chr(92))}\n" for line in printable)


def recommend(record: Record, number: int | None) -> Recommendation:
    """The verdict, or the trial with this number."""
    verdict, words = record.verdict(), explain(record)
    if verdict and number in (None, verdict.winner.number):
        trial, outcomes, confirmed, caveats = (
            verdict.winner,
            verdict.figures,
            verdict.confirmed,
            words.caveats,
        )
    elif number is None:
        raise AutotuneError(
            f"There is nothing to export. {words.headline}", " ".join(words.details) or "Run the study."
        )
    else:
        if not 0 <= number < len(record.trials):
            raise InputError(f"The study has no trial {number}.", "`autotune show` lists its trials.")
        trial = record.trials[number]
        if trial.outcome.state != "complete":
            raise InputError(
                f"Trial {number} is {trial.outcome.state}: {trial.outcome.reason}", "Export a complete trial."
            )
        outcomes, confirmed = (trial.outcome,), False
        caveats = [f"Unconfirmed: trial {number} is one measurement of the search, and not the verdict."]
        caveats += [LIVE_WARNING] if trial.live else []
        caveats += [] if trial in record.field.feasible() else ["It misses the study's limits."]
        caveats += lossy_warning(record, trial) + record.judge.failures(trial.command)
    return Recommendation(
        record.spec,
        record.command_of(trial),
        trial.number,
        trial.load,
        client_timeout_s(record, outcomes),
        job_seconds(record, outcomes),
        confirmed,
        client_advice(record, trial.load, outcomes),
        caveats,
    )
