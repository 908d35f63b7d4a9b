"""One run of a job: check the input against the output, do what is left, and write the table."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from autotune.batch.backlog import Backlog
from autotune.batch.feeder import Feeder, Server
from autotune.batch.job import Job
from autotune.batch.ledger import Ledger
from autotune.batch.rows import rows_of
from autotune.batch.served import ServedPlacement, checkpoint_of
from autotune.batch.starts import known_verdict
from autotune.batch.table import require_table, write_table
from autotune.core.spec import BatchJob, Spec
from autotune.core.study import Study
from autotune.engine.endpoint import Endpoint
from autotune.engine.secrets import Scrubber
from autotune.errors import InputError
from autotune.replay.models import Served
from autotune.replay.standalone import connect
from autotune.report.text.lines import briefly
from autotune.runner.workers.local import Worker
from autotune.store.database import DEFAULT_DB
from autotune.study.intake import Intake, completed, take_in_workload
from autotune.study.listener import Listener
from autotune.study.loop import Setting
from autotune.study.options import Options, reading
from autotune.study.placement import Placement
from autotune.study.run import Run, open_run
from autotune.study.warm_start import earlier_studies
from autotune.units import count
from autotune.workload import read_workload
from autotune.workload.times import IGNORE

# A study file may have these too, and they say nothing of a job.
_OF_A_STUDY = (
    *("requests", "output_tokens", "tune", "preset", "concurrency", "own_load", "speed", "rate", "trials", "budget"),
    *("goal", "latency", "slo", "target_rate", "price", "parallel", "ray"),
)
# With another value of one of these, the same request gets another answer.
_SHAPE_ANSWERS = (
    *("revision", "tokenizer", "chat-template", "default-chat-template-kwargs", "generation-config", "hf-overrides"),
    *("override-generation-config", "quantization", "kv-cache-dtype", "lora-modules", "reasoning-parser"),
)


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """What `autotune run` takes beside a study's options."""

    out: Path
    table: Path | None = None
    url: str | None = None
    limit: int | None = None
    max_concurrency: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("limit", self.limit), ("max_concurrency", self.max_concurrency)):
            if value is not None and not (type(value) is int and value > 0):
                raise InputError(f"{name} cannot be {value!r}.", "Give a whole number above 0.")


@contextlib.contextmanager
def open_job(options: Options, job: JobOptions, listener: Listener) -> Iterator["JobRun"]:
    """Nothing is launched, and nothing in the output changes, until `JobRun.go`."""
    job_run = JobRun(job, listener)
    with open_run(options, listener, job_run.take_in) as job_run.run:
        yield job_run


