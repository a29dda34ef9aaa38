"""Adds the SUFT keys to those of a parent loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, make_dataclass
from typing import Any

from tensordict import NestedKey

from torchrl_suft.objectives.coefficient import CoefficientMixin


class KeysMixin(CoefficientMixin):
    """Adds ``behavior_value`` to ``set_keys`` and ``in_keys``, and the metrics to ``out_keys``."""

    _suft_in_keys: Any = None
    _suft_out_keys: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        parent_keys = getattr(cls, "_AcceptedKeys", None)
        if parent_keys is None or "behavior_value" in parent_keys.__dataclass_fields__:
            return
        new_field = ("behavior_value", NestedKey, field(default="behavior_value"))
        keys = make_dataclass("_AcceptedKeys", [new_field], bases=(parent_keys,))
        keys.__module__, keys.__qualname__ = cls.__module__, f"{cls.__qualname__}._AcceptedKeys"
        cls._AcceptedKeys = cls.default_keys = keys

    def _extend_in_keys(self, keys: Sequence[NestedKey]) -> None:
        # Stored, because each call reads it and torch.compile cannot call the parent's property.
        self._suft_in_keys = list(dict.fromkeys([*getattr(super(), "in_keys", ()), *keys]))

    @property
    def in_keys(self) -> list[NestedKey]:
        """The parent's input keys, with the behavior value and its checksum."""
        return self._suft_in_keys

    @in_keys.setter
    def in_keys(self, keys: list[NestedKey]) -> None:
        self._in_keys = self._suft_in_keys = keys

    @property
    def out_keys(self) -> list[NestedKey]:
        """The parent's output keys, with the SUFT metrics."""
        if self._suft_out_keys is not None:
            return self._suft_out_keys
        keys = [*getattr(super(), "out_keys", ()), "suft_term", "suft_coverage"]
        return list(dict.fromkeys([*keys, "suft_coeff"] if self._suft_is_auto else keys))

    @out_keys.setter
    def out_keys(self, keys: list[NestedKey]) -> None:
        # A parent may assign its own keys in __init__; a later assignment is select_out_keys().
        if "_suft_is_auto" in vars(self):
            self._suft_out_keys = keys
        else:
            self._out_keys = self._out_keys_apparent = keys
