"""`autotune export`"""

import io
import sys
from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import err, say, say_verbatim, warn
from autotune.errors import InputError


def export(
    db: o.Db = "autotune.db",
    name: o.Name = None,
    format: Annotated[str, Option(metavar="NAME", help="shell, yaml, json, compose, systemd or patch.")] = "shell",
    trial: Annotated[int | None, Option(metavar="N", help="Export this trial instead of the verdict.")] = None,
    goal: o.Goal = None,
    latency: o.Latency = None,
    slo: o.Slo = None,
    manifest: Annotated[str | None, Option(metavar="FILE", help="The file to patch. Default: the study's.")] = None,
    service: o.Service = None,
    target_rate: o.TargetRate = None,
) -> None:
    """Print the recommended command, and nothing else, on stdout."""
    from autotune.cli.stored import read_study
    from autotune.report.export import patch, recommend, render
    from autotune.report.text.advice import confirm_command

    study, _ = read_study(db, name, goal, latency, slo)
    study = study.judged_by(study.spec.objective.priced(target_rate, None))
    chosen = recommend(study, trial)
    if format != "patch" and (manifest or service):
        raise InputError("--manifest and --service are for a patch.", "Add --format patch.")
    changed = patch.patch_of(study, chosen, manifest, service) if format == "patch" else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An export is a file for another program, so it does not follow the terminal's locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    sys.stdout.write(patch.render(changed) if changed else render(chosen, format))
    sys.stdout.flush()
    for line in changed.notes if changed else (*chosen.advice, *chosen.about_env):
        say(line, "dim", to=err)
    if chosen.host_env and format not in ("systemd", "patch"):
        left_out = " ".join(f"{name}={chosen.command.quote([value])}" for name, value in chosen.host_env.items())
        say(f"Left out, since they belong to the host that ran the study: {left_out}", "dim", to=err)
    confirm = confirm_command(study)
    for caveat in chosen.caveats:
        warn(note := caveat.removesuffix(f" {confirm}"))
        if note != caveat:
            say_verbatim(f"  {confirm}", to=err)
