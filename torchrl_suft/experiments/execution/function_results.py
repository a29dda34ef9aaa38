"""Collects the results that training functions wrote under an output directory."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from torchrl_suft.experiments.errors import DamagedRunError, UsageError
from torchrl_suft.experiments.execution.function_identity import find_difference
from torchrl_suft.experiments.storage.files import make_damage_error, make_slug
from torchrl_suft.experiments.storage.function_run import FunctionRun, find_function_run_directories

COLUMNS = ["env", "arm", "seed", "step", "return"]


@dataclass(frozen=True)
class ComparisonResult:
    report: str
    """The tables and verdicts, as text for a terminal."""
    returns: pd.DataFrame
    """One row per episode of each finished run: env, arm, seed, step and return."""
    problems: list[tuple[str, str]]
    """The directory and a message for each run that failed, is damaged or ran other code."""


def check_output_directory(root: Path, env: str, function: dict[str, Any]) -> None:
    """Raises if new results would be pooled with, or would overwrite, unrelated ones."""
    remedy = "Use another output_directory"
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is a file. {remedy}.")
    if any(root.rglob("seed-*/config.json")):
        raise UsageError(f"{root} holds runs of the suft command. {remedy}.")
    if (root / "returns.csv").exists() and not find_function_run_directories(root):
        raise UsageError(f"{root / 'returns.csv'} would be overwritten. {remedy}, or move it.")
    for run in _iter_finished_runs(root):
        if run.env != env and make_slug(run.env) == make_slug(env):
            raise UsageError(f"env={env!r} and {run.env!r} have one directory name. Rename one.")
        if run.env == env and (difference := find_difference(run.function, function)):
            raise UsageError(
                f"{run.directory} holds a run with {difference}. {remedy}, or revert the change."
            )


def collect_returns(
    root: Path, env: str, code_hash: str
) -> tuple[pd.DataFrame, list[tuple[str, str]]]:
    """Returns the episodes of all finished runs, and the problems of the others."""
    tables, problems = {}, []
    for directory in find_function_run_directories(root):
        label = directory.relative_to(root).as_posix()
        try:
            run = FunctionRun.read(directory)
            status = run.get_status()
            if status["status"] != "finished":
                reason = status.get("error", "call run_comparison again")
                problems.append((label, f"{status['status']}, left out: {reason}"))
            elif (key := (run.env, run.arm, run.seed)) in tables:
                problems.append((label, "repeats another run's arm and seed, left out"))
            else:
                tables[key] = _read_episodes(run, status["episodes"])
                if run.env == env and run.function["code_hash"] != code_hash:
                    problems.append((label, "ran an earlier version of the code, included"))
        except DamagedRunError as error:
            problems.append((label, f"damaged, left out: {error}"))
    if not tables:
        return pd.DataFrame(columns=COLUMNS), problems
    return pd.concat(tables.values(), ignore_index=True), problems


def _iter_finished_runs(root: Path) -> Iterator[FunctionRun]:
    for directory in find_function_run_directories(root):
        with suppress(DamagedRunError):
            if (run := FunctionRun.read(directory)).is_done:
                yield run


def _read_episodes(run: FunctionRun, episode_count: int) -> pd.DataFrame:
    steps, returns = run.read_log("episodes.csv").T
    if len(steps) != episode_count:
        cause = f"{len(steps)} of {episode_count} rows"
        raise make_damage_error(run.directory / "episodes.csv", cause)
    values = run.env, run.arm, run.seed, steps.astype(int), returns
    return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))
