"""Options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Detach = Annotated[bool, Option("--detach", help="Run in the background.")]

WORKLOAD = "Workload"
Template = Annotated[
    str | None,
    Option(
        metavar="TEXT",
        help="Wraps each row as a prompt, e.g. 'Summarise: {text}'.",
        rich_help_panel=WORKLOAD,
    ),
]
TemplateFile = Annotated[str | None, Option(metavar="FILE", help="The same, from a file.", rich_help_panel=WORKLOAD)]
System = Annotated[
    str | None, Option(metavar="TEXT", help="The system prompt of every request.", rich_help_panel=WORKLOAD)
]
ExtraBody = Annotated[
    str | None,
    Option(
        metavar="JSON",
        help="Fields for every request, such as `response_format` or `chat_template_kwargs`. Or a file with them.",
        rich_help_panel=WORKLOAD,
    ),
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="The file's encoding, if not UTF-8 or UTF-16.", rich_help_panel=WORKLOAD),
]
TimeUnit = Annotated[
    str | None,
    Option(
        metavar="UNIT",
        help="How to read arrival times: s, ms, us, ns, days, day-first, month-first or none.",
        rich_help_panel=WORKLOAD,
    ),
]
Format = Annotated[
    str | None,
    Option(metavar="NAME", help="The file's format, if its content leaves doubt.", rich_help_panel=WORKLOAD),
]
Field = Annotated[
    list[str] | None,
    Option(
        metavar="ROLE=PATH",
        help="Which field plays a role, e.g. prompt=input.text or time=ts. Repeatable.",
        rich_help_panel=WORKLOAD,
    ),
]
Sessions = Annotated[
    bool | None,
    Option(
        "--sessions/--no-sessions",
        help="Whether each turn of a conversation waits for the one before. Default: as the file has it.",
        rich_help_panel=WORKLOAD,
    ),
]
Requests = Annotated[int | None, Option(metavar="N", min=1, help="Requests in a pass.", rich_help_panel=WORKLOAD)]
OutputTokens = Annotated[
    int | None,
    Option(metavar="N", min=1, help="One output length for all requests.", rich_help_panel=WORKLOAD),
]
MaxTokens = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="The bound on answers of unknown length. Default 8192.",
        rich_help_panel=WORKLOAD,
    ),
]
Temperature = Annotated[
    float | None, Option(metavar="T", help="Overrides each request's temperature.", rich_help_panel=WORKLOAD)
]
Seed = Annotated[int | None, Option(metavar="N", min=0, help="Seeds every random choice. Default 0.")]

LOAD = "Load"
Concurrency = Annotated[
    str | None,
    Option(metavar="LEVELS", help="Requests in flight, or sessions at once, e.g. 1,8,32.", rich_help_panel=LOAD),
]
Speed = Annotated[
    str | None,
    Option(metavar="LEVELS", help="Factors on a timed workload's speed, e.g. 1,2,4.", rich_help_panel=LOAD),
]
Rate = Annotated[
    str | None, Option(metavar="LEVELS", help="Poisson arrivals a second, e.g. 2,5.", rich_help_panel=LOAD)
]

VERDICT = "Verdict"
GOALS = (
    "throughput (the default for a batch job), latency (for timed traffic), capacity (the most traffic within the "
    "limits) or knee."
)
Goal = Annotated[str | None, Option(metavar="NAME", help=GOALS, rich_help_panel=VERDICT)]
QualityCheck = Annotated[
    str | None,
    Option(
        metavar="COMMAND",
        help="Your own check: it gets the server's URL, and prints a score that must hold.",
        rich_help_panel=VERDICT,
    ),
]
Latency = Annotated[
    str | None,
    Option(metavar="AXIS", help="ttft, tpot or e2e, at a percentile. Default e2e.p95.", rich_help_panel=VERDICT),
]
Slo = Annotated[
    list[str] | None,
    Option(metavar="LIMIT", help="A limit, e.g. 'ttft.p95<=2s', or none. Repeatable.", rich_help_panel=VERDICT),
]
TargetRate = Annotated[
    float | None,
    Option(metavar="N", help="The requests a second to serve, for the number of servers.", rich_help_panel=VERDICT),
]
Price = Annotated[
    float | None,
    Option(metavar="AMOUNT", help="Of one server for an hour, for the cost of tokens.", rich_help_panel=VERDICT),
]

GUARD = "Guard"
MemoryFloor = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="Available memory below which the engine is killed. Default 7% of RAM, within 1 to 16 GiB.",
        rich_help_panel=GUARD,
    ),
]
StallTimeout = Annotated[
    str | None,
    Option(metavar="TIME", help="How long the engine may make no progress. Default 120s.", rich_help_panel=GUARD),
]
UnifiedMemory = Annotated[
    bool | None,
    Option(
        "--unified-memory/--no-unified-memory",
        help="Whether the engine's memory is host RAM. Default: detected.",
        rich_help_panel=GUARD,
    ),
]

ENGINE = "Engine"
Command = Annotated[
    list[str] | None,
    Argument(
        metavar="[-- vllm serve ...]",
        help="The command that you run today, bare, in `docker run`, or as `docker compose up`.",
    ),
]
Manifest = Annotated[
    str | None,
    Option(metavar="FILE", help="Kubernetes YAML or Helm values that have the command.", rich_help_panel=ENGINE),
]
Service = Annotated[
    str | None, Option(metavar="NAME", help="Which of the manifest's, if it has several.", rich_help_panel=ENGINE)
]
Volume = Annotated[
    list[str] | None,
    Option(metavar="NAME=PATH", help="The folder that stands for a volume of it. Repeatable.", rich_help_panel=ENGINE),
]
Vllm = Annotated[
    str | None,
    Option(metavar="PATH", help="The engine's executable. Default: vllm on PATH.", rich_help_panel=ENGINE),
]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Launch on a Ray cluster: HOST:PORT or auto.", rich_help_panel=ENGINE)
]
Gpus = Annotated[str | None, Option(metavar="LIST", help="The GPUs to use, e.g. 0,1.", rich_help_panel=ENGINE)]

Db = Annotated[str, Option(metavar="PATH_OR_URL", help="The SQLite file, or a postgresql:// URL.")]
Name = Annotated[str | None, Option(metavar="TEXT", help="The study to read. Default: the latest.")]


SEARCH, STORE = "Search", "Study file and store"
Checkpoint = Annotated[
    list[str] | None,
    Option(
        metavar="MODEL",
        help="Another checkpoint of the model, such as a quantized copy, to compete. Repeatable.",
        rich_help_panel=SEARCH,
    ),
]
Drafter = Annotated[
    list[str] | None,
    Option(metavar="MODEL", help="A separate model to draft tokens with. Repeatable.", rich_help_panel=SEARCH),
]
AllowLossy = Annotated[
    bool,
    Option(
        "--allow-lossy",
        help="Search flags that change answers, and compare those with the baseline's.",
        rich_help_panel=SEARCH,
    ),
]
MaxDrift = Annotated[
    str | None,
    Option(metavar="SHARE", help="How far answers may drift. Default 5%.", rich_help_panel=SEARCH),
]
Hints = Annotated[
    bool | None,
    Option(
        "--hints/--no-hints",
        help="Whether to start from what the store's studies learnt of this model. Default: yes.",
        rich_help_panel=SEARCH,
    ),
]
StartTimeout = Annotated[
    str | None,
    Option(metavar="TIME", help="How long a launch may take to start. Default 2h.", rich_help_panel=GUARD),
]
Retry = Annotated[bool, Option("--retry", help="Try unsafe and failed settings again.", rich_help_panel=GUARD)]
Config = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="A study file. Default: autotune.toml, if no command or model is given.",
        rich_help_panel=STORE,
    ),
]
NewDb = Annotated[
    str | None,
    Option(
        metavar="PATH_OR_URL",
        help="An SQLite file or a postgresql:// URL. Default autotune.db.",
        rich_help_panel=STORE,
    ),
]
NewName = Annotated[
    str | None,
    Option(metavar="TEXT", help="The study's name. Default: from the model and workload.", rich_help_panel=STORE),
]


def as_given(values: dict[str, Any]) -> dict[str, Any]:
    """What was not given is None, so that a study file can say it."""
    switches = ("relaunch", "retry", "allow_lossy")
    return {
        key: None if each in ([], ()) or (each is False and key in switches) else each for key, each in values.items()
    }
