"""The user's requests: reading them from a file, and choosing those that a trial replays."""

from autotune.workload.reader import read_workload
from autotune.workload.request import BLOCK_TOKENS, FileRow, ReadOptions, Request, Skipped
from autotune.workload.workload import Workload

__all__ = ["BLOCK_TOKENS", "FileRow", "ReadOptions", "Request", "Skipped", "Workload", "read_workload"]
