"""Hydra configs for TorchRL's Trainers, with the recording of behavior values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from hydra.utils import get_method
from torchrl.collectors import BaseCollector
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase
from torchrl.objectives import DiscreteSACLoss, LossModule
from torchrl.trainers import Trainer
from torchrl.trainers.algorithms import TD3Trainer
from torchrl.trainers.algorithms import configs as torchrl_configs

from torchrl_suft.configs.utils import normalize_key, register_config
from torchrl_suft.transforms import BehaviorValueTransform

# Maps each network field of a trainer config to the names that losses have for that network.
_NETWORK_NAMES = {
    "actor_network": ("actor_network",),
    "critic_network": ("critic_network", "qvalue_network", "value_network"),
    "qvalue_network": ("qvalue_network",),
    "value_network": ("value_network", "local_value_network"),
}


def make_trainer(
    *,
    parent_factory: str,
    collector: partial[BaseCollector],
    loss_module: LossModule | partial[LossModule],
    **kwargs: Any,
) -> Trainer:
    """Builds a Trainer whose collector records the behavior values that ``loss_module`` reads.

    Keyword Args:
        parent_factory (str): the import path of TorchRL's factory for that Trainer.
        collector (functools.partial): the collector, not yet built.
        loss_module (LossModule or functools.partial): a SUFT loss.
        **kwargs: the other arguments of ``parent_factory``.
    """
    if isinstance(collector, BaseCollector):
        collector.shutdown()
        raise ValueError(
            "trainer.collector is already built, so its policy cannot record behavior values. "
            "Set collector._partial_=true."
        )
    if collector.keywords.get("policy_factory") is not None:
        raise ValueError(
            "collector.policy_factory builds policies that cannot record behavior values. "
            "Set collector.policy instead."
        )
    if (backend := kwargs.get("learner_backend", "local")) != "local":
        raise ValueError(f"SUFT trainers need trainer.learner_backend='local'; got {backend!r}.")

    # TorchRL builds a partial loss after the collector, whose policy here depends on the loss.
    is_partial = isinstance(loss_module, partial)
    loss: LossModule = _complete_loss(loss_module, collector, kwargs) if is_partial else loss_module
    if isinstance(loss, DiscreteSACLoss) and "action_key" in kwargs:
        # SACTrainer sets this key too, but after the transform has read it.
        loss.set_keys(action=normalize_key(kwargs["action_key"]))
    transform = BehaviorValueTransform.from_loss(loss)
    if not hasattr(loss, "actor_network") and "value_network" in kwargs:
        # Hydra builds one copy per reference. The Q network that acts must be the one that trains.
        name = next(name for name in _NETWORK_NAMES["value_network"] if hasattr(loss, name))
        kwargs["value_network"] = getattr(loss, name)

    def make_collector(**options: Any) -> BaseCollector:
        # The DQN and TD3 factories pass their own policy, with exploration.
        policy = {**collector.keywords, **options}["policy"]
        return collector(**{**options, "policy": transform.attach(policy)})

    trainer = get_method(parent_factory)(
        collector=make_collector, loss_module=(lambda **_: loss) if is_partial else loss, **kwargs
    )
    if isinstance(trainer, TD3Trainer):  # the other Trainers log the loss's output
        trainer.register_op("post_optim_log", loss.get_suft_metrics)
    return trainer


def _complete_loss(
    loss_factory: partial[LossModule], collector: partial[BaseCollector], fields: dict[str, Any]
) -> LossModule:
    """Builds a partial loss from the networks among a trainer config's ``fields``."""
    arguments, options = {}, loss_factory.keywords
    for field, names in _NETWORK_NAMES.items():
        if isinstance(fields.get(field), partial):
            fields[field] = fields[field]()
        if fields.get(field) is not None:
            arguments[next((name for name in names if name in options), field)] = fields[field]
    if "bounds" in options and options["bounds"] is None and options["action_spec"] is None:
        arguments["action_spec"] = _get_action_spec(collector)
    return loss_factory(**arguments)


