"""Reads the prediction that a parent loss computes, to save a second pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_suft.modules.utils import make_view
from torchrl_suft.objectives.common import SUFTMixin


def capture_critics(attribute_name: str) -> property:
    """Returns a property that wraps a loss's vmapped call of its critics, ``attribute_name``."""
    parent_name = f"_parent_{attribute_name.lstrip('_')}"

    def get_call(loss: Any) -> Callable[[TensorDictBase, Any], TensorDictBase]:
        def call_critics(tensordict: TensorDictBase, params: Any) -> TensorDictBase:
            out = getattr(loss, parent_name)(tensordict, params)
            if loss._suft_is_capturing:
                loss._capture_critics_output(out, params)
            return out

        return call_critics

    def set_call(loss: Any, call: Callable[[TensorDictBase, Any], TensorDictBase]) -> None:
        setattr(loss, parent_name, call)

    return property(get_call, set_call)


class NetworkCaptureMixin(SUFTMixin):
    """Reads the output of the parent's first call of the network named ``_captured_network``."""

    _captures_outputs = True
    _captured_network: str

    def _update_predictor(self) -> None:
        super()._update_predictor()
        network = getattr(self, self._captured_network)
        # A view replaces the network, so that the user's module stays unchanged.
        self._network_and_view = network, make_view(network, forward=self._call_network)

    def _call_network(self, tensordict: TensorDictBase) -> TensorDictBase:
        out = self._network_and_view[0].forward(tensordict)
        if "outputs" not in self._suft_captured:
            self._suft_captured["outputs"] = [out.get(self._suft_predictor.value_key)]
        return out

    def _run_parent(
        self, parent_method: Callable[[TensorDictBase], Any], tensordict: TensorDictBase
    ) -> tuple[Any, Tensor, Tensor | None]:
        name = self._captured_network
        modules = self.__dict__ if name in self.__dict__ else self._modules
        with self._swap_lock.hold():
            network, modules[name] = modules[name], self._network_and_view[1]
            try:
                return super()._run_parent(parent_method, tensordict)
            finally:
                modules[name] = network
