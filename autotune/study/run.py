"""One run of a study: open it, put it through the loop, and leave nothing open."""

import contextlib
import itertools
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from autotune.core.spec import Ending, Spec
from autotune.core.study import Activity, Entry, Study
from autotune.engine.command import describe_settings
from autotune.engine.copies import suggest_copies
from autotune.engine.flags import Catalogue
from autotune.engine.memory import LOADER
from autotune.engine.secrets import complete_secrets, hub_token, may_hold_secret
from autotune.engine.shape import is_harmony
from autotune.errors import AutotuneError, InputError
from autotune.guard.guarded import boot_id, end_leftovers
from autotune.planner.planner import Planner
from autotune.planner.site import Site
from autotune.runner.launch import farewells
from autotune.runner.launcher import Context
from autotune.runner.surroundings import other_studies
from autotune.study.baseline import make_safe, require_own_share
from autotune.study.intake import Intake, take_in_study
from autotune.study.listener import Listener, Opening
from autotune.study.loop import Loop, Setting, Tuning
from autotune.study.options import Options
from autotune.study.resuming import closing_entries, resumed_spec, with_terms_of
from autotune.study.warm_start import earlier_studies, warm_start_from
from autotune.study.widening import foreseen, widened
from autotune.units import count
from autotune.verdict.judge import judge
from autotune.workload.wording import texts_of

TakeIn = Callable[[Options, Listener, contextlib.ExitStack], Intake]
"""It leaves on the stack what must be held during the run."""


@contextlib.contextmanager
def open_run(options: Options, listener: Listener, take_in: TakeIn = take_in_study) -> Iterator["Run"]:
    """Checks the input, takes the study's lock and shows the plan. Nothing is launched until `Run.go`."""
    with contextlib.ExitStack() as stack:
        intake = take_in(options, listener, stack)
        stack.enter_context(intake.store.running())
        store, is_new = intake.store, not intake.store.exists()
        try:
            yield Run(intake, listener)
        except InputError:
            # A run that was refused leaves no study behind.
            with contextlib.suppress(AutotuneError):
                if is_new and not store.has_trials():
                    store.delete()
            raise


