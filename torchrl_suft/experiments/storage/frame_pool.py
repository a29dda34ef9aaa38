"""Keeps frames as ``bytes`` objects, so that overlapping stacks share them."""

import math

import numpy as np

_MAX_RECENT_FRAMES = 1024


class FramePool:
    """Returns the same object for equal frames that are added close together."""

    def __init__(self) -> None:
        self._recent_frames: dict[bytes, bytes] = {}

    def add_frames(self, pixels: np.ndarray, batch_dims: int) -> np.ndarray:
        """Returns an object array of the frames, shaped ``pixels.shape[:batch_dims]``."""
        shape = pixels.shape[:batch_dims]
        frames = [self._intern_frame(row.tobytes()) for row in pixels.reshape(math.prod(shape), -1)]
        return np.array(frames, object).reshape(shape)

    def _intern_frame(self, frame: bytes) -> bytes:
        frame = self._recent_frames.pop(frame, frame)
        self._recent_frames[frame] = frame
        if len(self._recent_frames) > _MAX_RECENT_FRAMES:
            del self._recent_frames[next(iter(self._recent_frames))]
        return frame


def copy_frames(frames: np.ndarray, out: np.ndarray) -> None:
    """Writes an object array of frames to the contiguous array ``out``."""
    destination, offset = out.data.cast("B"), 0
    for frame in frames.flat:
        destination[offset : (offset := offset + len(frame))] = frame


def index_frames(frames: np.ndarray, indices: dict[bytes, int]) -> np.ndarray:
    """Returns the index of each frame in ``indices``, which gains the frames that it lacks."""
    layout = [indices.setdefault(frame, len(indices)) for frame in frames.flat]
    return np.array(layout, np.int32).reshape(frames.shape)
