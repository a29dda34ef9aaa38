"""REDQ with the SUFT term."""

from __future__ import annotations

from typing import Literal

from tensordict import TensorDictBase
from tensordict.nn import (
    TensorDictModule,
)
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.objectives import REDQLoss

from torchrl_suft.objectives.capture import capture_critics
from torchrl_suft.objectives.common import get_init_arguments
from torchrl_suft.objectives.ensemble import SUFTEnsembleMixin
from torchrl_suft.objectives.functional import LossFunction


class SUFTREDQLoss(SUFTEnsembleMixin, REDQLoss):
    """:class:`~torchrl.objectives.REDQLoss` with the SUFT term in ``"loss_qvalue"``.

    It stores each critic's Q, and averages their distances as the parent does. The ``suft_``
    arguments and the outputs are those of :class:`SUFTMixin`, and all of the parent's arguments
    apply. ``suft_coeff`` defaults to 0.6, which is untuned: the paper
    (https://arxiv.org/abs/2507.11269) uses it for SAC and did not test this agent.

    Examples:
        >>> from tensordict.nn import NormalParamExtractor, TensorDictModule
        >>> from torch import nn
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTREDQLoss
        >>> env = GymEnv("Pendulum-v1")
        >>> net = nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
        >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
        >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
        >>> loss = SUFTREDQLoss(actor, critic, action_spec=env.action_spec)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 10])
    """

    _adds_term_in_forward = True
    _vmap_qvalue_network00 = capture_critics("_vmap_qvalue_network00")

    def __init__(
        self,
        actor_network: TensorDictModule,
        qvalue_network: TensorDictModule | list[TensorDictModule],
        *,
        num_qvalue_nets: int = 10,
        sub_sample_len: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float = 0.1,
        max_alpha: float = 10.0,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: Literal["auto"] | float = "auto",
        delay_qvalue: bool = True,
        gSDE: bool = False,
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

    def _capture_critics_output(self, out: TensorDictBase, params: TensorDictBase) -> None:
        # The parent runs its detached, target and live critics in one call, in that order.
        values = out.get(self.tensor_keys.state_action_value)
        self._suft_captured["outputs"] = values[-self.num_qvalue_nets :].unbind(0)

    def _reduce_distances(self, distances: Tensor, tensordict: TensorDictBase) -> Tensor:
        # The parent reduces a loss shaped [n_critics, *batch] over all of its dimensions.
        rows = tensordict.unsqueeze(0)
        weights = self._maybe_get_priority_weight(rows)
        return self._reduce_loss(distances.movedim(-1, 0), rows, weights=weights)
