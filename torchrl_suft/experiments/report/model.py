"""The report's input, which both run directories and tables of returns are loaded into."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchrl_suft.experiments import paper, stats
from torchrl_suft.experiments.config.settings import Settings

BASELINE = "baseline"
Curve = tuple[np.ndarray, np.ndarray]  # steps and values


@dataclass(frozen=True)
class RunResult:
    score: float
    end_step: float
    curves: dict[str, Curve] = field(default_factory=dict)
    settings: Settings | None = None  # a table of returns has none


@dataclass(eq=False)
class Arm:
    """The runs of one treatment, by env."""

    name: str
    runs: dict[str, list[RunResult]] = field(default_factory=dict)
    is_control: bool = False

    @property
    def is_baseline(self) -> bool:
        return self.name == BASELINE

    @property
    def is_suft(self) -> bool:
        return self.name.split(" ")[0] == "SUFT"

    @property
    def sort_key(self) -> tuple:
        """The baseline comes first and controls last. Numbers in names sort by value."""
        parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)", self.name)
        key = [float(part) if index % 2 else part for index, part in enumerate(parts)]
        return not self.is_baseline, self.is_control, key, self.name

    def get_scores(self, env: str) -> list[float]:
        """Rounded, so that the floating-point error of a mean cannot separate equal scores."""
        return [float(f"{run.score:.12g}") for run in self.runs[env]]

    def get_median(self, env: str) -> float:
        return stats.compute_median_score(self.get_scores(env))

    def get_medians(self, envs: list[str]) -> dict[str, float]:
        return {env: self.get_median(env) for env in envs}

    def get_paper_score(self, env: str) -> float | None:
        settings = self.runs[env][0].settings
        return paper.get_published_score(settings) if settings else None


@dataclass(eq=False)
class Study:
    """Arms that are compared with each other, and the settings that they share."""

    arms: list[Arm]
    settings: dict[str, Any] = field(default_factory=dict)
    changed_settings: dict[str, Any] = field(default_factory=dict)  # those not at their default
    large_buffer_baseline: Arm | None = None

    def __post_init__(self) -> None:
        self.arms = sorted(self.arms, key=lambda arm: arm.sort_key)

    @property
    def baseline(self) -> Arm | None:
        return next((arm for arm in self.arms if arm.is_baseline), None)

    @property
    def envs(self) -> list[str]:
        return sorted({env for arm in self.arms for env in arm.runs})

    @property
    def is_atari(self) -> bool:
        return has_human_score(self.envs[0])

    @property
    def name(self) -> str:
        envs = self.envs
        count = f"{len(envs)} {'Atari games' if self.is_atari else 'envs'}"
        subject = " and ".join(envs) if len(envs) <= 2 else count
        return f"{self.settings['agent']} on {subject}" if self.settings else subject

    def format_title(self, setting_names: Container[str]) -> str:
        shown = [f"{key} {value}" for key, value in self.settings.items() if key in setting_names]
        return ", ".join([self.name, *shown])


@dataclass
class Results:
    studies: list[Study]
    problems: list[tuple[str, str]]  # a run's label, and what is wrong with it


def has_human_score(env: str) -> bool:
    """These games have a common scale, so they are never in one study with other envs."""
    return env in paper.load_reference_scores()
