"""Implicit Q-learning with the SUFT term."""

from __future__ import annotations

from typing import Literal

from tensordict import TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.objectives import DiscreteIQLLoss, IQLLoss

from torchrl_suft.objectives.capture import capture_critics
from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.ensemble import SUFTEnsembleMixin
from torchrl_suft.objectives.functional import LossFunction


class SUFTIQLLoss(SUFTEnsembleMixin, IQLLoss):
    """:class:`~torchrl.objectives.IQLLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores each critic's Q, and sums their distances. The V network has no term. The ``suft_``
    arguments and the outputs are those of :class:`SUFTMixin`, and all of the parent's arguments
    apply. ``suft_coeff`` defaults to 0.6, which is untuned: the paper
    (https://arxiv.org/abs/2507.11269) uses it for SAC and did not test this agent.

    Examples:
        >>> from tensordict.nn import NormalParamExtractor, TensorDictModule
        >>> from torch import nn
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTIQLLoss
        >>> env = GymEnv("Pendulum-v1")
        >>> net = nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
        >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
        >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
        >>> value = ValueOperator(MLP(3, 1, num_cells=[16]))
        >>> loss = SUFTIQLLoss(actor, critic, value)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 2])
    """

    _vmap_qvalue_networkN0 = capture_critics("_vmap_qvalue_networkN0")

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        qvalue_network: TensorDictModule | list[TensorDictModule],
        value_network: TensorDictModule | None,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        gamma: float | None = None,
        priority_key: str | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(super().qvalue_loss, tensordict)


class SUFTDiscreteIQLLoss(SUFTEnsembleMixin, DiscreteIQLLoss):
    """:class:`~torchrl.objectives.DiscreteIQLLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores each critic's Q of the action taken, and sums their distances. The V network has no
    term. The ``suft_`` arguments and the outputs are those of :class:`SUFTMixin`, and all of the
    parent's arguments apply. ``suft_coeff`` defaults to 0.6, which is untuned: the paper
    (https://arxiv.org/abs/2507.11269) uses it for SAC and did not test this agent.

    Examples:
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTDiscreteIQLLoss
        >>> env = GymEnv("CartPole-v1")
        >>> net = TensorDictModule(MLP(4, 2, num_cells=[16]), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
        >>> critic = ValueOperator(MLP(4, 2, num_cells=[16]), out_keys=["state_action_value"])
        >>> value = ValueOperator(MLP(4, 1, num_cells=[16]))
        >>> loss = SUFTDiscreteIQLLoss(actor, critic, value, action_space="one-hot")
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 2])
    """

    _vmap_qvalue_networkN0 = capture_critics("_vmap_qvalue_networkN0")

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        qvalue_network: TensorDictModule,
        value_network: TensorDictModule | None,
        *,
        action_space: str | TensorSpec | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        gamma: float | None = None,
        priority_key: str | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(super().qvalue_loss, tensordict)
