"""The `autotune` command. Each subcommand imports what it needs when it runs, so `--help` is instant."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from autotune.cli.check import check
from autotune.cli.compare import compare
from autotune.cli.confirm import confirm
from autotune.cli.console import err, say
from autotune.cli.dashboard import dashboard
from autotune.cli.doctor import doctor
from autotune.cli.export import export
from autotune.cli.guard import guard
from autotune.cli.inspect import inspect
from autotune.cli.listing import list_studies
from autotune.cli.predict import predict
from autotune.cli.record import record
from autotune.cli.replay import replay
from autotune.cli.report import report
from autotune.cli.show import show
from autotune.cli.stop import stop
from autotune.cli.study import study
from autotune.errors import AutotuneError

app = typer.Typer(
    help="Finds the best safe `vllm serve` command for one model, one machine and one workload.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Tune": (doctor, study, stop, confirm, export),
    "Review": (show, report, dashboard, predict),
    "Keep it true": (list_studies, check, compare),
    "Workloads and servers": (inspect, record, replay, guard),
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.partition("_")[0], rich_help_panel=panel)(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"autotune {version('autotune')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="autotune")
    except AutotuneError as error:
        say(f"Error: {error.message}", "bold red", to=err)
        say(error.remedy, to=err)
        sys.exit(error.exit_status)
