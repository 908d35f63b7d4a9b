"""Finds the engine, and learns its version and flags once per installation."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.engine.flags import Catalogue, parse_help
from autotune.engine.secrets import Scrubber
from autotune.errors import InputError

# Importing vLLM takes 12 s on two cores, and minutes from a cold network disk.
_TIMEOUT_S = 600
_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Variables that change how the engine runs. A launch inherits them, so an export must carry them.
_CARRIED = re.compile(
    r"(VLLM|NCCL|GLOO|PYTORCH|TORCH|TORCHINDUCTOR|TRITON|FLASHINFER|OMP|KMP)_\w+|LD_PRELOAD|LD_LIBRARY_PATH"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_(HOME|DEVICE_ORDER)|HF_(ENDPOINT|HOME|HUB_CACHE|HUB_OFFLINE|TOKEN)|MAX_JOBS"
)


@dataclass(frozen=True)
class Installation:
    executable: str
    version: str
    flags: Catalogue
    packaged: bool
    """Whether it is a Python installation that can be seen into, rather than a wrapper around one."""


def carried_variables() -> dict[str, str]:
    carried = {name: value for name, value in sorted(os.environ.items()) if _CARRIED.fullmatch(name)}
    # An empty list of devices hides them all, and no list would show them all.
    return {name: value for name, value in carried.items() if value or name.endswith("_VISIBLE_DEVICES")}


def engine_environment(env: Mapping[str, str]) -> dict[str, str]:
    """The whole environment of a launch. Of the variables that matter, only the command's own apply."""
    inherited = {name: value for name, value in os.environ.items() if not _CARRIED.fullmatch(name)}
    return {**inherited, **_NO_TELEMETRY, "PYTHONUNBUFFERED": "1", **env}


def find_executable(name: str) -> str:
    """The name itself if PATH has it, else an absolute path."""
    if os.sep in name:
        path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path raises on an unknown user)
        if found := shutil.which(path) or shutil.which(path / "bin" / "vllm"):
            return os.path.normpath(found)
        cause = "is not executable" if os.access(path, os.F_OK) else "does not exist"
        raise InputError(f"The engine {path} {cause}.", "Give --vllm the path of a `vllm` executable.")
    if shutil.which(name):
        return name
    if beside := shutil.which(name, path=Path(sys.executable).parent):
        return beside
    raise InputError(
        f"There is no `{name}` on PATH.",
        "Install vLLM, or name one in another environment with --vllm /path/to/bin/vllm.",
    )


def tool_path(executable: str) -> dict[str, str]:
    """A PATH for an engine whose environment is not activated, if kernel compilation would miss its `ninja`."""
    folder = Path(shutil.which(executable) or executable).resolve().parent
    if shutil.which("ninja") or not shutil.which("ninja", path=folder):
        return {}
    return {"PATH": os.pathsep.join([str(folder), *os.get_exec_path()])}


def inspect_installation(
    name: str, env: Mapping[str, str], tell: Callable[[str], None] = lambda _: None
) -> Installation:
    executable = find_executable(name)
    path = Path(shutil.which(executable) or executable).resolve()
    record = _package_record(path)
    if record:
        version = record.name.removesuffix(".dist-info").partition("-")[2]
    else:
        # A wrapper can stay the same while the engine behind it changes, so it is asked every time.
        printed = re.findall(r"^(?:\w+ ){0,2}v?(\d+\.\d+\S*)\s*$", _ask(executable, env, "--version"), re.M)
        version = printed[-1] if printed else "unknown"
    identity = [str(path), version, *(part.stat().st_mtime_ns for part in (path, record) if part)]
    cache = _cache_folder() / f"help-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}.txt"
    with contextlib.suppress(OSError, UnicodeError):
        if "port" in (flags := parse_help(cache.read_text())):
            return Installation(executable, version, flags, record is not None)
    tell(f"Learning the flags of vLLM {version}, once for this installation.")
    text = _ask(executable, env, "serve", "--help=all")
    if "port" not in (flags := parse_help(text)):
        last = Scrubber(())(text.strip().rpartition("\n")[2][:300]) or "nothing"
        raise InputError(
            f"`{executable} serve --help=all` lists no flags. It printed: {last}",
            "Run that command to see what is wrong, or name a working vLLM with --vllm.",
        )
    with contextlib.suppress(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=cache.parent, delete=False) as draft:
            draft.write("\n".join(line for line in text.splitlines() if line.lstrip().startswith("-")))
        Path(draft.name).replace(cache)
    return Installation(executable, version, flags, record is not None)


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autotune"


def _package_record(executable: Path) -> Path | None:
    """The metadata folder of the vLLM that this console script starts."""
    with contextlib.suppress(OSError), executable.open("rb") as script:
        if b"vllm.entrypoints" in script.read(2048):
            return max(executable.parent.parent.glob("lib*/python*/*-packages/vllm-*.dist-info"), default=None)
    return None


def _ask(executable: str, env: Mapping[str, str], *arguments: str) -> str:
    try:
        process = subprocess.Popen(
            [executable, *arguments],
            env={**engine_environment(env), "COLUMNS": "200", "NO_COLOR": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise InputError(f"Cannot run {executable}: {error.strerror}.", "Name a working vLLM with --vllm.") from None
    with process:
        try:
            return process.communicate(timeout=_TIMEOUT_S)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise InputError(
                f"`{executable} {' '.join(arguments)}` gave no answer in {_TIMEOUT_S} s.",
                "Run that command to see what holds it up.",
            ) from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
