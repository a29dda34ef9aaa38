"""The logs and the status of a run, whether the command or a user's function trains it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from torchrl_suft.experiments.errors import DamagedRunError
from torchrl_suft.experiments.storage import logs
from torchrl_suft.experiments.storage.files import (
    make_damage_error,
    read_json,
    write_file_atomically,
    write_json,
)

SCORED_EPISODES = 100
LOCK_TIMEOUT_SECONDS = 30


def get_arm_directory_name(suft_coeff: float | str) -> str:
    return f"suft-{suft_coeff}" if suft_coeff else "baseline"


@dataclass(frozen=True)
class RunDirectory:
    directory: Path

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        """Each log's columns after ``step``."""
        return {"episodes.csv": ("return",)}

    def append(self, log: str, rows: Iterable[tuple[float, ...]]) -> None:
        logs.append_rows(self.directory / log, rows)

    def read_log(self, log: str) -> np.ndarray:
        """Returns a log's complete rows."""
        lines = self._read_lines(log)
        return logs.parse_lines(self.directory / log, lines, len(self._get_header(log)))

    def get_log_sizes(self) -> dict[str, int]:
        """Returns row counts, which do not change when an editor saves a log."""
        return {f"{log} rows": len(self._read_lines(log)) for log in self.columns}

    def truncate_logs(self, sizes: dict[str, int] | None) -> None:
        """Drops the rows written after ``get_log_sizes()`` returned ``sizes``; all if ``None``."""
        kept_lines = {log: self._read_prefix(log, sizes) if sizes else [] for log in self.columns}
        self.clear_error()
        for log, lines in kept_lines.items():
            logs.write_lines(self.directory / log, self._get_header(log), lines)

    def finish(self, step: int, diverged: bool) -> None:
        returns = self.read_log("episodes.csv")[:, 1]
        score = returns[-SCORED_EPISODES:].mean() if len(returns) else np.nan
        summary = {
            "status": "diverged" if diverged else "finished",
            "score": float(score) if np.isfinite(score) else None,
            "steps": step,
            "episodes": len(returns),
        }
        write_json(self.directory / "summary.json", summary)

    def lock(self) -> FileLock:
        """Waits for the worker of an earlier attempt, which may still be exiting."""
        return FileLock(self.directory / ".lock", timeout=LOCK_TIMEOUT_SECONDS)

    def fail(self, error: str) -> None:
        write_file_atomically(self.directory / "error.txt", error)

    def clear_error(self) -> None:
        (self.directory / "error.txt").unlink(missing_ok=True)

    @property
    def is_done(self) -> bool:
        return (self.directory / "summary.json").exists()

    @property
    def is_pending(self) -> bool:
        """Whether the run has neither a summary nor an error."""
        return not (self.is_done or (self.directory / "error.txt").exists())

    def get_status(self) -> dict[str, Any]:
        """Returns the summary, or the ``status`` "unfinished", "failed" or "damaged".

        The last two come with an ``error`` of one line.
        """
        try:
            if self.is_done:
                fields = {"status": str, "score": float | int | None, "steps": int, "episodes": int}
                return read_json(self.directory / "summary.json", **fields)
            if self.is_pending:
                return {"status": "unfinished", "score": None}
            error = (self.directory / "error.txt").read_text("utf-8", "replace")
            return {"status": "failed", "score": None, "error": error.strip().split("\n")[-1]}
        except (DamagedRunError, OSError) as damage:
            return {"status": "damaged", "score": None, "error": str(damage)}

    def _get_header(self, log: str) -> tuple[str, ...]:
        return "step", *self.columns[log]

    def _read_lines(self, log: str) -> list[str]:
        return logs.read_lines(self.directory / log, self._get_header(log))

    def _read_prefix(self, log: str, sizes: dict[str, int]) -> list[str]:
        path, header = self.directory / log, self._get_header(log)
        if log in sizes:  # the checkpoints of formats 1 and 2 store byte counts
            row_count = logs.count_rows_in_bytes(path, header, sizes[log])
        else:
            row_count = sizes[f"{log} rows"]
        lines = self._read_lines(log)[:row_count]
        if len(logs.parse_lines(path, lines, len(header))) < row_count:
            raise make_damage_error(path, f"{len(lines)} of the checkpoint's {row_count} rows")
        return lines
