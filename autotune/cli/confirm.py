"""`autotune confirm`"""

from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.running import run_to_verdict


def confirm(
    db: o.Db = "autotune.db",
    name: o.Name = None,
    rounds: Annotated[
        int | None,
        Option(metavar="N", min=1, max=100, help="Rounds against the baseline. Default: as in the study, or 2 to 8."),
    ] = None,
    detach: o.Detach = False,
    goal: o.Goal = None,
    latency: o.Latency = None,
    slo: o.Slo = None,
    target_rate: o.TargetRate = None,
    price: o.Price = None,
    workload: Annotated[
        str | None, Option(metavar="FILE", help="The study's workload, if it has moved.", rich_help_panel=o.WORKLOAD)
    ] = None,
    template: o.Template = None,
    template_file: o.TemplateFile = None,
    system: o.System = None,
    extra_body: o.ExtraBody = None,
    vllm: Annotated[
        str | None, Option(metavar="PATH", help="The study's engine, if it has moved.", rich_help_panel=o.ENGINE)
    ] = None,
    ray: o.Ray = None,
    memory_floor: o.MemoryFloor = None,
) -> None:
    """Confirm a study's verdict on fresh launches, also under other limits."""
    given = {key: value for key, value in locals().items() if key not in ("rounds", "detach")}
    run_to_verdict(given | {"confirm": rounds, "slo": slo or None}, detach, is_stored=True)
