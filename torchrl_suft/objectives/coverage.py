"""Selects the rows that enter the SUFT term, and raises if many updates have none."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_suft.modules.checks import assert_true, is_in_function_transform
from torchrl_suft.modules.checksum import NO_VALUE, RowChecksum
from torchrl_suft.objectives.coefficient import CoefficientMixin
from torchrl_suft.objectives.functional import VALUE_LIMIT, check_same_shape

MAX_UNCOVERED_UPDATES = 500

_NO_COVERAGE = (
    f"suft_coverage was 0 for {MAX_UNCOVERED_UPDATES} updates. Likely causes: attach() was not "
    "called last, on the whole policy; the action or observation changes after recording; the "
    "buffer needs label(buffer); another critic was recorded than the one that trains."
)


class CoverageMixin(CoefficientMixin):
    """Reads the stored values, and computes ``"suft_coverage"``."""

    _suft_checksum: RowChecksum

    def _init_coverage(self, device: torch.device) -> None:
        count = torch.zeros((), dtype=torch.int64, device=device)
        self.register_buffer("_uncovered_update_count", count, persistent=False)

    def _read_behavior_value(
        self, value: Tensor, tensordict: TensorDictBase
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns the stored values, the rows that enter the term, and their fraction."""
        checksum = self._suft_checksum
        stored = tensordict.get(checksum.value_key, None)
        if self._suft_is_off and (stored is None or stored.shape != value.shape):
            # The term is only logged, so nothing that is stored or missing is an error.
            return value.detach(), None, value.new_zeros((), dtype=torch.float32)
        if stored is None:
            raise KeyError(
                f"{type(self).__name__} found no {checksum.value_key!r} in the batch. Collect with "
                "BehaviorValueTransform.from_loss(loss).attach(policy), called after any "
                "set_keys(). For older data, call the transform's label(buffer). A shared buffer "
                "keeps only the keys of its first write: append the transform to it before that."
            )
        check_same_shape(value, stored)
        mask, loss_mask = checksum.get_mask(tensordict), None
        if mask is not None:
            mask = self._expand_loss_mask(mask, value[..., 0])
        if self._suft_is_off:
            is_finite = (stored.abs() < VALUE_LIMIT).all(-1)
            mask = is_finite if mask is None else mask & is_finite
        for key in self._loss_mask_keys():
            if (rows := tensordict.get(key, None)) is not None:
                rows = self._expand_loss_mask(rows, value[..., 0]).bool()
                loss_mask = rows if loss_mask is None else loss_mask & rows
        if mask is None:
            self._count_uncovered_updates(None, tensordict)
            return stored, loss_mask, value.new_ones((), dtype=torch.float32)
        if loss_mask is None:
            coverage = mask.float().mean()
        else:
            mask = mask & loss_mask
            coverage = mask.sum() / loss_mask.sum().clamp_min(1)
        self._count_uncovered_updates(coverage, tensordict)
        return stored, mask, coverage

    def _count_uncovered_updates(self, coverage: Tensor | None, tensordict: TensorDictBase) -> None:
        """Raises if ``coverage`` stays 0, without a device synchronization; ``None`` means 1."""
        if self._suft_is_off or is_in_function_transform():
            return
        count = self._uncovered_update_count
        if coverage is None:
            count.zero_()
            return
        is_uncovered = coverage == 0
        if (checksum := tensordict.get(self._suft_checksum.key, None)) is not None:
            # The random frames of a recurrent policy are recorded as having no value.
            is_uncovered = is_uncovered & (checksum != NO_VALUE).any()
        count.add_(1).mul_(is_uncovered)
        assert_true(count < MAX_UNCOVERED_UPDATES, _NO_COVERAGE)
