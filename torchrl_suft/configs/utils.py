"""Utilities of the loss and trainer configs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from hydra.core.config_store import ConfigStore
from tensordict import NestedKey, unravel_key

ConfigClass = TypeVar("ConfigClass", bound=type)


def register_config(group: str, name: str) -> Callable[[ConfigClass], ConfigClass]:
    """Returns a decorator that stores a dataclass as the option ``name`` of ``group``."""

    def store_config(config_class: ConfigClass) -> ConfigClass:
        ConfigStore.instance().store(group=group, name=name, node=config_class)
        return config_class

    return store_config


def normalize_key(key: str | Sequence[str]) -> NestedKey:
    """Returns the tensordict key for a config's string or list."""
    return key if isinstance(key, str) else unravel_key(tuple(key))
