"""The losses of one Q network over discrete actions, with the SUFT term."""

from __future__ import annotations

from functools import partial
from typing import Literal

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.modules import (
    DistributionalQValueActor,
    QValueActor,
)
from torchrl.objectives import DistributionalDQNLoss, DQNLoss

from torchrl_suft.modules.predictor import ValuePredictor
from torchrl_suft.objectives.capture import NetworkCaptureMixin
from torchrl_suft.objectives.common import SUFTMixin, get_init_arguments
from torchrl_suft.objectives.functional import LossFunction


class SUFTActionValueMixin(SUFTMixin):
    """Stores Q of the action taken, and reads the parent's Q from the value estimator's input."""

    _captures_outputs = True

    def make_value_predictor(self) -> ValuePredictor:
        """Returns the Q network, with the selection of the action taken."""
        return ValuePredictor(
            self.value_network,
            self.tensor_keys.action_value,
            action_space=self.action_space,
            action_key=self.tensor_keys.action,
            params=self.value_network_params,
        )

    def _capture_estimator_input(self, tensordict: TensorDictBase) -> None:
        self._suft_captured["outputs"] = [tensordict.get(self.tensor_keys.action_value)]


class SUFTDQNLoss(SUFTActionValueMixin, DQNLoss):
    """:class:`~torchrl.objectives.DQNLoss` with the SUFT term in ``"loss"``.

    It stores Q of the action taken. The ``suft_`` arguments and the outputs are those of
    :class:`SUFTMixin`, and all of the parent's arguments apply. ``suft_coeff`` defaults to 1.0, as
    in the paper (https://arxiv.org/abs/2507.11269).

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, QValueActor
        >>> from torchrl_suft import BehaviorValueTransform, SUFTDQNLoss
        >>> env = GymEnv("CartPole-v1")
        >>> actor = QValueActor(MLP(4, 2, num_cells=[16]), spec=env.action_spec)
        >>> loss = SUFTDQNLoss(actor, action_space=env.action_spec)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        value_network: QValueActor | nn.Module,
        *,
        loss_function: str | None = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        gamma: float | None = None,
        action_space: str | TensorSpec | None = None,
        priority_key: str | None = None,
        reduction: str | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))


class SUFTDistributionalDQNLoss(NetworkCaptureMixin, DistributionalDQNLoss):
    """:class:`~torchrl.objectives.DistributionalDQNLoss` with the SUFT term in ``"loss"``.

    It stores the mean of the distribution of the action taken. The distance defaults to ``"l2"``,
    and ``"auto"`` is not supported. The ``suft_`` arguments and the outputs are those of
    :class:`SUFTMixin`, and all of the parent's arguments apply. ``suft_coeff`` defaults to 1.0,
    which is untuned: the paper (https://arxiv.org/abs/2507.11269) uses it for DQN and did not test
    this agent.

    Examples:
        >>> import torch
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, DistributionalQValueActor
        >>> from torchrl_suft import BehaviorValueTransform, SUFTDistributionalDQNLoss
        >>> env, support = GymEnv("CartPole-v1"), torch.linspace(0, 100, 11)
        >>> net = MLP(4, (11, 2), num_cells=[16])
        >>> actor = DistributionalQValueActor(net, support, spec=env.action_spec)
        >>> loss = SUFTDistributionalDQNLoss(actor, gamma=0.99)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> env.rollout(5, policy)["behavior_value"].shape
        torch.Size([5, 1])
    """

    _supports_auto = False
    _captured_network = "value_network"

    def __init__(
        self,
        value_network: DistributionalQValueActor | nn.Module,
        *,
        gamma: float,
        delay_value: bool = True,
        priority_key: str | None = None,
        reduction: str | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def make_value_predictor(self) -> ValuePredictor:
        """Returns the Q network, with the mean of the distribution of the action taken."""
        return ValuePredictor(
            self.value_network,
            self.tensor_keys.action_value,
            action_space=self.action_space,
            action_key=self.tensor_keys.action,
            params=self.value_network_params,
            reduce_output=partial(_compute_mean_return, self.value_network_params["support"]),
        )


def _compute_mean_return(support: Tensor, log_probs: Tensor) -> Tensor:
    """Maps ``[*batch, n_atoms, n_actions]`` to ``[*batch, n_actions]``."""
    return (log_probs.exp() * support.to(log_probs.device).unsqueeze(-1)).sum(-2)
