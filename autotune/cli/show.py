"""`autotune show`"""

from autotune.cli import options as o
from autotune.cli.console import print_json, say


def show(
    db: o.Db = "autotune.db",
    name: o.Name = None,
    goal: o.Goal = None,
    latency: o.Latency = None,
    slo: o.Slo = None,
    target_rate: o.TargetRate = None,
    price: o.Price = None,
    json: o.Json = False,
) -> None:
    """Show a study's trials, front and verdict, also while it runs. Other limits need no engine."""
    from autotune.cli.results import print_status, print_trials, print_verdict
    from autotune.cli.stored import read_study
    from autotune.report.summary import summary

    study, store = read_study(db, name, goal, latency, slo)
    study = study.judged_by(study.spec.objective.priced(target_rate, price))
    if json:
        print_json(summary(study, store))
        return
    print_status(study)
    if (runner := store.runner()) is not None:
        say(f"Running as process {runner}. {study.activity or 'Starting'}...", "cyan")
    elif any(not launch.ended for launch in study.launches):
        say("The last run was cut short. Run the same `autotune study` command to resume.", "yellow")
    print_trials(study)
    print_verdict(study)
