"""Hydra configs. Importing this package registers ``loss/suft_*`` and ``trainer/suft_*``."""

from __future__ import annotations

from importlib.util import find_spec

if find_spec("hydra") is None:
    raise ImportError("torchrl_suft.configs needs Hydra: pip install 'torchrl-suft[hydra]'")

from torchrl_suft.configs.objectives import (
    SUFTA2CLossConfig,
    SUFTClipPPOLossConfig,
    SUFTCQLLossConfig,
    SUFTCrossQLossConfig,
    SUFTDDPGLossConfig,
    SUFTDiscreteCQLLossConfig,
    SUFTDiscreteIQLLossConfig,
    SUFTDiscreteSACLossConfig,
    SUFTDistributionalDQNLossConfig,
    SUFTDQNLossConfig,
    SUFTFQLLossConfig,
    SUFTIPPOLossConfig,
    SUFTIQLLossConfig,
    SUFTKLPENPPOLossConfig,
    SUFTMAPPOLossConfig,
    SUFTPPOLossConfig,
    SUFTQMixerLossConfig,
    SUFTREDQLossConfig,
    SUFTReinforceLossConfig,
    SUFTSACLossConfig,
    SUFTTD3BCLossConfig,
    SUFTTD3LossConfig,
    SUFTTQCLossConfig,
)
from torchrl_suft.configs.trainers import (
    SUFTA2CTrainerConfig,
    SUFTCQLTrainerConfig,
    SUFTDDPGTrainerConfig,
    SUFTDQNTrainerConfig,
    SUFTIQLTrainerConfig,
    SUFTPPOTrainerConfig,
    SUFTReinforceTrainerConfig,
    SUFTSACTrainerConfig,
    SUFTTD3TrainerConfig,
)

__all__ = [
    "SUFTA2CLossConfig",
    "SUFTA2CTrainerConfig",
    "SUFTCQLLossConfig",
    "SUFTCQLTrainerConfig",
    "SUFTClipPPOLossConfig",
    "SUFTCrossQLossConfig",
    "SUFTDDPGLossConfig",
    "SUFTDDPGTrainerConfig",
    "SUFTDQNLossConfig",
    "SUFTDQNTrainerConfig",
    "SUFTDiscreteCQLLossConfig",
    "SUFTDiscreteIQLLossConfig",
    "SUFTDiscreteSACLossConfig",
    "SUFTDistributionalDQNLossConfig",
    "SUFTFQLLossConfig",
    "SUFTIPPOLossConfig",
    "SUFTIQLLossConfig",
    "SUFTIQLTrainerConfig",
    "SUFTKLPENPPOLossConfig",
    "SUFTMAPPOLossConfig",
    "SUFTPPOLossConfig",
    "SUFTPPOTrainerConfig",
    "SUFTQMixerLossConfig",
    "SUFTREDQLossConfig",
    "SUFTReinforceLossConfig",
    "SUFTReinforceTrainerConfig",
    "SUFTSACLossConfig",
    "SUFTSACTrainerConfig",
    "SUFTTD3BCLossConfig",
    "SUFTTD3LossConfig",
    "SUFTTD3TrainerConfig",
    "SUFTTQCLossConfig",
]
