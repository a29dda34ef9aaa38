"""Runs the live weights of a critic during collection, without gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import NoisyLinear

from torchrl_suft.modules.utils import (
    depends_on_training_mode,
    get_source_modules,
    is_within,
    iter_steps,
    iter_tensors,
    make_eval_view,
    refresh_views,
    run_steps,
)


class ModuleCritic:
    """One network, whose modules hold the weights that train."""

    def __init__(self, steps: Sequence[TensorDictModuleBase], value_key: NestedKey) -> None:
        self.steps = list(steps)
        self.value_key = value_key
        self.weights = nn.ModuleList(steps)
        self._views = [make_eval_view(step) for step in steps]
        self._view_sources = [pair for view in self._views for pair in get_source_modules(view)]

    def __call__(self, tensordict: TensorDictBase, first_step: int = 0) -> list[Tensor]:
        """Returns the output, given those of the steps before ``first_step``."""
        refresh_views(self._view_sources)
        return [run_steps(self._views[first_step:], tensordict, self.value_key)]

    def count_reusable_steps(self, policy: TensorDictModuleBase) -> int:
        """Returns how many leading steps ``policy`` runs as the loss would, and outputs."""
        policy_steps = list(iter_steps(policy))
        shared = []
        for step in self.steps:
            is_noisy = any(isinstance(layer, NoisyLinear) for layer in step.modules())
            if step not in policy_steps or is_noisy or depends_on_training_mode(step):
                break
            shared.append(step)
        remaining = self.steps[len(shared) :]
        inputs = {self.value_key, *(key for step in remaining for key in step.in_keys)}
        outputs = {key for step in shared for key in step.out_keys}
        required = {key for key in outputs if any(is_within(key, parent) for parent in inputs)}
        rewritten = {key for step in policy_steps if step not in shared for key in step.out_keys}
        return len(shared) if required <= set(policy.out_keys) - rewritten else 0

    def get_weights_outside(self, policy: nn.Module) -> nn.Module:
        """Returns the modules that a copy of ``policy`` needs besides its own."""
        modules, tensors = set(policy.modules()), set(iter_tensors(policy))

        def is_inside(step: nn.Module) -> bool:
            own_tensors = set(iter_tensors(step))
            return step in modules or (bool(own_tensors) and own_tensors <= tensors)

        return nn.ModuleList(step for step in self.steps if not is_inside(step))

    def find_copy(self, policy: TensorDictModuleBase) -> ModuleCritic | None:
        """Returns the leading steps of ``policy`` if they wrap or copy this critic's networks."""
        steps = list(iter_steps(policy))[: len(self.steps)]
        if list(map(_describe_step, steps)) != list(map(_describe_step, self.steps)):
            return None
        found = ModuleCritic(steps, self.value_key)
        original, candidate = list(self.weights.parameters()), list(found.weights.parameters())
        is_equal = len(original) == len(candidate) and all(
            a is b or (not nn.parameter.is_lazy(a) and a.equal(b.to(a)))
            for a, b in zip(original, candidate, strict=True)
        )
        return found if is_equal else None


def _describe_step(step: TensorDictModuleBase) -> tuple[Any, ...]:
    return type(getattr(step, "module", step)), step.in_keys, step.out_keys


class _StackedWeights(nn.Module):
    """The tensors of a loss's stacked parameters, as a plain module."""

    def __init__(self, params: TensorDictBase) -> None:
        super().__init__()
        self.names = {key: str(index) for index, key in enumerate(params.keys(True, True))}
        # Keeps the batch sizes of nested parameters, which multi-agent networks map over.
        self.layout = params.data[0].apply(lambda _: None, filter_empty=False).clear_device_()
        for key, name in self.names.items():
            tensor = params.get(key)
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                # A trunk shared through separate_losses is expanded, and so cannot be written to.
                self.register_buffer(name, tensor if tensor.stride(0) else tensor[:1])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _StackedWeights:
        # nn.Module would replace the buffers, which would then no longer be the loss's.
        for tensor in iter_tensors(self):
            tensor.data = fn(tensor.data)
        return self

    def get_member(self, index: int) -> TensorDictBase:
        member = self.layout.copy()
        for key, name in self.names.items():
            tensor = getattr(self, name).detach()
            member.set(key, tensor[index % len(tensor)])
        return member


class StackedCritic:
    """Several networks, whose weights a loss keeps stacked apart from the module it was given."""

    def __init__(
        self, network: TensorDictModuleBase, params: TensorDictBase, value_key: NestedKey
    ) -> None:
        self.value_key = value_key
        self.weights = _StackedWeights(params)
        self._member_count = params.shape[0]
        self._template = make_eval_view(network)
        self.steps = list(iter_steps(self._template))
        self._members: list[TensorDictModuleBase] = []
        self._view_sources: list[tuple[nn.Module, nn.Module]] = []
        self._bound_address = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_members": [], "_view_sources": [], "_bound_address": 0}

    def __call__(self, tensordict: TensorDictBase, first_step: int = 0) -> list[Tensor]:
        """Returns each member's output."""
        # The members hold views of the stacked weights, which is several times faster than vmap
        # on one observation. Views follow in-place updates; any other change moves the storage.
        address = 0 if torch.compiler.is_compiling() else getattr(self.weights, "0").data_ptr()
        if not address or address != self._bound_address:
            if not self._members:
                self._make_members()
            for index, member in enumerate(self._members):
                self.weights.get_member(index).to_module(member, preserve_module_state=False)
            self._bound_address = address
        refresh_views(self._view_sources)
        return [run_steps([member], tensordict, self.value_key) for member in self._members]

    def _make_members(self) -> None:
        sources = {id(module): module for _, module in get_source_modules(self._template)}
        self._members = [deepcopy(self._template, dict(sources)) for _ in range(self._member_count)]
        self._view_sources = [pair for m in self._members for pair in get_source_modules(m)]

    def count_reusable_steps(self, policy: TensorDictModuleBase) -> int:
        """Returns 0: each member has its own copy of a trunk that it shares with the actor."""
        return 0

    def get_weights_outside(self, policy: nn.Module) -> nn.Module:
        """Returns the modules that a copy of ``policy`` needs besides its own."""
        return self.weights
