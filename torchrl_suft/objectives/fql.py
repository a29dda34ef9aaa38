"""Flow Q-learning with the SUFT term."""

from __future__ import annotations

from typing import Literal

from tensordict import TensorDictBase
from tensordict.nn import (
    TensorDictModule,
    TensorDictSequential,
)
from torch import Tensor
from torchrl.modules import (
    FlowMatchingPolicy,
    OneStepPolicy,
)
from torchrl.objectives import FQLLoss

from torchrl_suft.objectives.capture import capture_critics
from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.ensemble import SUFTEnsembleMixin
from torchrl_suft.objectives.functional import LossFunction


class SUFTFQLLoss(SUFTEnsembleMixin, FQLLoss):
    """:class:`~torchrl.objectives.FQLLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores each critic's Q, and averages their distances as the parent does. The ``suft_``
    arguments and the outputs are those of :class:`SUFTMixin`, and all of the parent's arguments
    apply. ``suft_coeff`` defaults to 0.6, which is untuned: the paper
    (https://arxiv.org/abs/2507.11269) uses it for SAC and did not test this agent.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, FlowMatchingPolicy, OneStepPolicy, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTFQLLoss
        >>> env = GymEnv("Pendulum-v1")
        >>> flow = FlowMatchingPolicy(MLP(5, 1, num_cells=[16]), action_dim=1)
        >>> actor = OneStepPolicy(MLP(4, 1, num_cells=[16]), action_dim=1)
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
        >>> loss = SUFTFQLLoss(flow, actor, critic)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 2])
    """

    _value_key_name = "value"
    _critic_reduction = "mean"
    qvalue_vmap = capture_critics("qvalue_vmap")

    def __init__(
        self,
        flow_policy: FlowMatchingPolicy | TensorDictSequential,
        actor_network: OneStepPolicy | TensorDictSequential,
        qvalue_network: TensorDictModule | list[TensorDictModule],
        *,
        num_qvalue_nets: int = 2,
        alpha: float = 10.0,
        q_aggregation: str = "mean",
        normalize_q_loss: bool = False,
        reduction: str = "mean",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(super().qvalue_loss, tensordict)
