"""QMIX and VDN with the SUFT term."""

from __future__ import annotations

from typing import Literal

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import (
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import nn
from torchrl.data import TensorSpec
from torchrl.modules import (
    QValueActor,
)
from torchrl.objectives import QMixerLoss

from torchrl_suft.modules.predictor import ValuePredictor, ValueReadout
from torchrl_suft.objectives.common import SUFTMixin, get_init_arguments
from torchrl_suft.objectives.functional import LossFunction

_TAKEN_ACTION = "_suft_taken_action"


class _SelectLocalValue(TensorDictModuleBase):
    """Writes each agent's Q of the action taken, replacing that of the greedy action."""

    def __init__(self, action_space: str, action_value_key: NestedKey, out_key: NestedKey) -> None:
        super().__init__()
        self.in_keys, self.out_keys = [action_value_key, _TAKEN_ACTION], [out_key]
        self._readout = ValueReadout(action_space, _TAKEN_ACTION, None)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        value = self._readout([tensordict.get(self.in_keys[0])], tensordict)
        return tensordict.set(self.out_keys[0], value)


class SUFTQMixerLoss(SUFTMixin, QMixerLoss):
    """:class:`~torchrl.objectives.multiagent.QMixerLoss` with the SUFT term in ``"loss"``.

    It stores the mixed Q of the actions taken: one value for the team. The ``suft_`` arguments and
    the outputs are those of :class:`SUFTMixin`, and all of the parent's arguments apply.
    ``suft_coeff`` defaults to 1.0, which is untuned: the paper (https://arxiv.org/abs/2507.11269)
    uses it for DQN and did not test this agent.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule, TensorDictSequential
        >>> from torchrl.modules import MLP, QValueModule, VDNMixer
        >>> from torchrl_suft import BehaviorValueTransform, SUFTQMixerLoss
        >>> names = ("action", "action_value", "chosen_action_value")
        >>> keys = [("agents", name) for name in names]
        >>> net = TensorDictModule(MLP(4, 2, num_cells=[16]), ["observation"], [keys[1]])
        >>> actor = TensorDictSequential(net, QValueModule("categorical", keys[1], out_keys=keys))
        >>> mixer = TensorDictModule(VDNMixer(3, "cpu"), [keys[2]], ["chosen_action_value"])
        >>> loss = SUFTQMixerLoss(actor, mixer, action_space="categorical")
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> batch = TensorDict(observation=torch.rand(5, 3, 4), batch_size=5)
        >>> policy(batch)["behavior_value"].shape
        torch.Size([5, 1])
    """

    _captures_outputs = True

    def __init__(
        self,
        local_value_network: QValueActor | nn.Module,
        mixer_network: TensorDictModule | nn.Module,
        *,
        loss_function: str | None = "l2",
        delay_value: bool = True,
        gamma: float | None = None,
        action_space: str | TensorSpec | None = None,
        priority_key: str | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
    ) -> None:
        super().__init__(**get_init_arguments(locals()))

    def make_value_predictor(self) -> ValuePredictor:
        """Returns the local network and the mixer, applied to the actions taken."""
        keys = self.tensor_keys
        network = TensorDictSequential(
            # The local network overwrites the action with the greedy one.
            TensorDictModule(nn.Identity(), [keys.action], [_TAKEN_ACTION]),
            self.local_value_network,
            _SelectLocalValue(self.action_space, keys.action_value, keys.local_value),
            self.mixer_network,
        )
        return ValuePredictor(network, keys.global_value)

    def _capture_estimator_input(self, tensordict: TensorDictBase) -> None:
        self._suft_captured["outputs"] = [tensordict.get(self.tensor_keys.global_value)]
