"""`autotune study`"""

from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.running import run_to_verdict


def study(
    command: o.Command = None,
    workload: Annotated[
        str | None, Option(metavar="FILE", help="Your requests. It is the one that you must give.")
    ] = None,
    budget: Annotated[str | None, Option(metavar="TIME", help="The most time to spend, e.g. 8h.")] = None,
    slo: Annotated[
        list[str] | None, Option(metavar="LIMIT", help="A limit on latency, e.g. 'ttft.p95<=2s'. Repeatable.")
    ] = None,
    goal: Annotated[str | None, Option(metavar="NAME", help=o.GOALS)] = None,
    detach: o.Detach = False,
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
    model: Annotated[
        str | None, Option(metavar="NAME", help="Short for `-- vllm serve NAME`.", rich_help_panel=o.ENGINE)
    ] = None,
    manifest: o.Manifest = None,
    service: o.Service = None,
    volume: o.Volume = None,
    vllm: o.Vllm = None,
    gpus: o.Gpus = None,
    parallel: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Launches at once, each on its own GPUs. Default 1; with --ray, all that fit.",
            rich_help_panel=o.ENGINE,
        ),
    ] = None,
    ray: o.Ray = None,
    concurrency: o.Concurrency = None,
    own_load: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="The requests that your client keeps in flight today. The gain is stated over that.",
            rich_help_panel=o.LOAD,
        ),
    ] = None,
    speed: o.Speed = None,
    rate: o.Rate = None,
    tune: Annotated[
        list[str] | None,
        Option(
            metavar="FLAG=VALUES",
            help="An engine flag or VARIABLE to search, e.g. max-num-seqs=4,16,64 or max-num-batched-tokens=256..8192. "
            "Repeatable. Default: those two, and every lossless parameter that could gain.",
            rich_help_panel=o.SEARCH,
        ),
    ] = None,
    preset: Annotated[
        list[str] | None,
        Option(
            metavar="NAMES",
            help="More flags to search, where they could help: all, or any of memory, prefill, block-size, "
            "prefix-caching, async, cuda-graphs, kv-offload, ngram, parallelism and kv-type.",
            rich_help_panel=o.SEARCH,
        ),
    ] = None,
    checkpoint: o.Checkpoint = None,
    drafter: o.Drafter = None,
    allow_lossy: o.AllowLossy = False,
    max_drift: o.MaxDrift = None,
    quality_check: o.QualityCheck = None,
    trials: Annotated[
        int | None, Option(metavar="N", min=1, help="The most trials to measure.", rich_help_panel=o.SEARCH)
    ] = None,
    relaunch: Annotated[
        bool, Option("--relaunch", help="A real launch for every set of settings.", rich_help_panel=o.SEARCH)
    ] = False,
    hints: o.Hints = None,
    latency: o.Latency = None,
    target_rate: o.TargetRate = None,
    price: o.Price = None,
    confirm: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            help="Rounds against the baseline; 0 skips. Default 2 to 8, as the gain needs.",
            rich_help_panel=o.VERDICT,
        ),
    ] = None,
    memory_floor: o.MemoryFloor = None,
    stall_timeout: o.StallTimeout = None,
    start_timeout: o.StartTimeout = None,
    unified_memory: o.UnifiedMemory = None,
    retry: o.Retry = False,
    config: o.Config = None,
    db: o.NewDb = None,
    name: o.NewName = None,
    seed: Annotated[
        int | None, Option(metavar="N", min=0, help="Seeds every random choice. Default 0.", rich_help_panel=o.SEARCH)
    ] = None,
) -> None:
    """Search for the best safe serve command. Run it again to resume.

    autotune study --workload requests.jsonl -- vllm serve MODEL

    Most studies need no more than the first box of options.
    """
    run_to_verdict(o.as_given({key: value for key, value in locals().items() if key != "detach"}), detach)
