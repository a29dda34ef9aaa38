"""PPO with the SUFT term."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch
from tensordict import NestedKey
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor
from torchrl.modules import (
    ValueNorm,
)
from torchrl.objectives import ClipPPOLoss, KLPENPPOLoss, PPOLoss

from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.functional import LossFunction
from torchrl_suft.objectives.on_policy import SUFTOnPolicyMixin


class SUFTPPOMixin(SUFTOnPolicyMixin):
    """Reads the parent's unclipped value."""

    _captures_outputs = True

    def _critic_loss_inputs(
        self, target_return: Tensor, state_value: Tensor, old_state_value: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if self._suft_is_capturing:
            self._suft_captured["outputs"] = [state_value]
        return super()._critic_loss_inputs(target_return, state_value, old_state_value)


class SUFTPPOLoss(SUFTPPOMixin, PPOLoss):
    """:class:`~torchrl.objectives.PPOLoss` with the SUFT term in ``"loss_critic"``.

    It stores V. The term uses the unclipped value, and is scaled by ``critic_coeff`` like the rest
    of the critic's loss. The ``suft_`` arguments and the outputs are those of :class:`SUFTMixin`,
    and all of the parent's arguments apply. ``suft_coeff`` defaults to 1.8, which is untuned: the
    paper (https://arxiv.org/abs/2507.11269) uses it for clipped PPO on MuJoCo and did not test this
    agent.

    Examples:
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTPPOLoss
        >>> env = GymEnv("CartPole-v1")
        >>> net = TensorDictModule(MLP(4, 2, num_cells=[16]), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]))
        >>> loss = SUFTPPOLoss(actor, critic)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential | None = None,
        critic_network: TensorDictModule | None = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | Mapping[NestedKey, float] | None = None,
        log_explained_variance: bool = True,
        critic_coeff: float | None = None,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        advantage_norm: ValueNorm | None = None,
        gamma: float | None = None,
        separate_losses: bool = False,
        advantage_key: str | None = None,
        value_target_key: str | None = None,
        value_key: str | None = None,
        functional: bool = True,
        actor: ProbabilisticTensorDictSequential | None = None,
        critic: ProbabilisticTensorDictSequential | None = None,
        reduction: str | None = None,
        clip_value: float | None = None,
        delay_actor: bool = False,
        max_importance_ratio: float | None = None,
        device: torch.device | None = None,
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))


class SUFTClipPPOLoss(SUFTPPOMixin, ClipPPOLoss):
    """:class:`~torchrl.objectives.ClipPPOLoss` with the SUFT term in ``"loss_critic"``.

    It stores V. The term uses the unclipped value, and is scaled by ``critic_coeff`` like the rest
    of the critic's loss. The ``suft_`` arguments and the outputs are those of :class:`SUFTMixin`,
    and all of the parent's arguments apply. ``suft_coeff`` defaults to 1.8, the value that the
    paper (https://arxiv.org/abs/2507.11269) uses on MuJoCo; on Atari it uses 5.0.

    Examples:
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTClipPPOLoss
        >>> env = GymEnv("CartPole-v1")
        >>> net = TensorDictModule(MLP(4, 2, num_cells=[16]), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]))
        >>> loss = SUFTClipPPOLoss(actor, critic)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential | None = None,
        critic_network: TensorDictModule | None = None,
        *,
        clip_epsilon: float | tuple[float, float] = 0.2,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | Mapping[NestedKey, float] | None = None,
        critic_coeff: float | None = None,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        advantage_norm: ValueNorm | None = None,
        gamma: float | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        clip_value: bool | float | None = None,
        delay_actor: bool = False,
        max_importance_ratio: float | None = None,
        device: torch.device | None = None,
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))


class SUFTKLPENPPOLoss(SUFTPPOMixin, KLPENPPOLoss):
    """:class:`~torchrl.objectives.KLPENPPOLoss` with the SUFT term in ``"loss_critic"``.

    It stores V. The term uses the unclipped value, and is scaled by ``critic_coeff`` like the rest
    of the critic's loss. The ``suft_`` arguments and the outputs are those of :class:`SUFTMixin`,
    and all of the parent's arguments apply. ``suft_coeff`` defaults to 1.8, which is untuned: the
    paper (https://arxiv.org/abs/2507.11269) uses it for clipped PPO on MuJoCo and did not test this
    agent.

    Examples:
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTKLPENPPOLoss
        >>> env = GymEnv("CartPole-v1")
        >>> net = TensorDictModule(MLP(4, 2, num_cells=[16]), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]))
        >>> loss = SUFTKLPENPPOLoss(actor, critic)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential | None = None,
        critic_network: TensorDictModule | None = None,
        *,
        dtarg: float = 0.01,
        beta: float = 1.0,
        increment: float = 2,
        decrement: float = 0.5,
        samples_mc_kl: int = 1,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | Mapping[NestedKey, float] | None = None,
        critic_coeff: float | None = None,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        advantage_norm: ValueNorm | None = None,
        gamma: float | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        clip_value: float | None = None,
        delay_actor: bool = False,
        max_importance_ratio: float | None = None,
        device: torch.device | None = None,
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))
