"""`autotune check`"""

import contextlib
import sys
from functools import partial
from typing import Annotated

from typer import Exit, Option

from autotune.cli import options as o
from autotune.cli.console import print_json, say, say_verbatim

_OWN = ("image", "against", "rounds", "json")


def check(
    db: o.Db = "autotune.db",
    name: o.Name = None,
    vllm: Annotated[
        str | None, Option(metavar="PATH", help="The new engine. Default: the study's, as it is now.")
    ] = None,
    image: Annotated[str | None, Option(metavar="NAME", help="The new image, if the study ran a container.")] = None,
    manifest: o.Manifest = None,
    service: o.Service = None,
    workload: Annotated[str | None, Option(metavar="FILE", help="Other requests. Default: the study's.")] = None,
    against: Annotated[
        str | None,
        Option(metavar="ENGINE", help="Also run the recommendation on this engine or image. `old` is the study's."),
    ] = None,
    json: o.Json = False,
    rounds: Annotated[
        int | None,
        Option(
            metavar="N",
            min=2,
            max=100,
            help="The most rounds. Default 4, or 8 for a close call.",
            rich_help_panel=o.VERDICT,
        ),
    ] = None,
    slo: o.Slo = None,
    quality_check: o.QualityCheck = None,
    template: o.Template = None,
    template_file: o.TemplateFile = None,
    system: o.System = None,
    extra_body: o.ExtraBody = None,
    encoding: o.Encoding = None,
    time_unit: o.TimeUnit = None,
    format: o.Format = None,
    field: o.Field = None,
    sessions: o.Sessions = None,
    ray: o.Ray = None,
    memory_floor: o.MemoryFloor = None,
) -> None:
    """Measure a recommendation again after a change. Exits with 1 if it no longer stands."""
    given = {key: None if value in ([], ()) else value for key, value in locals().items() if key not in _OWN}

    from autotune.cli.background import interrupt_on_signals, raise_if_interrupted

    interrupt_on_signals()

    from autotune.cli.check_progress import CheckProgress
    from autotune.report.check import check_summary
    from autotune.report.text.check import explain_check
    from autotune.study.options import Options
    from autotune.study.recheck import take_in_recheck
    from autotune.study.run import open_run

    progress, take_in = CheckProgress(), partial(take_in_recheck, image, against)
    with (
        contextlib.redirect_stdout(sys.stderr if json else sys.stdout),
        open_run(Options(**given, confirm=rounds), progress, take_in) as run,
    ):
        try:
            with progress.live():
                ended = run.go()
            raise_if_interrupted()
        except KeyboardInterrupt:
            say("\nInterrupted. Finished rounds are kept; run the same command to resume.", "yellow")
            raise
    summary, words = check_summary(ended), explain_check(ended)
    if json:
        print_json(summary)
    else:
        say()
        say(words.headline, "bold green" if summary["stands"] else "bold red")
        for line in words.details:
            say(line)
        if words.command:
            say_verbatim(f"\n{words.command.shell(wrap=True)}\n", "cyan")
        for caveat in words.caveats:
            say(f"Note: {caveat}", "yellow")
    raise Exit(0 if summary["stands"] else 1)
