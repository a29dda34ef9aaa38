"""Describes an env to the agents, and derives the settings that depend on it."""

import math
import random
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete, Space

from torchrl_suft.experiments.config.settings import (
    DQN,
    AgentName,
    Family,
    Settings,
    canonicalize_env_kwargs,
    resolve_settings,
)
from torchrl_suft.experiments.envs import actions
from torchrl_suft.experiments.envs.errors import EnvError
from torchrl_suft.experiments.envs.factory import make_gym_env
from torchrl_suft.experiments.envs.images import ImageSpec
from torchrl_suft.experiments.envs.observations import ObservationFlattener
from torchrl_suft.experiments.envs.rewards import find_reward_wrapper
from torchrl_suft.experiments.envs.wrappers import get_time_limit, has_only_default_wrappers
from torchrl_suft.experiments.errors import UsageError, require

ATARI_IMAGE = ImageSpec((4, 84, 84), 1 / 255)
ATARI_ACTION_REPEAT = 4


@dataclass(frozen=True)
class EnvSpec:
    """The observation that ``ResumableEnv`` returns, and the action that it takes.

    Outside Atari the observation is flat: each of ``images`` in CHW order and unscaled, then the
    vector features. ``action_size`` is the sum of ``action_choices``, or a Box's dimensions.
    """

    family: Family
    observation_shape: tuple[int, ...]
    observation_dtype: np.dtype
    images: tuple[ImageSpec, ...]
    action_size: int
    action_choices: tuple[int, ...]
    is_multi_discrete: bool
    is_bounded: bool

    @property
    def is_discrete(self) -> bool:
        """True for Discrete, MultiDiscrete and MultiBinary actions."""
        return bool(self.action_choices)

    @property
    def is_atari(self) -> bool:
        return self.family == "atari"


@dataclass(frozen=True)
class _EnvInfo:
    """What one instance of an env shows, whatever the agent and its settings."""

    family: Family
    observation_space: Space
    action_space: Space
    has_reward_wrapper: bool
    is_minatar: bool
    atari_settings: dict[str, Any]


@cache
def _inspect_env(env_id: str, env_kwargs: str, wrappers: tuple[str, ...]) -> _EnvInfo:
    with closing(make_gym_env(env_id, env_kwargs, wrappers)) as env:
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(env, name, None), Space):
                raise EnvError(f"{env_id} has {name} = {space!r}; expected a Gymnasium space.")
        if not isinstance(env.action_space, actions.SUPPORTED_SPACES):
            raise EnvError(
                f"{env_id} has actions in {env.action_space}. Wrap it to have Discrete, "
                "MultiDiscrete, MultiBinary or Box actions."
            )
        module = type(env.unwrapped).__module__
        family: Family = "mujoco" if module.startswith("gymnasium.envs.mujoco") else "other"
        atari_settings = {}
        if module == "ale_py.env":
            has_screen = len(env.observation_space.shape or ()) >= 2
            # ResumableAtariEnv drives the emulator itself, which would bypass other wrappers.
            if has_screen and isinstance(env.action_space, Discrete):
                family = "atari" if has_only_default_wrappers(env) else "other"
            atari_settings = _read_atari_settings(env, is_preprocessed=family == "atari")
        has_reward_wrapper = find_reward_wrapper(env, len(wrappers)) is not None
        spaces = env.observation_space, env.action_space
        return _EnvInfo(
            family, *spaces, has_reward_wrapper, module.startswith("minatar."), atari_settings
        )


def _read_atari_settings(env: gym.Env, is_preprocessed: bool) -> dict[str, Any]:
    repeat, frameskip = ATARI_ACTION_REPEAT if is_preprocessed else 1, env.unwrapped._frameskip
    frames_per_step: int | tuple[int, int] | None
    if not has_only_default_wrappers(env):
        frames_per_step = None  # a wrapper may skip frames too
    elif isinstance(frameskip, tuple):  # ALE's upper bound is exclusive
        frames_per_step = repeat * frameskip[0], repeat * (frameskip[1] - 1)
    else:
        frames_per_step = repeat * frameskip
    probability = env.unwrapped.ale.getFloat("repeat_action_probability")
    return {
        "frames_per_step": frames_per_step,
        "sticky_action_probability": round(probability, 6),  # ALE stores a float32
        "max_episode_steps": get_time_limit(env),
    }


