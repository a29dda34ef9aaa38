"""The rule behind ``suft_coeff="auto"``. It is this project's extension, not the paper's."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

# Published results depend on these: a change needs a new test, on unseen tasks.
SMOOTHING = 0.01
ALIGNMENT_WEIGHT = 0.5
MARGIN = 0.1
STEEPNESS = 5.0


class AutoScale(nn.Module):
    """Computes the factor, between 0 and 1, by which ``suft_max_coeff`` is multiplied.

    The factor stays at 1 while bootstrapping increases the magnitude of the values, and decreases
    when the TD error correlates with ``value - behavior_value``. The buffer ``need`` is a running
    mean of that signal.
    """

    need: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("need", torch.zeros((), dtype=torch.float32))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> AutoScale:
        self.need = self.need.to(fn(self.need).device)  # half precision would lose its small steps
        return self

    def forward(
        self,
        value: Tensor,
        behavior_value: Tensor,
        target_value: Tensor,
        reward: Tensor | None,
        mask: Tensor | None,
    ) -> Tensor:
        """Updates ``need`` in training, and returns the scalar factor.

        The values are shaped ``[*batch, n_critics]``, and the others hold one number per row or per
        value. ``reward`` is ``None`` unless ``target_value`` is it plus a bootstrapped value.
        """
        if self.training and value.requires_grad:
            signal = self._compute_signal(value, behavior_value, target_value, reward, mask)
            # GradScaler skips a batch that overflows, which must not change this state either.
            step = (signal - self.need).nan_to_num(0.0, 0.0, 0.0)
            self.need.add_(step * SMOOTHING)
        return ((self.need + MARGIN).clamp(max=0) * STEEPNESS).exp()

    @torch.no_grad()
    def _compute_signal(
        self,
        value: Tensor,
        behavior_value: Tensor,
        target_value: Tensor,
        reward: Tensor | None,
        mask: Tensor | None,
    ) -> Tensor:
        shape, value = (*value.shape[:-1], -1), value.float()
        td_error, drift = (
            target_value.reshape(shape).float() - value,
            value - behavior_value.float(),
        )
        bootstrap_residual = (
            torch.zeros_like(td_error)
            if reward is None
            else td_error - reward.reshape(shape).float()
        )
        pairs = torch.stack(
            [value, td_error, torch.ones_like(drift), bootstrap_residual, drift, drift]
        )
        if mask is not None:
            pairs = pairs.where(mask.unsqueeze(-1), 0.0)
        left, right = pairs.reshape(2, 3, -1)
        inflation, alignment, rise = torch.cosine_similarity(left, right, -1)
        return inflation - ALIGNMENT_WEIGHT * alignment + rise.clamp(max=0)
