"""TQC with the SUFT term."""

from __future__ import annotations

from functools import partial
from typing import Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.objectives import TQCLoss

from torchrl_suft.modules.predictor import ValuePredictor
from torchrl_suft.objectives.capture import capture_critics
from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.ensemble import SUFTEnsembleMixin
from torchrl_suft.objectives.functional import LossFunction


class SUFTTQCLoss(SUFTEnsembleMixin, TQCLoss):
    """:class:`~torchrl.objectives.TQCLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores the mean of each critic's quantiles, and sums their distances. ``"auto"`` is not
    supported. The ``suft_`` arguments and the outputs are those of :class:`SUFTMixin`, and all of
    the parent's arguments apply. ``suft_coeff`` defaults to 0.6, which is untuned: the paper
    (https://arxiv.org/abs/2507.11269) uses it for SAC and did not test this agent.

    Examples:
        >>> from tensordict.nn import NormalParamExtractor, TensorDictModule
        >>> from torch import nn
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTTQCLoss
        >>> env = GymEnv("Pendulum-v1")
        >>> net = nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
        >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
        >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
        >>> critic = ValueOperator(MLP(4, 25, num_cells=[16]), ["observation", "action"])
        >>> loss = SUFTTQCLoss(actor, critic, action_spec=env.action_spec)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 5])
    """

    _supports_auto = False
    _vmap_qnetworkN0 = capture_critics("_vmap_qnetworkN0")

    def __init__(
        self,
        actor_network: ProbabilisticTensorDictSequential,
        qvalue_network: TensorDictModule | list[TensorDictModule],
        *,
        num_qvalue_nets: int = 5,
        top_quantiles_to_drop_per_net: int = 2,
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: Literal["auto"] | float = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: Literal["none", "mean", "sum"] | None = None,
        deactivate_vmap: bool = False,
        skip_done_states: bool = False,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        scalar_output_mode: Literal["exclude", "non_tensor"] | None = None,
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def make_value_predictor(self) -> ValuePredictor:
        """Returns the stacked Q networks, with the mean of their quantiles."""
        return ValuePredictor(
            self.qvalue_network,
            self.tensor_keys.state_action_value,
            params=self.qvalue_network_params,
            reduce_output=partial(torch.mean, dim=-1, keepdim=True),
        )

    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(super().qvalue_v2_loss, tensordict)
