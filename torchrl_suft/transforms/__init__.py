"""Records behavior values during collection."""

from __future__ import annotations

from torchrl_suft.transforms.behavior_value import BehaviorValueTransform

__all__ = ["BehaviorValueTransform"]
