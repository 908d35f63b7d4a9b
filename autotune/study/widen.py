"""Adds the presets to a study's space: as foreseen before the first launch, and for good after it."""

from dataclasses import replace
from statistics import fmean

from autotune.engine.installation import is_cpu_build
from autotune.engine.rules import TENSOR
from autotune.study.bench import Shop
from autotune.study.intake import Intake
from autotune.study.presets import Situation, offered, replica_gpus
from autotune.study.space import Space, default_space
from autotune.study.spec import Setup


def foreseen(intake: Intake, shop: Shop) -> tuple[Space, list[str]]:
    if not shop.record.spec.presets:
        return {}, []
    sizes = intake.workload.sizes
    space = shop.record.spec.space or default_space((4, 256), float(sizes.mean()), None)
    return offered(shop.record.spec.presets, _situation(intake, shop, space, int(sizes.max())))


def widened(setup: Setup, intake: Intake, shop: Shop) -> Setup:
    spec = shop.record.spec
    if not spec.presets:
        return setup
    requests = intake.workload.fetch({slot.index for slot in setup.slots})
    in_flight = setup.loads[-1] if spec.load_kind == "concurrency" else len(setup.slots)
    filled = in_flight * fmean(slot.prompt_tokens + (slot.output_tokens or 0) for slot in setup.slots)
    situation = replace(
        _situation(intake, shop, setup.space, max(slot.prompt_tokens for slot in setup.slots)),
        sampling_keys=frozenset(key for request in requests for key, value in request.params.items() if value),
        kv_pressure=filled / setup.kv_tokens if setup.kv_tokens else None,
    )
    added, left_out = offered(spec.presets, situation)
    split = replica_gpus(spec.baseline) if TENSOR in added else 0
    return replace(setup, space=setup.space | added, left_out=tuple(left_out), split_gpus=split)


def _situation(intake: Intake, shop: Shop, space: Space, longest_prompt: int) -> Situation:
    spec = shop.record.spec
    return Situation(
        baseline=spec.baseline,
        flags=intake.found.installation.flags,
        accountant=shop.accountant,
        on_cpu=is_cpu_build(spec.engine_version),
        space=space,
        longest_prompt=longest_prompt,
        prefix_sharing=intake.workload.prefix_sharing(),
        real_text=not spec.workload.synthetic and not spec.output_tokens,
        allow_lossy=spec.allow_lossy,
    )
