"""The figures of one pass in the terminal."""

from dataclasses import asdict

from rich import box
from rich.table import Table

from autotune.cli.console import out, say
from autotune.replay.metrics import Metrics
from autotune.replay.watch import EngineUse
from autotune.units import format_duration


def print_pass(metrics: Metrics, engine: EngineUse | None) -> None:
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
    ):
        table.add_row(name, *("-" if value is None else format_duration(value) for value in asdict(spread).values()))
    out.print(table)
    say()
    if engine:
        hits = "" if engine.cache_hit_rate is None else f", {engine.cache_hit_rate:.0%} prefix cache hits"
        say(f"Engine: KV cache up to {engine.peak_kv_use:.0%} full, {engine.preemptions:,} preemptions{hits}")
    say(
        f"Client: up to {metrics.peak_in_flight:,} in flight, {metrics.client_cpu:.0%} of a core, "
        f"p99 send lag {format_duration(metrics.send_lag_p99)}"
    )
