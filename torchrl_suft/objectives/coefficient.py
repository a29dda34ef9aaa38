"""The weight of the SUFT term."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from torchrl_suft.objectives.auto import AutoScale

if TYPE_CHECKING:
    from torchrl.objectives import LossModule as _Base
else:
    # As a LossModule, a mixin would have its forward wrapped by the metaclass once more.
    _Base = object


class CoefficientMixin(_Base):
    """Holds ``suft_coeff``, which is a number or ``"auto"``, and can change during training."""

    default_suft_coeff: float = 1.0
    _supports_auto = True

    def _init_coefficient(
        self, coeff: float | Literal["auto"] | None, max_coeff: float | None, reference: Tensor
    ) -> None:
        if max_coeff is not None and coeff != "auto":
            raise ValueError(
                f'suft_max_coeff is the cap of suft_coeff="auto"; got {max_coeff!r} with '
                f"suft_coeff={coeff!r}."
            )
        # A tensor lets compiled code and CUDA graphs follow a schedule. It is excluded from the
        # state dict so that checkpoints load into the parent and back.
        weight = torch.zeros((), dtype=reference.dtype, device=reference.device)
        self.register_buffer("_suft_weight", weight, persistent=False)
        self._suft_is_auto = False
        self.suft_max_coeff = self.default_suft_coeff if max_coeff is None else max_coeff
        self.suft_coeff = self.default_suft_coeff if coeff is None else coeff

    @property
    def suft_coeff(self) -> float | Literal["auto"]:
        """The weight of the term. Assign a number or ``"auto"`` to change it during training."""
        return "auto" if self._suft_is_auto else self._suft_coeff

    @suft_coeff.setter
    def suft_coeff(self, value: Any) -> None:
        is_auto = isinstance(value, str) and value == "auto"
        if value != 0:
            self._check_has_critic()
        if is_auto and not self._supports_auto:
            raise ValueError(
                f'suft_coeff="auto" needs a scalar target, and {type(self).__name__} has none. '
                "Give a number."
            )
        if not is_auto and (isinstance(value, str) or not math.isfinite(value) or value < 0):
            raise ValueError(
                f'suft_coeff must be a finite number, 0 or more, or "auto"; got {value!r}. '
                "0 turns SUFT off."
            )
        if is_auto and not self._suft_is_auto:
            with torch.device(self._suft_weight.device):
                self.suft_scale = AutoScale().train(self.training)
        elif self._suft_is_auto and not is_auto:
            del self.suft_scale
        self._suft_is_auto = is_auto
        self._set_weight(self.suft_max_coeff if is_auto else float(value))

    @property
    def suft_max_coeff(self) -> float:
        """The cap of ``suft_coeff="auto"``."""
        return self._suft_max_coeff

    @suft_max_coeff.setter
    def suft_max_coeff(self, value: float) -> None:
        if not 0 < value < math.inf:
            raise ValueError(
                'suft_max_coeff is the cap of suft_coeff="auto", a finite number above 0; '
                f"got {value!r}."
            )
        self._suft_max_coeff = float(value)
        if self._suft_is_auto:
            self._set_weight(self._suft_max_coeff)

    def _has_critic_loss(self) -> bool:
        return True

    def _check_has_critic(self) -> None:
        if not self._has_critic_loss():
            raise ValueError(
                "SUFT is part of the critic's loss, and this loss has none. "
                "Pass a critic_network and a critic_coeff above 0."
            )

    def _set_weight(self, value: float) -> None:
        self._suft_coeff, self._suft_is_off = value, value == 0
        self._suft_weight.fill_(value)

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Any:
        super()._apply(fn)
        self._suft_weight.fill_(self._suft_coeff)  # a cast would keep the old dtype's rounding
        return self
