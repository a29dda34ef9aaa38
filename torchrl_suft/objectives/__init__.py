"""The SUFT term, and TorchRL's losses with the term added."""

from __future__ import annotations

from torchrl_suft.objectives.a2c import SUFTA2CLoss
from torchrl_suft.objectives.common import SUFTMixin
from torchrl_suft.objectives.cql import SUFTCQLLoss, SUFTDiscreteCQLLoss
from torchrl_suft.objectives.crossq import SUFTCrossQLoss
from torchrl_suft.objectives.ddpg import SUFTDDPGLoss
from torchrl_suft.objectives.dqn import SUFTDistributionalDQNLoss, SUFTDQNLoss
from torchrl_suft.objectives.fql import SUFTFQLLoss
from torchrl_suft.objectives.functional import suft_term
from torchrl_suft.objectives.iql import SUFTDiscreteIQLLoss, SUFTIQLLoss
from torchrl_suft.objectives.mappo import SUFTIPPOLoss, SUFTMAPPOLoss
from torchrl_suft.objectives.ppo import SUFTClipPPOLoss, SUFTKLPENPPOLoss, SUFTPPOLoss
from torchrl_suft.objectives.qmixer import SUFTQMixerLoss
from torchrl_suft.objectives.redq import SUFTREDQLoss
from torchrl_suft.objectives.reinforce import SUFTReinforceLoss
from torchrl_suft.objectives.sac import SUFTDiscreteSACLoss, SUFTSACLoss
from torchrl_suft.objectives.td3 import SUFTTD3BCLoss, SUFTTD3Loss
from torchrl_suft.objectives.tqc import SUFTTQCLoss

__all__ = [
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
    "suft_term",
]
