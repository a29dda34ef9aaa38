"""TD3 and TD3+BC with the SUFT term."""

from __future__ import annotations

from typing import Literal

from tensordict import TensorDictBase
from tensordict.nn import (
    TensorDictModule,
)
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.objectives import TD3BCLoss, TD3Loss

from torchrl_suft.objectives.capture import capture_critics
from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.ensemble import SUFTEnsembleMixin
from torchrl_suft.objectives.functional import LossFunction


class SUFTTD3Loss(SUFTEnsembleMixin, TD3Loss):
    """:class:`~torchrl.objectives.TD3Loss` with the SUFT term in ``"loss_qvalue"``.

    It stores each critic's Q, and sums their distances. The ``suft_`` arguments and the outputs are
    those of :class:`SUFTMixin`, and all of the parent's arguments apply. ``suft_coeff`` defaults to
    0.6, which is untuned: the paper (https://arxiv.org/abs/2507.11269) uses it for SAC and did not
    test this agent.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, Actor, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTTD3Loss
        >>> env = GymEnv("Pendulum-v1")
        >>> actor = Actor(MLP(3, 1, num_cells=[16]))
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
        >>> loss = SUFTTD3Loss(actor, critic, action_spec=env.action_spec)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 2])
    """

    _vmap_qvalue_network00 = capture_critics("_vmap_qvalue_network00")

    def __init__(
        self,
        actor_network: TensorDictModule,
        qvalue_network: TensorDictModule | list[TensorDictModule],
        *,
        action_spec: TensorSpec | None = None,
        bounds: tuple[float, float] | None = None,
        num_qvalue_nets: int = 2,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        gamma: float | None = None,
        priority_key: str | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(super().value_loss, tensordict)


class SUFTTD3BCLoss(SUFTEnsembleMixin, TD3BCLoss):
    """:class:`~torchrl.objectives.TD3BCLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores each critic's Q, and sums their distances. The ``suft_`` arguments and the outputs are
    those of :class:`SUFTMixin`, and all of the parent's arguments apply. ``suft_coeff`` defaults to
    0.6, which is untuned: the paper (https://arxiv.org/abs/2507.11269) uses it for SAC and did not
    test this agent.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, Actor, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTTD3BCLoss
        >>> env = GymEnv("Pendulum-v1")
        >>> actor = Actor(MLP(3, 1, num_cells=[16]))
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
        >>> loss = SUFTTD3BCLoss(actor, critic, action_spec=env.action_spec)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 2])
    """

    _vmap_qvalue_network00 = capture_critics("_vmap_qvalue_network00")

    def __init__(
        self,
        actor_network: TensorDictModule,
        qvalue_network: TensorDictModule | list[TensorDictModule],
        *,
        action_spec: TensorSpec | None = None,
        bounds: tuple[float, float] | None = None,
        num_qvalue_nets: int = 2,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        alpha: float = 2.5,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        priority_key: str | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(super().qvalue_loss, tensordict)
