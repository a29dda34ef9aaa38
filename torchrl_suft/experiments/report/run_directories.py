"""Loads run directories. A damaged run is listed as a problem, and never stops the report."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_suft.experiments.report.curves import read_curves
from torchrl_suft.experiments.report.model import Curve, Results, RunResult
from torchrl_suft.experiments.report.studies import build_studies, format_arm_name, get_group_key
from torchrl_suft.experiments.storage.run import Run


def find_run_directories(root: Path, file_name: str = "config.json") -> set[Path]:
    return {path.parent for path in root.rglob(file_name) if path.parent.name.startswith("seed-")}


def load_run_directories(root: Path) -> Results:
    runs: dict[tuple, RunResult] = {}
    problems = []
    # The second search finds the runs that have lost config.json.
    for directory in sorted(find_run_directories(root) | find_run_directories(root, "losses.csv")):
        try:
            run = Run.read(directory)
            identity = get_group_key(run.settings), format_arm_name(run.settings), int(run.seed)
            result, messages = _load_run(run)
        except Exception as error:  # a damaged file can raise any type
            problems.append((directory, f"unreadable, left out: {error}"))
            continue
        if result and runs.setdefault(identity, result) is not result:
            messages = ["repeats another run's settings and seed, left out"]
        problems += [(directory, message) for message in messages]
    return Results(
        build_studies(runs.values()),
        [
            (str(directory.relative_to(root)), message.replace(f"{directory}/", ""))
            for directory, message in problems
        ],
    )


def _load_run(run: Run) -> tuple[RunResult | None, list[str]]:
    """Returns the run's result if it has a score, and its problems."""
    summary = run.get_status()
    status, score = summary["status"], summary["score"]
    if score is None:
        reason = summary.get("error") or (
            "no episode ended" if run.is_done else f"at step {run.get_logged_step()}"
        )
        return None, [f"{status}, left out: {reason}"]
    if not math.isfinite(score):
        return None, [f"damaged, left out: summary.json has the score {score}"]
    messages = []
    if status == "diverged":  # leaving it out would bias its arm upwards
        messages.append(f"diverged at step {summary['steps']}, scored there")
    try:
        curves = _read_complete_curves(run, summary)
    except Exception as error:
        curves = {}
        messages.append(f"scored from summary.json, not plotted: {error}")
    return RunResult(score, run.settings.steps, curves, run.settings), messages


def _read_complete_curves(run: Run, summary: dict[str, Any]) -> dict[str, Curve]:
    curves = read_curves(run)
    if (row_count := len(curves["return"][0])) != summary["episodes"]:
        raise ValueError(f"episodes.csv has {row_count} of {summary['episodes']} rows")
    if not np.isfinite(np.concatenate(curves["return"])).all():
        raise ValueError("episodes.csv has a value that is not finite")
    if summary["status"] == "finished" and (step := run.get_logged_step()) < summary["steps"]:
        raise ValueError(f"losses.csv ends at step {step} of {summary['steps']}")
    return curves
