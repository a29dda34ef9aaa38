"""SAC and discrete SAC with the SUFT term."""

from __future__ import annotations

from typing import Literal

from tensordict import TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.objectives import DiscreteSACLoss, SACLoss

from torchrl_suft.objectives.capture import capture_critics
from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.ensemble import SUFTEnsembleMixin
from torchrl_suft.objectives.functional import LossFunction


class SUFTSACLoss(SUFTEnsembleMixin, SACLoss):
    """:class:`~torchrl.objectives.SACLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores each critic's Q, and sums their distances. With ``value_network`` it averages them,
    because the parent then trains one critic on each row. The ``suft_`` arguments and the outputs
    are those of :class:`SUFTMixin`, and all of the parent's arguments apply. ``suft_coeff``
    defaults to 0.6, as in the paper (https://arxiv.org/abs/2507.11269).

    Examples:
        >>> from tensordict.nn import NormalParamExtractor, TensorDictModule
        >>> from torch import nn
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTSACLoss
        >>> env = GymEnv("Pendulum-v1")
        >>> net = nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
        >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
        >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
        >>> loss = SUFTSACLoss(actor, critic, action_spec=env.action_spec)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 2])
    """

    _vmap_qnetworkN0 = capture_critics("_vmap_qnetworkN0")

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        qvalue_network: TensorDictModule | list[TensorDictModule],
        value_network: TensorDictModule | None = None,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: Literal["auto"] | float = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        delay_value: bool = True,
        gamma: float | None = None,
        priority_key: str | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        scalar_output_mode: str | None = None,
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))
        if value_network is not None:
            self._critic_reduction, self._captures_outputs = "mean", False

    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(super().qvalue_v2_loss, tensordict)

    def qvalue_v1_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(super().qvalue_v1_loss, tensordict)


class SUFTDiscreteSACLoss(SUFTEnsembleMixin, DiscreteSACLoss):
    """:class:`~torchrl.objectives.DiscreteSACLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores each critic's Q of the action taken, and sums their distances. The ``suft_`` arguments
    and the outputs are those of :class:`SUFTMixin`, and all of the parent's arguments apply.
    ``suft_coeff`` defaults to 0.6, which is untuned: the paper (https://arxiv.org/abs/2507.11269)
    uses it for continuous SAC and did not test this agent.

    Examples:
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTDiscreteSACLoss
        >>> env = GymEnv("CartPole-v1")
        >>> net = TensorDictModule(MLP(4, 2, num_cells=[16]), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
        >>> critic = ValueOperator(MLP(4, 2, num_cells=[16]), out_keys=["action_value"])
        >>> loss = SUFTDiscreteSACLoss(actor, critic, action_space="one-hot", num_actions=2)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 2])
    """

    _value_key_name = "action_value"
    _vmap_qnetworkN0 = capture_critics("_vmap_qnetworkN0")

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        qvalue_network: TensorDictModule,
        *,
        action_space: str | TensorSpec | None = None,
        num_actions: int | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy_weight: float = 0.98,
        target_entropy: Literal["auto"] | float = "auto",
        delay_qvalue: bool = True,
        priority_key: str | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        scalar_output_mode: str | None = None,
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(super().qvalue_loss, tensordict)
