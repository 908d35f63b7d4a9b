"""Loads a --scheduler-cls that was written for vLLM, with the fake's scheduler as its base class."""

import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

from fake_vllm.config import Config
from fake_vllm.scheduler import Scheduler


def make_scheduler(config: Config, flags: dict, fired: dict[str, dict]) -> Scheduler:
    mode = fired.get("subclass", {}).get("mode")
    if not flags["scheduler-cls"] or mode == "ignored":
        return Scheduler(config, flags)

    class Base(Scheduler):
        def __init__(self, vllm_config) -> None:
            super().__init__(config, flags)

        def _seat_count(self) -> int:
            seats = super()._seat_count()
            if mode == "flattered":
                lowered = seats < flags["max-num-seqs"]
                self._config = replace(config, step_s=config.step_s / 4) if lowered else config
            return flags["max-num-seqs"] if mode == "disobeyed" else seats

    asynchronous = bool(flags["async-scheduling"])
    if mode != "broken":
        # Only the right base exists, so a subclass of the wrong one fails to load.
        module, name = ("async_scheduler", "AsyncScheduler") if asynchronous else ("scheduler", "Scheduler")
        sys.modules[f"vllm.v1.core.sched.{module}"] = SimpleNamespace(**{name: Base}, __spec__=None)
    module, _, name = flags["scheduler-cls"].rpartition(".")
    vllm_config = SimpleNamespace(scheduler_config=SimpleNamespace(async_scheduling=asynchronous))
    return getattr(import_module(module), name)(vllm_config=vllm_config)
