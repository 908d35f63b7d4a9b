"""`autotune report`"""

import sys
from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import say


def report(
    db: o.Db = "autotune.db",
    name: o.Name = None,
    out: Annotated[
        str | None,
        Option(metavar="FILE", help="Default autotune-report.html or .md, or autotune-trials.csv. `-` is stdout."),
    ] = None,
    format: Annotated[
        str | None, Option(metavar="NAME", help="html, csv or markdown. Default: by the file's ending.")
    ] = None,
    goal: o.Goal = None,
    latency: o.Latency = None,
    slo: o.Slo = None,
    target_rate: o.TargetRate = None,
    price: o.Price = None,
) -> None:
    """Write a study's review as one offline HTML file or a pull request's text, or its trials as CSV."""
    from autotune.cli.stored import read_study
    from autotune.report.output import format_for, render, write

    chosen = format_for(out, format)
    study, store = read_study(db, name, goal, latency, slo)
    study = study.judged_by(study.spec.objective.priced(target_rate, price))
    if out == "-":
        sys.stdout.buffer.write(render(study, store, chosen))
    else:
        say(f"Wrote {write(study, store, out, format)}")
