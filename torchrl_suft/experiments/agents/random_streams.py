"""Random numbers that depend only on a run's seed and its step.

A run therefore draws the same numbers in any group of seeds, and after any resume.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
import torch


def _make_generator(seed: int, purpose: str, block_index: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(purpose.encode()), block_index, seed])


@contextmanager
def seed_torch(seed: int, purpose: str) -> Iterator[None]:
    """Seeds torch's CPU generator within the context, to initialize one network."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(_make_generator(seed, purpose, 0).integers(2**63)))
        yield


class StreamSpec(NamedTuple):
    """``purpose`` selects an independent stream, and ``shape`` is that of one seed's sample."""

    purpose: str
    distribution: Literal["random", "standard_normal"]
    shape: tuple[int, ...]


class PerSeedRandomStream:
    """``stream[index]`` is a float32 sample for each seed, shaped ``[seeds, *spec.shape]``."""

    def __init__(self, spec: StreamSpec, seeds: Sequence[int]) -> None:
        self._spec, self._seeds = spec, seeds
        # Sampled in blocks, because a call per seed and step would cost more than the step.
        self._block_length = min(1024, max(1, 2**16 // math.prod(spec.shape)))
        self._block_index = -1

    def __getitem__(self, index: int) -> np.ndarray:
        block_index, offset = divmod(index, self._block_length)
        if block_index != self._block_index:
            purpose, distribution, shape = self._spec
            generators = [_make_generator(seed, purpose, block_index) for seed in self._seeds]
            size = (self._block_length, *shape)
            blocks = [getattr(each, distribution)(size, np.float32) for each in generators]
            self._block, self._block_index = np.stack(blocks, 1), block_index
        return self._block[offset]
