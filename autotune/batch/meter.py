"""What an engine's counters say of its speed while it does the real job."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.core.outcome import Result
from autotune.core.work import Pace, Work
from autotune.engine.endpoint import Counters
from autotune.replay.metrics import Timing, summarise
from autotune.replay.watch import engine_use
from autotune.replay.window import Stretch

# A prompt is counted only once it is read whole, so the pace is fitted to runs of at least this many steps.
_STEPS_A_RUN, _MOST_RUNS = 16, 2000
# Where the runs cannot tell the costs apart, each gets this weight towards an equal share of the time.
_PRIOR_WEIGHT = 0.02
# So many steps of the first request alone show what a step costs before any token is in it.
_LONE_STEPS = 8
_SHORTEST_S, _FEWEST_ANSWERS = 10, 8
_KEPT_SAMPLES, _RECENT_S = 3600, 60


@dataclass(frozen=True)
class Sample:
    time: float
    counters: Counters
    answers: int
    """Of this launch, so far."""

    @property
    def read(self) -> float:
        return self.counters.prompt_tokens - self.counters.cache_hits

    @property
    def decodes(self) -> float:
        """A step makes one for each running request, however many of its drafts are accepted."""
        return self.counters.output_tokens - sum(self.counters.accepted)


class Meter:
    """For one launch. A trial is the stretch since the last `restart`."""

    def __init__(self, first: Sample, has_metrics: bool) -> None:
        self.has_metrics = has_metrics
        """Otherwise the counters are the client's own, and move only as answers arrive."""
        self._first = self._since = self._run_start = first
        self._samples = deque([first], _KEPT_SAMPLES)
        self._runs: deque[tuple[float, float, float, float]] = deque(maxlen=_MOST_RUNS)
        self._steps = 0.0
        self._lone: list[tuple[float, float, float, float]] = []

    @property
    def last(self) -> Sample:
        return self._samples[-1]

    @property
    def seconds(self) -> float:
        return max(self.last.time - self._since.time, 1e-3)

    def add(self, sample: Sample) -> float:
        """Returns the tokens that each running request has gained."""
        before, start = self.last, self._run_start
        self._samples.append(sample)
        running = max(1, (before.counters.running + sample.counters.running) / 2)
        self._steps += (sample.decodes - before.decodes) / running
        has_read = sample.counters.prompt_tokens > before.counters.prompt_tokens
        if self._steps >= _STEPS_A_RUN and has_read:
            run = sample.time - start.time, self._steps, sample.read - start.read, sample.decodes - start.decodes
            self._runs.append(run)
            self._run_start, self._steps = sample, 0
        return (sample.counters.output_tokens - before.counters.output_tokens) / running

    def has_timed_lone_steps(self) -> bool:
        """To be asked after each sample, while the launch's first request runs alone."""
        start = next((each for each in self._samples if each.decodes > self._first.decodes), self.last)
        if (steps := self.last.decodes - start.decodes) >= _LONE_STEPS:
            self._lone = [(self.last.time - start.time, steps, 0, steps)]
        return bool(self._lone)

    def restart(self, from_launch: bool = False) -> None:
        self._since = self._first if from_launch else self.last

    def recent_tokens_per_s(self) -> float:
        last = self.last
        start = next((each for each in reversed(self._samples) if each.time < last.time - _RECENT_S), self._samples[0])
        return (last.counters.output_tokens - start.counters.output_tokens) / max(last.time - start.time, 1e-3)

    def is_enough(self) -> bool:
        """Once half of the batch has been replaced. Where only whole answers count, that says too little."""
        since, last = self._since, self.last
        wanted = max(_FEWEST_ANSWERS, last.counters.running * (0.5 if self.has_metrics else 3))
        return self.seconds >= _SHORTEST_S and last.answers - since.answers >= wanted

    def pace(self) -> Pace:
        """By least squares, from how the time of each run went with its steps, prompt tokens and decodes."""
        from scipy.optimize import nnls

        start, last = self._run_start, self.last
        rest = last.time - start.time, self._steps, last.read - start.read, last.decodes - start.decodes
        mixed = [*self._runs] or [rest]
        # The lone steps are the only ones with a small batch, so they weigh as much as all other runs.
        runs = np.array(mixed + self._lone * len(mixed)).clip(1e-6)
        seconds, amounts = runs[:, 0], runs[:, 1:]
        equal_shares = seconds.sum() / 3 / amounts.sum(axis=0)
        weight = _PRIOR_WEIGHT * np.sqrt(len(runs))
        shares = np.vstack([amounts * equal_shares / seconds[:, None], weight * np.eye(3)])
        factors = nnls(shares, np.r_[np.ones(len(runs)), np.full(3, weight)])[0].clip(0.01)
        step_s, token_s, decode_s = map(float, factors * equal_shares)
        return Pace(step_s, token_s, max(0, decode_s - token_s * (1 + len(last.counters.accepted))))

    def tokens_per_s(self, work: Work) -> float:
        """As in a long job: a stretch that read fewer prompts than its answers need is charged for the rest."""
        reading_s = self._reading_s(work)
        decoding_s = max(self.seconds - reading_s * self._prompts, self.seconds / 10)
        return 1 / (decoding_s / self._made + reading_s * work.means.prompt / work.means.answer)

    def result(self, work: Work, load: int, lowest_memory: int | None) -> Result:
        since, last, means, seconds, made = self._since, self.last, work.means, self.seconds, self._made
        seen = [each.counters for each in self._samples if each.time > since.time] or [last.counters]
        rate = self.tokens_per_s(work)
        running = min(load, max(1, float(np.mean([each.running for each in seen]))))
        timings = _projected(work, running / rate, (load - running) * means.answer / rate, self._reading_s(work))
        metrics = replace(
            summarise(timings, steady=made / seconds, scheduled=False, peak_in_flight=load, cpu_s=0),
            completed=last.answers - since.answers,
            output_tokens=int(made),
            prompt_tokens=int(self._prompts),
            output_tokens_per_s=rate,
            overall_tokens_per_s=made / seconds,
            duration_s=seconds,
        )
        return Result(
            throughput=rate,
            metrics=metrics,
            timings=timings,
            engine=engine_use(since.counters, seen) if self.has_metrics else None,
            lowest_memory=lowest_memory,
            window=Stretch(seconds, 0, 0.2 / max(metrics.completed, 1) ** 0.5, ("ttft", "tpot", "e2e")),
        )

    @property
    def _prompts(self) -> float:
        return self.last.counters.prompt_tokens - self._since.counters.prompt_tokens

    @property
    def _made(self) -> float:
        return max(1, self.last.counters.output_tokens - self._since.counters.output_tokens)

    def _reading_s(self, work: Work) -> float:
        """For a prompt's token, of which some are in the prefix cache."""
        uncached = (self.last.read - self._since.read) / self._prompts if self._prompts else 1
        return work.pace.token_s * min(1, max(0, uncached))


def _projected(work: Work, token_s: float, queue_s: float, reading_s: float) -> Sequence[Timing]:
    """By Little's law, since answers come whole and show no first token."""
    timings = []
    for slot in work.slots:
        first, answer = queue_s + reading_s * slot.prompt_tokens, slot.output_tokens or 1
        timings.append(Timing(slot.line, 0, 0, first, first + (answer - 1) * token_s, slot.prompt_tokens, answer))
    return tuple(timings)
