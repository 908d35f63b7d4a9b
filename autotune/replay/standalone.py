"""A pass against a server that somebody else runs."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from autotune.engine.endpoint import Endpoint
from autotune.engine.secrets import Scrubber
from autotune.engine.shape import is_harmony
from autotune.errors import InputError
from autotune.monitor.diagnosis import Diagnosis, diagnose
from autotune.monitor.scraping import Scraper
from autotune.monitor.snapshot import snapshot_of
from autotune.replay.calls import Call, Sampling, cycle, fit_to_context, make_calls, make_slots, too_long, whole_answers
from autotune.replay.client import Pass, Replay
from autotune.replay.load import Load, LoadKind
from autotune.replay.models import Served
from autotune.replay.refusals import ANY_REMEDY, remedy_for
from autotune.replay.sessions import whole_sessions
from autotune.replay.watch import EngineUse, EngineWatch, client_holds_back
from autotune.units import count, format_duration
from autotune.workload import Workload

_MOST_BY_DEFAULT = 10_000


def connect(url: str, model: str | None) -> Endpoint:
    endpoint = Endpoint.at(url, "--url", "VLLM_API_KEY", "OPENAI_API_KEY")
    url = endpoint.url
    status, _ = endpoint.fetch("/v1/models", timeout=10)
    if status == 0:
        raise InputError(f"Nothing answers at {url}.", "Start the server and wait until it is ready, or check --url.")
    if status in (401, 403):
        raise InputError(f"{url} refuses the request (HTTP {status}).", "Export its key as VLLM_API_KEY.")
    served = [str(each.get("id")) for each in endpoint.models()]
    if not (model or served):
        raise InputError(f"{url} lists no models (HTTP {status}).", "Check --url, or name the model with --model.")
    if model and served and model not in served:
        raise InputError(f"{url} does not serve {model}.", f"It serves: {', '.join(served)}.")
    return replace(endpoint, model=model or served[0])


def prepare(
    workload: Workload,
    endpoint: Endpoint,
    kind: LoadKind,
    sampling: Sampling,
    size: int | None,
    output_tokens: int | None,
    seed: int,
    model_chosen: bool = False,
) -> tuple[list[Call], list[str]]:
    """The whole workload in its own order, or a sample of it, and warnings. `model_chosen` is for --model."""
    served = Served.by_server(endpoint, workload.models)
    try:
        mapped = served.overridden(workload.models) if model_chosen else served.mapped(workload.models)
    except InputError as error:
        raise InputError(error.message, f"{error.remedy} Or send those rows to one model with --model.") from None
    wanted = size or min(len(workload), _MOST_BY_DEFAULT)
    sessions = math.ceil(wanted * workload.session_count / len(workload))
    requests = workload.sample(sessions, seed) if wanted < len(workload) else workload.fetch(range(len(workload)))
    requests = [replace(request, model=None) if request.model in mapped else request for request in requests]
    requests.sort(key=lambda each: (kind == "speed" and each.arrival) or 0)
    if workload.has_sessions:
        turns = defaultdict(list)
        for request in requests:
            turns[request.index if request.session is None else request.session].append(request)
        requests = [turn for session in turns.values() for turn in session]
    harmony = any(is_harmony(f"{each.get('id')} {each.get('root')}") for each in endpoint.models())
    fit = fit_to_context(make_slots(requests, endpoint, output_tokens, harmony=harmony), sampling.context)
    if not fit.slots:
        raise too_long(sampling.context or 0)
    warnings = served.notices(mapped) + fit.warnings(sampling.context) + workload.notices + whole_answers(fit.slots)
    if workload.skipped:
        warnings.append(f"{count(len(workload.skipped), 'row')} held no request. `autotune inspect` lists them.")
    if not size and wanted < len(workload):
        warnings.append(f"This is a sample of {wanted:,} of {len(workload):,} requests. --requests sets its size.")
    goes_round = wanted > len(workload) and kind != "speed"
    if workload.has_sessions:
        slots = whole_sessions(fit.slots, wanted if goes_round else 0)
    else:
        slots = cycle(fit.slots, wanted) if goes_round else fit.slots
    return make_calls(requests, slots, sampling), warnings


def run_pass(
    endpoint: Endpoint, calls: Sequence[Call], load: Load, stall_s: float, limit_s: float | None
) -> tuple[Pass, EngineUse | None, Diagnosis | None, list[str]]:
    """The result, the server's own view of it, what limited that, and whatever makes the figures doubtful."""
    problems, watch, scraper = [], EngineWatch(endpoint), Scraper(endpoint)
    scraper.scrape()
    with Replay(endpoint, calls, load) as replay:
        began = time.monotonic()
        while not replay.wait(0.05) and (limit_s is None or time.monotonic() - began < limit_s):
            if watch.quiet_for(replay) > stall_s:
                problems.append(f"The server stalled: no progress for {format_duration(stall_s)}.")
                break
    result, scrub = replay.result(), Scrubber([endpoint.api_key or ""])
    errors = Counter(timing.error for timing in result.timings if timing.error)
    refused = {timing.error for fault, timing in replay.faults if fault == "refused"}
    for error, times in errors.most_common(3):
        line = next(timing.line for timing in result.timings if timing.error == error)
        remedy = remedy_for(error) or (ANY_REMEDY if error in refused else "")
        failed = f"{count(times, 'request')} failed, the first from line {line}: {error}"
        problems.append(scrub(f"{failed.removesuffix('.')}. {remedy}" if remedy else failed))
    metrics, use = result.metrics, watch.use()
    if client_holds_back(metrics, use):
        problems.append(
            f"The client was the bottleneck ({metrics.client_cpu:.0%} of a core, p99 send lag "
            f"{format_duration(metrics.send_lag_p99)}), so the server may be faster than this. "
            "Give the client a core of its own, or lower the load."
        )
    elif metrics.client_limited:
        problems.append(
            f"Some requests were sent late (p99 send lag {format_duration(metrics.send_lag_p99)}), which adds to "
            "their latencies. Give the client a core of its own."
        )
    if metrics.buffered:
        problems.append(
            f"Many tokens came at once in {count(metrics.buffered, 'answer')}, so the engine's own first-token time "
            "and time per token may be shorter than these. A proxy or a tool-call parser may hold tokens back."
        )
    if metrics.kept_up is False:
        problems.append("The server fell behind the arrivals, so its latency grows with the length of the pass.")
    return result, use, _diagnosis(scraper, watch), problems


def _diagnosis(scraper: Scraper, watch: EngineWatch) -> Diagnosis | None:
    """Histograms are read only before and after. An earlier pass's hits say nothing of this one's."""
    if scraper.scrape():
        return None
    snapshot = snapshot_of(scraper.replica)
    return diagnose([replace(snapshot, looks=watch.looks or snapshot.looks, usual_hit_rate=None)])
