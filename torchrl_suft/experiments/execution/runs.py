"""Executes the runs of the ``suft`` command."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.errors import DamagedRunError, format_error
from torchrl_suft.experiments.execution import planning, scheduler
from torchrl_suft.experiments.execution.jobs import Job, fail_pending_runs
from torchrl_suft.experiments.execution.validation import warn_about_emulated_bf16
from torchrl_suft.experiments.storage.run import Run


def execute_runs(runs: Sequence[Run], output_directory: Path, options: Options) -> dict[Run, str]:
    """Trains the runs that are not done, and returns an error for each one with unusable files.

    The outcome of every other run is in its directory.
    """
    warn_about_emulated_bf16(runs, options)
    errors = find_damaged_runs(runs)
    if not (pending_runs := [run for run in runs if not run.is_done and run not in errors]):
        return errors
    gpus = int(options.device.startswith("cuda"))
    with scheduler.open_workers(options.ray_address, options.threads, gpus) as workers:
        planning.check_memory(pending_runs, workers.node_memory_bytes)
        with scheduler.lock_output_directory(output_directory):
            errors |= find_damaged_runs(pending_runs)  # again, now that no other process writes
            errors |= _create_directories(
                [run for run in pending_runs if run not in errors], options
            )
            if pending_runs := [run for run in pending_runs if run not in errors]:
                _schedule_runs(pending_runs, workers, options)
    return errors


def find_damaged_runs(runs: Sequence[Run]) -> dict[Run, str]:
    """Raises a ``UsageError`` if a directory holds a run with other settings."""
    errors = {}
    for run in runs:
        try:
            run.check_directory()
        except DamagedRunError as error:
            errors[run] = str(error)
    return errors


def _create_directories(runs: Sequence[Run], options: Options) -> dict[Run, str]:
    errors = {}
    for run in runs:
        try:
            run.create(options.device)
            run.clear_error()
        except OSError as error:
            errors[run] = str(error)
    return errors


def _schedule_runs(runs: Sequence[Run], workers: scheduler.Workers, options: Options) -> None:
    groups, max_concurrency = planning.partition_runs(
        runs, options, workers.cpu_count, workers.memory_bytes
    )
    jobs = [
        Job(
            group,
            partial(train_group, group, options),
            planning.estimate_worker_bytes(group),
            saves_checkpoints=True,
        )
        for group in groups
    ]
    scheduler.execute_jobs(
        jobs,
        workers,
        max_concurrency,
        _get_completed_steps,
        desc=f"{len(runs)} runs" if len(runs) > 1 else "1 run",
        total=sum(run.settings.steps for run in runs),
        unit="step",
        unit_scale=True,
    )


def _get_completed_steps(run: Run) -> int:
    with suppress(DamagedRunError):
        return run.settings.steps if run.is_done else run.get_logged_step()
    return 0


def train_group(runs: Sequence[Run], options: Options, stop: Callable[[], bool]) -> None:
    """Bisects a group that raises an exception, so that only the responsible seeds fail."""
    from torchrl_suft.experiments.training.trainer import train_runs  # imports torch

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # warns without a GPU
    try:
        train_runs(runs, options, stop)
        return
    except Exception as error:
        if len(runs) == 1:
            fail_pending_runs(runs, format_error(error))
    pending_runs = [run for run in runs if run.is_pending] if len(runs) > 1 else []
    for half in (pending_runs[::2], pending_runs[1::2]):
        if half and not stop():
            train_group(half, options, stop)
