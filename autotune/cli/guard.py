"""`autotune guard`"""

import shutil
import signal
from typing import Annotated

from typer import Argument, Exit

from autotune.cli import options as o
from autotune.cli.console import err, say
from autotune.errors import InputError

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def guard(
    command: Annotated[list[str], Argument(metavar="-- COMMAND", help="Any command.")],
    memory_floor: o.MemoryFloor = None,
) -> None:
    """Run a command under the memory watchdog. Exits with its status, or 3 if the guard stopped it."""
    from autotune.guard.clients import Clients
    from autotune.guard.guarded import Guarded, available_memory, mark_of, new_identity, total_memory
    from autotune.guard.machine import choose_floor
    from autotune.units import format_size

    floor = choose_floor(memory_floor, total_memory(), available_memory())
    identity = new_identity()
    clients = Clients.of(identity, mark_of(identity))
    argv, env, farewells = clients.installed(command)
    guarded = Guarded(argv, floor=floor, env=env, identity=identity, farewells=farewells)
    for number in _PASSED_ON:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: guarded.signal(received))
    say(f"autotune guard: the memory floor is {format_size(floor)}.", "dim", to=err)
    try:
        with guarded:
            # Short waits, because a signal that lands on another thread does not wake this one.
            while not (ending := guarded.wait(0.1)):
                pass
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}.", "Check the command after `--`.") from None
    finally:
        # The watchdog does that too, unless the command never started.
        shutil.rmtree(clients.folder, ignore_errors=True)
    if ending.cause in ("tripped", "lost"):
        say(f"autotune guard stopped the command. {ending.reason}", "bold red", to=err)
        raise Exit(3)
    status = ending.status or 0
    raise Exit(128 - status if status < 0 else status)
