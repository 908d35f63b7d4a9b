"""Adds the presets and the parameters to a study: as foreseen before the first launch, and for good after it."""

from dataclasses import replace

from autotune.core.spec import Spec
from autotune.core.work import Work
from autotune.engine.adapters import adapters_used
from autotune.engine.command import CHECKPOINT
from autotune.engine.installation import is_cpu_build
from autotune.engine.kv_cache import KvCache
from autotune.engine.logs import Facts
from autotune.engine.offers import replica_gpus
from autotune.engine.parameters import offered, parameters
from autotune.engine.rules import TENSOR, gpus_used
from autotune.engine.situation import Situation
from autotune.engine.space import Space, default_space
from autotune.planner.site import Site
from autotune.workload import Workload


def foreseen(spec: Spec, site: Site, workload: Workload) -> tuple[Space, list[str]]:
    if not spec.presets:
        return {}, []
    space = spec.space or default_space((4, 256), site.prompt_tokens, None)
    return offered(spec.presets, situation_of(spec, site, workload, space, int(workload.sizes.max())))


def widened(site: Site, workload: Workload, spec: Spec, work: Work, facts: Facts) -> Work:
    requests, shape = workload.fetch({slot.index for slot in work.slots}), site.accountant.shape
    in_flight = spec.traffic.in_flight(work.loads[-1], len(work.slots))
    filled = in_flight * (work.means.prompt + work.means.answer)
    situation = replace(
        situation_of(spec, site, workload, work.space, max(slot.prompt_tokens for slot in work.slots)),
        sampling_keys=frozenset(key for request in requests for key, value in request.params.items() if value),
        kv_pressure=filled / work.kv_tokens if work.kv_tokens else None,
        backends=facts.backends,
        even_batch=spec.traffic.has_arrivals * work.pace.step_s / (work.pace.token_s + work.pace.sequence_s),
    )
    added, left_out = offered(spec.presets, situation)
    pulled, spared = parameters(replace(situation, space=work.space | added), spec.chooses_parameters)
    pulled |= {CHECKPOINT: spec.checkpoints} if spec.checkpoints else {}
    if spec.recheck:
        # A check searches nothing, so all of it runs on the requests that the study kept for its rounds. Only these
        # changes can need the baseline's answers, or answers that end by themselves.
        changes = spec.recheck.ours.command.changes_from(spec.baseline)
        added, pulled = {}, {name: (value,) for name, value in changes.items()}
    work = replace(
        work,
        space=work.space | added,
        parameters=pulled,
        left_out=(*left_out, *spared),
        split_gpus=replica_gpus(spec.baseline) if TENSOR in added | pulled else 0,
        token_weight=KvCache(shape, spec.baseline).token_bytes * gpus_used(spec.baseline) / shape.stored_bytes
        if shape
        else 0,
    )
    return replace(work, slots=work.held_out or work.slots) if spec.recheck else work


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
        drafters=spec.drafters,
        adapters=adapters_used(spec.baseline, spec.workload.models),
    )
