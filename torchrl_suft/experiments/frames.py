"""A replay storage that keeps each frame of stacked observations once."""

from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import LazyTensorStorage

from torchrl_suft.experiments.storage.frame_pool import FramePool, copy_frames, index_frames


class FrameStackStorage(LazyTensorStorage):
    """A ``LazyTensorStorage`` for transitions whose observations are stacks of frames.

    Each transition refers to its frames, and equal frames written close together are shared. The
    storage assumes nothing about episodes, padding or the order of writes, so every row can be
    sampled, and it returns exactly the stacks that were written. It serves one process.

    Args:
        max_size (int): the number of transitions.
        keys (sequence of NestedKey, optional): the stacks, each ``[*batch, frames, ...]`` and all
            of one shape and dtype. Defaults to ``"observation"`` and ``("next", "observation")``.
        device (torch.device or str, optional): where samples go. Frames stay in host memory.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.data import ReplayBuffer
        >>> from torchrl_suft.experiments.frames import FrameStackStorage
        >>> buffer = ReplayBuffer(storage=FrameStackStorage(100, keys=["pixels"]))
        >>> stacks = torch.zeros(10, 4, 84, 84, dtype=torch.uint8)
        >>> _ = buffer.extend(TensorDict(pixels=stacks, reward=torch.ones(10, 1), batch_size=[10]))
        >>> buffer.sample(2)["pixels"].shape
        torch.Size([2, 4, 84, 84])
    """

    def __init__(
        self,
        max_size: int,
        keys: Sequence[NestedKey] = ("observation", ("next", "observation")),
        *,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(max_size, device=device)
        self._keys = list(keys)
        self._frames: np.ndarray | None = None  # [transition, key, frame] of bytes objects
        self._pool = FramePool()
        self._example = torch.empty(0)

    def set(self, cursor: Any, data: TensorDictBase, *, set_cursor: bool = True) -> None:
        stacks = torch.stack([data.get(key) for key in self._keys], data.ndim).cpu()
        shape = stacks.shape[data.ndim :]
        if self._frames is None:
            self._frames = np.empty((self.max_size, *shape[:2]), object)
            self._example = stacks.new_zeros(shape)
        if (shape, stacks.dtype) != (self._example.shape, self._example.dtype):
            raise ValueError(
                f"This storage holds {self._example.dtype} stacks of shape "
                f"{list(self._example.shape[1:])}, not {stacks.dtype} of {list(shape[1:])}."
            )
        super().set(cursor, data.exclude(*self._keys), set_cursor=set_cursor)
        pixels = stacks.reshape(*data.shape, *shape[:2], -1).view(torch.uint8).numpy()
        self._frames[_to_numpy_index(cursor)] = self._pool.add_frames(pixels, data.ndim + 2)

    def get(self, index: Any) -> TensorDictBase:
        data = super().get(index).copy()
        assert self._frames is not None
        frames = self._frames[: len(self)][_to_numpy_index(index)]
        for key_index, key in enumerate(self._keys):
            stacks = self._example.new_empty((*data.shape, *self._example.shape[1:]))
            copy_frames(frames[..., key_index, :], stacks.view(-1).view(torch.uint8).numpy())
            data.set(key, stacks)
        return data

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._frames is None:
            return state
        indices: dict[bytes, int] = {}
        layout = torch.from_numpy(index_frames(self._frames[: len(self)], indices))
        frames = torch.frombuffer(bytearray().join(indices), dtype=torch.uint8)
        frames = frames.view(len(indices), -1)
        return state | {"frames": frames, "layout": layout, "example": self._example}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if "frames" in state_dict:
            layout, self._example = state_dict["layout"].cpu(), state_dict["example"].cpu()
            frames = np.array([row.tobytes() for row in state_dict["frames"].cpu().numpy()], object)
            self._frames = np.empty((self.max_size, *layout.shape[1:]), object)
            self._frames[: len(layout)] = frames[layout.numpy()]

    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), Path(path) / "storage.pt")

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(torch.load(Path(path) / "storage.pt", weights_only=True))

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            raise RuntimeError(
                "FrameStackStorage cannot be shared between processes. Extend the buffer in the "
                "training process, with the batches that a collector yields."
            )
        return super().__getstate__()


def _to_numpy_index(index: Any) -> Any:
    if isinstance(index, tuple):
        (index,) = index
    return index.cpu().numpy() if isinstance(index, torch.Tensor) else index
