"""Finds the best safe `vllm serve` command for one model, one machine and one workload.

The names in `__all__` are the public API. Every module under this package is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from autotune.errors import AutotuneError, InputError

if TYPE_CHECKING:
    from autotune.api import JobResult, Study, Trial, Verdict, open_study, run_job, run_study
    from autotune.study.options import Options

__all__ = [
    "AutotuneError",
    "InputError",
    "JobResult",
    "Options",
    "Study",
    "Trial",
    "Verdict",
    "open_study",
    "run_job",
    "run_study",
]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `autotune --help` imports none of it.
    if name in __all__:
        return getattr(import_module("autotune.api"), name)
    raise AttributeError(f"module 'autotune' has no attribute {name!r}")
