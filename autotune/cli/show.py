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
    from autotune.report.text.ending import ending
    from autotune.report.text.job import tally_line

    study, store = read_study(db, name, goal, latency, slo)
    study = study.judged_by(study.spec.objective.priced(target_rate, price))
    if json:
        print_json(summary(study, store))
        return
    print_status(study)
    runner = store.runner()
    if runner is not None:
        say(f"Running as process {runner}. {study.activity or 'Starting'}...", "cyan")
    elif text := ending(study, running=False).text:
        say(text, "yellow")
    if study.spec.job and runner is None and study.spec.ending != "open":
        say(f"{tally_line(study)} The answers are in {study.spec.job.out}.")
    print_verdict(study, explained=print_trials(study))
