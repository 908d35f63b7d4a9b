"""`autotune doctor`"""

from typing import Annotated

from typer import Exit, Option

from autotune.cli import options as o
from autotune.cli.console import say


def doctor(
    command: o.Command = None,
    machine: Annotated[
        str | None,
        Option(metavar="NAME", help="Another machine than this one: dgx-spark, h100, unified:64GiB or gpu:24GiB."),
    ] = None,
    vllm: o.Vllm = None,
    gpus: o.Gpus = None,
    memory_floor: o.MemoryFloor = None,
    unified_memory: o.UnifiedMemory = None,
) -> None:
    """Explain a command's memory budget and dead flags, without launching it."""
    from autotune.cli.progress import print_rows
    from autotune.tuner.diagnosis import diagnose
    from autotune.tuner.options import Options

    options = Options(command=command, vllm=vllm, gpus=gpus, memory_floor=memory_floor, unified_memory=unified_memory)
    found = diagnose(options, machine, say)
    print_rows("Memory budget", found.budget)
    for remark in found.remarks:
        say(f"Note: {remark}")
    for warning in found.warnings:
        say(f"Warning: {warning}", "yellow")
    for error in found.errors:
        say(f"Error: {error}", "red")
    if found.safer:
        say("\nA safer command:\n", "bold")
        say(found.safer.shell(wrap=True), "cyan")
    elif not found.errors and not found.warnings:
        say("Nothing is wrong with this command, as far as can be told without a launch.", "green")
    say("\nA budget is an estimate. `autotune guard -- COMMAND` watches the real thing.", "dim")
    raise Exit(2 if found.errors else 0)
