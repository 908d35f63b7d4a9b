"""Finds the engine, and learns its version and flags once per installation."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from secrets import token_hex

from autotune.engine.command import Container, Flag, ServeCommand
from autotune.engine.container import as_ours, container_name, removal
from autotune.engine.flags import Catalogue, parse_help
from autotune.engine.secrets import Scrubber, Secrets, revealed_env
from autotune.engine.switch import ask_daemon
from autotune.errors import InputError

# Importing vLLM takes 12 s on two cores, and minutes from a cold network disk.
_TIMEOUT_S = 600
_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Variables that change how the engine runs. A launch inherits them, so an export must carry them.
_CARRIED = re.compile(
    r"(VLLM|NCCL|GLOO|PYTORCH|TORCH|TORCHINDUCTOR|TRITON|FLASHINFER|LMCACHE|OMP|KMP)_\w+|LD_PRELOAD|LD_LIBRARY_PATH"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_(HOME|DEVICE_ORDER)|HF_(ENDPOINT|HOME|HUB_CACHE|HUB_OFFLINE|TOKEN)|MAX_JOBS"
)


@dataclass(frozen=True)
class Installation:
    executable: str
    version: str
    flags: Catalogue
    packaged: bool
    """Whether it is a Python installation that can be seen into, rather than a wrapper around one."""
    variables: frozenset[str] = frozenset()
    """The `VLLM_` variables that it reads. Empty if they are unknown."""
    container: Container | None = None
    """The command's container, with what its image says."""


def is_cpu_build(version: str) -> bool:
    return "cpu" in version.partition("+")[2]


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
    command: ServeCommand, tell: Callable[[str], None] = lambda _: None, secrets: Secrets | None = None
) -> Installation:
    env = revealed_env(command, secrets or {})
    try:
        return _inspect_image(command, env, tell) if command.container else _inspect_program(command, env, tell)
    except InputError as error:
        raise InputError(Scrubber((secrets or {}).values())(error.message), error.remedy) from None


def _inspect_program(command: ServeCommand, env: Mapping[str, str], tell: Callable[[str], None]) -> Installation:
    executable = find_executable(command.executable)
    path = Path(shutil.which(executable) or executable).resolve()
    record = _package_record(path)
    # A wrapper can stay the same while the engine behind it changes, so it is asked every time.
    version = record.stem.partition("-")[2] if record else _version_in(_ask([executable, "--version"], env))
    identity = [str(path), version, *(part.stat().st_mtime_ns for part in (path, record) if part)]

    def learn() -> str:
        tell(f"Learning the flags of vLLM {version}, once for this installation.")
        text = _ask([executable, "serve", "--help=all"], env)
        return _flag_lines(text, f"`{executable} serve --help=all`", "or name a working vLLM with --vllm")

    flags = parse_help(_remembered(identity, learn))
    return Installation(executable, version, flags, record is not None, _variables(record))


