"""DDPG with the SUFT term."""

from __future__ import annotations

from typing import Literal

from tensordict import TensorDictBase
from tensordict.nn import (
    TensorDictModule,
)
from torch import Tensor
from torchrl.objectives import DDPGLoss

from torchrl_suft.modules.predictor import ValuePredictor
from torchrl_suft.objectives.common import SUFTMixin, get_init_arguments
from torchrl_suft.objectives.functional import LossFunction


class SUFTDDPGLoss(SUFTMixin, DDPGLoss):
    """:class:`~torchrl.objectives.DDPGLoss` with the SUFT term in ``"loss_value"``.

    It stores Q. The ``suft_`` arguments and the outputs are those of :class:`SUFTMixin`, and all of
    the parent's arguments apply. ``suft_coeff`` defaults to 0.6, which is untuned: the paper
    (https://arxiv.org/abs/2507.11269) uses it for SAC and did not test this agent.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, Actor, ValueOperator
        >>> from torchrl_suft import BehaviorValueTransform, SUFTDDPGLoss
        >>> env = GymEnv("Pendulum-v1")
        >>> actor = Actor(MLP(3, 1, num_cells=[16]))
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"])
        >>> loss = SUFTDDPGLoss(actor, critic)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 1])
    """

    default_suft_coeff = 0.6
    suft_loss_key = "loss_value"
    _adds_term_in_forward = False
    _captures_outputs = True

    def __init__(
        self,
        actor_network: TensorDictModule,
        value_network: TensorDictModule,
        *,
        loss_function: str = "l2",
        delay_actor: bool = False,
        delay_value: bool = True,
        gamma: float | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def make_value_predictor(self) -> ValuePredictor:
        """Returns the Q network."""
        key = self.tensor_keys.state_action_value
        return ValuePredictor(self.value_network, key, params=self.value_network_params)

    def loss_value(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critic's loss with the term added, and metadata with the SUFT metrics."""
        return self._call_with_term(self._capture_loss_value, tensordict)

    def _capture_loss_value(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metadata = super().loss_value(tensordict)
        self._suft_captured["outputs"] = [metadata["pred_value"].unsqueeze(-1)]
        return loss, metadata

    def loss_actor(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the parent's actor loss, which has no term."""
        with self._swap_lock.hold():
            return super().loss_actor(tensordict)
