"""Compares SUFT with its baseline on a user's own training function."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

import cloudpickle

from torchrl_suft.experiments.errors import UsageError, check_integer, check_unique
from torchrl_suft.experiments.execution import function_results, scheduler
from torchrl_suft.experiments.execution.function_identity import describe_function
from torchrl_suft.experiments.execution.function_results import ComparisonResult
from torchrl_suft.experiments.execution.function_training import train_function
from torchrl_suft.experiments.execution.jobs import PROCESS_BYTES, Job
from torchrl_suft.experiments.execution.validation import require_report_packages
from torchrl_suft.experiments.storage.files import make_slug, write_file_atomically, write_json
from torchrl_suft.experiments.storage.function_run import FunctionRun


def run_comparison(
    train: Callable[..., Iterable[tuple[int, float]]],
    output_directory: str | os.PathLike[str],
    *,
    suft_coeffs: Iterable[float | Literal["auto"]] = (1.0,),
    seeds: Iterable[int] = range(10),
    env: str = "task",
    workers: int | None = None,
    threads: int = 1,
    ray_address: str | None = None,
    ray_gpus: float = 0,
) -> ComparisonResult:
    """Runs the baseline and each coefficient on the same seeds, and reports whether SUFT helps.

    Each run has its own process. Finished runs are skipped, and a failed run stops no other.

    Args:
        train: called as ``train(seed=..., suft_coeff=...)``, with ``suft_coeff=0.0`` for the
            baseline. It seeds its own generators, and yields or returns one
            ``(step, episode_return)`` pair per episode, where ``step`` counts env steps so far.
        output_directory: receives the runs, ``returns.csv``, ``report.html`` and ``figures/``.
        suft_coeffs: the coefficients to compare with the baseline: numbers, or ``"auto"``.
        seeds: each arm runs once with each. A verdict needs at least 5.
        env: the task's name in the report. Calls with different names may share a directory.
        workers: concurrent runs. By default, as many as the cores and the memory allow.
        threads: CPUs per run.
        ray_address: runs on this Ray cluster, whose nodes must all see ``output_directory``.
        ray_gpus: GPUs that Ray reserves per run; it may be a fraction.

    Raises:
        UsageError: if an argument is invalid, if ``output_directory`` holds results of a
            function with another name or other arguments, or if no run finishes.

    Examples:
        >>> def train(seed, suft_coeff):
        ...     for step in range(100, 1100, 100):
        ...         yield step, seed + suft_coeff * step
        >>> print(run_comparison(train, "runs/example").report)  # doctest: +SKIP
    """
    require_report_packages()
    coeff_list, seed_list = _parse_coeffs(suft_coeffs), _parse_seeds(seeds)
    check_integer("workers", workers, 1)
    check_integer("threads", threads, 1)
    if not isinstance(env, str) or not make_slug(env).strip("._"):
        raise UsageError(f"env must be a name such as 'CartPole-v1', not {env!r}.")
    if ray_gpus and not (ray_address and ray_gpus > 0):
        raise UsageError(f"ray_gpus={ray_gpus} must be above 0, and needs ray_address.")
    pickled_function, description = _pickle_function(train), describe_function(train)
    root = Path(output_directory).absolute()
    runs = [
        FunctionRun.from_root(root, env, coeff, seed, description)
        for seed in seed_list
        for coeff in coeff_list
    ]
    function_results.check_output_directory(root, env, description)
    with scheduler.lock_output_directory(root):
        if pending_runs := [run for run in runs if not run.is_done]:
            with scheduler.open_workers(ray_address, threads, ray_gpus) as pool:
                _schedule_runs(pickled_function, pending_runs, pool, workers)
        if not any(run.is_done for run in runs):
            reason = runs[0].get_status().get("error")
            raise UsageError(f"No run finished. {runs[0].directory / 'error.txt'} says: {reason}")
        return _write_outputs(root, env, description["code_hash"])


def _convert_to_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise UsageError(f"{name} must be a list, not {values!r}.")
    return list(values)


def _parse_seeds(seeds: Iterable[int]) -> list[int]:
    values = _convert_to_list("seeds", seeds)
    for seed in values:
        if not isinstance(seed, Integral) or seed < 0:
            raise UsageError(f"seeds must be integers of at least 0, not {seed!r}.")
    check_unique("seeds", values)
    return list(map(int, values))


def _parse_coeffs(suft_coeffs: Iterable[float | str]) -> list[float | str]:
    """Returns the baseline's 0.0, and the other coefficients."""
    values = _convert_to_list("suft_coeffs", suft_coeffs)
    for coeff in values:
        if coeff != "auto" and not (isinstance(coeff, Real) and 0 <= float(coeff) < math.inf):
            raise UsageError(
                f"suft_coeffs must be finite and at least 0, or 'auto', not {coeff!r}."
            )
    if not any(values):
        raise UsageError("The baseline always runs. Give suft_coeffs a value above 0.")
    check_unique("suft_coeffs", values)
    return [0.0, *(coeff if coeff == "auto" else float(coeff) for coeff in values if coeff)]


def _pickle_function(train: Callable) -> bytes:
    try:
        inspect.signature(train).bind(seed=0, suft_coeff=0.0)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"train must be callable as train(seed=..., suft_coeff=...): {error}. "
            "Bind other arguments with functools.partial."
        ) from error
    try:
        return cloudpickle.dumps(train)
    except Exception as error:
        raise UsageError(
            f"train cannot be sent to a worker process: {error}. Create that object inside train."
        ) from error


def _schedule_runs(
    pickled_function: bytes,
    runs: Sequence[FunctionRun],
    pool: scheduler.Workers,
    worker_count: int | None,
) -> None:
    jobs = []
    for run in runs:
        run.create()
        train = partial(train_function, pickled_function, run)
        jobs.append(Job([run], train, PROCESS_BYTES, saves_checkpoints=False))
    default_count = max(1, min(pool.cpu_count // pool.threads, pool.memory_bytes // PROCESS_BYTES))
    scheduler.execute_jobs(
        jobs,
        pool,
        worker_count or default_count,
        lambda run: int(not run.is_pending),
        total=len(runs),
        unit="run",
    )


def _write_outputs(root: Path, env: str, code_hash: str) -> ComparisonResult:
    from torchrl_suft.experiments.report import write_returns_report  # imports SciPy, Matplotlib

    returns, problems = function_results.collect_returns(root, env, code_hash)
    write_file_atomically(root / "returns.csv", returns.to_csv(index=False, lineterminator="\n"))
    write_json(root / "problems.json", {"problems": problems})  # for "suft report"
    return ComparisonResult(write_returns_report(returns, root, problems), returns, problems)
