"""REINFORCE with the SUFT term."""

from __future__ import annotations

from typing import Literal

from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torchrl.objectives import ReinforceLoss

from torchrl_suft.objectives.capture import NetworkCaptureMixin
from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.functional import LossFunction
from torchrl_suft.objectives.on_policy import SUFTOnPolicyMixin


class SUFTReinforceLoss(NetworkCaptureMixin, SUFTOnPolicyMixin, ReinforceLoss):
    """:class:`~torchrl.objectives.ReinforceLoss` with the SUFT term in ``"loss_value"``.

    It stores V. The term uses the unclipped value. The ``suft_`` arguments and the outputs are
    those of :class:`SUFTMixin`, and all of the parent's arguments apply. ``suft_coeff`` defaults to
    1.8, which is untuned: the paper (https://arxiv.org/abs/2507.11269) uses it for PPO on MuJoCo
    and did not test this agent.

    Examples:
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTReinforceLoss
        >>> env = GymEnv("CartPole-v1")
        >>> net = TensorDictModule(MLP(4, 2, num_cells=[16]), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]))
        >>> loss = SUFTReinforceLoss(actor, critic)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 1])
    """

    suft_loss_key = "loss_value"
    _captured_network = "critic_network"

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        critic_network: TensorDictModule | None = None,
        *,
        delay_value: bool = False,
        loss_critic_type: str = "smooth_l1",
        gamma: float | None = None,
        advantage_key: str | None = None,
        value_target_key: str | None = None,
        separate_losses: bool = False,
        functional: bool = True,
        actor: ProbabilisticTensorDictSequential | None = None,
        critic: ProbabilisticTensorDictSequential | None = None,
        reduction: str | None = None,
        clip_value: float | None = None,
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))
