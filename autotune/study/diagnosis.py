"""What can be said about a command, and about this machine, without a launch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.engine.adapters import slots, too_many_adapters
from autotune.engine.command import ServeCommand, describe_settings
from autotune.engine.copies import suggest_copies
from autotune.engine.devices import visible_devices
from autotune.engine.flags import Catalogue, problem_with
from autotune.engine.installation import Installation, inspect_installation
from autotune.engine.kv_cache import KvCache
from autotune.engine.memory import BLOCKS, COMPILERS, takes_what_is_free
from autotune.engine.model import read_model
from autotune.engine.rules import beyond_this_host, context_length, speculates, why_invalid, why_untunable
from autotune.engine.secrets import Secrets, hub_token
from autotune.engine.shape import ModelShape
from autotune.engine.speculation import config_of, drafting_model, own_revision
from autotune.engine.spelling import spelt_out
from autotune.errors import InputError
from autotune.guard.budget import OLDER_BLOCK, Accountant
from autotune.guard.figures import MemoryBudget
from autotune.guard.machine import Machine, described_machine, this_machine
from autotune.study.baseline import make_safe, read_given
from autotune.study.named import read_own_drafter
from autotune.study.options import Options, reading
from autotune.study.readiness import Inspection, check_machine
from autotune.units import count, format_size
from autotune.workload import read_workload

Rows = list[tuple[str, str]]


@dataclass
class Diagnosis:
    command: ServeCommand | None = None
    secrets: Secrets = field(default_factory=dict, repr=False)
    checks: Rows = field(default_factory=list)
    budget: Rows = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    unknowns: list[str] = field(default_factory=list)
    """What could not be judged, so that finding no fault is no approval."""
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """What keeps the command from starting, or does nothing."""
    unsafe: bool = False
    """Whether it takes more memory than there is, or may do so where that can freeze the host."""
    safer: ServeCommand | None = None

    def add(self, checks: list[Inspection]) -> None:
        self.checks += [(check.subject, check.found) for check in checks]
        self.warnings += [check.problem for check in checks if check.problem]


def diagnose(options: Options, described: str | None, tell: Callable[[str], None]) -> Diagnosis:
    machine = described_machine(described) if described else None
    if (machine or options.workload) and not options.names_engine:
        raise InputError("There is no command to check.", "Give it after `--`: autotune doctor -- vllm serve MODEL")
    models = read_workload(Path(options.workload), reading(options)).models if options.workload else {}
    given = read_given(options if options.names_engine else replace(options, model="MODEL"), None)
    command = given.written if machine else given.command
    found = Diagnosis(command if options.names_engine else None, given.secrets, warnings=list(given.warnings))
    installation = _installation(command, options, found, tell, here=not machine)
    flags = installation.flags if installation else None
    command = spelt_out(command, flags or ())
    if machine is None:
        version = installation.version if installation else ""
        machine = this_machine(version, visible_devices(command), options.unified_memory)
    elif options.unified_memory is not None:
        machine = replace(machine, unified=options.unified_memory)
    floor = machine.floor(None if options.memory_floor is None else str(options.memory_floor))
    kind = "The engine's memory is host RAM" if machine.unified else "The GPUs have memory of their own"
    found.budget = [("Machine", f"{described or machine.hardware}. {kind}.")]
    found.budget += [("Host", f"{format_size(machine.available)} available, with a floor of {format_size(floor)}")]
    token = hub_token(given.command, given.secrets)
    shape = _shape(command, token, found, here=not described) if options.names_engine else None
    if not described:
        found.add(check_machine(machine, command if options.names_engine else None, shape))
    if options.names_engine:
        usable = _without_faults(command, flags, shape, machine, found)
        # Another machine's vLLM is not known to be like this one's.
        named = {name: read_own_drafter(command, token)} if (name := drafting_model(command)) else {}
        accountant = Accountant(machine, floor, shape, takes_what_is_free(flags) and not described, named)
        found.warnings += filter(None, [too_many_adapters(command, models), _unpinned_head(command)])
        found.unknowns += [f"The size of the drafter {name} cannot be read." for name in named if not named[name]]
        safe = _budget(usable, accountant, flags, found)
        if safe and (described or not flags):
            safe = _safe_on_any_version(safe, accountant, found)
        if safe and safe.flags != command.flags:
            kept = (*given.written.env, COMPILERS)
            found.safer = replace(safe, env={name: safe.env[name] for name in kept if name in safe.env})
    return found


def _installation(
    command: ServeCommand, options: Options, found: Diagnosis, tell: Callable[[str], None], *, here: bool
) -> Installation | None:
    try:
        installation = inspect_installation(command, tell, found.secrets)
    except InputError as error:
        if options.vllm:
            raise
        if here:
            found.add([Inspection("Engine", "not usable", str(error))])
        found.remarks.append(f"{'' if here else error.message + ' '}Only flags that are known to be dead are caught.")
        return None
    where = command.container.image if command.container else installation.executable
    found.checks.append(("Engine", f"vLLM {installation.version} ({where})"))
    return installation


def _shape(command: ServeCommand, token: str | None, found: Diagnosis, *, here: bool) -> ModelShape | None:
    cause = f"The size of {command.model} cannot be read."
    try:
        shape = read_model(command, token)
    except InputError as error:
        if here:
            found.warnings.append(str(error))
            return None
        shape, cause = None, error.message
    if not shape:
        found.unknowns.append(f"{cause} Only the memory cap is budgeted; a folder with its config.json gives the rest.")
    elif shape.unknown:
        found.unknowns.append(f"autotune does not know {shape.unknown}, so the cache's size is a guess.")
    if shape and shape.draft_layers and not speculates(command):
        found.remarks.append("The model has an MTP head, which this command does not use. A study tries it.")
    if suggestion := suggest_copies(command, shape, token):
        found.remarks.append(suggestion)
    return shape


def _unpinned_head(command: ServeCommand) -> str | None:
    if not (keys := own_revision(config_of(command), command)) or os.path.isdir(command.model):  # noqa: PTH112
        return None
    pairs = ", ".join(f'"{key}": "{value}"' for key, value in keys.items())
    return f"vLLM loads the MTP head from the model's latest revision. Add {pairs} to --speculative-config."


def _safe_on_any_version(safe: ServeCommand, accountant: Accountant, found: Diagnosis) -> ServeCommand:
    """The budget counts the blocks of an older vLLM, and a newer one's are larger."""
    newer = replace(accountant, takes_what_is_free=True).budget(safe)
    if not safe.get(BLOCKS) or safe.get("block-size") or not newer or not (excess := newer.too_much()):
        return safe
    if not found.unsafe:
        found.warnings.append(f"This command is unsafe on a newer vLLM, whose blocks are larger. {excess}")
    found.unsafe = True
    return safe.with_settings({"block-size": OLDER_BLOCK})


