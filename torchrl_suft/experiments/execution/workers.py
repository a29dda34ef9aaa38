"""Local worker processes: one for each job, so that a crash affects no other job."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from torchrl_suft.experiments.execution import capacity
from torchrl_suft.experiments.execution.jobs import Job, fail_pending_runs

POLL_SECONDS = 0.05
# By default glibc returns each update's tensors to the kernel, and the next update page-faults.
MALLOC_VARIABLES = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}


class WorkerProcess:
    """Unlike a ``multiprocessing`` child, it does not import the caller's ``__main__`` again."""

    def __init__(self, job: Job, threads: int, python_path: Sequence[str], cwd: str | None) -> None:
        self.job = job
        variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        variables["PYTHONPATH"] = os.pathsep.join(map(str, python_path))
        # A user's function may start processes, which must end with it. The command's workers
        # stay in the terminal's process group, so that Ctrl-Z suspends them.
        self._owns_process_group = os.name == "posix" and not job.saves_checkpoints
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker_main"],
            stdin=subprocess.PIPE,
            cwd=cwd,
            env=os.environ | MALLOC_VARIABLES | variables,
            start_new_session=self._owns_process_group,
        )
        assert self._process.stdin
        self._pipe = self._process.stdin
        with suppress(BrokenPipeError):  # poll() reports the exit code
            pickle.dump(job, self._pipe)
            self._pipe.flush()

    def poll(self) -> bool:
        """Returns whether the process has exited."""
        return self._process.poll() is not None

    def format_exit_code(self) -> str:
        return f"The worker died with exit code {self._process.returncode}."

    def terminate(self) -> None:
        if self._owns_process_group:
            with suppress(ProcessLookupError, PermissionError):  # the group is empty
                os.killpg(self._process.pid, signal.SIGTERM)
        else:
            self._process.terminate()

    def wait(self) -> None:
        self._process.wait()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._pipe.close()


def stop_processes(processes: Sequence[WorkerProcess]) -> None:
    """Waits for the processes to save a checkpoint; a second Ctrl-C kills them."""
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            if process.job.saves_checkpoints:
                process.wait()
    finally:
        for process in processes:
            process.close()


class LocalWorkers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.cpu_count = capacity.get_cpu_count()
        self.memory_bytes = self.node_memory_bytes = capacity.get_available_memory()

    def start_job(self, job: Job) -> WorkerProcess:
        return WorkerProcess(job, self.threads, sys.path, None)

    def poll_job(self, process: WorkerProcess, job: Job) -> bool:
        """Returns whether the job has ended."""
        if has_exited := process.poll():
            fail_pending_runs(job.runs, process.format_exit_code())
            stop_processes([process])
        return has_exited

    def stop_jobs(self, processes: Sequence[WorkerProcess]) -> None:
        stop_processes(processes)

    def close(self) -> None:
        """Local workers hold no connection."""
