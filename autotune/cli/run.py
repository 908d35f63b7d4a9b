"""`autotune run`"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from autotune.cli import options as o
from autotune.cli.console import say

_OWN = ("out", "table", "url", "limit", "max_concurrency", "detach")


def run(
    out: Annotated[Path, Option(metavar="FILE", help="Gets a line for each row, in OpenAI's Batch output format.")],
    command: o.Command = None,
    workload: Annotated[str | None, Option(metavar="FILE", help="Your rows.")] = None,
    table: Annotated[
        Path | None,
        Option(metavar="FILE", help="At the end, the rows with their answers, in order: .jsonl, .csv or .parquet."),
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Only the first rows, to try it out.")] = None,
    detach: o.Detach = False,
    template: o.Template = None,
    template_file: o.TemplateFile = None,
    system: o.System = None,
    extra_body: o.ExtraBody = None,
    max_tokens: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="The bound on every answer. Default: its row's own.", rich_help_panel=o.WORKLOAD
        ),
    ] = None,
    temperature: o.Temperature = None,
    encoding: o.Encoding = None,
    format: o.Format = None,
    field: o.Field = None,
    url: Annotated[
        str | None,
        Option(
            "--url",
            metavar="URL",
            help="A server that runs already, in place of a command. Only the load is tuned, and nothing guards it.",
            rich_help_panel=o.ENGINE,
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Short for `-- vllm serve NAME`. With --url, the served model.",
            rich_help_panel=o.ENGINE,
        ),
    ] = None,
    manifest: o.Manifest = None,
    service: o.Service = None,
    volume: o.Volume = None,
    vllm: o.Vllm = None,
    gpus: o.Gpus = None,
    max_concurrency: Annotated[
        int | None, Option(metavar="N", min=1, help="The most requests in flight.", rich_help_panel=o.ENGINE)
    ] = None,
    checkpoint: o.Checkpoint = None,
    drafter: o.Drafter = None,
    allow_lossy: o.AllowLossy = False,
    max_drift: o.MaxDrift = None,
    quality_check: o.QualityCheck = None,
    hints: o.Hints = None,
    memory_floor: o.MemoryFloor = None,
    stall_timeout: o.StallTimeout = None,
    start_timeout: o.StartTimeout = None,
    unified_memory: o.UnifiedMemory = None,
    retry: o.Retry = False,
    config: o.Config = None,
    db: o.NewDb = None,
    name: o.NewName = None,
) -> None:
    """Answer every row of a file, guarded, and tune as it goes. Run it again to resume.

    autotune run --workload rows.jsonl --out answers.jsonl -- vllm serve MODEL

    Exits with 1 if any row failed.
    """
    given = o.as_given({key: value for key, value in locals().items() if key not in _OWN})
    from autotune.cli.background import Detached, interrupt_on_signals

    detached = Detached() if detach else None
    interrupt_on_signals()

    from autotune.batch.run import JobOptions, open_job
    from autotune.cli.job_progress import JobProgress
    from autotune.cli.running import in_progress
    from autotune.report.text.job import outcome
    from autotune.study.options import Options

    progress = JobProgress()
    job = JobOptions(out=out, table=table, url=url, limit=limit, max_concurrency=max_concurrency)
    with open_job(Options(**given), job, progress) as opened, in_progress(opened.run, progress, detached, "answers"):
        study = opened.go()
    assert study.spec.job
    tally, (headline, *details) = study.spec.job.tally, outcome(study)
    say(f"\n{headline}", "bold red" if tally.failed else "bold green")
    for line in (*details, *([f"The table is {table}."] if table else [])):
        say(line)
    if tally.failed:
        raise Exit(1)
