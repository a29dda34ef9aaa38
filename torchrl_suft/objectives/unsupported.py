"""Explains why a loss has no behavior value."""

from __future__ import annotations

from torchrl.objectives import LossModule

_MODEL_BASED_PREFIXES = ("Dreamer", "TdMpc", "WorldModel", "ExponentialQuadraticCost")


def explain_unsupported_loss(loss: LossModule) -> str:
    """Returns the error message for a ``loss`` that does not derive from ``SUFTMixin``."""
    name, bases = type(loss).__name__, [cls.__name__ for cls in type(loss).__mro__]
    if any(base.startswith(_MODEL_BASED_PREFIXES) for base in bases):
        return (
            f"SUFT does not cover {name}, which is model-based: values are trained on latent or "
            "imagined states, which change with the world model and have no stored behavior value."
        )
    if "TransitiveQLoss" in bases:
        return (
            f"SUFT does not cover {name}: it draws each goal from later states when sampling, so "
            "no value for that goal existed when the agent acted."
        )
    return (
        f"{name} does not read behavior values. Use a SUFT loss such as SUFTDQNLoss, "
        "SUFTClipPPOLoss or SUFTSACLoss, or add SUFTMixin to a loss of your own."
    )
