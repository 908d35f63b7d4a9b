"""`autotune doctor`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from autotune.cli import options as o
from autotune.cli.console import say, say_verbatim


def doctor(
    command: o.Command = None,
    machine: Annotated[
        str | None,
        Option(metavar="NAME", help="Another machine than this one: dgx-spark, h100, unified:64GiB or gpu:24GiB."),
    ] = None,
    workload: Annotated[
        Path | None, Option(metavar="FILE", help="Requests, to check the command's LoRA slots against.")
    ] = None,
    template: o.Template = None,
    format: o.Format = None,
    field: o.Field = None,
    manifest: o.Manifest = None,
    service: o.Service = None,
    volume: o.Volume = None,
    vllm: o.Vllm = None,
    gpus: o.Gpus = None,
    memory_floor: o.MemoryFloor = None,
    unified_memory: o.UnifiedMemory = None,
    bug_report: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write what was found, and how the latest study's launches went, to a file."),
    ] = None,
    db: o.Db = "autotune.db",
) -> None:
    """Check this machine, and a command's memory budget and flags, without launching it.

    Exits with 2 if the command would not start, and with 3 if it is unsafe.
    """
    from autotune.cli.progress import print_rows
    from autotune.study.diagnosis import diagnose
    from autotune.study.options import Options

    options = Options(command=command, vllm=vllm, gpus=gpus, memory_floor=memory_floor, unified_memory=unified_memory)
    options = replace(options, workload=workload, template=template, format=format, field=field)
    options = replace(options, manifest=manifest, service=service, volume=volume)
    found = diagnose(options, machine, say)
    if found.checks:
        print_rows("What a study needs", found.checks)
    print_rows("Memory budget", found.budget)
    for remark in found.remarks + found.unknowns:
        say(f"Note: {remark}")
    for warning in found.warnings:
        say(f"Warning: {warning}", "yellow")
    for error in found.errors:
        say(f"Error: {error}", "red")
    faultless = not found.errors and not found.warnings
    if found.safer:
        say("\nA safer command:\n", "bold")
        say_verbatim(found.safer.shell(wrap=True), "cyan")
    elif faultless and found.unknowns:
        say("No fault was found, but part of this command could not be judged: see the notes.", "yellow")
    elif faultless and options.names_engine:
        say("Nothing is wrong with this command, as far as can be told without a launch.", "green")
    if options.names_engine:
        say("\nA budget is an estimate. `autotune guard -- COMMAND` watches the real thing.", "dim")
    else:
        say("\nTo check a command too: autotune doctor -- vllm serve MODEL", "dim")
    if bug_report:
        from autotune.study.bug_report import write

        write(bug_report, found, db)
        say(f"Wrote {bug_report}. It has no secrets or prompts, but has paths and the model's name: read it first.")
    raise Exit(2 if found.errors else 3 if found.unsafe else 0)
