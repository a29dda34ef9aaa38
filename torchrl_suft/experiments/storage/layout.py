"""Assigns directories to the arms of a sweep, so that equal arms share one."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchrl_suft.experiments.config.settings import Settings
from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.storage.files import make_slug
from torchrl_suft.experiments.storage.run import Run

MAX_VALUE_LENGTH = 40
RUN_DEPTH = 4  # <env>/<agent>/<arm>/seed-<n>


def format_variant_directory(name: str, value: Any) -> str:
    """Returns the name of the subdirectory for one value of a swept setting.

    Examples:
        >>> format_variant_directory("hidden_sizes", (64, 64))
        'hidden-sizes=64-64'
        >>> format_variant_directory("env_kwargs", '{"g": 5}')  # doctest: +ELLIPSIS
        'env-kwargs=g_5-...'
    """
    text = "-".join(map(str, value)) if isinstance(value, tuple) else str(value)
    slug = make_slug(text).strip("_")[:MAX_VALUE_LENGTH]
    if slug != text:  # different values may have the same slug
        slug += "-" + hashlib.sha256(repr(value).encode()).hexdigest()[:8]
    return f"{name.replace('_', '-')}={slug or 'none'}"


class ArmLayout:
    """The arms under one ``--out``: those on disk, and those added since."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self._arms: dict[tuple, tuple[Path, Settings]] = {}
        for path in sorted(self.root.rglob("seed-*/config.json")):
            variant_parts = path.parent.relative_to(self.root).parts[:-RUN_DEPTH]
            # Any other subdirectory is the --out of another command.
            if all("=" in part for part in variant_parts):
                with suppress(UsageError):
                    self._add_arm(Run.read(path.parent))

    def make_runs(
        self, settings: Settings, variant: Mapping[str, Any], seeds: Sequence[int]
    ) -> list[Run]:
        """``variant`` names the subdirectories, unless an equal arm already has a directory."""
        root = self.root.joinpath(*(format_variant_directory(*item) for item in variant.items()))
        directory, settings = self._add_arm(Run.from_root(root, settings, 0))
        return [Run(directory / f"seed-{seed}", settings, seed) for seed in seeds]

    def _add_arm(self, run: Run) -> tuple[Path, Settings]:
        values = run.settings.as_dict()
        if not run.settings.suft_coeff:
            del values["suft_loss_function"]  # it does not affect the baseline's training
        return self._arms.setdefault(tuple(values.items()), (run.directory.parent, run.settings))
