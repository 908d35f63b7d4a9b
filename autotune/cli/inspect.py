"""`autotune inspect`: what autotune reads in a workload."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from autotune.cli.console import out, print_json, say, warn
from autotune.cli.options import (
    Encoding,
    ExtraBody,
    Field,
    Format,
    Json,
    Sessions,
    System,
    Template,
    TemplateFile,
    TimeUnit,
)
from autotune.units import count, format_duration

if TYPE_CHECKING:
    from autotune.workload import Workload
    from autotune.workload.summary import Arrivals, Lengths, SessionFigures

_BAR = 40
_REASONS = _MODELS = 10
_LINES = 8
_WIDEST = 400
_SPARSE_RATE = 1 / 600
"""Below this, times are more likely the dates of documents than arrivals at a server."""


def inspect(
    file: Annotated[
        Path, Argument(help="The workload: a file, or a folder of agent traces.", metavar="FILE", show_default=False)
    ],
    template: Template = None,
    template_file: TemplateFile = None,
    system: System = None,
    extra_body: ExtraBody = None,
    encoding: Encoding = None,
    time_unit: TimeUnit = None,
    format: Format = None,
    field: Field = None,
    sessions: Sessions = None,
    json: Json = False,
) -> None:
    """Show what autotune reads in a workload file. Needs no engine."""
    from autotune.workload import ReadOptions, read_workload
    from autotune.workload.summary import as_json
    from autotune.workload.wording import extra_body_of, template_of

    options = ReadOptions(
        template_of(template, template_file),
        encoding,
        time_unit,
        format,
        tuple(field or ()),
        sessions,
        system,
        extra_body_of(extra_body),
    )
    workload = read_workload(file, options, strict=False)
    if json:
        print_json(as_json(workload))
    else:
        _show(workload)


def _show(workload: "Workload") -> None:
    from autotune.workload.summary import summarise

    summary = summarise(workload)
    say(str(workload.path), "bold")
    _fact("Format", f"{summary.format} ({summary.container})")
    _fact("Requests", f"{summary.requests:,}, with {count(len(workload.skipped), 'row')} skipped")
    if summary.models:
        _models(summary.models, summary.requests)
    _fact("Timing", f"timed, over {format_duration(summary.span_s)}" if summary.span_s else "untimed")
    _fact("Prefix sharing", f"{summary.prefix_sharing:.0%} of prompt tokens repeat the start of another prompt")
    if summary.cached_tokens:
        _fact(
            "Cached",
            f"{summary.cached_tokens / summary.requests:,.0f} tokens a request on average, by the log's counts",
        )
    if summary.synthetic:
        _fact("Text", "lengths only; a replay makes up the text, which cannot judge speculative decoding")
    if summary.unused_fields:
        _fact("Not used", ", ".join(map(_one_line, summary.unused_fields)))
    _first_request(summary.first_request)
    _lengths("Input tokens", summary.input_tokens, summary.requests)
    if summary.output_tokens:
        _lengths("Output tokens", summary.output_tokens, summary.requests)
    else:
        _heading("Output tokens")
        say("  Not in the file. A study measures them in a pilot run, unless you pass --output-tokens.")
    if summary.sessions:
        _sessions(summary.sessions)
    if summary.arrivals:
        _arrivals(summary.arrivals, "sessions" if summary.sessions else "requests")
    if workload.skipped:
        _skipped(workload)
    for notice in summary.notices:
        say()
        warn(notice, to=out)


def _fact(name: str, value: str) -> None:
    say(f"  {name:<15} {value}")


def _heading(title: str) -> None:
    say()
    say(title, "bold")


def _models(models: dict[str, int], requests: int) -> None:
    shares = [(" ".join(name.split())[:200], number) for name, number in list(models.items())[:_MODELS]]
    if list(models.values()) == [requests]:
        _fact("Model", shares[0][0])
        return
    shares.append((count(len(models) - len(shares), "other"), sum(list(models.values())[_MODELS:])))
    shares.append(("none named", requests - sum(models.values())))
    _fact("Models", ", ".join(f"{name}: {number:,} ({number / requests:.0%})" for name, number in shares if number))


def _first_request(fields: dict[str, Any]) -> None:
    _heading("First request")
    for message in fields.get("messages", ()):
        if isinstance(message, str):
            _fact("", message)
        else:
            others = {name: value for name, value in message.items() if name not in ("role", "content")}
            _fact(message["role"], " ".join(_one_line(part) for part in (message["content"], others) if part))
    for name, value in fields.items():
        if name != "messages":
            _fact(name, _one_line(value))


def _one_line(value: object) -> str:
    text = (
        value.replace("\\", "\\\\").replace("\n", "\\n") if isinstance(value, str) else dumps(value, ensure_ascii=False)
    )
    return text if len(text) <= _WIDEST else f"{text[:_WIDEST]} ..."


def _lengths(title: str, lengths: "Lengths", requests: int) -> None:
    notes = ["estimated without a tokenizer"] if lengths.estimated else []
    if lengths.count < requests:
        notes.append(f"known for {count(lengths.count, 'request')}")
    _heading(f"{title} ({'; '.join(notes)})" if notes else title)
    say(
        f"  min {lengths.min:,}   median {lengths.p50:,}   mean {lengths.mean:,.0f}   "
        f"p95 {lengths.p95:,}   p99 {lengths.p99:,}   max {lengths.max:,}"
    )
    _histogram([(f"{b.low:,}" + (f" - {b.high:,}" if b.high > b.low else ""), b.count) for b in lengths.histogram])


def _sessions(sessions: "SessionFigures") -> None:
    turns, think = sessions.turns, sessions.think_s
    _heading("Sessions")
    _fact("Count", f"{sessions.count:,}")
    _fact("Turns", f"median {turns.p50:,.0f}   mean {turns.mean:,.1f}   p95 {turns.p95:,.0f}   max {turns.max:,.0f}")
    pauses = {"median": think.p50, "mean": think.mean, "p95": think.p95, "max": think.max}
    shown = "   ".join(f"{name} {format_duration(seconds)}" for name, seconds in pauses.items())
    _fact("Think time", shown if think.max else "none; each turn follows its answer at once")


def _arrivals(arrivals: "Arrivals", unit: str) -> None:
    _heading("Arrivals")
    rate = f"{arrivals.rate_per_s:.3g}" if arrivals.rate_per_s < 100 else f"{arrivals.rate_per_s:,.0f}"
    say(
        f"  {rate} {unit}/s   {arrivals.busiest_second:,} in the busiest second   "
        f"burstiness {arrivals.burstiness:.2f} (Poisson is 1)"
    )
    _histogram([(f"from {format_duration(b.low) if b.low else 0}", b.count) for b in arrivals.histogram])
    if arrivals.rate_per_s < _SPARSE_RATE:
        say("  If these times are not arrivals at a server, pass --time-unit none.", "yellow")


def _histogram(bins: list[tuple[str, int]]) -> None:
    most = max(number for _, number in bins)
    label_width, number_width = max(len(label) for label, _ in bins), len(f"{most:,}")
    room = max(10, min(_BAR, out.width - label_width - number_width - 7))
    block = "█" if out.encoding.startswith("utf") else "#"
    for label, number in bins:
        bar = block * -(-number * room // most)
        say(f"  {label:>{label_width}}  {number:>{number_width},}  {bar}".rstrip())


def _skipped(workload: "Workload") -> None:
    lines: dict[str, list[int]] = {}
    for row in workload.skipped:
        lines.setdefault(row.reason, []).append(row.line)
    _heading("Skipped rows")
    for reason, numbers in list(lines.items())[:_REASONS]:
        more = f" and {len(numbers) - _LINES:,} more" if len(numbers) > _LINES else ""
        shown = ", ".join(map(str, numbers[:_LINES]))
        say(f"  {workload.unit}{'s' * (len(numbers) > 1)} {shown}{more}: {reason}")
    if len(lines) > _REASONS:
        say(f"  and {count(len(lines) - _REASONS, 'other reason')}; --json lists every row")
