"""Gymnasium envs as the agents see them."""

import gymnasium as gym

from torchrl_suft.experiments.config.settings import Settings
from torchrl_suft.experiments.envs.errors import EnvError
from torchrl_suft.experiments.envs.resumable import ResumableEnv
from torchrl_suft.experiments.envs.spec import get_env_spec

__all__ = ["EnvError", "ResumableEnv", "make_env"]


def make_env(settings: Settings, seed: int, env: gym.Env | None = None) -> ResumableEnv:
    if get_env_spec(settings).is_atari:
        from torchrl_suft.experiments.envs.atari import ResumableAtariEnv

        return ResumableAtariEnv(settings, seed, env)
    return ResumableEnv(settings, seed, env)
