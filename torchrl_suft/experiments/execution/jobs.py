"""The unit of work that one worker process executes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from torchrl_suft.experiments.storage.run_directory import RunDirectory

PROCESS_BYTES = 500_000_000  # a worker that has imported torch


@dataclass(frozen=True)
class Job:
    runs: Sequence[RunDirectory]
    train: Callable[[Callable[[], bool]], None]
    """A picklable function of ``stop``, which writes each run's outcome to its directory."""
    memory_bytes: int
    saves_checkpoints: bool
    """If true, ``train`` returns soon after ``stop()`` is true. Otherwise a signal ends it."""


def fail_pending_runs(runs: Sequence[RunDirectory], error: str) -> None:
    for run in runs:
        if run.is_pending:
            with suppress(OSError):  # the disk may be full; the run then counts as unfinished
                run.fail(error)
