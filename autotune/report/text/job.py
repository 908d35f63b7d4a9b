"""How a job of `autotune run` went."""

from autotune.core.study import Study
from autotune.report.text.advice import command_on
from autotune.report.text.lines import briefly
from autotune.units import count, format_duration
from autotune.verdict.judge import judge


def tally_line(study: Study) -> str:
    assert study.spec.job
    tally = study.spec.job.tally
    cut = f" ({tally.cut:,} cut at the bound)" * bool(tally.cut)
    left = f", {tally.rows - tally.succeeded - tally.failed:,} to do" * (tally.succeeded + tally.failed < tally.rows)
    return f"{tally.succeeded:,} of {count(tally.rows, 'row')} succeeded{cut}, {tally.failed:,} failed{left}."


def outcome(study: Study) -> list[str]:
    job, verdict = study.spec.job, judge(study)
    assert job
    spent = f", after {format_duration(study.engine_s)} of engine time" * bool(study.engine_s)
    lines = [tally_line(study), f"The answers are in {job.out}{spent}."]
    if job.tally.failed:
        lines.append("The line of each failed row has its `error`. The same command tries those rows again.")
    if job.tally.cut:
        lines.append("An answer that was cut has the finish reason `length`: see --max-tokens and --max-model-len.")
    if job.limit:
        lines.append("Without --limit, the same command does the rest.")
    elif verdict and not job.url:
        flags = briefly(study.changes(verdict.winner.command)) or "your command"
        lines.append(
            f"It ran best with {flags}, at {study.load_of(verdict.load)}: {verdict.winner.result.throughput:,.1f} "
            f"tokens/s. `{command_on(study, 'export')}` prints that."
        )
    return lines
