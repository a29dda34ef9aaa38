"""Multi-agent PPO with the SUFT term."""

from __future__ import annotations

from typing import Any, Literal

from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor
from torchrl.modules import (
    ValueNorm,
)
from torchrl.objectives import IPPOLoss, MAPPOLoss

from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.functional import LossFunction
from torchrl_suft.objectives.ppo import SUFTPPOMixin


class _SUFTMultiAgentPPOMixin(SUFTPPOMixin):
    def _compute_distances(self, value: Tensor, stored: Tensor, mask: Tensor | None) -> Tensor:
        if self.value_norm is not None:  # the parent's distance is in these units
            value, stored = self.value_norm.normalize(value), self.value_norm.normalize(stored)
        return super()._compute_distances(value, stored, mask)


class SUFTMAPPOLoss(_SUFTMultiAgentPPOMixin, MAPPOLoss):
    """:class:`~torchrl.objectives.multiagent.MAPPOLoss` with the SUFT term in ``"loss_critic"``.

    It stores each agent's V. With ``value_norm``, both values are normalized by its current
    statistics. The ``suft_`` arguments and the outputs are those of :class:`SUFTMixin`, and all of
    the parent's arguments apply. ``suft_coeff`` defaults to 1.8, which is untuned: the paper
    (https://arxiv.org/abs/2507.11269) uses it for PPO on MuJoCo and did not test this agent.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import MultiAgentMLP, OneHotCategorical, ProbabilisticActor
        >>> from torchrl_suft import BehaviorValueTransform, SUFTMAPPOLoss
        >>> net = MultiAgentMLP(4, 2, n_agents=3, centralized=False, share_params=True)
        >>> net = TensorDictModule(net, ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
        >>> critic = MultiAgentMLP(4, 1, n_agents=3, centralized=True, share_params=True)
        >>> critic = TensorDictModule(critic, ["observation"], ["state_value"])
        >>> loss = SUFTMAPPOLoss(actor, critic)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> batch = TensorDict(observation=torch.rand(5, 3, 4), batch_size=5)
        >>> policy(batch)["behavior_value"].shape
        torch.Size([5, 3, 1])
    """

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential | None = None,
        critic_network: TensorDictModule | None = None,
        *,
        value_norm: ValueNorm | None = None,
        entropy_coeff: float | dict[str, float] = 0.01,
        normalize_advantage: bool = True,
        normalize_advantage_exclude_dims: tuple[int, ...] = (-2,),
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))


class SUFTIPPOLoss(_SUFTMultiAgentPPOMixin, IPPOLoss):
    """:class:`~torchrl.objectives.multiagent.IPPOLoss` with the SUFT term in ``"loss_critic"``.

    It stores each agent's V. With ``value_norm``, both values are normalized by its current
    statistics. The ``suft_`` arguments and the outputs are those of :class:`SUFTMixin`, and all of
    the parent's arguments apply. ``suft_coeff`` defaults to 1.8, which is untuned: the paper
    (https://arxiv.org/abs/2507.11269) uses it for PPO on MuJoCo and did not test this agent.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import MultiAgentMLP, OneHotCategorical, ProbabilisticActor
        >>> from torchrl_suft import BehaviorValueTransform, SUFTIPPOLoss
        >>> net = MultiAgentMLP(4, 2, n_agents=3, centralized=False, share_params=True)
        >>> net = TensorDictModule(net, ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
        >>> critic = MultiAgentMLP(4, 1, n_agents=3, centralized=False, share_params=True)
        >>> critic = TensorDictModule(critic, ["observation"], ["state_value"])
        >>> loss = SUFTIPPOLoss(actor, critic)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> batch = TensorDict(observation=torch.rand(5, 3, 4), batch_size=5)
        >>> policy(batch)["behavior_value"].shape
        torch.Size([5, 3, 1])
    """

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential | None = None,
        critic_network: TensorDictModule | None = None,
        *,
        value_norm: ValueNorm | None = None,
        entropy_coeff: float | dict[str, float] = 0.01,
        normalize_advantage: bool = True,
        normalize_advantage_exclude_dims: tuple[int, ...] = (-2,),
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))
