"""Inspects modules, and makes views of them that share their weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torchrl.modules import NoisyLinear

_LIBRARIES = ("torch", "tensordict", "torchrl")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_SEQUENTIAL_FORWARDS = (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward)


def check_has_keys(module: Any, argument_name: str) -> None:
    """Raises unless ``module`` declares the tensordict keys that it reads and writes."""
    if not isinstance(module, nn.Module) or not hasattr(module, "out_keys"):
        raise TypeError(
            f"{argument_name} must declare its in_keys and out_keys, and {type(module).__name__} "
            "does not. Wrap it in a TensorDictModule."
        )


def is_within(key: NestedKey, parent_key: NestedKey) -> bool:
    """Returns whether ``key`` is ``parent_key`` or nested in it."""
    key, parent_key = ((k,) if isinstance(k, str) else k for k in (key, parent_key))
    return key[: len(parent_key)] == parent_key


def iter_steps(module: TensorDictModuleBase) -> Iterator[TensorDictModuleBase]:
    """Yields the modules that ``module`` runs, in order, with nested sequences flattened."""
    module = getattr(module, "_orig_mod", module)  # unwraps torch.compile
    if type(module).forward in _SEQUENTIAL_FORWARDS and not module.partial_tolerant:
        children = module.module
        for child in children.values() if isinstance(children, nn.ModuleDict) else children:
            yield from iter_steps(child)
    else:
        yield module


def truncate_steps(
    steps: Sequence[TensorDictModuleBase], keys: set[NestedKey]
) -> list[TensorDictModuleBase]:
    """Returns ``steps`` up to the last one that writes any of ``keys``."""
    counts = (index + 1 for index, step in enumerate(steps) if keys.intersection(step.out_keys))
    return list(steps[: max(counts, default=0)])


def iter_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Yields the parameters and buffers of ``module``."""
    return chain(module.parameters(), module.buffers())


def get_state_keys(module: TensorDictModuleBase) -> list[NestedKey]:
    """Returns the recurrent state of ``module``: the keys that it writes for the next time step."""
    return [
        key[1] if len(key) == 2 else key[1:]
        for key in module.out_keys
        if isinstance(key, tuple) and key[0] == "next"
    ]


def depends_on_training_mode(module: nn.Module) -> bool:
    """Returns whether ``module`` contains dropout or batch normalization."""
    return any(
        (isinstance(layer, _DropoutNd) and layer.p > 0)
        or (isinstance(layer, (nn.RNNBase, nn.MultiheadAttention)) and layer.dropout > 0)
        or hasattr(layer, "running_mean")
        for layer in module.modules()
    )


def make_view(module: nn.Module, **attributes: Any) -> Any:
    """Returns a shallow copy of ``module`` that holds the same tensors, with ``attributes`` set."""
    view = object.__new__(type(module))
    vars(view).update(vars(module), **attributes)
    return view


def make_eval_view(module: nn.Module) -> Any:
    """Returns a view of ``module`` without dropout or updates of batch statistics.

    Calling ``module.eval()`` instead would race with a learner in another thread.
    """
    # NoisyLinear's noise is a buffer that the loss reads too, so its mode must stay the loss's.
    if isinstance(module, (TensorDictBase, NoisyLinear)):
        return module
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in eval mode
        return make_view(module, training=True, dropout=0.0)
    children = {
        name: None if child is None else make_eval_view(child)
        for name, child in module._modules.items()
    }
    view = make_view(module, training=False, _modules=children)
    if type(module).__module__.partition(".")[0] not in _LIBRARIES:
        vars(view)["suft_source"] = module
    return view


def get_source_modules(view: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Returns each view of a user-defined module within ``view``, paired with that module."""
    return [(v, vars(v)["suft_source"]) for v in view.modules() if "suft_source" in vars(v)]


def refresh_views(pairs: Sequence[tuple[nn.Module, nn.Module]]) -> None:
    """Copies plain attributes, which a user may have reassigned, from each module to its view."""
    for view, module in pairs:
        for name, value in module.__dict__.items():
            if name not in _MODULE_ATTRIBUTES:
                view.__dict__[name] = value


def run_steps(
    steps: Sequence[TensorDictModuleBase], tensordict: TensorDictBase, key: NestedKey
) -> Tensor:
    """Runs ``steps`` without writing to ``tensordict``, and returns their output under ``key``."""
    # A loss passes only batches, so a critic need not accept a single row.
    step, is_single_row = steps[0], not tensordict.ndim
    if (
        len(steps) == 1
        and type(step).forward is TensorDictModule.forward
        and len(step.out_keys_source) == 1
        and not (step._kwargs or step.method or step.method_kwargs)
        and not (step._forward_hooks or step._forward_pre_hooks)
    ):
        # The usual critic. On one observation, its wrapper costs half as much as its layers.
        inputs = [tensordict.get(in_key) for in_key in step.in_keys]
        if all(isinstance(entry, Tensor) for entry in inputs):
            value = step.module(*([entry[None] for entry in inputs] if is_single_row else inputs))
            if isinstance(value, Tensor):
                return value[0] if is_single_row else value
    tensordict = tensordict.unsqueeze(0) if is_single_row else tensordict.copy()
    for step in steps:
        tensordict = step(tensordict)
    return tensordict.get(key)[0] if is_single_row else tensordict.get(key)
