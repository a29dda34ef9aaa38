"""Computes behavior values, records them with a policy, and verifies them."""

from __future__ import annotations

from torchrl_suft.modules.predictor import ValuePredictor

__all__ = ["ValuePredictor"]
