"""`autotune dashboard`"""

import warnings
from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import say


def dashboard(
    db: o.Db = "autotune.db",
    name: o.Name = None,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="The port on loopback; 0 picks one.")] = 8080,
) -> None:
    """Review studies in Optuna's dashboard, on loopback."""
    from autotune.cli.background import ended_by_signal, interrupt_on_signals
    from autotune.report.dashboard.server import dashboard_server
    from autotune.store.location import open_database
    from autotune.store.store import find_study

    server, address = dashboard_server(find_study(open_database(db), name), port)
    interrupt_on_signals()
    # Its plots warn of few trials whenever a page is opened.
    warnings.filterwarnings("ignore", category=UserWarning, module="optuna")
    with server, ended_by_signal():
        say(f"The dashboard is at {address}")
        number = server.server_port
        say(f"From another computer: `ssh -L {number}:127.0.0.1:{number} THIS_HOST`. Ctrl-C stops it.", "dim")
        server.serve_forever()
