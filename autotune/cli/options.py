"""Options that several commands share."""

from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print JSON.")]

WORKLOAD = "Workload"
Template = Annotated[
    str | None,
    Option(
        metavar="TEXT",
        help="Wraps each row as a prompt, e.g. 'Summarise: {text}'.",
        rich_help_panel=WORKLOAD,
    ),
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="The file's encoding, if not UTF-8 or UTF-16.", rich_help_panel=WORKLOAD),
]
TimeUnit = Annotated[
    str | None,
    Option(metavar="UNIT", help="The unit of numeric arrival times: s, ms, us, ns.", rich_help_panel=WORKLOAD),
]
Format = Annotated[
    str | None,
    Option(metavar="NAME", help="The file's format, if its content leaves doubt.", rich_help_panel=WORKLOAD),
]
