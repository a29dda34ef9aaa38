"""Workers on a Ray cluster. Each task supervises one worker process on its node."""

import logging
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from torchrl_suft.experiments.errors import UsageError, require
from torchrl_suft.experiments.execution.jobs import Job, fail_pending_runs
from torchrl_suft.experiments.execution.workers import POLL_SECONDS, WorkerProcess, stop_processes

MAX_RETRIES = 3
NODE_CHECK_SECONDS = 5
NODE_TIMEOUT_SECONDS = 120  # time for an autoscaler to replace a node


def _supervise_job(job: Job, threads: int, driver_path: list[str], driver_cwd: str) -> None:
    if not (directory := job.runs[0].directory).exists():
        raise UsageError(f"A Ray node cannot see {directory}. Use a shared file system.")
    cwd = driver_cwd if os.path.isdir(driver_cwd) else None
    process = WorkerProcess(job, threads, list(dict.fromkeys(sys.path + driver_path)), cwd)
    try:
        while not process.poll():
            time.sleep(POLL_SECONDS)
    finally:  # ray.cancel raises KeyboardInterrupt in the task
        stop_processes([process])
    if any(run.is_pending for run in job.runs):
        raise ChildProcessError(process.format_exit_code())


class RayWorkers:
    """Ray retries a task whose worker dies, and the runs resume from their checkpoints."""

    def __init__(self, address: str, threads: int, gpus: float) -> None:
        require("ray", "ray")
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        self.ray, self.threads, self.gpus = ray, threads, gpus
        self._owns_connection = not ray.is_initialized()
        try:
            ray.init(address, ignore_reinit_error=True, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"Cannot reach Ray at {address}: {error}") from error
        if not (nodes := self._list_feasible_nodes()):
            self.close()
            raise UsageError(f"No Ray node has {threads} CPUs and {gpus} GPUs. Request fewer.")
        self.cpu_count = int(sum(node["CPU"] for node in nodes))
        if gpus:  # counts only the CPUs of the workers that can get a GPU
            worker_count = int(sum(node["GPU"] for node in nodes) / gpus)
            self.cpu_count = min(self.cpu_count, worker_count * threads)
        self.memory_bytes = int(sum(node.get("memory", 0) for node in nodes))
        self.node_memory_bytes = int(max(node.get("memory", 0) for node in nodes))
        self._last_check_time = self._last_feasible_time = time.monotonic()

    def start_job(self, job: Job) -> Any:
        task = self.ray.remote(_supervise_job).options(
            name="suft",
            num_cpus=self.threads,
            num_gpus=self.gpus,
            memory=min(self.node_memory_bytes, job.memory_bytes),
            max_retries=MAX_RETRIES,
            retry_exceptions=[ChildProcessError],
        )
        return task.remote(job, self.threads, sys.path, os.getcwd())

    def poll_job(self, task: Any, job: Job) -> bool:
        """Returns whether the job has ended."""
        ready_tasks, _ = self.ray.wait([task], timeout=0)
        if not ready_tasks:
            self._check_nodes()
            return False
        try:
            self.ray.get(task)
        except self.ray.exceptions.RayError as error:
            fail_pending_runs(job.runs, str(getattr(error, "cause", error)))
        return True

    def stop_jobs(self, tasks: Sequence[Any]) -> None:
        """Waits for the workers to save a checkpoint; a second Ctrl-C kills them."""
        try:
            for task in tasks:
                self.ray.cancel(task)
            while tasks and self._list_feasible_nodes():
                _, tasks = self.ray.wait(list(tasks), timeout=1)
        finally:
            for task in tasks:
                self.ray.cancel(task, force=True)

    def close(self) -> None:
        if self._owns_connection:
            self.ray.shutdown()

    def _list_feasible_nodes(self) -> list[dict[str, float]]:
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        return [
            node
            for node in nodes
            if node.get("CPU", 0) >= self.threads and node.get("GPU", 0) >= self.gpus
        ]

    def _check_nodes(self) -> None:
        """Ray keeps a task pending forever if no node can run it."""
        if (now := time.monotonic()) < self._last_check_time + NODE_CHECK_SECONDS:
            return
        self._last_check_time = now
        if self._list_feasible_nodes():
            self._last_feasible_time = now
        elif now > self._last_feasible_time + NODE_TIMEOUT_SECONDS:
            raise UsageError("The Ray cluster has lost its nodes. Restart it, and run this again.")
