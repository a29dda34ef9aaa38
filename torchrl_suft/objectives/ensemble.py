"""The base of the losses with several stacked Q networks."""

from __future__ import annotations

from tensordict import TensorDictBase

from torchrl_suft.modules.predictor import ValuePredictor
from torchrl_suft.objectives.common import SUFTMixin


class SUFTEnsembleMixin(SUFTMixin):
    """Stores one value for each critic in ``qvalue_network_params``."""

    default_suft_coeff = 0.6
    suft_loss_key = "loss_qvalue"
    _adds_term_in_forward = False
    _captures_outputs = True  # through a capture_critics property
    _value_key_name = "state_action_value"

    def make_value_predictor(self) -> ValuePredictor:
        """Returns the stacked Q networks."""
        return ValuePredictor(
            self.qvalue_network,
            getattr(self.tensor_keys, self._value_key_name),
            action_space=getattr(self, "action_space", None),
            action_key=self.tensor_keys.action,
            params=self.qvalue_network_params,
        )

    def _capture_critics_output(self, out: TensorDictBase, params: TensorDictBase) -> None:
        if params is self.qvalue_network_params:  # not the target or detached copies
            self._suft_captured["outputs"] = out.get(self._suft_predictor.value_key).unbind(0)