def _without_faults(
    command: ServeCommand, flags: Catalogue | None, shape: ModelShape | None, machine: Machine, found: Diagnosis
) -> ServeCommand:
    problems = {flag.subject: problem for flag in command.flags if (problem := problem_with(flag, flags))}
    command = command.without(*problems)
    faults = [*problems.values(), why_untunable(command, shape), why_invalid(command, shape, machine.gpu_count)]
    found.errors += [str(fault) for fault in faults if fault]
    found.warnings += filter(None, [beyond_this_host(command, machine.gpu_count)])
    return command


def _budget(
    command: ServeCommand, accountant: Accountant, flags: Catalogue | None, found: Diagnosis
) -> ServeCommand | None:
    """Returns the nearest safe command, if there is one."""
    machine = accountant.machine
    if refusal := accountant.refusal(command):
        found.errors.append(f"{refusal} Lower it, or draft fewer tokens.")
    if not (budget := accountant.budget(command)):
        found.unknowns.append("The GPU's memory cannot be read, so nothing is budgeted. Try --machine gpu:24GiB.")
        return command
    found.budget += _rows(budget, command, accountant.shape)
    try:
        safe, _ = make_safe(command, accountant, flags)
    except InputError as error:
        found.errors.append(str(error))
        return None
    if shortage := budget.too_little():
        found.errors.append(f"{shortage} Allow more memory, or lower --max-model-len.")
    elif doubt := budget.tight():
        fewer = describe_settings(accountant.sequences_that_start(command))
        remedy = f"Try {fewer}." if fewer else "Lower --max-num-seqs or --max-model-len."
        found.warnings.append(f"vLLM may not start. {doubt} {remedy}")
    found.warnings += _dangers(command, safe, budget, accountant)
    found.unsafe = bool(budget.too_much() or (machine.unified and budget.unknown))
    if not machine.unified and (gap := budget.uncounted()):
        found.unknowns.append(gap)
    if machine.gpus and int(safe.env[COMPILERS]) < (command.number(COMPILERS) or machine.cores):
        found.remarks.append(
            f"Set MAX_JOBS={safe.env[COMPILERS]}: kernel compilers take 3 to 8 GiB each, and more may not fit."
        )
    return safe


