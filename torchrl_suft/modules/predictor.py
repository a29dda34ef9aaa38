"""Defines the value that SUFT stores and compares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.data.utils import _find_action_space
from torchrl.objectives.utils import _select_action_value

from torchrl_suft.modules.checksum import RowChecksum
from torchrl_suft.modules.utils import (
    check_has_keys,
    depends_on_training_mode,
    get_source_modules,
    get_state_keys,
    iter_steps,
    make_eval_view,
    refresh_views,
    run_steps,
)


def get_heads(output: TensorDictBase) -> dict[NestedKey, Tensor]:
    """Returns the entries of a critic that writes one key per head, in the stored order."""
    return {key: output.get(key) for key in sorted(output.keys(True, True), key=str)}


@dataclass(frozen=True)
class ValueReadout:
    """Turns the critics' outputs into values shaped ``[*batch, n_critics]``."""

    action_space: str | None
    action_key: NestedKey
    reduce_output: Callable[[Tensor], Tensor] | None

    def __call__(self, outputs: Sequence[Tensor], tensordict: TensorDictBase) -> Tensor:
        values = [self._read_value(output, tensordict) for output in outputs]
        return values[0] if len(values) == 1 else torch.cat(values, -1)

    def _read_value(self, output: Any, tensordict: TensorDictBase) -> Tensor:
        if isinstance(output, TensorDictBase):
            return self(list(get_heads(output).values()), tensordict)
        if self.reduce_output is not None:
            output = self.reduce_output(output)
        if self.action_space is None:
            return output.unsqueeze(-1) if output.ndim == tensordict.ndim else output
        action = tensordict.get(self.action_key, None)
        if action is None:
            raise KeyError(
                f"No {self.action_key!r} to select a value for. If the policy writes its action "
                "elsewhere, call loss.set_keys(action=...) before from_loss(loss)."
            )
        value = _select_action_value(self.action_space, action, output, keepdim=True)
        if output.dtype is torch.float16:
            # float16 marks a masked action with -65504, which is a plausible float32 value.
            value = value.masked_fill(value == torch.finfo(torch.float16).min, -torch.inf)
        return value


class ValuePredictor:
    """Describes a loss's critic, and computes the value that SUFT stores and compares.

    :meth:`SUFTMixin.make_value_predictor` returns one. The transform records that value and the
    loss recomputes it, both without dropout and with frozen batch statistics.

    Args:
        value_network (TensorDictModuleBase): the Q or V network that trains.
        value_key (NestedKey): the key of its output.

    Keyword Args:
        action_space (str or TensorSpec, optional): give it if the output has one value per action,
            to select that of the action taken. Defaults to ``None``.
        action_key (NestedKey, optional): the key of that action. Defaults to ``"action"``.
        params (TensorDictBase, optional): the loss's parameters of ``value_network``. With a batch
            dimension, they are the stacked weights of several critics. Defaults to the module's.
        reduce_output (callable, optional): maps the output, such as quantiles, to a value or to
            one value per action. It must be picklable. Defaults to ``None``.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.modules import MLP, QValueActor
        >>> from torchrl_suft import ValuePredictor
        >>> network = QValueActor(MLP(4, 2, num_cells=[16]), action_space="categorical")
        >>> predictor = ValuePredictor(network, "action_value", action_space="categorical")
        >>> batch = TensorDict(observation=torch.zeros(3, 4), action=[0, 1, 1], batch_size=3)
        >>> predictor(batch).shape
        torch.Size([3, 1])
    """

    def __init__(
        self,
        value_network: TensorDictModuleBase,
        value_key: NestedKey,
        *,
        action_space: str | TensorSpec | None = None,
        action_key: NestedKey = "action",
        params: TensorDictBase | None = None,
        reduce_output: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        check_has_keys(value_network, "value_network")
        self.value_network = value_network
        self.value_key = unravel_key(value_key)
        self.params = params
        self.is_stacked = params is not None and params.ndim > 0
        self.depends_on_training_mode = depends_on_training_mode(value_network)
        space = None if action_space is None else _find_action_space(action_space)
        self.readout = ValueReadout(space, unravel_key(action_key), reduce_output)
        self._view = make_eval_view(value_network)
        self._view_sources = get_source_modules(self._view)
        self._view_steps = list(iter_steps(self._view))
        self.in_keys = list(TensorDictSequential(*self._view_steps).in_keys)
        if space is not None and self.readout.action_key not in self.in_keys:
            self.in_keys.append(self.readout.action_key)

    def make_checksum(self, behavior_value_key: NestedKey) -> RowChecksum:
        """Returns the checksum of this predictor's values under ``behavior_value_key``."""
        # Samplers and unrolling rewrite the recurrent state and "is_init" of a valid row.
        state_keys = {key for step in self._view_steps for key in get_state_keys(step)}
        input_keys = [
            key for key in self.in_keys if key not in state_keys and "is_init" not in (key, key[-1])
        ]
        return RowChecksum(behavior_value_key, input_keys, self.is_stacked)

    def __call__(self, tensordict: TensorDictBase) -> Tensor:
        """Returns the current values, with gradients, shaped ``[*batch, n_critics]``."""
        refresh_views(self._view_sources)
        params = self.params
        if self.depends_on_training_mode:
            # Autograd saves the batch statistics, which the parent's pass then updates in place.
            params = TensorDict.from_module(self.value_network) if params is None else params
            params = params.apply(_clone_buffer)
        if params is None:
            outputs = [run_steps(self._view_steps, tensordict, self.value_key)]
            return self.readout(outputs, tensordict)
        outputs = []
        for member in params.unbind(0) if self.is_stacked else [params]:
            with member.to_module(self._view, preserve_module_state=False):
                outputs.append(run_steps(self._view_steps, tensordict, self.value_key))
        return self.readout(outputs, tensordict)


def _clone_buffer(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.clone()