class JobRun:
    run: Run

    def __init__(self, job: JobOptions, listener: Listener) -> None:
        self._job, self._listener = job, listener

    def take_in(self, options: Options, listener: Listener, stack: contextlib.ExitStack) -> Intake:
        job = self._job
        self._is_model_chosen = bool(job.url and options.model)
        endpoint = _connected(job.url, options) if job.url else None
        options, path, study_file = completed(
            replace(options, model=checkpoint_of(endpoint)) if endpoint else options, listener
        )
        options = replace(options, **dict.fromkeys(_OF_A_STUDY), confirm=0, relaunch=True)
        _require_files(job, path, options)
        read_with = replace(reading(options), time_unit=IGNORE, sessions=False, with_failed=True)
        workload = read_workload(path, read_with, strict=False)
        placement = ServedPlacement(options, listener, endpoint) if endpoint else Placement(options, listener)
        terms = BatchJob(str(job.out.resolve()), endpoint.url if endpoint else None, job.limit)
        intake = take_in_workload(options, study_file, workload, placement, listener, stack, terms)
        self._ledger = stack.enter_context(Ledger(job.out, _model_digest(intake.spec), workload.row_count, job.limit))
        self._intake = intake
        self._check_rows()
        return replace(intake, spec=replace(intake.spec, job=replace(terms, tally=self._ledger.tally)))

    def go(self) -> Study:
        self._ledger.resume()
        study = self.run.go(self._loop)
        if self._job.table and (marked := write_table(self._job.table, self._intake.workload, self._ledger)):
            self._listener.note(
                f"In {self._job.table}, {count(marked, 'cell')} got a leading apostrophe, or a spreadsheet would run "
                "them as formulas. A .jsonl or .parquet table has every text unchanged."
            )
        return study

    def _check_rows(self) -> None:
        workload, ids, has_text = self._intake.workload, np.zeros(self._intake.workload.row_count, np.int64), False
        for row in rows_of(workload, self._intake.spec):
            self._ledger.is_done(row)
            ids[row.number - 1], has_text = hash(row.custom_id), has_text or not row.problem
        if not has_text:
            raise InputError(f"{workload.path} has lengths, and no text to answer.", "Use it with `autotune study`.")
        if repeated := len(ids) - len(np.unique(ids)):
            self._listener.warn(
                f"{count(repeated, 'row')} would repeat another's custom_id. Each still gets its own line, whose `id` "
                "has the row's number, and --table keeps them apart."
            )

    def _loop(self, setting: Setting) -> Job:
        spec, workload = setting.study.spec, self._intake.workload
        is_new = self._intake.options.hints is not False and not setting.study.measured
        earlier = earlier_studies(self.run.store.database, spec) if is_new else []
        if known := known_verdict([each for each in earlier if each.name != setting.study.name], spec):
            what = ", ".join(filter(None, (briefly(known.settings), f"{known.load} in flight" * bool(known.load))))
            self._listener.note(f"Starting from the verdict of the study {known.study}: {what}.")
        backlog = Backlog(rows_of(workload, spec, self._job.limit), self._ledger)
        feeder = partial(self._feeder, list(setting.context.secrets.values()))
        return Job(setting, backlog, self._ledger, feeder, known, self._job.max_concurrency)

    def _feeder(self, secrets: list[str], worker: Worker) -> Feeder:
        server: Server = worker.call(lambda launch: launch)
        wanted, served = self._intake.workload.models, Served.by_server(server.endpoint, self._intake.workload.models)
        mapped = served.overridden(wanted) if self._is_model_chosen else served.mapped(wanted)
        for notice in served.notices(mapped):
            self._listener.warn(notice)
        return Feeder(server, wanted.keys() - mapped.keys(), Scrubber([*secrets, server.endpoint.api_key or ""]))


def _connected(url: str, options: Options) -> Endpoint:
    if options.command or options.manifest or options.checkpoint or options.drafter or options.allow_lossy:
        raise InputError(
            "With --url the server runs already, so no command or flag of it can be given.",
            "Leave out --url to have autotune launch the engine, or leave out the rest.",
        )
    return connect(url, options.model)


def _require_files(job: JobOptions, workload: Path, options: Options) -> None:
    others = [workload, Path(options.db or DEFAULT_DB)]
    if any(job.out.resolve() == each.resolve() for each in others):
        raise InputError(f"--out {job.out} is the job's input, or its store.", "Choose another file.")
    if job.out.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".gz"):
        raise InputError(
            f"--out is always JSON Lines, and {job.out} names another format.",
            "End its name with .jsonl. For a table too, add --table FILE.",
        )
    if job.table:
        require_table(job.table, [*others, job.out])


def _model_digest(spec: Spec) -> str:
    given = spec.given
    is_local = spec.model_size and not given.container
    model = str(Path(given.model).resolve()) if is_local else given.model
    flags = sorted((flag.name, flag.values) for flag in given.flags if flag.name.partition(".")[0] in _SHAPE_ANSWERS)
    described = json.dumps([model, spec.model_size[:1], spec.model_size[-1:], flags], default=str)
    return hashlib.blake2b(described.encode(), digest_size=4).hexdigest()
