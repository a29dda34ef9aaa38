"""Validates rewards, and sums them before a wrapper normalizes them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import ClipReward, NormalizeReward

from torchrl_suft.experiments.envs.errors import make_value_error
from torchrl_suft.experiments.envs.wrappers import list_wrappers

SCALAR_TYPES = (float, int, np.floating, np.integer, np.bool_)


def convert_scalar(env_id: str, field: str, value: Any) -> float:
    """Accepts a real number, or an array or list of exactly one."""
    if isinstance(value, SCALAR_TYPES):
        return float(value)
    array = np.asarray(value, object)
    if array.size != 1 or not isinstance(array.item(), SCALAR_TYPES):
        raise make_value_error(env_id, field, value, "a single number")
    return float(array.item())


def find_reward_wrapper(env: gym.Env, added_wrapper_count: int) -> gym.Wrapper | None:
    """Returns the innermost wrapper whose rewards are not the env's own.

    A ``RewardWrapper`` that the env registers may define the task, so only those among the
    outermost ``added_wrapper_count`` qualify.
    """
    wrappers = list_wrappers(env)
    for index, wrapper in enumerate(wrappers):
        is_added = index >= len(wrappers) - added_wrapper_count
        if isinstance(wrapper, NormalizeReward | ClipReward) or (
            is_added and isinstance(wrapper, gym.RewardWrapper)
        ):
            return wrapper
    return None


class ReturnRecorder(gym.RewardWrapper):
    """Sums the rewards of the env that it wraps."""

    def __init__(self, env: gym.Env, env_id: str) -> None:
        super().__init__(env)
        self._env_id = env_id
        self._reward_sum = 0.0

    def reward(self, reward: Any) -> float:
        reward = convert_scalar(self._env_id, "reward", reward)
        self._reward_sum += reward
        return reward

    def pop_return(self) -> float:
        reward_sum, self._reward_sum = self._reward_sum, 0.0
        return reward_sum
