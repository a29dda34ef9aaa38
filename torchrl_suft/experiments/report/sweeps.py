"""Finds the studies that differ in one setting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchrl_suft.experiments.report.model import Study


@dataclass
class Sweep:
    setting: str
    studies: list[Study]  # in the order of the setting's values

    @property
    def values(self) -> list[Any]:
        return [study.settings[self.setting] for study in self.studies]

    @property
    def envs(self) -> list[str]:
        counts = Counter(env for study in self.studies for env in study.envs)
        return sorted(env for env, count in counts.items() if count > 1)

    @property
    def title(self) -> str:
        study = max(self.studies, key=lambda study: len(study.envs))
        constant_settings = study.changed_settings.keys() - {self.setting}
        return f"Sweep of {self.setting}: {study.format_title(constant_settings)}"


def find_sweeps(studies: Sequence[Study]) -> list[Sweep]:
    """A grid over several settings gives one sweep for each of its rows and columns."""
    sweeps: dict[tuple, Sweep] = {}
    for study in sort_studies(studies):
        if not any(arm.is_suft for arm in study.arms):
            continue
        for setting in study.settings.keys() - {"agent", "family"}:
            others = {**study.changed_settings, setting: None}
            key = setting, study.settings["agent"], study.settings["family"], study.is_atari
            sweep = sweeps.setdefault((*key, repr(sorted(others.items()))), Sweep(setting, []))
            sweep.studies.append(study)
    return sorted((sweep for sweep in sweeps.values() if sweep.envs), key=lambda sweep: sweep.title)


def sort_studies(studies: Sequence[Study]) -> list[Study]:
    """Sorts by each setting in turn, and numbers by value."""
    return sorted(studies, key=lambda study: _get_sort_key(list(study.settings.values())))


def _get_sort_key(value: Any) -> tuple:
    if isinstance(value, list | tuple):
        return 2, [_get_sort_key(item) for item in value]
    return (0, value) if isinstance(value, int | float) else (1, str(value))
