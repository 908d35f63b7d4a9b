"""A running job in the terminal."""

from autotune.cli.progress import Progress
from autotune.narration.job import JobNarrator


class JobProgress(JobNarrator, Progress):
    pass
