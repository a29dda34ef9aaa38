"""Inspects the wrapper chain of an env."""

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

# gymnasium.make adds these. They change no observation, action or reward.
DEFAULT_WRAPPERS = (OrderEnforcing, PassiveEnvChecker, TimeLimit)


def list_wrappers(env: gym.Env) -> list[gym.Wrapper]:
    """Returns the wrappers of ``env``, innermost first."""
    return [*list_wrappers(env.env), env] if isinstance(env, gym.Wrapper) else []


def has_only_default_wrappers(env: gym.Env) -> bool:
    return all(type(wrapper) in DEFAULT_WRAPPERS for wrapper in list_wrappers(env))


def get_time_limit(env: gym.Env) -> int | None:
    wrappers = [wrapper for wrapper in list_wrappers(env) if isinstance(wrapper, TimeLimit)]
    return min((wrapper._max_episode_steps for wrapper in wrappers), default=None)
