"""Hydra configs for the SUFT losses."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING, ListConfig
from torchrl.objectives import LossModule
from torchrl.trainers.algorithms.configs import objectives as torchrl_configs

from torchrl_suft import objectives
from torchrl_suft.configs.utils import normalize_key, register_config

# As in TorchRL, one config can cover several classes, of which one field selects one.
_VARIANTS: dict[str, tuple[str, dict[Any, str]]] = {
    "SUFTSACLoss": ("discrete", {False: "SUFTSACLoss", True: "SUFTDiscreteSACLoss"}),
    "SUFTIQLLoss": ("discrete", {False: "SUFTIQLLoss", True: "SUFTDiscreteIQLLoss"}),
    "SUFTPPOLoss": (
        "loss_type",
        {"clip": "SUFTClipPPOLoss", "kl": "SUFTKLPENPPOLoss", "ppo": "SUFTPPOLoss"},
    ),
    "SUFTMAPPOLoss": ("loss_type", {"clip": "SUFTMAPPOLoss"}),
    "SUFTIPPOLoss": ("loss_type", {"clip": "SUFTIPPOLoss"}),
}


def make_loss(*, loss_class: str, **fields: Any) -> LossModule:
    """Builds a SUFT loss from the fields of its config.

    Keyword Args:
        loss_class (str): the name of a class in :mod:`torchrl_suft.objectives`.
        **fields: the arguments of that class. Those named ``*_key`` go to ``set_keys`` instead,
            and ``gamma`` goes to ``make_value_estimator`` unless the constructor requires it.
    """
    if loss_class in _VARIANTS:
        loss_class = _select_variant(loss_class, fields)
    arguments, keys = {}, {}
    for name, value in fields.items():
        value = tuple(value) if isinstance(value, (list, ListConfig)) else value
        if not name.endswith("_key"):
            arguments[name] = value
        elif value is not None:
            keys[name.removesuffix("_key")] = normalize_key(value)
    gamma = None if loss_class == "SUFTDistributionalDQNLoss" else arguments.pop("gamma", None)
    loss = getattr(objectives, loss_class)(**arguments)
    loss.set_keys(**keys)
    if gamma is not None:
        loss.make_value_estimator(gamma=gamma)
    return loss


def _select_variant(family: str, fields: dict[str, Any]) -> str:
    """Returns the class that ``fields`` selects, and removes the fields of the other classes."""
    selector, variants = _VARIANTS[family]
    if (choice := fields.pop(selector)) not in variants:
        raise ValueError(f"{selector} must be one of {list(variants)}; got {choice!r}.")
    accepted = {"gamma", *_get_argument_names(variants[choice])}
    for _, classes in _VARIANTS.values():
        for loss_class in classes.values():
            for name in _get_argument_names(loss_class) - accepted:
                fields.pop(name, None)
    return variants[choice]


def _get_argument_names(loss_class: str) -> set[str]:
    """Returns the arguments of a constructor, including those that it forwards as ``**kwargs``."""
    names: set[str] = set()
    for base in getattr(objectives, loss_class).__mro__:
        if "__init__" in vars(base):
            signature = inspect.getfullargspec(base.__init__)
            names.update(signature.args, signature.kwonlyargs)
            if signature.varkw is None:
                break
    return names


@dataclass
class SUFTLossConfig:
    """The fields of :class:`~torchrl_suft.SUFTMixin`. List it first among the bases."""

    suft_coeff: int | float | str | None = None  # OmegaConf does not convert int within a union
    suft_max_coeff: float | None = None
    suft_loss_function: str | None = None
    behavior_value_key: Any = None
    _target_: str = "torchrl_suft.configs.objectives.make_loss"


@register_config("loss", "suft_dqn")
@dataclass
class SUFTDQNLossConfig(SUFTLossConfig, torchrl_configs.DQNLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTDQNLoss`."""

    loss_class: str = "SUFTDQNLoss"


