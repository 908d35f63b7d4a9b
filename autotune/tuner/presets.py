"""Adds the presets to a study's space: as foreseen before the first launch, and for good after it."""

from dataclasses import replace
from statistics import fmean

from autotune.core.spec import Spec
from autotune.core.work import Work
from autotune.engine.installation import is_cpu_build
from autotune.engine.presets import Situation, offered, replica_gpus
from autotune.engine.rules import TENSOR
from autotune.engine.space import Space, default_space
from autotune.planner.site import Site
from autotune.workload import Workload


def foreseen(spec: Spec, site: Site, workload: Workload) -> tuple[Space, list[str]]:
    if not spec.presets:
        return {}, []
    space = spec.space or default_space((4, 256), site.prompt_tokens, None)
    return offered(spec.presets, situation_of(spec, site, workload, space, int(workload.sizes.max())))


def widened(site: Site, workload: Workload, spec: Spec, work: Work) -> Work:
    if not spec.presets:
        return work
    requests = workload.fetch({slot.index for slot in work.slots})
    in_flight = work.loads[-1] if spec.load_kind == "concurrency" else len(work.slots)
    filled = in_flight * fmean(slot.prompt_tokens + (slot.output_tokens or 0) for slot in work.slots)
    situation = replace(
        situation_of(spec, site, workload, work.space, max(slot.prompt_tokens for slot in work.slots)),
        sampling_keys=frozenset(key for request in requests for key, value in request.params.items() if value),
        kv_pressure=filled / work.kv_tokens if work.kv_tokens else None,
    )
    added, left_out = offered(spec.presets, situation)
    split = replica_gpus(spec.baseline) if TENSOR in added else 0
    return replace(work, space=work.space | added, left_out=tuple(left_out), split_gpus=split)


def situation_of(spec: Spec, site: Site, workload: Workload, space: Space, longest_prompt: int) -> Situation:
    accountant = site.accountant
    return Situation(
        baseline=spec.baseline,
        flags=site.flags,
        shape=accountant.shape,
        unified=accountant.machine.unified,
        spare_bytes=accountant.machine.room(spec.floor),
        fits=lambda command: not budget.too_much() if (budget := accountant.budget(command)) else None,
        can_start=lambda command: not accountant.cannot_start(command),
        fills_the_gpu=accountant.fills_the_gpu(spec.baseline),
        on_cpu=is_cpu_build(spec.engine_version),
        space=space,
        longest_prompt=longest_prompt,
        prefix_sharing=workload.prefix_sharing(),
        real_text=not spec.workload.synthetic and not spec.output_tokens,
        allow_lossy=spec.allow_lossy,
    )
