"""`autotune replay`"""

import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from autotune.cli import options as o
from autotune.cli.console import err, out, print_json, say, warn
from autotune.errors import InputError

_DEFAULT_IN_FLIGHT = 8


def replay(
    url: Annotated[str, Option("--url", metavar="URL", help="The server, ending in /v1.")],
    workload: Annotated[Path, Option(metavar="FILE", help="Your requests.", rich_help_panel=o.WORKLOAD)],
    model: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The served model, for rows that name no adapter. Default: their own, or the first."
        ),
    ] = None,
    template: o.Template = None,
    template_file: o.TemplateFile = None,
    system: o.System = None,
    extra_body: o.ExtraBody = None,
    requests: o.Requests = None,
    output_tokens: o.OutputTokens = None,
    max_tokens: o.MaxTokens = None,
    temperature: o.Temperature = None,
    encoding: o.Encoding = None,
    time_unit: o.TimeUnit = None,
    format: o.Format = None,
    field: o.Field = None,
    sessions: o.Sessions = None,
    concurrency: o.Concurrency = None,
    speed: o.Speed = None,
    rate: o.Rate = None,
    duration: Annotated[
        str | None,
        Option(metavar="TIME", help="Cut off what is unfinished after this long.", rich_help_panel=o.LOAD),
    ] = None,
    slo: o.Slo = None,
    stall_timeout: o.StallTimeout = None,
    seed: o.Seed = None,
    json: o.Json = False,
) -> None:
    """Measure a running server. Exits with 1 if a request fails or a limit is missed at any load.

    Its key is read from VLLM_API_KEY or OPENAI_API_KEY.
    """
    from autotune.cli.background import interrupt_on_signals
    from autotune.cli.measured import print_pass
    from autotune.cli.watch_view import explanation
    from autotune.core.gate import check_limits
    from autotune.core.objective import Objective
    from autotune.replay.calls import Sampling
    from autotune.replay.load import Load, choose_loads
    from autotune.replay.models import describe_mix
    from autotune.replay.standalone import connect, prepare, run_pass
    from autotune.replay.watch import DEFAULT_STALL_S
    from autotune.units import count, parse_duration
    from autotune.workload import ReadOptions, read_workload
    from autotune.workload.wording import extra_body_of, template_of

    interrupt_on_signals()
    if temperature is not None and not 0 <= temperature < math.inf:
        raise InputError(f"--temperature cannot be {temperature:g}.", "Use a number from 0 up.")
    rows = read_workload(
        workload,
        ReadOptions(
            template_of(template, template_file),
            encoding,
            time_unit,
            format,
            tuple(field or ()),
            sessions,
            system,
            extra_body_of(extra_body),
        ),
    )
    kind, loads = choose_loads(concurrency, speed, rate, rows.timed)
    objective = Objective("latency").changed(None, None, slo)
    levels = loads or (1 if kind == "speed" else _DEFAULT_IN_FLIGHT,)
    limit_s = parse_duration(duration, "--duration") if duration else None
    stall_s = parse_duration(stall_timeout, "--stall-timeout") if stall_timeout else DEFAULT_STALL_S
    endpoint = connect(url, model)
    sampling = Sampling(max_tokens, temperature, endpoint.context())
    calls, warnings = prepare(rows, endpoint, kind, sampling, requests, output_tokens, seed or 0, bool(model))
    for warning in warnings:
        warn(warning)
    mix = Counter(call.slot.model or endpoint.model for call in calls)
    models = describe_mix(mix) if len(mix) > 1 else next(iter(mix))
    passes, is_sound = [], True
    for load in (Load(kind, level, rows.has_sessions) for level in levels):
        say(f"Replaying {count(len(calls), 'request')} against {models}, at {load}.", "dim", to=err)
        done, engine, found, problems = run_pass(endpoint, calls, load, stall_s, limit_s)
        metrics, limits = done.metrics, check_limits(done, objective.slos)
        passes.append(asdict(metrics) | {"engine": engine and asdict(engine), "load_kind": kind, "load": load.level})
        passes[-1] |= {"limits": [asdict(each) for each in limits], "models": dict(mix)}
        passes[-1] |= {"diagnosis": found and {"limiter": found.limiter, **asdict(found)}}
        if not json:
            print_pass(metrics, engine, limits, title=str(load) if len(levels) > 1 else None)
        if found and found.findings and not json:
            out.print(explanation(found), soft_wrap=not out.is_terminal)
        for problem in problems:
            warn(problem)
        is_whole = not metrics.failed and (bool(limit_s) or not metrics.cut_off)
        is_sound &= is_whole and all(each.met for each in limits)
    if json:
        print_json(passes if len(passes) > 1 else passes[0])
    if not is_sound:
        raise Exit(1)
