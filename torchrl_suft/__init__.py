"""SUFT for TorchRL (Fiskus and Shaham, 2025, https://arxiv.org/abs/2507.11269)."""
# ruff: noqa: F405

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "BehaviorValueTransform",
    "SUFTA2CLoss",
    "SUFTCQLLoss",
    "SUFTClipPPOLoss",
    "SUFTCrossQLoss",
    "SUFTDDPGLoss",
    "SUFTDQNLoss",
    "SUFTDiscreteCQLLoss",
    "SUFTDiscreteIQLLoss",
    "SUFTDiscreteSACLoss",
    "SUFTDistributionalDQNLoss",
    "SUFTFQLLoss",
    "SUFTIPPOLoss",
    "SUFTIQLLoss",
    "SUFTKLPENPPOLoss",
    "SUFTMAPPOLoss",
    "SUFTMixin",
    "SUFTPPOLoss",
    "SUFTQMixerLoss",
    "SUFTREDQLoss",
    "SUFTReinforceLoss",
    "SUFTSACLoss",
    "SUFTTD3BCLoss",
    "SUFTTD3Loss",
    "SUFTTQCLoss",
    "ValuePredictor",
    "suft_term",
]

if TYPE_CHECKING:
    from torchrl_suft.modules import *  # noqa: F403
    from torchrl_suft.objectives import *  # noqa: F403
    from torchrl_suft.transforms import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, so that `suft --help` and `suft report` need not wait for torch.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        packages = {"BehaviorValueTransform": "transforms", "ValuePredictor": "modules"}
        package = packages.get(name, "objectives")
        return getattr(import_module(f"{__name__}.{package}"), name)

    def __dir__() -> list[str]:
        return __all__