def _dangers(command: ServeCommand, safe: ServeCommand, budget: MemoryBudget, accountant: Accountant) -> list[str]:
    dangers = []
    if excess := budget.too_much():
        risk = " On unified memory that can freeze the host, with no log." if accountant.machine.unified else ""
        dangers.append(f"This command is unsafe. {excess}{risk}")
    elif accountant.machine.unified and (gap := budget.uncounted()):
        remedy = "" if budget.fixed_cache is None else " Unlike a fixed cache, --gpu-memory-utilization caps weights."
        dangers.append(f"This command may be unsafe. {gap}{remedy}")
    elif accountant.share_that_is_free(command):
        dangers.append(
            "Even with a cache of fixed size, vLLM starts only if its share of the memory is free. It is not."
        )
    elif safe.flags != command.flags:
        dangers.append("This command sets no memory cap, and newer vLLM then takes all that is free.")
    if (after := accountant.budget(safe)) and after.too_much():
        dangers.append(
            f"No memory cap is low enough. Use {'less offloading or ' * bool(after.claimed)}a smaller model."
        )
    return dangers


def _rows(budget: MemoryBudget, command: ServeCommand, shape: ModelShape | None) -> Rows:
    needs = budget.needs
    whole = needs or budget.fixed_cache is None
    limit = (
        "by its memory cap" if budget.fixed_cache is None else "with its fixed cache" if needs else "and the weights"
    )
    rows = [
        (
            "Engine",
            f"{format_size(budget.engine)} of {budget.pool}, {limit}",
        )
    ]
    if shape and needs and budget.cache is not None:
        size, context, cache = max(budget.cache, 0), context_length(command, shape), KvCache(shape, command)
        each = f"{cache.token_bytes:,} bytes a token"
        each += f" and {format_size(cache.sequence_bytes)} a sequence" if cache.sequence_bytes else ""
        if context and needs.one_request:
            each += f": {count(size // needs.one_request, 'request')} of the full {context:,} tokens at once"
        rows += [
            ("  weights", format_size(needs.weights) + ("" if needs.surely_weights else ", by an estimate")),
            *(
                [("  LoRA", f"{format_size(needs.adapters)}, for {count(slots(command), 'slot')}")]
                * bool(needs.adapters)
            ),
            ("  overheads", f"{format_size(needs.activations + needs.fixed)}, for activations and the like"),
            ("  KV cache", f"{format_size(size)}, at {each}"),
        ]
    for claim in budget.claims:
        taken = "an unknown amount" if claim.size is None else format_size(claim.size)
        rows.append(("Besides", f"{taken} of host RAM, for {claim.by}"))
    if budget.margin:
        rows.append(("Margin", f"{format_size(budget.margin)}, for start-up and the server's other processes"))
    spare = budget.room - budget.need
    left = "to spare" if whole else "for the weights"
    verdict = f"{format_size(spare)} {left}" if spare >= 0 else f"{format_size(-spare)} too much"
    return [*rows, ("Total", f"{format_size(budget.need)} against room for {format_size(budget.room)}: {verdict}")]
