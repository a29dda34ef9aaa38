"""Executes jobs on workers, with a limit on concurrency."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.execution.jobs import Job
from torchrl_suft.experiments.execution.ray_workers import RayWorkers
from torchrl_suft.experiments.execution.workers import POLL_SECONDS, LocalWorkers

PROGRESS_SECONDS = 1.0

type Workers = LocalWorkers | RayWorkers


def open_workers(
    ray_address: str | None, threads: int, ray_gpus: float
) -> AbstractContextManager[Workers]:
    workers = RayWorkers(ray_address, threads, ray_gpus) if ray_address else LocalWorkers(threads)
    return closing(workers)


def lock_output_directory(directory: Path) -> AbstractContextManager:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(
            f"Another suft process is writing to {directory}. Wait, or use another directory."
        ) from None


def execute_jobs(
    jobs: Sequence[Job],
    workers: Workers,
    max_concurrency: int,
    get_progress: Callable[[Any], int],
    **bar_options: Any,
) -> None:
    """``get_progress(run)`` reads a run's directory, so it works wherever the worker is."""
    queue = deque(jobs)
    active_jobs: dict[Any, Job] = {}
    progress = {run: get_progress(run) for job in jobs for run in job.runs}
    bar = tqdm(initial=sum(progress.values()), smoothing=0.05, **bar_options)
    next_progress_time = 0.0
    try:
        while queue or active_jobs:
            while queue and len(active_jobs) < max_concurrency:
                job = queue.popleft()
                active_jobs[workers.start_job(job)] = job
            time.sleep(POLL_SECONDS)
            is_progress_due = time.monotonic() >= next_progress_time
            for handle, job in list(active_jobs.items()):
                if has_ended := workers.poll_job(handle, job):
                    del active_jobs[handle]
                if has_ended or is_progress_due:
                    progress.update({run: get_progress(run) for run in job.runs})
            if is_progress_due:
                next_progress_time = time.monotonic() + PROGRESS_SECONDS
            if increment := sum(progress.values()) - bar.n:
                bar.update(increment)
    finally:
        bar.close()
        workers.stop_jobs(list(active_jobs))
