"""The `autotune` command. Each subcommand imports what it needs when it runs, so `--help` is instant."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from autotune.cli.background import INTERRUPTED, end_interruption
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
from autotune.cli.run import run
from autotune.cli.show import show
from autotune.cli.stop import stop
from autotune.cli.study import study
from autotune.cli.watch import watch
from autotune.errors import AutotuneError


def _bare_switches(params: list[Any]) -> list[Any]:
    """A switch takes no value, so its help shows none."""
    for each in params:
        if isinstance(each, TyperOption) and each.is_flag:
            each.metavar = ""
    return params


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _bare_switches(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _bare_switches(super().get_params(ctx))


app = typer.Typer(
    cls=_Group,
    help="Finds the best safe `vllm serve` command for one model, one machine and one workload.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Tune": (doctor, run, study, stop, confirm, export),
    "Review": (show, report, dashboard, predict),
    "Keep it true": (list_studies, check, compare),
    "Workloads and servers": (watch, inspect, record, replay, guard),
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.partition("_")[0], cls=_Command, rich_help_panel=panel)(command)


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
    _speak_utf8()
    try:
        app(prog_name="autotune")
    except AutotuneError as error:
        say(f"Error: {error.message}", "bold red", to=err)
        say(error.remedy, to=err)
        sys.exit(error.exit_status)
    finally:
        # A library may turn an interruption into an error of its own. A command that had ended well stays so.
        if end_interruption() and getattr(sys.exception(), "code", None) != 0:
            sys.exit(INTERRUPTED)


def _speak_utf8() -> None:
    if sys.stdout is not sys.__stdout__ or not isinstance(sys.stdout, io.TextIOWrapper):
        return
    # Python fixes the encoding of arguments and paths as it starts.
    if sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        os.execv(sys.executable, [sys.executable, "-Xutf8", *sys.orig_argv[1:]])
    sys.stdout.reconfigure(errors="backslashreplace")
