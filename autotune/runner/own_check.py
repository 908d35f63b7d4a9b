"""Runs the user's own check of quality against a launch."""

import contextlib
import math
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence

from autotune.engine.endpoint import Endpoint
from autotune.replay.answers import NoAnswer

_URL = "{url}"
_NUMBER = re.compile(r"-?\d*\.?\d+(?:[eE][-+]?\d+)?")


def run_check(words: Sequence[str], endpoint: Endpoint, tick: Callable[[], None]) -> float:
    """The last number that it prints. Its output may hold anything, so none of it is kept."""
    argv = [word.replace(_URL, endpoint.url) for word in words]
    argv += [] if any(_URL in word for word in words) else [endpoint.url]
    env = {
        "OPENAI_BASE_URL": endpoint.url,
        "OPENAI_API_KEY": endpoint.api_key or "none",
        "AUTOTUNE_MODEL": endpoint.model,
    }
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                argv,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise NoAnswer(f"your check cannot be run ({error.strerror})") from None
        try:
            while process.poll() is None:
                tick()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        numbers = _NUMBER.findall(output.read().decode(errors="replace").strip().rpartition("\n")[2])
    if process.returncode:
        raise NoAnswer(f"your check ended with status {process.returncode}")
    if not numbers or not math.isfinite(score := float(numbers[-1])):
        raise NoAnswer("the last line that your check printed has no number")
    return score