def _get_action_spec(collector: partial[BaseCollector]) -> TensorSpec:
    source = collector.keywords["create_env_fn"]
    source = source if callable(source) else source[0]
    if isinstance(source, EnvBase):
        return source.action_spec_unbatched
    env = source(**collector.keywords.get("create_env_kwargs") or {})
    try:
        return env.action_spec_unbatched
    finally:
        env.close(raise_if_closed=False)


@dataclass
class SUFTTrainerConfig:
    """Routes a trainer config through :func:`make_trainer`. List it first among the bases."""

    _target_: str = "torchrl_suft.configs.trainers.make_trainer"


@register_config("trainer", "suft_dqn")
@dataclass
class SUFTDQNTrainerConfig(SUFTTrainerConfig, torchrl_configs.DQNTrainerConfig):
    """Hydra configuration for :class:`~torchrl.trainers.algorithms.DQNTrainer` with SUFT."""

    parent_factory: str = torchrl_configs.DQNTrainerConfig._target_


@register_config("trainer", "suft_ppo")
@dataclass
class SUFTPPOTrainerConfig(SUFTTrainerConfig, torchrl_configs.PPOTrainerConfig):
    """Hydra configuration for :class:`~torchrl.trainers.algorithms.PPOTrainer` with SUFT."""

    parent_factory: str = torchrl_configs.PPOTrainerConfig._target_


@register_config("trainer", "suft_a2c")
@dataclass
class SUFTA2CTrainerConfig(SUFTTrainerConfig, torchrl_configs.A2CTrainerConfig):
    """Hydra configuration for :class:`~torchrl.trainers.algorithms.A2CTrainer` with SUFT."""

    parent_factory: str = torchrl_configs.A2CTrainerConfig._target_


@register_config("trainer", "suft_reinforce")
@dataclass
class SUFTReinforceTrainerConfig(SUFTTrainerConfig, torchrl_configs.ReinforceTrainerConfig):
    """Hydra configuration for :class:`~torchrl.trainers.algorithms.ReinforceTrainer` with SUFT."""

    parent_factory: str = torchrl_configs.ReinforceTrainerConfig._target_


@register_config("trainer", "suft_sac")
@dataclass
class SUFTSACTrainerConfig(SUFTTrainerConfig, torchrl_configs.SACTrainerConfig):
    """Hydra configuration for :class:`~torchrl.trainers.algorithms.SACTrainer` with SUFT."""

    parent_factory: str = torchrl_configs.SACTrainerConfig._target_


@register_config("trainer", "suft_ddpg")
@dataclass
class SUFTDDPGTrainerConfig(SUFTTrainerConfig, torchrl_configs.DDPGTrainerConfig):
    """Hydra configuration for :class:`~torchrl.trainers.algorithms.DDPGTrainer` with SUFT."""

    parent_factory: str = torchrl_configs.DDPGTrainerConfig._target_


@register_config("trainer", "suft_td3")
@dataclass
class SUFTTD3TrainerConfig(SUFTTrainerConfig, torchrl_configs.TD3TrainerConfig):
    """Hydra configuration for :class:`~torchrl.trainers.algorithms.TD3Trainer` with SUFT."""

    parent_factory: str = torchrl_configs.TD3TrainerConfig._target_


@register_config("trainer", "suft_iql")
@dataclass
class SUFTIQLTrainerConfig(SUFTTrainerConfig, torchrl_configs.IQLTrainerConfig):
    """Hydra configuration for :class:`~torchrl.trainers.algorithms.IQLTrainer` with SUFT."""

    parent_factory: str = torchrl_configs.IQLTrainerConfig._target_


@register_config("trainer", "suft_cql")
@dataclass
class SUFTCQLTrainerConfig(SUFTTrainerConfig, torchrl_configs.CQLTrainerConfig):
    """Hydra configuration for :class:`~torchrl.trainers.algorithms.CQLTrainer` with SUFT."""

    parent_factory: str = torchrl_configs.CQLTrainerConfig._target_
