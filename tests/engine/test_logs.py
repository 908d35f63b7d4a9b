"""What autotune reads in an engine's log and metrics."""

import pytest

from autotune.engine.command import ServeCommand
from autotune.engine.endpoint import Counters, parse_metrics
from autotune.engine.failures import explain
from autotune.engine.logs import Bound, Facts, phase_in, read_facts
from autotune.units import GIB

COMMAND = ServeCommand("org/model").with_settings({"gpu-memory-utilization": 0.9})
HUB_WARNING = "WARNING 03-01 10:00:00 [config.py:1] No generation_config.json: LocalEntryNotFoundError\n"


def failed_start(error):
    return (
        HUB_WARNING
        + "\x1b[1;36m(EngineCore pid=7)\x1b[0;0m ERROR 03-01 10:00:01 [core.py:9] Traceback (most recent call last):\n"
        f"\x1b[1;36m(EngineCore pid=7)\x1b[0;0m ERROR 03-01 10:00:01 [core.py:9] {error}\n"
        "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.\n"
    )


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "GPU memory", "GPU ran out of memory"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried", "host memory", "host memory"),
        ("AssertionError: Error in memory profiling. Initial free memory 9", "transient", "freed memory"),
        ("OSError: [Errno 98] Address already in use", "transient", "port"),
        ("vllm: error: unrecognized arguments: --swap-space 4", "input", "--swap-space 4"),
        ("OSError: org/model is not a local folder and is not a valid model identifier", "input", "org/model"),
        ("  Value error, Invalid repository ID or local directory specified: 'org/model'.", "input", "org/model"),
        (
            "Value error, User-specified max_model_len (9000) is greater than (max_position_embeddings=8192.0 or",
            "input",
            "9000 is above the model's limit of 8192",
        ),
        ("ValueError: No available memory for the cache blocks. Try", "other", "No memory is left for the KV cache"),
        (
            "ValueError: To serve at least one request with ... the estimated maximum model length is 12000.",
            "other",
            "12,000 tokens",
        ),
        ("  Value error, A and B conflict. Pick one. [type=value_error, input", "other", "settings: A and B conflict."),
        ("ImportError: No kernel for sm_121. Rebuild it.", "other", "ImportError: No kernel for sm_121."),
    ],
)
def test_the_cause_is_one_sentence_from_before_the_wrapper(error, kind, words):
    failure = explain(failed_start(error), COMMAND, 1)
    assert failure.kind == kind
    assert words in failure.cause
    assert failure.cause.endswith(".")
    assert "\n" not in failure.cause
    assert ". " not in failure.cause


@pytest.mark.parametrize(
    ("error", "bound"),
    [
        ("ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (97).", Bound("max-num-seqs", high=97)),
        (
            "AssertionError: block_size (2096) must be <= max_num_batched_tokens (2048).",
            Bound("max-num-batched-tokens", low=2096),
        ),
        (
            "ValueError: Chunked MM input disabled but max_tokens_per_mm_item (2496) is larger than "
            "max_num_batched_tokens (2048).",
            Bound("max-num-batched-tokens", low=2496),
        ),
        (
            "ValueError: Free memory on startup is less than desired GPU memory utilization (0.9, 71 GiB).",
            Bound("gpu-memory-utilization", high=0.9 - 1e-6),
        ),
    ],
)
def test_bounds_are_learnt_from_errors(error, bound):
    assert explain(failed_start(error), COMMAND, 1).bound == bound


@pytest.mark.parametrize(
    ("log", "status", "kind", "words"),
    [
        ("", -9, "host memory", "signal 9"),
        ("Killed\n", 137, "host memory", "signal 9"),
        ("", -11, "other", "signal 11"),
        ("ERROR 03-01 10:00:01 [c.py:1] Worker proc died unexpectedly\n", 0, "other", "engine process died"),
        ("loading\nbye\n", 3, "other", "status 3; its last words were: bye."),
        ("x" * 5000, None, "other", "x..."),
    ],
)
def test_an_ending_without_an_error(log, status, kind, words):
    failure = explain(log, COMMAND, status)
    assert (failure.kind, words in failure.cause, len(failure.cause) < 320) == (kind, True, True)


def test_a_logged_prompt_is_neither_a_cause_nor_quoted():
    log = "INFO 03-01 10:00:01 [logger.py:4] Received request a1: prompt: 'Why CUDA out of memory?'\n"
    assert explain(log, COMMAND, 1).cause == "vLLM exited with status 1."


