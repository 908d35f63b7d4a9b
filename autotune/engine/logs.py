"""Reads an engine's log: what a launch got, and why one failed."""

import re
from dataclasses import dataclass
from typing import Literal

from autotune.engine.command import ServeCommand
from autotune.units import GIB


@dataclass(frozen=True)
class Bound:
    """What an error proved about a flag: only values from `low` to `high` can start."""

    flag: str
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Failure:
    cause: str
    kind: Literal["input", "GPU memory", "host memory", "transient", "other"] = "other"
    """`input`: the command or model is wrong. `transient`: the settings are not at fault."""
    bound: Bound | None = None
    certain: bool = False
    """Whether the engine named the settings as the cause, so that another launch would end alike."""

    @property
    def out_of_memory(self) -> bool:
        return self.kind in ("GPU memory", "host memory")


@dataclass(frozen=True)
class Facts:
    kv_tokens: int | None = None
    weight_bytes: int | None = None
    warnings: tuple[str, ...] = ()


def read_facts(log: str) -> Facts:
    tokens = re.findall(r"KV cache size: ([\d,]+) tokens", log)
    weights = re.findall(r"Model loading took ([\d.]+) GiB", log)
    warnings = re.findall(r"WARNING \d\d-\d\d [\d:.]+ \[[^\]]*\] (.+)", _COLOUR.sub("", log))
    return Facts(
        int(tokens[-1].replace(",", "")) if tokens else None,
        int(float(weights[-1]) * GIB) if weights else None,
        tuple(dict.fromkeys(text.strip()[:300] for text in warnings))[:_KEPT_WARNINGS],
    )


_KEPT_WARNINGS = 32
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PREFIX = re.compile(r"\(\w+ pid=\d+\) |(?:ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[[^\]]*\] ")
# With --enable-log-requests the log quotes prompts, which may themselves be about errors.
_REQUEST = re.compile(r"^.*(?:Received request|Request \S+ details).*$", re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:[\w.]*\.)?(\w*(?:Error|Exception)\b: .+)$", re.MULTILINE)
_WRAPPERS = re.compile(
    r"Engine core initialization failed|WorkerProc initialization failed|EngineDeadError|See (stack|root)"
)
_MISSING_MODEL = re.compile(
    r"RepositoryNotFoundError|GatedRepoError|is not a local folder|Invalid repository ID|gated repo"
    r"|Repo id must be|LocalEntryNotFoundError|Can't load the configuration"
)


def explain(log: str, command: ServeCommand, status: int | None) -> Failure:
    """One sentence on why the engine ended. vLLM's last error is a wrapper; the cause comes earlier."""
    log = _PREFIX.sub("", _REQUEST.sub("", _COLOUR.sub("", log)))
    if "Error in memory profiling" in log:
        return Failure("Another process freed memory while vLLM was profiling.", "transient")
    if re.search(r"[Aa]ddress already in use|port is already allocated", log):
        return Failure("Another process took a port that vLLM needed.", "transient")
    if match := re.search(r"error: ((?:unrecognized arguments|argument -).*)", log):
        return Failure(f"vLLM refused the command: {_sentence(match[1])}", "input")
    if match := re.search(r"User-specified max_model_len \((\d+)\).*?=(\d+)", log):
        return Failure(f"max-model-len {match[1]} is above the model's limit of {match[2]}.", "input")
    if match := re.search(r"exceeds available Mamba cache blocks \((\d+)\)", log):
        bound = Bound("max-num-seqs", high=int(match[1]))
        return Failure(
            f"The cache has state for only {match[1]} sequences, below max-num-seqs.", bound=bound, certain=True
        )
    if match := re.search(r"block_size \((\d+)\) must be <= max_num_batched_tokens", log):
        bound = Bound("max-num-batched-tokens", low=int(match[1]))
        return Failure(
            f"This hybrid model needs max-num-batched-tokens of {match[1]} or more.", bound=bound, certain=True
        )
    if re.search(r"(CUDA|HIP) (error: )?out of memory|OutOfMemoryError", log):
        return Failure("The GPU ran out of memory (CUDA out of memory).", "GPU memory")
    if re.search(r"can't allocate memory|Cannot allocate memory|std::bad_alloc|^MemoryError", log, re.MULTILINE):
        return Failure("vLLM could not allocate host memory.", "host memory")
    if re.search(r"is less than desired [GC]PU memory utilization|Available memory on node", log):
        share = command.number("gpu-memory-utilization")
        cap = Bound("gpu-memory-utilization", high=share - 1e-6) if share else None
        return Failure("Less memory is free than gpu-memory-utilization asks for.", bound=cap, certain=True)
    if "No available memory for the cache blocks" in log:
        return Failure("No memory is left for the KV cache after the weights and activations.", certain=True)
    if "To serve at least one request" in log:
        fits = re.search(r"estimated maximum model length is (\d+)", log)
        figure = f": it has room for {int(fits[1]):,} tokens" if fits else ""
        return Failure(f"The KV cache cannot hold one request of max-model-len{figure}.", certain=True)
    errors = [error for error in _EXCEPTION.findall(log) if not _WRAPPERS.search(error)]
    # A healthy start also warns of files that the hub lacks, so only errors count.
    if _MISSING_MODEL.search("\n".join([*errors, *re.findall(r"Value error, .*", log)])):
        return Failure(f"vLLM cannot find the model {command.model}, or may not download it.", "input")
    if match := re.search(r"Value error, (.+?)(?: \[type=|$)", log, re.MULTILINE):
        return Failure(f"vLLM refused the settings: {_sentence(match[1])}", certain=True)
    if errors:
        return Failure(f"vLLM failed with {_sentence(errors[-1])}")
    if command.container and status in (125, 126, 127):
        said = re.findall(r"^(?:docker: |Error: )(.+)$", log, re.MULTILINE) or [log.strip().rpartition("\n")[2]]
        return Failure(f"The container did not start: {_sentence(said[-1])}", "input")
    # A wrapper script reports a SIGKILL as shells do.
    status = -9 if status == 137 else status
    if status is not None and status < 0:
        killer = ", perhaps by the kernel for lack of memory" if status == -9 else ""
        return Failure(f"vLLM was ended by signal {-status}{killer}.", "host memory" if killer else "other")
    if re.search(r"died unexpectedly|EngineCore encountered a fatal error", log):
        return Failure("vLLM's engine process died.")
    last = log.strip().rpartition("\n")[2]
    ended = "vLLM's engine died" if status is None else f"vLLM exited with status {status}"
    return Failure(f"{ended}; its last words were: {_sentence(last)}" if last else f"{ended}.")


def _sentence(text: str) -> str:
    first = re.split(r"(?<=\w\w)\. (?=[A-Z])", text.strip())[0].rstrip(".:")
    return first[:240] + ("..." if len(first) > 240 else ".")
