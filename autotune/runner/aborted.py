"""The loss of a launch."""

from autotune.core.outcome import Failure


class Aborted(Exception):
    """The launch cannot go on."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.reason
