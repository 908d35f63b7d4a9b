"""`autotune record`: write the traffic of a running server to a workload file."""

from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.cli.console import err, say, warn
from autotune.units import count


def record(
    upstream: Annotated[str, Option(metavar="URL", help="The server, with or without /v1.")],
    out: Annotated[Path, Option(metavar="FILE", help="The workload file to append to.")],
    port: Annotated[int, Option(min=0, max=65535, help="The loopback port; 0 picks a free one.")] = 8100,
    lengths_only: Annotated[
        bool, Option("--lengths-only", help="Store token counts, times and what prompts share, but no text.")
    ] = False,
    verbatim: Annotated[
        bool,
        Option("--verbatim", help="Never ask the server for token counts that the client did not ask for."),
    ] = False,
) -> None:
    """Record traffic through a loopback proxy in front of an OpenAI-compatible server."""
    from autotune.workload.recorder import record_until_stopped

    def announce(url: str, target: str) -> None:
        say(f"Recording to {out}. Point your client at {url} instead of {target}. Stop with Ctrl-C.", to=err)

    recorded = record_until_stopped(
        upstream,
        out,
        port=port,
        lengths_only=lengths_only,
        verbatim=verbatim,
        on_ready=announce,
        on_warning=warn,
    )
    say(f"Recorded {count(recorded, 'call')} in {out}.", to=err)
