"""The `autotune` command. Each subcommand imports what it needs when it runs, so `--help` is instant."""

import sys

import typer

from autotune.cli.console import err, say
from autotune.cli.inspect import inspect
from autotune.cli.record import record
from autotune.errors import AutotuneError

app = typer.Typer(
    help="Finds the best safe `vllm serve` command for one model, one machine and one workload.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (inspect, record):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="autotune")
    except AutotuneError as error:
        say(f"Error: {error.message}", "bold red", to=err)
        say(error.remedy, to=err)
        sys.exit(error.exit_status)
