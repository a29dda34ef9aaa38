"""The ``suft evaluate`` subcommand."""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import tyro
from tabulate import tabulate

from torchrl_suft.experiments.errors import UsageError, check_integer
from torchrl_suft.experiments.formatting import format_score, format_text
from torchrl_suft.experiments.storage.files import make_slug


@dataclass
class Evaluate:
    """Run episodes with saved policies, without exploration."""

    directory: tyro.conf.Positional[Path]
    """The directory of one run, or a directory that contains runs."""
    episodes: int = 10
    """Episodes per run."""
    max_steps: int | None = None
    """Truncate episodes here. By default, the larger of 27,000 and the env's time limit."""
    video: Path | None = None
    """An .mp4 or .gif file for the episodes. With several runs, each adds its name to the stem."""

    def execute(self) -> None:
        check_integer("--episodes", self.episodes, 1)
        check_integer("--max-steps", self.max_steps, 1)
        if self.video and not self.video.suffix:
            raise UsageError(f"--video must be an .mp4 or .gif file, not {self.video}.")
        if (self.directory / "config.json").exists():
            mean, low, high = self._evaluate_run(self.directory, self.video)
            print(f"Mean return {mean}, from {low} to {high}")
            return
        directories = sorted(self.directory.rglob("seed-*/"), key=_get_sort_key)
        if not directories:
            raise UsageError(f"There are no runs in {self.directory}. Give a seed-<n> directory.")
        rows = [self._make_row(directory) for directory in directories]
        print(tabulate(rows, "keys", disable_numparse=True))
        if failed_count := sum("error" in row for row in rows):
            raise UsageError(f"{failed_count} of {len(rows)} runs could not be evaluated.")

    def _make_row(self, directory: Path) -> dict[str, str]:
        name = directory.relative_to(self.directory).as_posix()
        video_path = self.video and self.video.with_stem(f"{self.video.stem}-{make_slug(name)}")
        row = {"run": name, "mean return": "", "min": "", "max": ""}
        try:
            row["mean return"], row["min"], row["max"] = self._evaluate_run(directory, video_path)
        except UsageError as error:
            row["error"] = format_text(str(error))
        return row

    def _evaluate_run(self, directory: Path, video_path: Path | None) -> list[str]:
        """Returns the formatted mean, minimum and maximum of the episode returns."""
        from torchrl_suft.experiments.policies import evaluate  # imports torch

        try:
            with warnings.catch_warnings(record=True) as caught_warnings:
                returns = evaluate(
                    directory, self.episodes, max_steps=self.max_steps, video_path=video_path
                )
        except UsageError:
            raise
        except Exception as error:  # a damaged file can raise any type
            raise UsageError(f"Cannot evaluate {directory}: {error!r}") from error
        for warning in caught_warnings:
            print(f"suft: {directory}: {format_text(str(warning.message))}", file=sys.stderr)
        return [format_score(reduce(returns)) for reduce in (fmean, min, max)]


def _get_sort_key(directory: Path) -> tuple[Path, int, str]:
    return directory.parent, len(directory.name), directory.name  # seed-2 before seed-10
