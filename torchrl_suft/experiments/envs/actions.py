"""Converts an agent's action to an element of the env's action space."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

SUPPORTED_SPACES = (Box, Discrete, MultiBinary, MultiDiscrete)
MAX_RANGE = 2**24  # beyond this, float32 values in [-1, 1] cannot resolve one unit of the env
MAX_EXACT_INTEGER = 2**53
MAX_UNSCALED_BOUND = 10


def get_action_choices(space: Space) -> tuple[int, ...]:
    """Returns the number of choices of each discrete component, in row-major order."""
    if isinstance(space, Discrete):
        return (int(space.n),)
    if isinstance(space, MultiDiscrete):
        return tuple(space.nvec.ravel().tolist())
    return (2,) * int(np.prod(space.shape)) if isinstance(space, MultiBinary) else ()


def is_bounded(space: Space) -> bool:
    """Bounds such as ``np.finfo(np.float32).max`` count as unbounded."""
    if not isinstance(space, Box):
        return True
    return bool((space.high.astype(float) / 2 - space.low.astype(float) / 2 <= MAX_RANGE / 2).all())


def needs_rescaling(space: Space) -> bool:
    """Whether a unit Gaussian, PPO's initial policy, would miss most of a bounded Box."""
    if not (isinstance(space, Box) and is_bounded(space)):
        return False
    low, high = space.low.astype(float), space.high.astype(float)
    is_wide = (low < -MAX_UNSCALED_BOUND) | (high > MAX_UNSCALED_BOUND)
    return bool((is_wide | (low >= 1) | (high <= -1)).any())


def make_action_decoder(space: Space, rescale: bool) -> Callable[[Any], Any]:
    """Returns a function of an index, a list of indices or a list of floats.

    With ``rescale``, floats in [-1, 1] span a Box. They are always clipped to its bounds.
    """
    if isinstance(space, Box):
        return _make_box_decoder(space, rescale)
    if isinstance(space, Discrete):
        offset = int(space.start)
        return lambda index: index + offset
    start = space.start if isinstance(space, MultiDiscrete) else 0
    return lambda indices: np.array(indices, space.dtype).reshape(space.shape) + start


def _make_box_decoder(space: Box, rescale: bool) -> Callable[[Any], np.ndarray]:
    dtype, shape, is_integer = space.dtype, space.shape, space.dtype.kind != "f"
    compute_dtype = np.float64 if is_integer else np.promote_types(dtype, np.float32)
    low, high = (bound.astype(compute_dtype).ravel() for bound in (space.low, space.high))
    if is_integer:
        low, high = low.clip(min=-MAX_EXACT_INTEGER), high.clip(max=MAX_EXACT_INTEGER)
    if rescale:
        margin = 0.5 if is_integer else 0  # gives the bounds as wide an interval as other integers
        origin, half_range = low - margin, (high - low) / 2 + margin

    def decode_action(values: Any) -> np.ndarray:
        # The action history is float32, so a replay must see the same rounding.
        action = np.array(values, np.float32).astype(compute_dtype, copy=False)
        if rescale:
            action = origin + (action + 1) * half_range
        if is_integer:
            action = np.rint(action)
        action = np.minimum(np.maximum(action, low), high)
        return action.astype(dtype, copy=False).reshape(shape)

    return decode_action
