"""The figures of one pass in the terminal."""

from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.table import Table

from autotune.cli.console import out, say
from autotune.core.gate import Limit
from autotune.replay.metrics import Metrics
from autotune.replay.watch import EngineUse
from autotune.units import format_duration


def print_pass(metrics: Metrics, engine: EngineUse | None, limits: Sequence[Limit], title: str | None) -> None:
    if title:
        say(f"\nAt {title}", "bold cyan")
    cut = f", {metrics.cut_off:,} cut off" if metrics.cut_off else ""
    say(
        f"{metrics.completed:,} completed, {metrics.failed:,} failed{cut}, in {format_duration(metrics.duration_s)}",
        "bold",
    )
    steady = metrics.steady_tokens_per_s
    say(
        f"{metrics.prompt_tokens:,} tokens in, {metrics.output_tokens:,} out: {metrics.output_tokens_per_s:,.1f} "
        f"output tokens/s{f' ({steady:,.1f} between ramp-up and drain)' if steady else ''}\n"
    )
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in asdict(metrics.e2e):
        table.add_column(heading, justify="right")
    for name, spread in (
        ("First token", metrics.ttft),
        ("Per output token", metrics.tpot),
        ("End to end", metrics.e2e),
        *([("Whole session", metrics.sessions.seconds)] if metrics.sessions else []),
    ):
        table.add_row(name, *("-" if value is None else format_duration(value) for value in asdict(spread).values()))
    out.print(table)
    say()
    if (sessions := metrics.sessions) and sessions.count:
        say(f"Sessions: {sessions.count:,} were replayed whole, each with its think times.")
    if engine:
        hits = "" if engine.cache_hit_rate is None else f", {engine.cache_hit_rate:.0%} prefix cache hits"
        say(f"Engine: KV cache up to {engine.peak_kv_use:.0%} full, {engine.preemptions:,} preemptions{hits}")
    say(
        f"Client: up to {metrics.peak_in_flight:,} in flight, {metrics.client_cpu:.0%} of a core, "
        f"p99 send lag {format_duration(metrics.send_lag_p99)}"
    )
    for each in limits:
        seen = "no request has that figure" if each.seconds is None else format_duration(each.seconds)
        say(f"{'Met' if each.met else 'Missed'}: {each.limit} ({seen})", "green" if each.met else "bold red")
