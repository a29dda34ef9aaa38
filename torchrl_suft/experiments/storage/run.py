"""A run of the ``suft`` command: its directory, settings and seed."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Self

from torchrl_suft.experiments.config.settings import Settings, flag, inherit_legacy_settings
from torchrl_suft.experiments.errors import DamagedRunError, UsageError
from torchrl_suft.experiments.storage.files import (
    make_damage_error,
    make_slug,
    read_json,
    write_json,
)
from torchrl_suft.experiments.storage.run_directory import (
    RunDirectory,
    get_arm_directory_name,
)

FORMAT_VERSION = 3
RECORDED_PACKAGES = {
    "torchrl-suft",
    "torch",
    "tensordict",
    "torchrl",
    "gymnasium",
    "ale-py",
    "mujoco",
    "numpy",
}


@cache
def _get_versions() -> dict[str, str]:
    versions = {one.name: one.version for one in distributions() if one.name in RECORDED_PACKAGES}
    return {"python": platform.python_version(), **dict(sorted(versions.items()))}


def _read_config(directory: Path) -> dict[str, Any]:
    path = directory / "config.json"
    if read_json(path, format_version=int)["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{path} is from a later torchrl-suft. Upgrade to open it.")
    return read_json(path, seed=int, settings=dict)


@dataclass(frozen=True)
class Run(RunDirectory):
    settings: Settings
    seed: int

    @classmethod
    def from_root(cls, root: Path, settings: Settings, seed: int) -> Self:
        arm = get_arm_directory_name(settings.suft_coeff)
        directory = root.absolute() / make_slug(settings.env) / settings.agent / arm
        return cls(directory / f"seed-{seed}", settings, seed)

    @classmethod
    def read(cls, directory: Path) -> Self:
        if not (directory / "config.json").exists() and not directory.name.startswith("seed-"):
            raise UsageError(f"{directory} has no config.json. Give a run's seed-<n> directory.")
        config = _read_config(directory)
        try:
            return cls(directory, Settings(**config["settings"]), config["seed"])
        except (UsageError, ValueError, TypeError, AttributeError) as error:
            raise make_damage_error(directory / "config.json", error) from error

    def inherit_stored_settings(self) -> Self:
        """Returns this run with the env-derived settings of an older format in its directory."""
        with suppress(DamagedRunError):  # also for a new run, which has no config.json
            Run.read(self.directory)
            stored_settings = _read_config(self.directory)["settings"]
            return replace(self, settings=inherit_legacy_settings(self.settings, stored_settings))
        return self

    def check_directory(self) -> None:
        """Raises a ``UsageError`` if the directory belongs to a run with other settings.

        Raises a ``DamagedRunError`` if it has results whose settings cannot be read.
        """
        if not any((self.directory / name).exists() for name in ("config.json", *self.columns)):
            return
        stored = Run.read(self.directory)
        if stored.seed != self.seed:
            raise make_damage_error(self.directory / "config.json", f"seed is {stored.seed}")
        old, new = stored.settings.as_dict(), self.settings.as_dict()
        if changed := [name for name in new if old.get(name) != new[name]]:
            raise UsageError(
                f"{self.directory} holds a run with {flag(changed[0])} {old.get(changed[0])}, not "
                f"{new[changed[0]]}. Repeat its settings to continue it, or use another --out."
            )

    def create(self, device: str) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        if not (self.directory / "config.json").exists():
            config = {
                "format_version": FORMAT_VERSION,
                "seed": self.seed,
                "settings": self.settings.to_config(),
                "device": device,
                "versions": _get_versions(),
            }
            write_json(self.directory / "config.json", config)

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        losses = ("value_loss", "suft_term", *(["suft_coeff"] if self.settings.auto else []))
        return super().columns | {"losses.csv": losses}

    def get_logged_step(self) -> int:
        return int(self.read_log("losses.csv")[-1:, 0].sum())

    def read_group(self) -> tuple[int, ...]:
        """Returns the seeds that were trained together up to the checkpoint; none without one."""
        with suppress(DamagedRunError, OSError):
            seeds = read_json(self.directory / "checkpoints" / "group.json", seeds=list)["seeds"]
            return tuple(seeds) if self.seed in seeds else ()
        return ()

    def write_group(self, seeds: Sequence[int]) -> None:
        write_json(self.directory / "checkpoints" / "group.json", {"seeds": list(seeds)})

    def get_checkpoint_step(self) -> int:
        paths = (self.directory / "checkpoints").glob("checkpoint-*/")
        matches = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in paths)
        return max((int(match[1]) for match in matches if match), default=0)