class Run:
    def __init__(self, intake: Intake, listener: Listener) -> None:
        self.store, self._intake, self._listener = intake.store, intake, listener
        self._before = before = self.store.load() if self.store.exists() else None
        # All that can refuse the run comes before its first write.
        has_begun = before and (before.work or before.trials)
        settled = before.spec if before and has_begun else self._made_safe(intake.spec)
        self._secrets = complete_secrets(settled.baseline, intake.secrets)
        self._accountant = accountant = intake.accountant()
        require_own_share(settled.baseline, accountant)
        self._study = study = self._resumed(settled) if before else self._created(settled)
        for name, text in texts_of(intake.workload.options).items():
            if not may_hold_secret(text):
                self.store.keep_text(name, text)
        site = Site(
            accountant=accountant,
            flags=intake.found.installation.flags,
            prompt_tokens=float(intake.workload.sizes.mean()),
            workers=len(intake.placement.workers),
            relaunch=bool(intake.options.relaunch),
            confirm_only=not intake.searches,
        )
        self._planner = Planner(site)
        names = [worker.name for worker in intake.placement.workers if worker.name]
        listener.opened(study, Opening(self.store, self._planner, names, *foreseen(study.spec, site, intake.workload)))
        is_default = study.spec.chooses_parameters and not (
            study.spec.checkpoints or study.spec.recheck or study.spec.job
        )
        if study.work is None and is_default:
            token = hub_token(study.spec.baseline, self._secrets)
            if suggestion := suggest_copies(study.spec.baseline, accountant.shape, token):
                listener.note(suggestion)
        if study.work is None and (budget := accountant.budget(study.spec.baseline)) and (doubt := budget.tight()):
            listener.warn(f"The baseline may not start. {doubt} That is an estimate, so it is tried.")
        if not intake.placement.remote and (others := other_studies()):
            listener.warn(
                f"Another study or guard runs on this machine (process {', '.join(map(str, others))}). The two slow "
                "each other down, and each budgets the same memory. Trials that share the machine are marked."
            )

    def go(self, loop_of: Callable[[Setting], Loop] = Tuning) -> Study:
        """Returns the study as stored. Whatever ends it, no engine is left and no finished trial is lost."""
        study, placement, workload = self._study, self._intake.placement, self._intake.workload
        context = Context(
            workload=workload,
            machine=self._accountant.machine,
            secrets=self._secrets,
            log_path=self.store.log_path,
            widened=partial(widened, self._planner.site, workload),
            now=time.time,
            harmony=shape.harmony if (shape := self._accountant.shape) else is_harmony(study.spec.baseline.model),
            shape=shape,
            quality_check=self._intake.quality_check,
            launch_numbers=itertools.count(len(study.launches)),
        )
        loop = loop_of(
            Setting(
                study, self._planner, context, placement.workers, placement.substitute, self._listener, self._append
            )
        )
        ending: Ending = "interrupted"
        try:
            study = loop.run()
        except Exception:
            ending = "error"
            raise
        finally:
            with contextlib.suppress(AutotuneError):
                # An interruption may have come between a write and its echo in memory.
                study = self.store.load()
                ended = [replace(study.spec, ending=ending)] if study.spec.ending == "open" else []
                study = self._close(self.store.append(study, [Activity(None), *ended]), loop)
                self._listener.closed(self._undone(study))
            placement.give_back(placement.workers)
        self._listener.ended(study)
        return study

    def _undone(self, study: Study) -> Study:
        """A run that fails, or that leaves nothing to recommend, does not cost the study its earlier terms."""
        if not self._before or (study.spec.ending != "error" and judge(study)):
            return study
        earlier = with_terms_of(study.spec, self._before.spec)
        if earlier == study.spec or not judge(replace(study, spec=earlier)):
            return study
        self._listener.note("The study keeps the goal, the limits and the verdict that it had before this run.")
        return self.store.append(study, [earlier])

    def _created(self, spec: Spec) -> Study:
        intake = self._intake
        if intake.options.hints is not False:
            warm_start = warm_start_from(earlier_studies(self.store.database, spec), spec, intake.workload)
            spec = replace(spec, warm_start=replace(warm_start, unsafe=()) if intake.options.retry else warm_start)
        return self.store.create(replace(spec, ending="open"))

    def _made_safe(self, spec: Spec) -> Spec:
        """A check is of the commands just as they were exported."""
        if spec.recheck:
            return spec
        baseline, changes = make_safe(self._intake.spec.baseline, self._intake.accountant(), self._flags)
        if LOADER in self._flags and (loader := self._intake.accountant().quicker_loader(baseline)):
            baseline = baseline.with_settings(loader)
            changes.append(f"Every launch has {describe_settings(loader)}, which starts sooner on such a machine.")
        return replace(spec, baseline=baseline, changes=tuple(changes))

    def _resumed(self, settled: Spec) -> Study:
        intake, study = self._intake, self.store.upgrade()
        resumed = (
            "the check" if study.spec.recheck else f"the study {study.name} after {count(study.trials_used, 'trial')}"
        )
        self._listener.note("Resuming the job." if study.spec.job else f"Resuming {resumed}.")
        study = self._close(study)
        spec = resumed_spec(study, intake.spec, bool(intake.options.retry), intake.options.hints is not False)
        baseline = replace(settled.baseline, executable=spec.baseline.executable)
        return self.store.append(study, [replace(spec, baseline=baseline, changes=settled.changes)])

    @property
    def _flags(self) -> Catalogue:
        return self._intake.found.installation.flags

    def _close(self, study: Study, loop: Loop | None = None) -> Study:
        """Closes the launches that this run's loop has left open, or else those of a run that was killed."""
        # The stored record says what each owes. The loop knows best for how long it ran.
        for last in loop.unfinished() if loop else ():
            if last.number < len(study.launches) and not (stored := study.launches[last.number]).ended:
                study = study.with_entries([replace(last, attempt=stored.attempt)])
        for launch in (each for each in study.launches if not each.ended):
            shutil.rmtree(self.store.log_path(launch.number).with_suffix(".live"), ignore_errors=True)
            self.store.log_path(launch.number).with_suffix(".switch").unlink(missing_ok=True)
            if launch.boot_id == boot_id():
                end_leftovers(launch.identity, farewells(launch.command, launch.identity))
        boot_ids = {
            socket.gethostname(): boot_id(),
            **{each.host: each.boot_id for each in self._intake.placement.workers},
        }
        reason = "The run was interrupted." if loop else "autotune was killed during this trial."
        return self._append(study, closing_entries(study, reason, boot_ids))

    def _append(self, study: Study, entries: Sequence[Entry]) -> Study:
        after = self.store.append(study, entries)
        self._listener.stored(study, after)
        return after
