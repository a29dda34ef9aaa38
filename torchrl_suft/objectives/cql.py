"""Conservative Q-learning with the SUFT term."""

from __future__ import annotations

from typing import Literal

from tensordict import TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    dispatch,
)
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.modules import (
    QValueActor,
)
from torchrl.objectives import CQLLoss, DiscreteCQLLoss

from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.dqn import SUFTActionValueMixin
from torchrl_suft.objectives.ensemble import SUFTEnsembleMixin
from torchrl_suft.objectives.functional import LossFunction


class SUFTCQLLoss(SUFTEnsembleMixin, CQLLoss):
    """:class:`~torchrl.objectives.CQLLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores each critic's Q, and sums their distances. The ``suft_`` arguments and the outputs are
    those of :class:`SUFTMixin`, and all of the parent's arguments apply. ``suft_coeff`` defaults to
    0.6, which is untuned: the paper (https://arxiv.org/abs/2507.11269) uses it for SAC and did not
    test this agent.

    Examples:
        >>> from tensordict.nn import NormalParamExtractor, TensorDictModule
        >>> from torch import nn
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTCQLLoss
        >>> env = GymEnv("Pendulum-v1")
        >>> net = nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
        >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
        >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
        >>> loss = SUFTCQLLoss(actor, critic, action_spec=env.action_spec)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        qvalue_network: TensorDictModule | list[TensorDictModule],
        *,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: Literal["auto"] | float = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        gamma: float | None = None,
        temperature: float = 1.0,
        min_q_weight: float = 1.0,
        max_q_backup: bool = False,
        deterministic_backup: bool = True,
        num_random: int = 10,
        with_lagrange: bool = False,
        lagrange_thresh: float = 0.0,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def q_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(self._capture_q_loss, tensordict)

    def _capture_q_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        result = super().q_loss(tensordict)
        keys = self.tensor_keys.pred_q1, self.tensor_keys.pred_q2
        self._suft_captured["outputs"] = [tensordict.get(key) for key in keys]
        return result


class SUFTDiscreteCQLLoss(SUFTActionValueMixin, DiscreteCQLLoss):
    """:class:`~torchrl.objectives.DiscreteCQLLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores Q of the action taken. The term is halved, as the parent halves its TD loss. The
    ``suft_`` arguments and the outputs are those of :class:`SUFTMixin`, and all of the parent's
    arguments apply. ``suft_coeff`` defaults to 1.0, which is untuned: the paper
    (https://arxiv.org/abs/2507.11269) uses it for DQN and did not test this agent.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, QValueActor
        >>> from torchrl_suft import BehaviorValueTransform, SUFTDiscreteCQLLoss
        >>> env = GymEnv("CartPole-v1")
        >>> actor = QValueActor(MLP(4, 2, num_cells=[16]), spec=env.action_spec)
        >>> loss = SUFTDiscreteCQLLoss(actor, action_space=env.action_spec)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 1])
    """

    suft_loss_key = "loss_qvalue"
    _adds_term_in_forward = False

    def __init__(
        self,
        value_network: QValueActor | nn.Module,
        *,
        loss_function: str | None = "l2",
        delay_value: bool = True,
        gamma: float | None = None,
        action_space: str | TensorSpec | None = None,
        reduction: str | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    @dispatch
    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the TD loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(super().value_loss, tensordict)

    def _add_weighted(
        self, loss: Tensor, weight: Tensor, term: Tensor, distances: Tensor
    ) -> Tensor:
        return super()._add_weighted(loss, 0.5 * weight, term, distances)
