"""Adds a critic to the weights that collectors and Trainers send to their workers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from torchrl_suft.modules.utils import make_view

CARRIER_NAME = "behavior_critics"


class CriticCarrier(nn.Module):
    """A child module that ``TensorDict.from_module``, ``state_dict`` and ``to`` reach.

    ``parameters`` does not, so that the actor's optimizer never trains it, and neither does
    ``train``.
    """

    def __init__(self, critics: nn.Module) -> None:
        super().__init__()
        self.critics = critics
        self.register_load_state_dict_post_hook(_allow_missing_critics)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        return iter(())

    def train(self, mode: bool = True) -> CriticCarrier:
        return self


class SyncOnlyCarrier(CriticCarrier):
    """A carrier that only ``TensorDict.from_module`` reaches, for a loss that owns the critic."""

    def state_dict(self, *args: Any, destination: Any = None, **kwargs: Any) -> Any:
        return destination

    def _apply(self, fn: Any, recurse: bool = True) -> SyncOnlyCarrier:
        return self


def add_carrier(module: nn.Module, path: list[str], carrier: CriticCarrier) -> nn.Module:
    """Returns a view of ``module`` whose submodule at ``path`` has ``carrier`` as a child."""
    children = dict(module._modules)
    if path:
        children[path[0]] = add_carrier(module.get_submodule(path[0]), path[1:], carrier)
    else:
        children[CARRIER_NAME] = carrier
    return make_view(module, _modules=children, _without_carrier=module)


def remove_carrier(module: nn.Module) -> nn.Module:
    """Returns the module that :func:`add_carrier` made a view of, or else ``module``."""
    return vars(module).get("_without_carrier", module)


def _allow_missing_critics(module: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [key for key in keys.missing_keys if CARRIER_NAME not in key.split(".")]
