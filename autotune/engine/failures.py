"""Reads in an engine's log why it ended."""

import re
from dataclasses import dataclass
from typing import Literal

from autotune.engine.command import ServeCommand
from autotune.engine.logs import Bound, plain
from autotune.engine.memory import COMPILERS, SHARE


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


_PREFIX = re.compile(r"\([^()\n]* pid=\d+[^()\n]*\) |\[rank\d+\]: ?|(?:ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[[^\]]*\] ")
# Advice, recovered faults and the source lines of a traceback speak of memory too.
_NO_CAUSE = re.compile(r"^(?:(?:DEBUG|INFO|WARNING) \d\d-\d\d .*|\s+File \".*(?:\n {4}.*)*)$", re.MULTILINE)
_HOST_MEMORY = re.compile(
    r"can't allocate memory|Cannot allocate memory|std::bad_alloc|\b(_Array)?MemoryError|running low on memory"
    r"|virtual memory exhausted|(LLVM ERROR|cc1plus|cicc|ptxas).*out of memory"
    r"|OOMKilled|Failed to allocate.*(pinned|host) memory",
    re.IGNORECASE,
)
_GPU_MEMORY = re.compile(
    r"out of (device )?memory|OutOfMemory|OUT_OF_(DEVICE_)?MEMORY|_ALLOC(ATION)?_FAILED|ErrorMemoryAllocation"
    r"|Failed to CUDA c?alloc|RESOURCE_EXHAUSTED|ERROR_OUT_OF_RESOURCES",
    re.IGNORECASE,
)
_COMPILER_KILLED = re.compile(
    r"FAILED: \[code=(137|-9)\]|Killed signal terminated program|(cicc|nvcc|ptxas|cc1plus).*signal 9"
    r"|(Ninja build failed|ninja: build stopped|FAILED: \S+\.o\b)(.*\n){1,40}?.*\bKilled$",
    re.MULTILINE,
)
_KILLED = re.compile(
    r"Failed core proc\(s\): \{[^}]*: -9\b|exit ?code:? ?=? ?(-9|137)\b|(signal|by|with) <?(Signals\.)?SIGKILL"
)
_EXCEPTION = re.compile(r"^(?:[\w.]*\.)?(\w*(?:Error|Exception)\b: .+)$", re.MULTILINE)
_WRAPPERS = re.compile(
    r"Engine core initialization failed|WorkerProc initialization failed|EngineDeadError|See (stack|root)"
    r"|RuntimeError: cancelled|BrokenPipeError|ConnectionResetError|EOFError"
)
_MISSING_MODEL = re.compile(
    r"RepositoryNotFoundError|GatedRepoError|is not a local folder|Invalid repository ID|gated repo"
    r"|Repo id must be|LocalEntryNotFoundError|Can't load the configuration"
)


def explain(log: str, command: ServeCommand, status: int | None) -> Failure:
    """One sentence on why the engine ended. vLLM's last error is a wrapper; the cause comes earlier."""
    log = _PREFIX.sub("", plain(log))
    return _by_chance(log) or _refusal(log) or _shortage(log, command) or _other(log, command, status)


def _by_chance(log: str) -> Failure | None:
    if "Error in memory profiling" in log:
        return Failure("Another process freed memory while vLLM was profiling.", "transient")
    if re.search(r"[Aa]ddress already in use|port is already allocated", log):
        return Failure("Another process took a port that vLLM needed.", "transient")
    return None


def _refusal(log: str) -> Failure | None:
    """Of the command or of its settings."""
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
    if match := re.search(r"max_tokens_per_mm_item \((\d+)\) is larger than max_num_batched_tokens", log):
        bound = Bound("max-num-batched-tokens", low=int(match[1]))
        return Failure(f"One image needs max-num-batched-tokens of {match[1]} or more.", bound=bound, certain=True)
    # These two ask for more memory, so unlike a shortage they rule out no command that takes more.
    if "No available memory for the cache blocks" in log:
        return Failure("No memory is left for the KV cache after the weights and activations.", certain=True)
    if "To serve at least one request" in log:
        fits = re.search(r"estimated maximum model length is (\d+)", log)
        figure = f": it has room for {int(fits[1]):,} tokens" if fits else ""
        return Failure(f"The KV cache cannot hold one request of max-model-len{figure}.", certain=True)
    return None


def _shortage(log: str, command: ServeCommand) -> Failure | None:
    log = _NO_CAUSE.sub("", log)
    if match := re.search(r"is less than desired ([GC])PU memory utilization|Available memory on node", log):
        share = command.number(SHARE)
        cap = Bound(SHARE, high=share - 1e-6) if share else None
        cause = "Less memory is free than gpu-memory-utilization asks for."
        return Failure(cause, "GPU memory" if match[1] == "G" and "on node" not in log else "host memory", cap, True)
    if _COMPILER_KILLED.search(log):
        jobs = command.number(COMPILERS) or 0
        cause = "A kernel compiler was killed for lack of memory, which a lower MAX_JOBS cures."
        return Failure(cause, "host memory", Bound(COMPILERS, high=jobs - 1) if jobs > 1 else None)
    if _HOST_MEMORY.search(log):
        return Failure("vLLM could not allocate host memory.", "host memory")
    if _GPU_MEMORY.search(log):
        return Failure("The GPU ran out of memory.", "GPU memory")
    # After an error, vLLM kills its own processes.
    first_error = next((each for each in _EXCEPTION.finditer(log) if not _WRAPPERS.search(each[0])), None)
    if _KILLED.search(log[: first_error.end()] if first_error else log):
        return Failure("One of vLLM's processes was killed, perhaps by the kernel for lack of memory.", "host memory")
    return None


def _other(log: str, command: ServeCommand, status: int | None) -> Failure:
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
