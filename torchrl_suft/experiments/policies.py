"""Loads and evaluates the policy that a run saved."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from torchrl_suft.experiments.agents import make_agent
from torchrl_suft.experiments.config.settings import Settings
from torchrl_suft.experiments.envs import EnvError, make_env
from torchrl_suft.experiments.envs.actions import make_action_decoder
from torchrl_suft.experiments.envs.factory import make_gym_env
from torchrl_suft.experiments.envs.normalization import (
    list_observation_transforms,
    load_normalization,
)
from torchrl_suft.experiments.envs.spec import get_env_spec, make_flattener
from torchrl_suft.experiments.envs.video import VideoRecorder
from torchrl_suft.experiments.envs.wrappers import get_time_limit
from torchrl_suft.experiments.errors import UsageError, format_first_line
from torchrl_suft.experiments.storage.checkpoints import load_tensors
from torchrl_suft.experiments.storage.migration import migrate_policy
from torchrl_suft.experiments.storage.run import Run

DEFAULT_MAX_STEPS = 27_000  # ALE's limit of 108,000 frames, at 4 frames per step


def load_env(directory: str | Path, **env_kwargs: Any) -> gym.Env:
    """Returns a run's Gymnasium env, with its wrappers and frozen normalization statistics."""
    settings = Run.read(Path(directory)).settings
    env = make_gym_env(settings.env, settings.env_kwargs, settings.wrappers, **env_kwargs)
    load_normalization(env, Path(directory))
    return env


def load_policy(directory: str | Path, *, normalize: bool = True) -> Callable[[Any], Any]:
    """Returns a run's policy, without exploration, from an observation to an action of its env.

    If the env has ``NormalizeObservation``, the policy takes that wrapper's input and applies the
    saved statistics. With ``normalize=False`` it takes the observations of :func:`load_env`.
    On Atari it takes the preprocessed (4, 84, 84) frame stack.
    """
    run = Run.read(Path(directory))
    compute_action = _load_checked_network(run)
    convert_observation = _make_observation_converter(run.settings)
    with closing(load_env(directory)) as env:
        transforms = list_observation_transforms(env) if normalize else []
        decode_action = make_action_decoder(env.action_space, run.settings.rescales_actions)

    def select_action(observation: Any) -> Any:
        for transform in transforms:
            observation = transform(observation)
        return decode_action(compute_action(convert_observation(observation)))

    return select_action


def evaluate(
    directory: str | Path,
    episodes: int = 10,
    seed: int = 1_000_000,
    *,
    max_steps: int | None = None,
    video_path: str | Path | None = None,
) -> list[float]:
    """Returns the episode returns of a run's policy, without exploration.

    Episodes are truncated after ``max_steps``, with a warning. It defaults to the larger of 27,000
    and the env's time limit. ``video_path`` is an .mp4 or .gif file that receives all episodes.
    """
    for name, value in {"episodes": episodes, "max_steps": max_steps}.items():
        if value is not None and value < 1:
            raise UsageError(f"{name} must be at least 1, not {value}.")
    run = Run.read(Path(directory))
    compute_action = _load_checked_network(run)
    with ExitStack() as stack:
        render_options = {"render_mode": "rgb_array"} if video_path else {}
        gym_env = stack.enter_context(closing(load_env(directory, **render_options)))
        recorder = None
        if video_path:
            recorder = VideoRecorder(gym_env, run.settings.env, Path(video_path))
            stack.callback(recorder.close)
        env = make_env(run.settings, seed, gym_env)
        max_steps = max_steps or max(DEFAULT_MAX_STEPS, get_time_limit(gym_env) or 0)
        truncated_count = 0
        while (return_count := len(env.returns)) < episodes:
            for _ in range(max_steps):
                observation, reward, *flags = env.step(compute_action(env.observation))
                env.check_step(observation, reward)
                if recorder:
                    recorder.record_frame()
                if any(flags):
                    env.reset()
                if len(env.returns) > return_count:  # on Atari, not at each lost life
                    break
            else:
                truncated_count += 1
                env.end_episode()
                env.reset()
    if truncated_count:
        warnings.warn(
            f"{truncated_count} of {episodes} episodes of {run.settings.env} were truncated at "
            f"max_steps={max_steps}.",
            stacklevel=2,
        )
    return env.returns[:episodes]


def _load_network(run: Run) -> Callable[[np.ndarray], Any]:
    """Returns a function from an observation of ``ResumableEnv`` to an action that it takes."""
    if not (path := run.directory / "policy.pt").exists():
        raise UsageError(f"{run.directory} has saved no policy yet. Train it further.")
    agent = make_agent(run.settings, run.seed)
    try:
        agent.actor.load_state_dict(migrate_policy(load_tensors(path), agent.state))
    except Exception as error:  # damage surfaces as any of zipfile's or torch's errors
        raise UsageError(f"{path} is damaged: {format_first_line(error)}") from error

    @torch.no_grad()
    def compute_action(observation: np.ndarray) -> Any:
        return agent.get_deterministic_action(torch.tensor(observation)[None])[0].tolist()

    return compute_action


def _load_checked_network(run: Run) -> Callable[[np.ndarray], Any]:
    network = _load_network(run)

    def compute_action(observation: np.ndarray) -> Any:
        action = network(observation)
        if not np.isfinite(action).all():
            raise UsageError(f"The policy in {run.directory} diverged: its action is {action}.")
        return action

    return compute_action


def _make_observation_converter(settings: Settings) -> Callable[[Any], np.ndarray]:
    """Returns a function from an env's observation to the network's input."""
    spec, flattener = get_env_spec(settings), make_flattener(settings)

    def convert_observation(observation: Any) -> np.ndarray:
        if spec.is_atari:
            if (shape := np.shape(observation)) != spec.observation_shape:
                raise UsageError(f"observation has shape {shape}, not {spec.observation_shape}.")
            return np.array(observation, spec.observation_dtype)
        try:
            array = flattener.flatten(observation)
        except EnvError:
            # An MLP policy also takes the result of gymnasium.spaces.flatten.
            is_flat = isinstance(observation, list | np.ndarray) and (
                np.asarray(observation, object).shape == spec.observation_shape
            )
            if spec.images or not is_flat:
                raise
            array = np.array(observation, spec.observation_dtype)
        flattener.check_finite(array)
        return array

    return convert_observation
