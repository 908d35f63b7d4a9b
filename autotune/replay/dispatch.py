"""When each call of a pass is sent: by the clock or as places come free, and in a session after the turns before."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from autotune.replay.calls import Call
from autotune.replay.history import Answered, with_answers
from autotune.replay.load import Load, schedule

# Overdue calls start this many at a time, so that the first of a burst need not wait until all are built.
_BATCH = 16
_LOOK_S = 0.01

Visit = Sequence[int]
"""The positions of one session's calls, or of a lone one."""


def visits_of(calls: Sequence[Call]) -> list[Visit]:
    def visit(position: int) -> int:
        return -1 - position if (number := calls[position].slot.visit) is None else number

    return [list(positions) for _, positions in groupby(range(len(calls)), visit)]


@dataclass(frozen=True)
class Dispatcher:
    calls: Sequence[Call]
    load: Load
    now: Callable[[], float]
    send: Callable[[int, Call, float], Awaitable[str]]
    """Takes a position, its call and when that was due. Returns the answer, if the call has an echo."""
    has_begun: Callable[[int], bool]

    async def run(self, wave: int) -> None:
        """Under arrivals, the first `wave` calls go at once, and the rest once their answers have all begun."""
        visits = visits_of(self.calls)
        dues = schedule([self.calls[visit[0]].slot.arrival for visit in visits[wave:]], self.load)
        async with asyncio.TaskGroup() as tasks:
            if dues is None:
                waiting = iter(visits)
                for _ in range(min(int(self.load.level), len(visits))):
                    tasks.create_task(self._keep_busy(waiting))
                    await asyncio.sleep(0)
                return
            for position, task in enumerate([tasks.create_task(self._visit(each, 0)) for each in visits[:wave]]):
                while not (task.done() or self.has_begun(position)):
                    await asyncio.sleep(_LOOK_S)
            begins = self.now() if wave else 0
            for number, (visit, due) in enumerate(zip(visits[wave:], dues, strict=True), wave):
                # A turn of the loop serves every stream, so one turn for each overdue call would never catch up.
                if (wait := begins + due - self.now()) > 0 or number % _BATCH == 0:
                    await asyncio.sleep(wait)
                tasks.create_task(self._visit(visit, begins + due))

    async def _keep_busy(self, waiting: Iterator[Visit]) -> None:
        for visit in waiting:
            if not await self._visit(visit, self.now()):
                return

    async def _visit(self, visit: Visit, begins: float) -> bool:
        """Returns whether it was over before the pass closed."""
        if self.calls[visit[0]].slot.visit is None:
            await self.send(visit[0], self.calls[visit[0]], begins)
            return True
        turns: dict[int, asyncio.Task[bool]] = {}
        answered: list[Answered] = []
        async with asyncio.TaskGroup() as tasks:
            for position in visit:
                slot = self.calls[position].slot
                awaited = [turns[each] for each in slot.after if each in turns]
                turns[slot.index] = tasks.create_task(self._turn(position, awaited, begins, answered))
        return all(turn.result() for turn in turns.values())

    async def _turn(
        self, position: int, awaited: Sequence[asyncio.Task[bool]], begins: float, answered: list[Answered]
    ) -> bool:
        """Returns whether it was sent."""
        if not all([await each for each in awaited]):
            return False
        call = self.calls[position]
        due = (self.now() if awaited else begins) + call.slot.think_s
        if self.load.seconds is not None and due > self.load.seconds:
            return False
        body = with_answers(call.body, answered)
        await asyncio.sleep(due - self.now())
        if (answer := await self.send(position, replace(call, body=body), due)) and call.echo:
            answered.append(Answered(call.echo, body, answer))
        return True
