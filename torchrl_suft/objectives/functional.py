"""The SUFT term as a pure function."""

from __future__ import annotations

from typing import Literal, get_args

import torch
from torch import Tensor
from torchrl.objectives.utils import distance_loss

from torchrl_suft.modules.checks import assert_true, is_readable

LossFunction = Literal["l1", "l2", "smooth_l1"]
_LOSS_FUNCTIONS = get_args(LossFunction)

# Far above any return, and below the dtype minimum that marks a masked action.
VALUE_LIMIT = 1e37

_INVALID_VALUE = (
    "A behavior value is NaN, infinite or that of a masked-out action. The network had diverged, "
    "or exploration ignored the action mask (pass action_mask_key to EGreedyModule, and add "
    "ActionMask to the env), or padded rows have no mask."
)


def check_loss_function(loss_function: str) -> None:
    """Raises unless ``loss_function`` names a distance that the term supports."""
    if loss_function not in _LOSS_FUNCTIONS:
        raise ValueError(
            f"Unknown SUFT loss function {loss_function!r}. Use one of {_LOSS_FUNCTIONS}."
        )


def compute_distances(
    value: Tensor, behavior_value: Tensor, loss_function: LossFunction, mask: Tensor | None
) -> Tensor:
    """Returns each critic's distance, shaped ``[*batch, n_critics]``; 0 outside ``mask``."""
    if behavior_value.requires_grad:
        behavior_value = behavior_value.detach()
    if value.dtype != behavior_value.dtype:
        dtype = torch.promote_types(value.dtype, behavior_value.dtype)
        value, behavior_value = value.to(dtype), behavior_value.to(dtype)
    if mask is not None:
        # Masked before the distance: a NaN masked after it would still reach the gradient.
        mask = mask.reshape(*value.shape[:-1], 1)
        value, behavior_value = value.where(mask, 0.0), behavior_value.where(mask, 0.0)
    # One invalid value makes the sum invalid, which takes fewer operations to test.
    total = behavior_value.sum(dtype=torch.float32)
    magnitude = abs(total.item()) if is_readable(total) else total.abs()
    assert_true(magnitude < VALUE_LIMIT, _INVALID_VALUE)
    return distance_loss(value, behavior_value, loss_function)


def check_same_shape(value: Tensor, behavior_value: Tensor) -> None:
    """Raises unless the stored values have the shape of the current ones."""
    if value.shape != behavior_value.shape:
        raise ValueError(
            f"The behavior values have shape {list(behavior_value.shape)} but the current values "
            f"have shape {list(value.shape)}. Both must be [*batch, n_critics]: record them with "
            "BehaviorValueTransform.from_loss(loss), from a loss with as many critics as this one."
        )


def suft_term(
    value: Tensor,
    behavior_value: Tensor,
    loss_function: LossFunction = "l2",
    *,
    mask: Tensor | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """Distance between a network's current values and the values it had when it acted.

    This is the unweighted term of https://arxiv.org/abs/2507.11269. Multiply it by a coefficient
    and add it to the value loss.

    Args:
        value (Tensor): current values, shaped ``[*batch, n_critics]``. The distance is summed over
            the last dimension, so keep it for a single critic. A vector is a batch of one critic.
        behavior_value (Tensor): stored values, of the same shape. No gradient reaches them.
        loss_function (str, optional): ``"l1"``, ``"l2"`` or ``"smooth_l1"``. Defaults to ``"l2"``.

    Keyword Args:
        mask (Tensor, optional): booleans shaped ``[*batch]`` or ``[*batch, 1]``. Rows that are
            ``False`` are ignored and may hold any value, including NaN.
        reduction (str, optional): ``"mean"`` (over the unmasked rows), ``"sum"`` or ``"none"``.
            Defaults to ``"mean"``.

    Returns:
        A scalar, or a tensor shaped ``[*batch]`` with ``reduction="none"``.

    Raises:
        RuntimeError: if an unmasked behavior value is not finite or belongs to a masked action.
            On CUDA this is a device-side assertion, which does not synchronize with the host.

    Examples:
        >>> import torch
        >>> from torchrl_suft import suft_term
        >>> value = torch.tensor([[1.0], [2.0]])
        >>> suft_term(value, behavior_value=torch.tensor([[1.0], [4.0]]))
        tensor(2.)
    """
    check_loss_function(loss_function)
    check_same_shape(value, behavior_value)
    if value.ndim == 1:
        value, behavior_value = value.unsqueeze(-1), behavior_value.unsqueeze(-1)
    rows = value.shape[:-1]
    if mask is not None and (mask.dtype != torch.bool or mask.shape not in (rows, (*rows, 1))):
        raise ValueError(
            f"mask must hold one boolean per row, shaped {list(rows)}; "
            f"got {mask.dtype} shaped {list(mask.shape)}."
        )
    term = compute_distances(value, behavior_value, loss_function, mask).sum(-1)
    if reduction == "none":
        return term
    if reduction == "sum":
        return term.sum()
    if reduction == "mean":
        return term.mean() if mask is None else term.sum() / mask.sum().clamp_min(1)
    raise ValueError(f"Unknown reduction {reduction!r}. Use 'mean', 'sum' or 'none'.")
