"""A diagnosis in the terminal."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from autotune.cli.console import printable
from autotune.monitor.diagnosis import Diagnosis
from autotune.monitor.traffic import Traffic, changes, described


def view(found: Diagnosis, traffic: Traffic, before: Traffic | None, footer: str = "") -> Group:
    parts: list[RenderableType] = [_figures(traffic, before), Text(), explanation(found, traffic.replicas > 1)]
    return Group(*parts, *[Text(f"\n{printable(footer)}", "dim")] * bool(footer))


def explanation(found: Diagnosis, names_replicas: bool = False) -> Text:
    lines = []
    for at, each in enumerate(found.findings):
        where = f" ({', '.join(each.replicas)})" * names_replicas
        lines.append((f"{'Also' if at else 'What limits it'}: {each.cause}{where}.", "bold"))
        lines += [(each.evidence, ""), (f"Try: {each.advice}", "cyan")]
    if found.limiter == "nothing":
        lines.append(("Nothing limits it: no queue, preemptions or stalls to speak of.", "bold green"))
    elif not found.findings:
        lines.append(("autotune cannot tell what limits it.", "bold yellow"))
    lines += [(doubt, "yellow") for doubt in found.doubts]
    return Text("\n").join(Text(printable(text), style) for text, style in lines)


def _figures(traffic: Traffic, before: Traffic | None) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, show_header=bool(before))
    for heading in ("Earlier", "Now", "") if before else ("",):
        table.add_column(heading, justify="right")
    earlier, changed = (described(before), changes(traffic, before)) if before else ({}, [])
    for name, (title, text) in described(traffic).items():
        cells = [earlier[name][1], text, "changed" * (name in changed)] if before else [text]
        if any(cells):
            table.add_row(title, *(Text(printable(each)) for each in cells), style="bold" * (name in changed))
    return table
