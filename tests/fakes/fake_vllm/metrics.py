"""The /metrics page."""

from fake_vllm.scheduler import Scheduler

COUNTERS = (
    "num_preemptions",
    "prompt_tokens",
    "prompt_tokens_cached",
    "generation_tokens",
    "prefix_cache_queries",
    "prefix_cache_hits",
)


def render(scheduler: Scheduler, flags: dict) -> str:
    engine = {"engine": 0, "model_name": flags["served-model-name"][0]}
    cache = {
        "block_size": flags["block-size"],
        "cache_dtype": flags["kv-cache-dtype"],
        "enable_prefix_caching": flags["enable-prefix-caching"],
        "engine": 0,
        "gpu_memory_utilization": flags["gpu-memory-utilization"],
        "kv_cache_memory_bytes": flags["kv-cache-memory-bytes"],
        "kv_cache_size_tokens": scheduler.capacity,
        "num_gpu_blocks": scheduler.capacity // flags["block-size"],
    }
    finished = [
        (engine | {"finished_reason": reason}, scheduler.counters[reason])
        for reason in ("stop", "length", "abort", "error")
    ]
    families = {
        "num_requests_running": [(engine, len(scheduler.running))],
        "num_requests_waiting": [(engine, len(scheduler.waiting))],
        "num_requests_waiting_by_reason": [(engine | {"reason": "capacity"}, len(scheduler.waiting))],
        "kv_cache_usage_perc": [(engine, scheduler.kv_usage)],
        **{f"{name}_total": [(engine, scheduler.counters[name])] for name in COUNTERS},
        "request_success_total": finished,
        "cache_config_info": [(cache, 1)],
    }
    lines = []
    for name, samples in families.items():
        lines.append(f"# HELP vllm:{name} {name.replace('_', ' ').capitalize()}.")
        lines.append(f"# TYPE vllm:{name} {'counter' if name.endswith('_total') else 'gauge'}")
        for labels, value in samples:
            pairs = ",".join(f'{label}="{text}"' for label, text in sorted(labels.items()))
            lines.append(f"vllm:{name}{{{pairs}}} {float(value)}")
    return "\n".join(lines) + "\n"
