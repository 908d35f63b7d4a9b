"""The flags that one study may change, and the effects that a command's changes have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.command import CHECKPOINT, ServeCommand, Value, same
from autotune.engine.live import LIVE_FLAGS, SEQS
from autotune.engine.rules import DATA, can_corrupt
from autotune.engine.space import doublings, is_ordered
from autotune.engine.speculation import SPECULATION, drafter_of
from autotune.estimates.priors import prior

# A longer list of numbers is a range, whose values tell of their neighbours.
_SHORT_LIST = 5
# What the user lists has their reasons, which no rule of thumb knows.
_LISTED_GAIN = 0.4
# A depth that follows the load, where the batch grows past its first step.
_TAPERED_GAIN = 0.1
_TAPERED = "tapered"


@dataclass(frozen=True)
class Dimension:
    name: str
    values: tuple[Value, ...]
    is_listed: bool
    """Whether the user asked for these values, by --tune or --preset."""

    @property
    def needs_launch(self) -> bool:
        return self.name not in LIVE_FLAGS

    @property
    def is_range(self) -> bool:
        return self.is_listed and len(self.values) > _SHORT_LIST and is_ordered(self.values)

    def place(self, value: Value) -> int:
        return next((at for at, each in enumerate(self.values) if same(each, value)), 0)


class Effect(NamedTuple):
    """What one change does to the speed, beyond what the engine model knows of it. A drafter has one at all depths."""

    name: str
    value: Value


def dimensions(study: Study) -> Mapping[str, Dimension]:
    assert study.work
    space, tuned = dict(study.work.space), study.spec.space
    if SEQS in space and SEQS not in tuned and (own := study.spec.baseline.number(SEQS)):
        # If the values that suit the load all crash, the best lies between them and the baseline's.
        lowest = int(space[SEQS][0])
        space[SEQS] = (*(each for each in doublings(own, lowest) if own < each < lowest), *space[SEQS])
    if SEQS in space and SEQS not in tuned and any(each.state == "failed" for each in study.failures):
        # Below a crash, a doubling is too coarse a step.
        space[SEQS] = tuple(
            sorted({*map(int, space[SEQS]), *(3 * int(each) // 4 for each in space[SEQS] if int(each) > 4)})
        )
    table = [Dimension(name, values, name in tuned or name not in LIVE_FLAGS) for name, values in space.items()]
    table += [Dimension(name, values, False) for name, values in study.work.parameters.items()]
    return {each.name: each for each in table}


def effects_of(study: Study, command: ServeCommand) -> frozenset[Effect]:
    changes = {name: value for name, value in study.changes(command).items() if name not in LIVE_FLAGS}
    if study.work and study.work.split_gpus:
        # It follows from the tensor parallelism.
        changes.pop(DATA, None)
    if SPECULATION in changes and (drafter := drafter_of(command)):
        changes |= {SPECULATION: drafter.name} | ({_TAPERED: drafter.tapers_from} if drafter.tapers_from else {})
    return frozenset(Effect(*each) for each in changes.items())


def prior_gain(study: Study, table: Mapping[str, Dimension], best: Measurement | None, effect: Effect) -> float:
    """The most that it is likely to gain, as a share."""
    if effect.name == _TAPERED:
        return _TAPERED_GAIN * bool(best and best.result.metrics.peak_in_flight > int(effect.value))
    parameter = table.get(effect.name)
    if not parameter or parameter.is_listed:
        return _LISTED_GAIN
    # An engine lists its kernels in the order in which it prefers them.
    rank = parameter.place(effect.value) if can_corrupt(effect.name) and effect.name != SPECULATION else 0
    return prior(study, best, effect.name).gain / (1 << rank)


def is_named(study: Study, effect: Effect) -> bool:
    """Whether it is a checkpoint or a drafter that the user gave."""
    return effect.name == CHECKPOINT or (effect.name == SPECULATION and effect.value in study.spec.drafters)
