"""Binds a stored behavior value to the row that it was computed for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor

from torchrl_suft.modules.checks import is_readable

# Stored buffers hold these checksums, so the constants are part of the storage format.
# Each checksum is an integer in [2**23, 2**24), which float32 represents exactly.
_MODULUS = 2**23 - 15
_BASE = 5_421_377
_OFFSET = 2**23

# The checksum of a row for which no value can be computed.
NO_VALUE = -1.0

_MIN_IMAGE_SIDE = 32
_PLAUSIBLE_MAGNITUDES = (1e-15, 1e12)


@cache
def _get_hash_weights(column_count: int, device: torch.device) -> Tensor:
    powers = [pow(_BASE, index + 1, _MODULUS) for index in range(column_count)]
    return torch.tensor(powers, dtype=torch.int64, device=device)


def _hash_rows(columns: list[Tensor], offset: int) -> Tensor:
    """Returns a polynomial hash of the float32 bits of each row, shaped ``[*batch, 1]``.

    Integer arithmetic is exact on every device, so a comparison needs no tolerance.
    """
    # Adding 0.0 turns -0.0 into 0.0, as TensorDict.clone() does.
    bits = torch.cat(columns, -1).float().add_(0.0).view(torch.int32)
    if not is_readable(bits):  # Inductor removes the addition from a traced graph
        bits = bits.masked_fill(bits == -(2**31), 0)
    total = (bits * _get_hash_weights(bits.shape[-1], bits.device)).sum(-1, keepdim=True)
    return total.remainder(_MODULUS).add_(offset).float()


# Opaque to torch.compile, which could otherwise fuse in an action with other rounding than stored.
_hash_rows_op = torch.library.custom_op(
    f"{__name__.replace('.', '_')}::hash_rows", _hash_rows, mutates_args=()
)


@_hash_rows_op.register_fake
def _make_fake_hash(columns: list[Tensor], offset: int) -> Tensor:
    return columns[0].new_empty((*columns[0].shape[:-1], 1), dtype=torch.float32)


def _add_columns(columns: list[Tensor], entry: Any, batch_dims: int) -> None:
    """Appends ``entry`` as ``[*batch, n]`` tensors, except images, which may be augmented."""
    if isinstance(entry, Tensor):
        feature_dims = entry.ndim - batch_dims
        if feature_dims == 1 and not entry.is_nested:
            columns.append(entry)
        elif feature_dims == 0:
            columns.append(entry.unsqueeze(-1))
        elif feature_dims == 2 and not entry.is_nested and min(entry.shape[-2:]) < _MIN_IMAGE_SIDE:
            columns.append(entry.flatten(batch_dims))
    elif isinstance(entry, TensorDictBase):
        for key in sorted(entry.keys()):
            _add_columns(columns, entry.get(key), batch_dims)


class RowChecksum:
    """Writes and verifies one checksum per row, of the value and the inputs that produced it.

    Args:
        value_key (NestedKey): the key of the behavior value.
        input_keys (sequence of NestedKey): the critic's inputs, with the action if it reads one.
        is_stacked (bool): whether the critic is a loss's stacked copy of a module. It changes the
            checksum, so that values of the module itself, which never trains, do not match.
    """

    def __init__(
        self, value_key: NestedKey, input_keys: Sequence[NestedKey], is_stacked: bool
    ) -> None:
        self.value_key = value_key = unravel_key(value_key)
        self.key = f"{value_key if isinstance(value_key, str) else '_'.join(value_key)}_checksum"
        self._input_keys = sorted(set(input_keys), key=str)
        self._offset = _OFFSET + is_stacked

    def compute(self, value: Tensor, tensordict: TensorDictBase) -> Tensor:
        """Returns the float32 checksum of each row, shaped ``[*batch, 1]``."""
        batch_dims = tensordict.batch_dims
        columns = [value if value.ndim == batch_dims + 1 else value.reshape(*tensordict.shape, -1)]
        for key in self._input_keys:
            _add_columns(columns, tensordict.get(key, None), batch_dims)
        if tensordict.device is None:  # its entries may be on different devices
            device = value.device
            columns = [c if c.device == device else c.to(device) for c in columns]
        if torch.compiler.is_compiling():
            return _hash_rows_op([column.detach() for column in columns], self._offset)
        return _hash_rows(columns, self._offset)

    def get_mask(self, tensordict: TensorDictBase) -> Tensor | None:
        """Returns which rows hold their own value, shaped ``[*batch]``; ``None`` means all."""
        value, stored = tensordict.get(self.value_key), tensordict.get(self.key, None)
        if stored is not None:
            expected = self.compute(value, tensordict)
            if is_readable(stored) and stored.equal(expected):  # saves the masking
                return None
        magnitude = value.abs().reshape(*tensordict.batch_size, -1).amax(-1)
        if stored is None:
            return magnitude != 0  # storages and padding fill the rows without a value with zeros

        # A storage that gains the checksum key holds 0 for its earlier rows, which are valid.
        # Uninitialized memory can hold 0 too, but seldom in every row and beside a plausible value.
        stored, (low, high) = stored.squeeze(-1), _PLAUSIBLE_MAGNITUDES
        is_zero = stored == 0
        is_well_formed = is_zero | (stored == NO_VALUE) | (stored.clamp(_OFFSET, 2**24) == stored)
        predates_key = is_zero & is_well_formed.all() & (magnitude > low) & (magnitude < high)
        return (stored == expected.squeeze(-1)) | predates_key