def _inspect_image(command: ServeCommand, hidden: Mapping[str, str], tell: Callable[[str], None]) -> Installation:
    client, container = command.executable, command.container
    assert container
    if not shutil.which(client):
        raise InputError(f"There is no `{client}` here.", "Install it, or give a plain `vllm serve` command.")
    if not all(os.environ.get(name, "unix:").startswith("unix:") for name in ("DOCKER_HOST", "CONTAINER_HOST")):
        raise InputError(
            "The container would run on another host, whose memory the watchdog cannot see.",
            "Run autotune on that host, with DOCKER_HOST and CONTAINER_HOST unset.",
        )
    answer = ask_daemon([client, "image", "inspect", container.image])
    try:
        (image,) = json.loads(answer.stdout)
        config = image.get("Config") or {}
        env = dict(each.partition("=")[::2] for each in config.get("Env") or ())
        container = replace(
            container, image_id=image["Id"], python_path=env.get("PYTHONPATH", ""), image_user=config.get("User") or ""
        )
    except (ValueError, LookupError):
        said = _last_words((answer.stdout + answer.stderr).decode(errors="replace"))
        raise InputError(
            f"{Path(client).name} cannot read the image {container.image}. It printed: {said}",
            f"Check that you may use {Path(client).name}, and run `{client} pull {container.image}`.",
        ) from None

    def run(inside: Container, *arguments: str) -> str:
        name = container_name(token_hex(8))
        options = tuple(each for each in inside.options if not any(map(command.secret_in, each.values)))
        probe = as_ours(replace(command, container=replace(inside, options=options)), name)
        try:
            return _ask([*chain(*probe.run_phrases), inside.image, *arguments], hidden)
        finally:
            for words in removal(client, name):
                _ask(words, {})

    def learn() -> str:
        tell(f"Learning the flags of {container.image}, once for this image.")
        text = run(container, *container.entry, "--help=all")
        remedy = "and write `vllm serve` after the image unless that is its entry point"
        flags = _flag_lines(text, f"The image {container.image}, run with --help=all,", remedy)
        program = container if container.entry else container.with_options(Flag("entrypoint", ("vllm",)))
        return f"{_version_in(run(program, *container.entry[:-1], '--version'))}\n{flags}"

    text = _remembered([container.image_id, container.entry, container.option("entrypoint")], learn)
    return Installation(client, text.partition("\n")[0], parse_help(text), True, container=container)


def _version_in(text: str) -> str:
    return str(["unknown", *re.findall(r"^(?:\w+ ){0,2}v?(\d+\.\d+\S*)\s*$", text, re.MULTILINE)][-1])


def _flag_lines(text: str, asked: str, remedy: str) -> str:
    if "port" not in parse_help(text):
        raise InputError(
            f"{asked} lists no flags. It printed: {_last_words(text)}",
            f"Run that command to see what is wrong, {remedy}.",
        )
    return "\n".join(line for line in text.splitlines() if line.lstrip().startswith("-"))


def _last_words(text: str) -> str:
    lines = [line for line in text.splitlines() if line.strip("[] ") and not line.startswith(("Run '", "See '"))]
    return lines[-1][:1000] if lines else "nothing"


def _remembered(identity: object, learn: Callable[[], str]) -> str:
    cache = cache_folder() / f"help-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}.txt"
    with contextlib.suppress(OSError, UnicodeError):
        if "port" in parse_help(text := cache.read_text("utf-8")):
            return text
    text = learn()
    with contextlib.suppress(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=cache.parent, delete=False) as draft:
            draft.write(text)
        Path(draft.name).replace(cache)
    return text


def _variables(record: Path | None) -> frozenset[str]:
    with contextlib.suppress(OSError, UnicodeError):
        if record:
            source = record.with_name("vllm").joinpath("envs.py").read_text("utf-8")
            return frozenset(re.findall(r"\bVLLM_\w+", source))
    return frozenset()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autotune"


def _package_record(executable: Path) -> Path | None:
    """The metadata folder of the vLLM that this console script starts."""
    with contextlib.suppress(OSError), executable.open("rb") as script:
        if b"vllm.entrypoints" in script.read(2048):
            return max(executable.parent.parent.glob("lib*/python*/*-packages/vllm-*.dist-info"), default=None)
    return None


def _ask(argv: list[str], env: Mapping[str, str]) -> str:
    try:
        process = subprocess.Popen(
            argv,
            env={**engine_environment(env), "COLUMNS": "200", "NO_COLOR": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise InputError(f"Cannot run {argv[0]}: {error.strerror}.", "Name a working vLLM with --vllm.") from None
    with process:
        try:
            return process.communicate(timeout=_TIMEOUT_S)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise InputError(
                f"`{shlex.join(argv)}` gave no answer in {_TIMEOUT_S} s.",
                "Run that command to see what holds it up.",
            ) from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
