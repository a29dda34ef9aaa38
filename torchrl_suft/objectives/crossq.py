"""CrossQ with the SUFT term."""

from __future__ import annotations

from typing import Literal

from tensordict import TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.objectives import CrossQLoss

from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.ensemble import SUFTEnsembleMixin
from torchrl_suft.objectives.functional import LossFunction


class SUFTCrossQLoss(SUFTEnsembleMixin, CrossQLoss):
    """:class:`~torchrl.objectives.CrossQLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores each critic's Q, and sums their distances. Both values use the running statistics of
    batch normalization. The ``suft_`` arguments and the outputs are those of :class:`SUFTMixin`,
    and all of the parent's arguments apply. ``suft_coeff`` defaults to 0.6, which is untuned: the
    paper (https://arxiv.org/abs/2507.11269) uses it for SAC and did not test this agent.

    Examples:
        >>> from tensordict.nn import NormalParamExtractor, TensorDictModule
        >>> from torch import nn
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTCrossQLoss
        >>> env = GymEnv("Pendulum-v1")
        >>> net = nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
        >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
        >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
        >>> loss = SUFTCrossQLoss(actor, critic, action_spec=env.action_spec)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 2])
    """

    _captures_outputs = False  # the parent's pass uses the statistics of its batch

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        qvalue_network: TensorDictModule | list[TensorDictModule],
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: Literal["auto"] | float = "auto",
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
