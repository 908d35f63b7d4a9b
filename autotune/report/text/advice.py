"""The commands that a user is told to run next. Each works as printed, on the study as it is being viewed."""

import os
import shlex

import numpy as np

from autotune.core.objective import Slo
from autotune.core.study import Study
from autotune.store.database import DEFAULT_DB
from autotune.units import parse_duration
from autotune.verdict.analysis import holds_throughput
from autotune.verdict.judge import Verdict, judge

_FEWEST_ROUNDS = 4


def confirm_command(study: Study) -> str | None:
    """None if there is nothing to confirm."""
    verdict = judge(study)
    if not verdict or verdict.confirmed or verdict.answer == "no answer yet" or study.spec.url:
        return None
    return command_on(study, "confirm", *view_options(study), *_more_rounds(study, verdict))


def command_on(study: Study, command: str, *options: str) -> str:
    is_default = study.database in (None, os.path.realpath(DEFAULT_DB))
    db = [] if is_default else ["--db", str(study.database)]
    name = [f"--name={study.name}"] if study.name.startswith("-") else ["--name", study.name]
    return shlex.join(["autotune", command, *db, *name, *options])


def view_options(study: Study) -> list[str]:
    """Those that turn the stored objective into the one that the study is judged by."""
    viewed, stored, options = study.spec.objective, study.as_stored().spec.objective, []
    if viewed.goal != stored.goal:
        options += ["--goal", viewed.goal]
    if viewed.latency != stored.latency:
        options += ["--latency", str(viewed.latency)]
    if set(viewed.slos) != set(stored.slos):
        options += [word for slo in viewed.slos for word in ("--slo", _exactly(slo))] or ["--slo", "none"]
    return options


def how_to_resume(study: Study, more: str = "") -> str:
    """`more` names what else the run needs, such as a larger budget."""
    options = shlex.join(view_options(study))
    needs = [each for each in (more, options and f"`{options}`") if each]
    command = "run" if study.spec.job else "study"
    return f"To go on, run the same `autotune {command}` command{' with ' * bool(needs)}{' and '.join(needs)}."


def _more_rounds(study: Study, verdict: Verdict) -> list[str]:
    """Where those that were asked for cannot confirm the verdict."""
    too_few = verdict.decision.finding == "unproven" or not holds_throughput(verdict.decision)
    if study.spec.rounds > 1 and not too_few:
        return []
    return ["--rounds", str(max(_FEWEST_ROUNDS, 2 * len(verdict.figures), study.spec.rounds + 2))]


def _exactly(slo: Slo) -> str:
    """Rounds count only for the very limits that they ran under, so this must be read back as the same number."""
    exact = f"{np.format_float_positional(slo.seconds, trim='-')}s"
    in_ms = f"{np.format_float_positional(1000 * slo.seconds, precision=9, trim='-')}ms"
    reads_back = 0.001 <= slo.seconds < 1 and parse_duration(in_ms, "--slo") == slo.seconds
    return f"{slo.axis}<={in_ms if reads_back else exact}"
