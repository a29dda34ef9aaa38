"""Detects the images in an observation space, and their channel axis."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box, MultiBinary, Space

MIN_SIDE = 5
MIN_MATRIX_SIDE = 20  # a smaller 2-D array of floats is usually a table or a stack of vectors
MAX_COLOR_CHANNELS = 4
MAX_PIXEL_VALUE = 65_535  # a larger bound stands for "unbounded"


@dataclass(frozen=True)
class ImageSpec:
    """``shape`` is (C, H, W). Multiplying by ``scale`` maps bounded pixels into [-1, 1]."""

    shape: tuple[int, int, int]
    scale: float


@dataclass(frozen=True)
class ImageLayout:
    """How one array of the env's observation maps to an image."""

    spec: ImageSpec
    is_channels_last: bool
    is_uint8: bool


def detect_image(space: Space, channel_order: str) -> ImageLayout | None:
    """Returns the layout of (H, W), (C, H, W), (H, W, C), or a stack of either of the last two.

    Raises ``ValueError`` if ``channel_order`` is "auto" and the shape does not determine it.
    """
    if not isinstance(space, Box | MultiBinary) or not 2 <= len(space.shape) <= 4:
        return None
    is_uint8 = isinstance(space, MultiBinary) or space.dtype in (np.uint8, np.bool_)
    frame_count, *frame_shape = (1,) * (4 - len(space.shape)) + space.shape
    is_matrix = len(space.shape) == 2
    min_side = MIN_MATRIX_SIDE if is_matrix and not is_uint8 else MIN_SIDE
    first, middle, last = frame_shape
    if min(middle, max(first, last)) < min_side:
        return None
    if channel_order == "auto" and not is_matrix:
        channel_order = _infer_channel_order(first, middle, last)
    is_channels_last = channel_order == "last" and not is_matrix
    channels, height, width = (last, first, middle) if is_channels_last else frame_shape
    if min(height, width) < min_side:
        return None
    spec = ImageSpec((frame_count * channels, height, width), _compute_scale(space))
    return ImageLayout(spec, is_channels_last, is_uint8)


def _infer_channel_order(first: int, middle: int, last: int) -> str:
    is_first_small = first <= max(MAX_COLOR_CHANNELS, min(middle, last) // 2)
    is_last_small = last <= max(MAX_COLOR_CHANNELS, min(first, middle) // 2)
    if is_first_small != is_last_small:
        return "first" if is_first_small else "last"
    if (first == middle) != (middle == last):  # the two equal axes are the sides of a square
        return "last" if first == middle else "first"
    raise ValueError(f"the channel axis of shape {(first, middle, last)} is ambiguous")


def _compute_scale(space: Box | MultiBinary) -> float:
    if isinstance(space, MultiBinary):
        return 1.0
    bound = max(-float(space.low.min()), float(space.high.max()))
    return 1 / bound if 0 < bound <= MAX_PIXEL_VALUE else 1.0
