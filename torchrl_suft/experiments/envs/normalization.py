"""Saves and restores the statistics of Gymnasium's ``NormalizeObservation``."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from torchrl_suft.experiments.envs.wrappers import DEFAULT_WRAPPERS, list_wrappers
from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.storage.files import write_file_atomically

FILE_NAME = "normalization.npz"
STATISTICS = ("mean", "var")
OBSERVATION_PRESERVING_WRAPPERS = (
    *DEFAULT_WRAPPERS,
    gym.ActionWrapper,
    gym.RewardWrapper,
    wrappers.NormalizeReward,
    wrappers.RecordEpisodeStatistics,
)
# ObservationWrapper subclasses whose result depends on more than the observation.
STATEFUL_WRAPPERS = (
    wrappers.AddRenderObservation,
    wrappers.DelayObservation,
    wrappers.TimeAwareObservation,
)


def _list_normalizers(env: gym.Env) -> list[gym.Wrapper]:
    chain = list_wrappers(env)
    return [wrapper for wrapper in chain if isinstance(wrapper, wrappers.NormalizeObservation)]


def save_normalization(env: gym.Env, directory: Path) -> None:
    """Writes no file if ``env`` does not normalize observations."""
    arrays = {
        f"{name}_{index}": getattr(normalizer.obs_rms, name)
        for index, normalizer in enumerate(_list_normalizers(env))
        for name in STATISTICS
    }
    if arrays:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        write_file_atomically(directory / FILE_NAME, buffer.getvalue())


def load_normalization(env: gym.Env, directory: Path) -> None:
    """Loads the saved statistics into ``env`` and freezes them."""
    normalizers, path = _list_normalizers(env), directory / FILE_NAME
    if not normalizers:
        return
    if not path.exists():  # run formats 1 and 2 have no such file
        warnings.warn(f"{path} is missing; the statistics of training are not used.", stacklevel=2)
        return
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            for index, normalizer in enumerate(normalizers):
                for name in STATISTICS:
                    value = arrays[f"{name}_{index}"].reshape(normalizer.observation_space.shape)
                    setattr(normalizer.obs_rms, name, value)
                normalizer.update_running_mean = False
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise UsageError(f"{path} is corrupted: {error!r}") from error


def list_observation_transforms(env: gym.Env) -> list[Callable[[Any], Any]]:
    """Returns the functions from the input of the first frozen normalizer to the output of ``env``.

    A frame stack of normalized observations takes a stack of unnormalized ones, by broadcasting.
    """
    frozen = [wrapper for wrapper in _list_normalizers(env) if not wrapper.update_running_mean]
    if not frozen:
        return []
    chain = list_wrappers(env)
    chain = chain[chain.index(frozen[0]) :]
    chain = [
        wrapper for wrapper in chain if not isinstance(wrapper, OBSERVATION_PRESERVING_WRAPPERS)
    ]
    outermost = chain[-1]
    is_stack = isinstance(outermost, wrappers.FrameStackObservation)
    if is_stack and outermost.padding_type == "reset" and chain[:-1] == frozen:
        chain = frozen
    for wrapper in chain:
        if not isinstance(wrapper, gym.ObservationWrapper) or isinstance(
            wrapper, STATEFUL_WRAPPERS
        ):
            raise UsageError(
                f"{type(wrapper).__name__} follows NormalizeObservation and cannot be applied to "
                "one observation. Use load_policy(directory, normalize=False) with "
                "load_env(directory)."
            )
    return [wrapper.observation for wrapper in chain]
