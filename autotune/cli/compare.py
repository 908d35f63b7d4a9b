"""`autotune compare`"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from autotune.cli import options as o
from autotune.cli.console import err, out, print_json, printable, say
from autotune.errors import InputError

if TYPE_CHECKING:
    from autotune.report.comparison import Comparison


def compare(
    first: Annotated[str, Argument(metavar="A", help="A study's name. `autotune list` shows them.")],
    second: Annotated[str, Argument(metavar="B", help="Another.")],
    db: Annotated[
        list[str] | None,
        Option(metavar="PATH_OR_URL", help="The store. Give it twice for A's and B's. Default autotune.db."),
    ] = None,
    out: Annotated[str | None, Option(metavar="FILE", help="Also write a page with both fronts.")] = None,
    json: o.Json = False,
) -> None:
    """Set two studies side by side, and say what is not comparable."""
    from autotune.cli.stored import read_study
    from autotune.report.comparison import Comparison

    stores = db or ["autotune.db"]
    if len(stores) > 2:
        raise InputError(f"--db is given {len(stores)} times.", "Give it once for both studies, or once for each.")
    (ours, our_store), (theirs, their_store) = read_study(stores[0], first), read_study(stores[-1], second)
    if (str(our_store.database), first) == (str(their_store.database), second):
        raise InputError(f"A and B are both {first}.", "Name two studies. `autotune list` shows them.")
    comparison = Comparison(ours, theirs)
    if out is not None:
        from autotune.report.html.comparison import comparison_page
        from autotune.report.output import write_beside

        sources = [(ours, our_store), (theirs, their_store)]
        path = write_beside(sources, out, lambda: comparison_page(comparison).encode(errors="backslashreplace"))
    if json:
        print_json(comparison.summary())
    else:
        _print(comparison)
    if out is not None:
        say(f"Wrote {path}", to=err)


def _print(comparison: "Comparison") -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("", style="cyan", no_wrap=True)
    for name in comparison.names:
        table.add_column(Text(printable(name)), overflow="fold")
    for label, ours, theirs in comparison.rows():
        table.add_row(
            label, Text(printable(ours)), Text("the same", "dim") if ours == theirs else Text(printable(theirs))
        )
    out.print(table)
    say(f"\n{comparison.headline}", "bold")
    for obstacle in comparison.obstacles:
        say(obstacle)
    for caution in comparison.cautions:
        say(f"Note: {caution}", "yellow")
