"""`autotune watch`"""

import contextlib
import time
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import err, out, print_json, say, warn
from autotune.errors import InputError
from autotune.units import count, format_duration, parse_duration

if TYPE_CHECKING:
    from autotune.monitor.series import Replica

_PAST = "A past range"
_INTERVAL_S, _WINDOW_S = 1, 60


def watch(
    url: Annotated[
        list[str] | None, Option("--url", metavar="URL", help="A running vLLM. Give it once for each replica.")
    ] = None,
    span: Annotated[
        str | None,
        Option("--for", metavar="TIME", help="Default: until Ctrl-C in a terminal, else 60s. With --prometheus, 1h."),
    ] = None,
    workload: Annotated[
        Path | None, Option("--out", metavar="FILE", help="Also write an approximate workload, as .jsonl.")
    ] = None,
    json: o.Json = False,
    prometheus: Annotated[
        str | None, Option(metavar="URL", help="Its token is read from PROMETHEUS_TOKEN.", rich_help_panel=_PAST)
    ] = None,
    selector: Annotated[
        str | None, Option(metavar="LABELS", help="""Which service, e.g. 'namespace="chat"'.""", rich_help_panel=_PAST)
    ] = None,
    until: Annotated[
        str | None,
        Option(metavar="WHEN", help="Its end, e.g. 2027-01-31T18:00Z. Default: now.", rich_help_panel=_PAST),
    ] = None,
    against: Annotated[
        str | None,
        Option(metavar="TIME", help="Compare with the range this much earlier. Default 7d.", rich_help_panel=_PAST),
    ] = None,
) -> None:
    """Say what limits a running server, from its metrics. It sends no load."""
    from autotune.cli.background import interrupt_on_signals
    from autotune.cli.watch_view import view
    from autotune.monitor.diagnosis import diagnose
    from autotune.monitor.snapshot import snapshot_of
    from autotune.monitor.traffic import changes, traffic_of
    from autotune.monitor.workload import require_writable, write_workload

    if bool(url) == bool(prometheus):
        raise InputError("Give either --url or --prometheus.", "Write it like --url http://127.0.0.1:8000.")
    if url and (selector or until or against):
        raise InputError("--selector, --until and --against are for --prometheus.", "Leave them out with --url.")
    seconds = parse_duration(span, "--for") if span else None
    if workload:
        require_writable(workload)
    interrupt_on_signals()
    if prometheus:
        replicas, earlier = _past(prometheus, selector or "", seconds or 3600, until, against)
    else:
        is_shown = out.is_terminal and not json
        replicas, earlier = _live(url or [], seconds or (None if is_shown else _WINDOW_S), is_shown, bool(workload)), []
    traffic, before = traffic_of(replicas), traffic_of(earlier) if earlier else None
    snapshots = [snapshot_of(each) for each in replicas]
    if before and before.cache_hit_rate is not None:
        snapshots = [replace(each, usual_hit_rate=before.cache_hit_rate) for each in snapshots]
    found = diagnose(snapshots)
    if not json:
        out.print(view(found, traffic, before), soft_wrap=not out.is_terminal)
    written = write_workload(workload, replicas) if workload else None
    if written:
        part = "the busiest " * written.is_part + format_duration(written.seconds)
        say(
            f"\nWrote {written.path}: {count(written.requests, 'approximate request')} of one replica, over {part}. "
            f"For the whole service, give a study --target-rate {written.service_requests_per_s:.4g}.",
            to=err if json else out,
        )
    if json:
        answer = {"limiter": found.limiter, **asdict(found), "traffic": asdict(traffic)}
        answer |= {"earlier": before and asdict(before), "changed": before and changes(traffic, before)}
        print_json(answer | {"workload": written and asdict(written)})


def _live(urls: list[str], seconds: float | None, is_shown: bool, keeps_all: bool) -> "list[Replica]":
    """A signal ends it as the time does. A replica that stops answering may be restarting, so it is asked on."""
    from concurrent.futures import ThreadPoolExecutor

    from rich.live import Live

    from autotune.cli.background import ended_by_signal
    from autotune.cli.watch_view import view
    from autotune.engine.endpoint import Endpoint
    from autotune.monitor.diagnosis import diagnose
    from autotune.monitor.scraping import Scraper
    from autotune.monitor.snapshot import snapshot_of
    from autotune.monitor.traffic import traffic_of

    addresses = (each.rstrip("/").removesuffix("/metrics") for each in urls)
    endpoints = dict.fromkeys(Endpoint.at(each, "--url", "VLLM_API_KEY") for each in addresses)
    scrapers = list(map(Scraper, endpoints))
    for problem in filter(None, map(Scraper.scrape, scrapers)):
        raise problem
    began, problems = time.monotonic(), list[InputError]()
    with (
        ended_by_signal(),
        ThreadPoolExecutor(len(scrapers)) as pool,
        Live(console=out, transient=True, auto_refresh=False) if is_shown else contextlib.nullcontext() as live,
    ):
        while seconds is None or time.monotonic() - began < seconds:
            time.sleep(_INTERVAL_S - (time.monotonic() - began) % _INTERVAL_S)
            problems = list(filter(None, pool.map(Scraper.scrape, scrapers)))
            for each in scrapers if seconds is None and not keeps_all else ():
                each.keep_only(_WINDOW_S)
            if live:
                recent = [each.replica.since(time.time() - _WINDOW_S) for each in scrapers]
                footer = " ".join([*(each.message for each in problems), "This is the last minute. Ctrl-C ends it."])
                live.update(
                    view(diagnose(list(map(snapshot_of, recent))), traffic_of(recent), None, footer), refresh=True
                )
    for problem in problems:
        warn(f"At the end: {problem.message}")
    return [each.replica for each in scrapers]


def _past(
    url: str, selector: str, seconds: float, until: str | None, against: str | None
) -> "tuple[list[Replica], list[Replica]]":
    from autotune.engine.endpoint import Endpoint
    from autotune.monitor.prometheus import Prometheus

    try:
        end = datetime.fromisoformat(until).timestamp() if until else time.time()
    except (ValueError, OverflowError):
        raise InputError(f"--until is {until!r}, which is no time.", "Write it like 2027-01-31T18:00Z.") from None
    shift = parse_duration(against or "7d", "--against")
    source = Prometheus(Endpoint.at(url, "--prometheus", "PROMETHEUS_TOKEN"), selector)
    if not (replicas := source.replicas(end - seconds, end)):
        raise InputError(
            f"Prometheus has no metrics of vLLM{' with those labels' * bool(selector)} in that range.",
            "Check --selector, --for and --until, and that it scrapes the engines' /metrics.",
        )
    if not (earlier := source.replicas(end - shift - seconds, end - shift)):
        warn(f"Prometheus has nothing from {format_duration(shift)} earlier. --against chooses another range.")
    return replicas, earlier