def test_facts():
    log = "Model loading took 56.5 GiB memory and 9 seconds\n(EngineCore pid=7) GPU KV cache size: 392,176 tokens\n"
    assert read_facts(log) == Facts(392_176, int(56.5 * GIB))
    assert read_facts("") == Facts()


def test_metrics_are_summed_over_engines_except_kv_use():
    page = "".join(
        f'vllm:{name}{{engine="{engine}",model_name="a \\"b\\""}} {value}\n'
        for name, values in (("num_preemptions_total", (2, 3)), ("kv_cache_usage_perc", (0.5, 0.25)))
        for engine, value in enumerate(values)
    )
    page += 'vllm:num_requests_waiting_by_reason{reason="capacity"} 9\n'
    assert parse_metrics(page) == Counters(preemptions=5, kv_use=0.5)
    assert parse_metrics("python_gc_objects 3\n") is None


WRAPPER = "(APIServer pid=10) RuntimeError: Engine core initialization failed. See root cause above."


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ("RuntimeError: Triton Error [CUDA]: out of memory", "GPU memory"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "GPU memory"),
        ("RuntimeError: NCCL error: unhandled cuda error\nCuda failure 2 'out of memory'", "GPU memory"),
        ("RuntimeError: cuMemCreate failed: CUDA_ERROR_OUT_OF_MEMORY", "GPU memory"),
        ("torch.AcceleratorError: HIP error: hipErrorOutOfMemory", "GPU memory"),
        ("ValueError: Free memory on device cuda:1 is less than desired GPU memory utilization (0.95)", "GPU memory"),
        (f"{WRAPPER} Failed core proc(s): {{'EngineCore': -9}}", "host memory"),
        ("Worker proc VllmWorker-1 died unexpectedly (exit code: -9)\nRuntimeError: cancelled", "host memory"),
        ("RuntimeError: Ninja build failed. Ninja output:\nFAILED: [code=137] a.cuda.o\nKilled", "host memory"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "host memory"),
        ("ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.", "host memory"),
        ("ValueError: no such kernel\nWorker proc VllmWorker-1 died unexpectedly (exit code: -9)", "other"),
        ("WARNING 01-02 03:04:05 [a.py:1] A tactic ran out of memory, and is skipped\nValueError: no kernel", "other"),
        ('  File "a.py", line 1, in f\n    if "out of memory" in str(error):\nValueError: no kernel', "other"),
    ],
)
def test_every_way_of_dying_for_memory_is_classed_as_that_and_nothing_else_is(lines, kind):
    log = "".join(f"(EngineCore pid=20) ERROR 01-02 03:04:05 [core.py:1] {line}\n" for line in lines.split("\n"))
    assert explain(log + WRAPPER, COMMAND, 1).kind == kind


def test_a_killed_compiler_bounds_their_number():
    failure = explain("FAILED: [code=137] a.o\n", COMMAND.with_env({"MAX_JOBS": "8"}), 1)
    assert (failure.bound, "MAX_JOBS" in failure.cause) == (Bound("MAX_JOBS", high=7), True)


@pytest.mark.parametrize(
    "prefix", ["(VllmWorker rank=1 pid=31) ", "(RayWorkerWrapper pid=31, ip=10.0.0.2) ", "[rank1]: "]
)
def test_a_workers_error_is_named_whatever_its_prefix(prefix):
    assert (
        "ValueError: it does not divide."
        in explain(f"{prefix}ValueError: it does not divide\n{WRAPPER}", COMMAND, 1).cause
    )


@pytest.mark.parametrize(("stated", "tokens"), [("60,000", 235_000), ("234,816", 234_816)])
def test_the_concurrency_corrects_an_older_engines_count_of_tokens(stated, tokens):
    log = f"GPU KV cache size: {stated} tokens\nMaximum concurrency for 100,000 tokens per request: 2.35x\n"
    assert read_facts(log).kv_tokens == tokens


@pytest.mark.parametrize(
    ("lines", "from_hub", "phase"),
    [
        ("Initializing a V1 LLM engine", True, None),
        ("Starting to load model org/model...", True, "downloading weights"),
        ("Starting to load model /m...", False, "loading weights"),
        ("Loading safetensors checkpoint shards:  25% Completed", True, "loading weights"),
        ("Loading weights took 9 seconds\nModel loading took 15 GiB", True, "compiling and profiling"),
        ("Capturing CUDA graphs (decode, FULL):  3%", True, "capturing CUDA graphs"),
    ],
)
def test_the_phase_of_a_start_up(lines, from_hub, phase):
    assert phase_in(lines, from_hub) == phase
