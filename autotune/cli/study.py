"""`autotune study`"""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from autotune.cli import options as o
from autotune.cli.console import say

if TYPE_CHECKING:
    from autotune.store.store import Store

_SEARCH = "Search"


def study(
    command: o.Command = None,
    workload: Annotated[str | None, Option(metavar="FILE", help="Your requests.", rich_help_panel=o.WORKLOAD)] = None,
    template: o.Template = None,
    requests: o.Requests = None,
    output_tokens: o.OutputTokens = None,
    max_tokens: o.MaxTokens = None,
    temperature: o.Temperature = None,
    encoding: o.Encoding = None,
    time_unit: o.TimeUnit = None,
    format: o.Format = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Short for `-- vllm serve NAME`.", rich_help_panel=o.ENGINE)
    ] = None,
    vllm: o.Vllm = None,
    gpus: o.Gpus = None,
    concurrency: o.Concurrency = None,
    speed: o.Speed = None,
    rate: o.Rate = None,
    tune: Annotated[
        list[str] | None,
        Option(
            metavar="FLAG=VALUES",
            help="An engine flag to search, e.g. max-num-seqs=4,16,64 or max-num-batched-tokens=256..8192. "
            "Repeatable. Default: those two, with ranges to suit the workload.",
            rich_help_panel=_SEARCH,
        ),
    ] = None,
    trials: Annotated[
        int | None, Option(metavar="N", min=1, help="The most trials to measure.", rich_help_panel=_SEARCH)
    ] = None,
    budget: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="The most engine time, with the confirmation, e.g. 8h.",
            rich_help_panel=_SEARCH,
        ),
    ] = None,
    relaunch: Annotated[
        bool, Option("--relaunch", help="A real launch for every set of settings.", rich_help_panel=_SEARCH)
    ] = False,
    goal: o.Goal = None,
    latency: o.Latency = None,
    slo: o.Slo = None,
    confirm: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            help="Rounds against the baseline; 0 skips. Default 4, or 8 for a close call.",
            rich_help_panel=o.VERDICT,
        ),
    ] = None,
    confirm_only: Annotated[
        bool,
        Option(
            "--confirm-only",
            help="Confirm the verdict so far, whatever the budget.",
            rich_help_panel=o.VERDICT,
        ),
    ] = False,
    memory_floor: o.MemoryFloor = None,
    stall_timeout: o.StallTimeout = None,
    unified_memory: o.UnifiedMemory = None,
    retry: Annotated[
        bool, Option("--retry", help="Try unsafe and failed settings again.", rich_help_panel=o.GUARD)
    ] = False,
    config: Annotated[
        str | None,
        Option(metavar="FILE", help="A study file. Default: autotune.toml, if no command or model is given."),
    ] = None,
    db: Annotated[str | None, Option(metavar="PATH", help="Where results go. Default autotune.db.")] = None,
    name: Annotated[
        str | None, Option(metavar="TEXT", help="The study's name. Default: from the model and workload.")
    ] = None,
    seed: o.Seed = None,
    detach: Annotated[bool, Option("--detach", help="Run in the background.")] = False,
) -> None:
    """Search for the best safe serve command. Run it again to resume."""
    given = {key: value for key, value in locals().items() if key != "detach"}
    given |= {key: given[key] or None for key in ("command", "tune", "slo", "relaunch", "confirm_only", "retry")}

    from autotune.cli.background import interrupt_on_signals

    interrupt_on_signals()

    from autotune.cli.progress import Progress
    from autotune.cli.results import print_status, print_verdict
    from autotune.study.options import Options
    from autotune.study.run import open_run

    progress = Progress()
    with open_run(Options(**given), progress) as run:
        if detach and _detach(run.record.store):
            return
        try:
            with progress.live():
                record = run.go()
        except KeyboardInterrupt:
            say("\nInterrupted. Finished trials are kept; run the same command to resume.", "yellow")
            raise
    say()
    print_status(record)
    print_verdict(record)
    verdict = record.verdict()
    if verdict and not verdict.confirmed:
        say(f"  {_confirming_command(record.spec.rounds, len(command or ()))}")
    if not verdict:
        raise Exit(1)
    say(
        "\nNext: `autotune export` prints the command; `autotune report` and `autotune dashboard` show why.",
        "dim",
    )


def _detach(store: "Store") -> bool:
    """True in the process that the user started, which has nothing more to do."""
    from autotune.cli.background import fork_into_background
    from autotune.cli.console import reopen
    from autotune.store import lock

    log = store.file("run.log")
    with store.database.explained():
        child = fork_into_background(log)
        if not child:
            reopen()
            return False
        lock.sign(store.file("lock"), child)
    say(f"The study runs in the background as process {child}, and logs to {log}.")
    say("Follow it with `autotune show`, and end it with `autotune stop`.")
    return True


def _confirming_command(rounds: int, command_words: int) -> str:
    """This run's own command line, with its secrets as variables."""
    import shlex

    from autotune.engine.parse import parse_command
    from autotune.engine.secrets import hide_secrets

    own = sys.argv[1 : len(sys.argv) - command_words]
    own = [word for word in own if word not in ("--", "--confirm-only", "--retry")]
    if not rounds:
        at = own.index("--confirm") if "--confirm" in own else len(own)
        own[at : at + 2] = ["--confirm", "4"]
    text = shlex.join(["autotune", *own, "--confirm-only"])
    if not command_words:
        return text
    return f"{text} -- {hide_secrets(parse_command(sys.argv[-command_words:])[0])[0].shell()}"
