"""The transitions of several seeds, in host memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchrl_suft.experiments.storage.frame_pool import FramePool, copy_frames, index_frames


class TransitionBuffer:
    """A ring of ``capacity`` steps. ``columns[name]`` is shaped ``[capacity, seeds, ...]``.

    The columns in ``stack_names`` hold stacks of frames, of which each is kept once.
    """

    def __init__(
        self, examples: Mapping[str, np.ndarray], capacity: int, stack_names: tuple[str, ...] = ()
    ) -> None:
        self.capacity, self._stack_names, self._pool = capacity, stack_names, FramePool()
        self.columns = {
            name: np.full(
                (capacity, *example.shape[:2]), np.array(bytes(example[0, 0].nbytes), object)
            )
            if name in stack_names
            else np.zeros((capacity, *example.shape), example.dtype)
            for name, example in examples.items()
        }
        self._rows = {name: c.reshape(-1, *c.shape[2:]) for name, c in self.columns.items()}
        self._seed_indices = np.arange(len(examples["action"]))[:, None]

    def write(self, step: int, row: Mapping[str, np.ndarray]) -> None:
        index, columns = step % self.capacity, self.columns
        for name, values in row.items():
            is_stack = name in self._stack_names
            columns[name][index] = self._pool.add_frames(values, 2) if is_stack else values

    def gather(self, indices: np.ndarray, out: Mapping[str, np.ndarray]) -> None:
        """Copies each seed's rows at ``indices``, shaped ``[seeds, batch]``, into ``out``."""
        indices = indices * len(indices) + self._seed_indices
        for name, rows in self._rows.items():
            if name not in out:
                continue
            if name in self._stack_names:
                copy_frames(rows[indices], out[name])
            else:
                rows.take(indices, 0, out[name], "clip")  # the default mode copies twice

    def get_state(self, index: int, step: int) -> dict[str, Any]:
        """Returns the rows of the seed at ``index``; stacks become indices into ``"frames"``."""
        rows = {name: column[:step, index] for name, column in self.columns.items()}
        frames: dict[bytes, int] = {}
        for name in self._stack_names:
            rows[name] = index_frames(rows[name], frames)
        tensors = {name: torch.from_numpy(a.copy()) for name, a in rows.items()}
        return {"transitions": tensors, "frames": list(frames)}

    def load_state(self, index: int, state: Mapping[str, Any]) -> None:
        frames = np.array(state["frames"], object)
        for name, column in self.columns.items():
            rows = state["transitions"][name].numpy()
            column[: len(rows), index] = frames[rows] if name in self._stack_names else rows
