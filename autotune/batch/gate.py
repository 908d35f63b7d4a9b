"""The quality gate in a job. It comes before any row, so no answer of a command that fails it is ever written."""

from dataclasses import replace

from autotune.core.job import Job
from autotune.core.measurement import Attempt
from autotune.core.outcome import Failure, Result
from autotune.core.study import Study
from autotune.core.work import Work
from autotune.errors import InputError
from autotune.replay.drift import Drift
from autotune.replay.metrics import summarise
from autotune.runner.calls import Calls
from autotune.runner.launcher import Context, Launcher
from autotune.runner.quality import examined, with_reference
from autotune.runner.sizing import PILOT_IN_FLIGHT


def with_baselines_answers(launcher: Launcher, study: Study, context: Context) -> Work:
    """Of the running engine, which answers as the baseline does. If it gives none, the job goes on unchanged."""
    assert study.work
    assert launcher.launch
    attempt = Attempt(purpose="answers", command=launcher.launch.command, load=PILOT_IN_FLIGHT)
    launcher.doing("Recording the baseline's answers")
    # If this ends the engine, it is not tried again.
    launcher.update(replace(study.work, no_reference="the baseline was lost while it gave its answers"))
    job, calls = Job(attempt=attempt, spec=study.spec, work=study.work, host=None), Calls(context.workload, study.work)
    try:
        return with_reference(launcher.worker, job, calls, PILOT_IN_FLIGHT, context.quality_check)
    except InputError as error:
        return replace(study.work, no_reference=error.message)


def passed_gate(launcher: Launcher, study: Study, context: Context, point: Attempt) -> Drift | None:
    """None if the running engine's answers drift too far, which is then stored."""
    assert study.work
    assert launcher.launch
    launcher.update(attempt=point, loaded=True)
    launcher.doing("Comparing answers with the baseline's")
    job, calls = Job(attempt=point, spec=study.spec, work=study.work, host=None), Calls(context.workload, study.work)
    no_rows = Result(throughput=0, metrics=summarise((), steady=None, scheduled=False, peak_in_flight=0, cpu_s=0))
    result = examined(launcher.worker, job, calls, no_rows, context.quality_check)
    if not (misses := result.misses(study.spec.objective)):
        return result.drift
    failure = Failure("invalid", "excluded", f"It got no row, since {misses[0]}.", partial=result)
    launcher.update(point.ended(failure, launcher.launch.number), attempt=None)
    return None
