"""Turns run directories or a table of returns into a page, figures and text for a terminal."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.report.model import Results
from torchrl_suft.experiments.report.output import write_results
from torchrl_suft.experiments.report.returns_csv import read_returns_csv
from torchrl_suft.experiments.report.returns_table import load_returns_table
from torchrl_suft.experiments.report.run_directories import (
    find_run_directories,
    load_run_directories,
)
from torchrl_suft.experiments.storage.files import read_json


def write_report(path: Path) -> str:
    """Reports on a directory of runs or on a CSV file, and returns the text for a terminal."""
    if path.is_file():
        results = load_returns_table(read_returns_csv(path))
        return write_results(
            results, path.with_suffix(".report.html"), path.with_suffix(".figures")
        )
    if find_run_directories(path):
        return _write_into_directory(load_run_directories(path), path)
    if (path / "returns.csv").is_file():
        problems = []
        if (path / "problems.json").is_file():  # written by run_comparison
            problems = read_json(path / "problems.json", problems=list)["problems"]
        return write_returns_report(read_returns_csv(path / "returns.csv"), path, problems)
    problem = f"There are no runs under {path}" if path.exists() else f"{path} does not exist"
    raise UsageError(f"{problem}. Give the --out of a suft command, or a CSV file.")


def write_returns_report(
    returns: pd.DataFrame, output_directory: Path, problems: Sequence[tuple[str, str]] = ()
) -> str:
    """Reports on ``returns``, which has the columns env, arm, seed, step and return.

    ``problems`` are (run label, text) rows to list, such as failed runs.
    """
    return _write_into_directory(load_returns_table(returns, problems), output_directory)


def _write_into_directory(results: Results, directory: Path) -> str:
    return write_results(results, directory / "report.html", directory / "figures")
