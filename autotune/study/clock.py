"""What things will cost in time, from the study's own measurements where it has them."""

from dataclasses import dataclass
from statistics import median

from autotune.engine.live import SEQS
from autotune.engine.model import ModelShape
from autotune.study.record import Record

# Before any launch is timed: 30 s for a small model, and about ten minutes for 50 GiB of weights.
_BARE_LAUNCH_S = 30
_LOADED_BYTES_PER_S = 100e6
# The confirmation may take this share of a budget. More would leave too little to find anything to confirm.
_CONFIRMATION_SHARE = 0.6


@dataclass(frozen=True)
class Clock:
    record: Record
    shape: ModelShape | None = None

    def launch_s(self) -> float:
        """To start, warm up and stop."""
        starts = [launch.start_s for launch in self.record.launches if launch.start_s]
        if not starts:
            return _BARE_LAUNCH_S + (self.shape.stored_bytes / _LOADED_BYTES_PER_S if self.shape else 0)
        setup = self.record.setup
        warm_up = setup.pace.token_s * setup.longest[0].prompt_tokens + 16 * setup.pace.step_s if setup else 0
        return 1.1 * median(starts) + warm_up + 0.5

    def pass_s(self, load: float, seqs: float | None = None) -> float:
        setup = self.record.setup
        if setup is None:
            # Passes are sized to last about as long as a launch.
            return self.launch_s()

        def guess(load: float, seqs: float | None) -> float:
            return setup.pace.pass_s(setup.slots, self.record.load_of(load), seqs)

        errors = [
            trial.outcome.metrics.duration_s / guess(trial.load, trial.command.number(SEQS))
            for trial in self.record.trials
            if trial.outcome.state == "complete" and trial.outcome.metrics
        ]
        return guess(load, seqs) * median(errors or [1]) + 0.2

    def burst_s(self) -> float:
        """Long enough for the batch and the KV cache to fill, which is when memory peaks."""
        return min(max(2 * self.pass_s(self._top_load()), 15), 300)

    def round_s(self) -> float:
        """Two launches, and a pass for each; the baseline often needs a second."""
        top = self._top_load()
        baseline = self.pass_s(top, self.record.spec.baseline.number(SEQS))
        return 2 * self.launch_s() + self.pass_s(top) + 1.5 * baseline

    def confirmation_s(self) -> float:
        rounds = self.record.spec.rounds
        return rounds * self.round_s() + self.launch_s() + self.burst_s() if rounds else 0

    def confirmation_fits(self) -> bool:
        budget_s = self.record.spec.budget_s
        return budget_s is None or self.confirmation_s() <= _CONFIRMATION_SHARE * budget_s

    def _top_load(self) -> float:
        record = self.record
        return record.field.fixed_load or max(record.setup.loads if record.setup else record.spec.loads, default=1)