def make_settings(agent: AgentName, env: str, **overrides: Any) -> Settings:
    """Builds the env, checks that the agent supports it, and resolves the defaults.

    Overrides that are ``None`` are ignored. ``env_kwargs`` is a JSON string or a mapping.
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    env_kwargs = canonicalize_env_kwargs(overrides.get("env_kwargs", {}))
    info = _inspect_env(env, env_kwargs, tuple(overrides.get("wrappers", ())))
    derived = {"encoder": "cnn", "raw_returns": info.has_reward_wrapper, **info.atari_settings}
    if info.family == "atari" and overrides.get("protocol") == "standard":
        derived["frames_per_step"] = ATARI_ACTION_REPEAT
    if agent == "ppo":
        derived["rescale_actions"] = actions.needs_rescaling(info.action_space)
    settings = resolve_settings(agent, env, info.family, **derived | overrides)
    validate_action_space(settings)
    if settings.encoder == "cnn" and not get_env_spec(settings).images:
        if "encoder" in overrides:
            raise UsageError(f"--encoder cnn needs images; {env} has {info.observation_space}.")
        return replace(settings, encoder="mlp")
    return settings


@cache
def get_env_spec(settings: Settings) -> EnvSpec:
    """Builds each env once; raises an :class:`EnvError` if that fails."""
    space = _get_env_info(settings).action_space
    if settings.family == "atari":
        require("cv2", "atari")
        observation: tuple = ATARI_IMAGE.shape, np.dtype(np.uint8), (ATARI_IMAGE,)
    else:
        flattener = make_flattener(settings)
        observation = (flattener.size,), flattener.dtype, flattener.images
    shape, dtype, images = observation
    choices = actions.get_action_choices(space)
    return EnvSpec(
        family=settings.family,
        observation_shape=shape,
        observation_dtype=dtype,
        images=images,
        action_size=sum(choices) or math.prod(space.shape),
        action_choices=choices,
        is_multi_discrete=isinstance(space, MultiDiscrete | MultiBinary),
        is_bounded=actions.is_bounded(space),
    )


def make_flattener(settings: Settings) -> ObservationFlattener:
    info = _get_env_info(settings)
    channel_order = settings.channel_order
    if channel_order == "auto" and info.is_minatar:  # Seaquest's shape is (10, 10, 10)
        channel_order = "last"
    return ObservationFlattener(
        settings.env, info.observation_space, channel_order if settings.encoder == "cnn" else None
    )


def uses_global_generator(settings: Settings) -> bool:
    """Whether the env uses NumPy's or Python's global generator, which a process's envs share."""
    return _detect_global_generator(settings.env, settings.env_kwargs, settings.wrappers)


@cache
def _detect_global_generator(*env_description: Any) -> bool:
    def read_states() -> tuple:
        _, key, position, *_ = np.random.get_state()
        return random.getstate(), np.asarray(key).tobytes(), position

    with closing(make_gym_env(*env_description)) as env:
        initial_states = read_states()
        with suppress(Exception):  # the run reports the env's error
            for seed in (0, 1):  # a second seed, in case the generators already have the first
                env.reset(seed=seed)
                env.step(env.action_space.sample())
        return read_states() != initial_states


def validate_action_space(settings: Settings) -> None:
    """Raises unless the agent supports the env's action space."""
    spec, agent = get_env_spec(settings), settings.agent
    found = f"{settings.env} has actions in {_get_env_info(settings).action_space}"
    if agent in DQN and spec.is_multi_discrete:
        raise UsageError(f"{agent} needs one Discrete action, but {found}. Use ppo.")
    if agent in DQN and not spec.is_discrete:
        raise UsageError(f"{agent} needs discrete actions, but {found}. Use sac or ppo.")
    if (agent == "sac" or settings.rescale_actions) and (spec.is_discrete or not spec.is_bounded):
        subject, remedy = ("sac", "Use ppo") if agent == "sac" else ("--rescale-actions", "Omit it")
        raise UsageError(
            f"{subject} needs bounded continuous actions with a range of at most "
            f"{actions.MAX_RANGE:,}, but {found}. {remedy}."
        )


def _get_env_info(settings: Settings) -> _EnvInfo:
    return _inspect_env(settings.env, settings.env_kwargs, settings.wrappers)