@register_config("loss", "suft_distributional_dqn")
@dataclass
class SUFTDistributionalDQNLossConfig(SUFTLossConfig, torchrl_configs.LossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTDistributionalDQNLoss`."""

    loss_class: str = "SUFTDistributionalDQNLoss"
    value_network: Any = None
    gamma: float = MISSING
    delay_value: bool = True
    priority_key: Any = None
    reduction: str | None = None
    use_prioritized_weights: str | bool = "auto"


@register_config("loss", "suft_mixer")
@dataclass
class SUFTQMixerLossConfig(SUFTLossConfig, torchrl_configs.QMixerLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTQMixerLoss`."""

    loss_class: str = "SUFTQMixerLoss"


@register_config("loss", "suft_ppo")
@dataclass
class SUFTPPOLossConfig(SUFTLossConfig, torchrl_configs.PPOLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTPPOLoss` and its subclasses.

    ``loss_type`` selects the class, and defaults to ``"clip"`` as in TorchRL.
    """

    loss_class: str = "SUFTPPOLoss"


@register_config("loss", "suft_clip_ppo")
@dataclass
class SUFTClipPPOLossConfig(SUFTPPOLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTClipPPOLoss`."""

    loss_type: str = "clip"


@register_config("loss", "suft_klpen_ppo")
@dataclass
class SUFTKLPENPPOLossConfig(SUFTPPOLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTKLPENPPOLoss`."""

    loss_type: str = "kl"


@register_config("loss", "suft_mappo")
@dataclass
class SUFTMAPPOLossConfig(SUFTPPOLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTMAPPOLoss`."""

    loss_class: str = "SUFTMAPPOLoss"
    value_norm: Any = None
    entropy_coeff: float | None = 0.01
    normalize_advantage: bool = True
    normalize_advantage_exclude_dims: tuple = (-2,)


@register_config("loss", "suft_ippo")
@dataclass
class SUFTIPPOLossConfig(SUFTMAPPOLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTIPPOLoss`."""

    loss_class: str = "SUFTIPPOLoss"


@register_config("loss", "suft_a2c")
@dataclass
class SUFTA2CLossConfig(SUFTLossConfig, torchrl_configs.A2CLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTA2CLoss`."""

    loss_class: str = "SUFTA2CLoss"


@register_config("loss", "suft_reinforce")
@dataclass
class SUFTReinforceLossConfig(SUFTLossConfig, torchrl_configs.ReinforceLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTReinforceLoss`."""

    loss_class: str = "SUFTReinforceLoss"


@register_config("loss", "suft_sac")
@dataclass
class SUFTSACLossConfig(SUFTLossConfig, torchrl_configs.SACLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTSACLoss`."""

    loss_class: str = "SUFTSACLoss"


@register_config("loss", "suft_discrete_sac")
@dataclass
class SUFTDiscreteSACLossConfig(SUFTSACLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTDiscreteSACLoss`."""

    discrete: bool = True


@register_config("loss", "suft_ddpg")
@dataclass
class SUFTDDPGLossConfig(SUFTLossConfig, torchrl_configs.DDPGLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTDDPGLoss`."""

    loss_class: str = "SUFTDDPGLoss"


@register_config("loss", "suft_td3")
@dataclass
class SUFTTD3LossConfig(SUFTLossConfig, torchrl_configs.TD3LossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTTD3Loss`."""

    loss_class: str = "SUFTTD3Loss"


@register_config("loss", "suft_td3_bc")
@dataclass
class SUFTTD3BCLossConfig(SUFTTD3LossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTTD3BCLoss`."""

    loss_class: str = "SUFTTD3BCLoss"
    alpha: float = 2.5


@register_config("loss", "suft_iql")
@dataclass
class SUFTIQLLossConfig(SUFTLossConfig, torchrl_configs.IQLLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTIQLLoss`."""

    loss_class: str = "SUFTIQLLoss"


@register_config("loss", "suft_discrete_iql")
@dataclass
class SUFTDiscreteIQLLossConfig(SUFTIQLLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTDiscreteIQLLoss`."""

    discrete: bool = True


@register_config("loss", "suft_cql")
@dataclass
class SUFTCQLLossConfig(SUFTLossConfig, torchrl_configs.CQLLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTCQLLoss`."""

    loss_class: str = "SUFTCQLLoss"


@register_config("loss", "suft_discrete_cql")
@dataclass
class SUFTDiscreteCQLLossConfig(SUFTLossConfig, torchrl_configs.LossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTDiscreteCQLLoss`."""

    loss_class: str = "SUFTDiscreteCQLLoss"
    value_network: Any = None
    loss_function: str = "l2"
    delay_value: bool = True
    gamma: float | None = None
    action_space: Any = None
    reduction: str | None = None
    use_prioritized_weights: str | bool = "auto"


@register_config("loss", "suft_fql")
@dataclass
class SUFTFQLLossConfig(SUFTLossConfig, torchrl_configs.FQLLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTFQLLoss`."""

    loss_class: str = "SUFTFQLLoss"


@register_config("loss", "suft_tqc")
@dataclass
class SUFTTQCLossConfig(SUFTLossConfig, torchrl_configs.TQCLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTTQCLoss`."""

    loss_class: str = "SUFTTQCLoss"
    gamma: float | None = None


@dataclass
class _EntropyLossConfig(SUFTLossConfig, torchrl_configs.LossConfig):
    """The fields that CrossQ and REDQ share."""

    actor_network: Any = None
    qvalue_network: Any = None
    num_qvalue_nets: int = 2
    loss_function: str = "smooth_l1"
    alpha_init: float = 1.0
    min_alpha: float | None = None
    max_alpha: float | None = None
    action_spec: Any = None
    fixed_alpha: bool = False
    target_entropy: int | float | str = "auto"
    gamma: float | None = None
    priority_key: Any = None
    separate_losses: bool = False
    reduction: str | None = None
    deactivate_vmap: bool = False
    scalar_output_mode: str | None = None
    use_prioritized_weights: str | bool = "auto"


@register_config("loss", "suft_crossq")
@dataclass
class SUFTCrossQLossConfig(_EntropyLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTCrossQLoss`."""

    loss_class: str = "SUFTCrossQLoss"


@register_config("loss", "suft_redq")
@dataclass
class SUFTREDQLossConfig(_EntropyLossConfig):
    """Hydra configuration for :class:`~torchrl_suft.SUFTREDQLoss`."""

    loss_class: str = "SUFTREDQLoss"
    num_qvalue_nets: int = 10
    sub_sample_len: int = 2
    min_alpha: float | None = 0.1
    max_alpha: float | None = 10.0
    delay_qvalue: bool = True
    gSDE: bool = False
