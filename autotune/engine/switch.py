"""A dead man's switch, by which a container ends the moment that its client does.

A container is the daemon's child. Most users may not signal it, and the daemon is slow or stuck just when memory is
short. So the client holds a named pipe open, and the container's first process is a shell that exits once nobody does.
The kernel then kills all the rest. The watchdog need only kill the client, as it would any command.
"""

import contextlib
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.engine.command import Flag
from autotune.engine.docker import after_run, split_options
from autotune.errors import AutotuneError

SHELL, PIPE = "/bin/sh", "/autotune-switch"
# It opens the pipe to write as well at first, or it would wait for a client that is dead already.
# A signal that it passes on also ends its wait, so it then waits again.
FIRST_PROCESS = f"""
exec 7<>{PIPE} 8<{PIPE} 7>&- 9<&0
trap 'kill -KILL $engine; exit 137' ALRM
trap 'again=1; kill -TERM $engine' TERM INT QUIT
for each in HUP USR1 USR2; do trap "again=1; kill -$each \\$engine" $each; done
"$@" <&9 8<&- 9<&- & engine=$!
(trap '' TERM INT QUIT HUP; read -r _ <&8; kill -ALRM $$) >/dev/null 2>&1 &
while again=; wait $engine; status=$?; [ "$again" ] && [ $status -gt 128 ]; do :; done
exit $status
"""
PATIENCE_S = 60


def switched(argv: list[str], pipe: Path, mark: int) -> list[str]:
    """The same `run` with the switch, or as it was if its image has no shell, or the pipe cannot be mounted.

    Its processes get the `mark` by which the watchdog knows its own.
    """
    words = after_run(argv)
    assert words
    options, (image, *arguments) = split_options(words)
    if not (config := prepared(argv[0], image, pipe)):
        return argv
    given = next(
        ([each.values[0]] * bool(each.values[0]) for each in reversed(options) if each.name == "entrypoint"), None
    )
    ours = (Flag("entrypoint", (SHELL,)), Flag("mount", (_mount(pipe),)), Flag("ulimit", (f"locks={mark}",)))
    kept = (word for each in (*options, *ours) if each.name != "entrypoint" or each in ours for word in each.words)
    return holding(pipe, [*argv[: -len(words)], *kept, image, *wrapped(config, given, arguments)])


def prepared(client: str, image: str, pipe: Path) -> dict[str, Any] | None:
    """Makes the pipe. Returns the image's config, if a container of it can use that."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        pipe.unlink(missing_ok=True)
        os.mkfifo(pipe)
        # The container may run as any user. The pipe's folder keeps other users of the host out.
        pipe.chmod(0o666)
        config = json.loads(ask_daemon([client, "image", "inspect", image]).stdout)[0]["Config"]
        trial = [client, "run", "--rm", "--network", "none", "--entrypoint", SHELL, "--mount", _mount(pipe), image]
        if not ask_daemon([*trial, "-c", f"test -p {PIPE} && exec 7<>{PIPE}"]).returncode:
            return {"Entrypoint": config.get("Entrypoint"), "Cmd": config.get("Cmd")}
    return None


def wrapped(config: dict[str, Any], entry: Sequence[str] | None, arguments: Sequence[str]) -> list[str]:
    """The shell's arguments. As in Docker, an entry point that is given drops the image's own command too."""
    usual = [*(config["Entrypoint"] or ()), *(arguments or config["Cmd"] or ())]
    return ["-c", FIRST_PROCESS, "autotune", *(usual if entry is None else [*entry, *arguments])]


def holding(pipe: Path, argv: Sequence[str]) -> list[str]:
    return [SHELL, "-c", 'exec 9<>"$0" && exec "$@"', str(pipe), *argv]


def ask_daemon(argv: list[str]) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE_S, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        name = Path(argv[0]).name
        raise AutotuneError(
            f"The daemon of {name} has not answered for {PATIENCE_S} s.",
            f"Once `{name} ps` answers, run the same command again.",
        ) from None


def _mount(pipe: Path) -> str:
    """Unlike --volume, this fails if the pipe is gone. Its fields are CSV."""
    source = f"source={pipe.absolute()}".replace('"', '""')
    return f'type=bind,"{source}",target={PIPE}'
