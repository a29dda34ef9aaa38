"""Adds finished runs to ``scores.csv`` and ``curves.csv``: ``python results/records.py RUNS``."""

import argparse
import csv
import io
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from torchrl_suft.experiments.config.settings import Settings, flag
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.report.curves import read_curves
from torchrl_suft.experiments.report.model import RunResult
from torchrl_suft.experiments.storage.files import write_file_atomically
from torchrl_suft.experiments.storage.run import Run

RESULTS_DIRECTORY = Path(__file__).parent
PERCENTS = np.arange(1, 101)


class Key(NamedTuple):
    """Names a run. Its other settings are the command's defaults."""

    env: str
    agent: str
    steps: int
    buffer_size: int
    precision: str
    suft_coeff: float | Literal["auto"]
    seed: int

    @classmethod
    def from_row(cls, row: list[str]) -> Key:
        env, agent, steps, buffer_size, precision, coeff, seed, *_ = row
        suft_coeff: Any = coeff if coeff == "auto" else float(coeff)
        return cls(env, agent, int(steps), int(buffer_size), precision, suft_coeff, int(seed))

    @property
    def run(self) -> Run:
        values = self._asdict()
        seed = values.pop("seed")
        if self.agent == "ppo":
            del values["buffer_size"]
        return Run.from_root(RESULTS_DIRECTORY, make_settings(**values), seed)


class Record(NamedTuple):
    status: str
    score: float
    curves: dict[str, np.ndarray]  # at each percent of the run; NaN before the first value

    def to_result(self, steps: int, settings: Settings | None = None) -> RunResult:
        curves = {
            name: (PERCENTS[~np.isnan(values)] * steps / 100, values[~np.isnan(values)])
            for name, values in self.curves.items()
        }
        return RunResult(self.score, steps, curves, settings)


def _read_rows(path: Path) -> list[list[str]]:
    return list(csv.reader(path.read_text().splitlines()))[1:] if path.exists() else []


def _write_rows(path: Path, rows: list[list]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    write_file_atomically(path, text.getvalue())


def load_records(directory: Path = RESULTS_DIRECTORY) -> dict[Key, Record]:
    width = len(Key._fields)
    records = {
        Key.from_row(row): Record(row[width], float(row[width + 1]), {})
        for row in _read_rows(directory / "scores.csv")
    }
    for row in _read_rows(directory / "curves.csv"):
        records[Key.from_row(row)].curves[row[width]] = np.array(row[width + 1 :], float)
    return records


def save_records(records: dict[Key, Record], directory: Path) -> None:
    scores: list[list] = [[*Key._fields, "status", "score"]]
    curves: list[list] = [[*Key._fields, "quantity", *PERCENTS]]
    for key in sorted(records, key=lambda key: (*key[:5], str(key.suft_coeff), key.seed)):
        record = records[key]
        scores.append([*key, record.status, record.score])
        for name, values in record.curves.items():
            curves.append([*key, name, *(f"{value:.4g}" for value in values)])
    _write_rows(directory / "scores.csv", scores)
    _write_rows(directory / "curves.csv", curves)


def downsample_run(run: Run) -> tuple[Key, Record]:
    key = Key(**{name: getattr(run.settings, name) for name in Key._fields[:-1]}, seed=run.seed)
    values, defaults = run.settings.as_dict(), key.run.settings.as_dict()
    if changed := [name for name in values if values[name] != defaults[name]]:
        raise UsageError(f"{run.directory} changes {flag(changed[0])}, which no column would show.")
    summary = run.get_status()
    if summary["score"] is None:
        raise UsageError(f"{run.directory} has no score. Finish it, or move it away.")
    grid = PERCENTS * key.steps / 100
    curves = {
        name: np.interp(grid, *curve, left=np.nan) for name, curve in read_curves(run).items()
    }
    return key, Record(summary["status"], round(summary["score"], 4), curves)


def add_runs(run_root: Path, directory: Path = RESULTS_DIRECTORY) -> None:
    """Takes all runs under ``run_root`` or none, and never replaces a score."""
    records = load_records(directory)
    if not (configs := sorted(run_root.rglob("seed-*/config.json"))):
        raise UsageError(f"There are no runs under {run_root}. Give the --out of a suft command.")
    for config in configs:
        key, record = downsample_run(Run.read(config.parent))
        if (stored := records.setdefault(key, record)).score != record.score:
            raise UsageError(
                f"{config.parent} scored {record.score}, and {stored.score} is recorded for it. "
                "Use a new seed."
            )
    save_records(records, directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the --out of suft commands")
    parser.add_argument(
        "--into", type=Path, default=RESULTS_DIRECTORY, help="the directory of the two files"
    )
    arguments = parser.parse_args()
    try:
        add_runs(arguments.runs, arguments.into)
    except UsageError as error:
        parser.error(str(error))
