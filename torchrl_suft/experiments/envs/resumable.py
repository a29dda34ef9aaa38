"""A Gymnasium env as the agents see it: one validated observation array, and resumable."""

import json
from pathlib import Path
from typing import Any
from zlib import crc32

import gymnasium as gym
import numpy as np

from torchrl_suft.experiments.config.settings import Settings
from torchrl_suft.experiments.envs import normalization
from torchrl_suft.experiments.envs.actions import make_action_decoder
from torchrl_suft.experiments.envs.errors import EnvError, make_call_error, make_value_error
from torchrl_suft.experiments.envs.factory import make_gym_env
from torchrl_suft.experiments.envs.history import ActionHistory
from torchrl_suft.experiments.envs.rewards import (
    ReturnRecorder,
    convert_scalar,
    find_reward_wrapper,
)
from torchrl_suft.experiments.envs.spec import get_env_spec, make_flattener
from torchrl_suft.experiments.envs.wrappers import has_only_default_wrappers

StepResult = tuple[np.ndarray, float, bool, bool]  # observation, reward, terminated, truncated

MAX_FLOAT32 = float(np.finfo(np.float32).max)
# The envs in these packages carry only np_random from one episode to the next.
STATELESS_PACKAGES = tuple(
    f"gymnasium.envs.{name}." for name in ("classic_control", "mujoco", "toy_text")
)


class ResumableEnv:
    """One seeded env. ``returns`` collects the return of each episode, before reward wrappers.

    Call :meth:`reset` after each step that ends an episode, and only then.

    The state is a starting point and the actions since, so nothing is pickled. The starting point
    is the seed, because a digest cannot reveal hidden state that only affects later episodes. For
    envs known to have none, it is the random state before the current episode.
    """

    observation: np.ndarray
    _checksum: int
    _episode_return: float
    _is_episode_over: bool

    def __init__(self, settings: Settings, seed: int, env: gym.Env | None = None) -> None:
        """``env`` replaces the env that ``settings`` describe, for example to render it."""
        self._settings, self._seed, self._env_id = settings, seed, settings.env
        self._flattener = make_flattener(settings)
        self._flatten_observation = self._flattener.flatten
        self._history = ActionHistory(get_env_spec(settings))
        self._record_action = self._history.append
        self.returns: list[float] = []
        self._initialize(env)

    def _initialize(self, env: gym.Env | None = None) -> None:
        settings = self._settings
        self.env = env or make_gym_env(settings.env, settings.env_kwargs, settings.wrappers)
        self._decode_action = make_action_decoder(self.env.action_space, settings.rescales_actions)
        self._return_recorder = None
        if settings.raw_returns and (
            wrapper := find_reward_wrapper(self.env, len(settings.wrappers))
        ):
            wrapper.env = self._return_recorder = ReturnRecorder(wrapper.env, self._env_id)
        self._is_stateless = settings.family == "atari" or (
            type(self.env.unwrapped).__module__.startswith(STATELESS_PACKAGES)
            and has_only_default_wrappers(self.env)
        )
        self._restart_history(None)
        try:
            self._reset_gym_env(self._seed)
            self.reset()
        except EnvError:
            self.close()
            raise

    def reset(self) -> np.ndarray:
        if self._is_episode_over and self._is_stateless:
            self._restart_history(self._take_snapshot())
        self.observation = self._start_episode()
        self._checksum = crc32(self.observation, self._checksum)
        return self.observation

    def step(self, action: Any) -> StepResult:
        """Takes an index, a list of indices, or a list of floats.

        Floats are in [-1, 1] if ``settings.rescales_actions``, and otherwise in the env's units.
        Finiteness is left to :meth:`check_step`, because it is cheaper to test per batch.
        """
        self._record_action(action)
        action = self._decode_action(action)
        try:
            observation, reward, terminated, truncated, _ = self.env.step(action)
        except Exception as error:
            raise make_call_error(self._env_id, "step", error) from error
        self.observation = observation = self._flatten_observation(observation)
        self._checksum = crc32(observation, self._checksum)
        if type(reward) is not float:
            reward = convert_scalar(self._env_id, "reward", reward)
        self._episode_return += reward
        if terminated is not False or truncated is not False:
            terminated = self._convert_flag("terminated", terminated)
            truncated = self._convert_flag("truncated", truncated)
            if terminated or truncated:
                self.end_episode()
        return observation, reward, terminated, truncated

    def check_step(self, observation: np.ndarray, reward: float) -> None:
        """Raises an :class:`EnvError` if a result of :meth:`step` is not finite in float32."""
        self._flattener.check_finite(np.asarray(observation))
        if not abs(float(reward)) <= MAX_FLOAT32:
            raise make_value_error(self._env_id, "reward", float(reward), "a finite float32")

    def end_episode(self) -> None:
        """Appends the current episode's return to ``returns``."""
        recorder = self._return_recorder
        self.returns.append(recorder.pop_return() if recorder else self._episode_return)
        self._checksum = self._compute_digest()
        self._episode_return, self._is_episode_over = 0.0, True

    def save_normalization(self, directory: Path) -> None:
        normalization.save_normalization(self.env, directory)

    def close(self) -> None:
        self.env.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "start": json.dumps(self._snapshot),
            "history": self._history.serialize(),
            "digest": self._compute_digest(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replays the saved actions; raises an :class:`EnvError` if the results differ."""
        if self._history and not self._is_stateless:
            self.close()
            self._initialize()
        if snapshot := json.loads(state["start"]):
            self._restore_snapshot(snapshot)
            self._restart_history(snapshot)
            self.reset()
        is_legacy = "actions" in state  # run formats 1 and 2, which have no digest
        for action in (
            json.loads(state["actions"])
            if is_legacy
            else self._history.iter_serialized(state["history"])
        ):
            if any(self.step(action)[2:]):
                self.reset()
        self.returns.clear()
        if not is_legacy and self._compute_digest() != state["digest"]:
            raise EnvError(
                f"{self._env_id} is not reproducible: replaying the checkpoint's actions with seed "
                f"{self._seed} gave other observations or rewards. Seed all of its randomness in "
                "reset(seed=...), and delete the run directory to restart the run."
            )

    def _compute_digest(self) -> int:
        """Covers every observation and episode return since the starting point."""
        return crc32(self._episode_return.hex().encode(), self._checksum)

    def _restart_history(self, snapshot: dict[str, Any] | None) -> None:
        self._snapshot, self._checksum = snapshot, 0
        self._episode_return, self._is_episode_over = 0.0, True
        self._history.clear()

    def _take_snapshot(self) -> dict[str, Any]:
        return {"random": self.env.np_random.bit_generator.state}

    def _restore_snapshot(self, snapshot: dict[str, Any]) -> None:
        self.env.np_random.bit_generator.state = snapshot["random"]

    def _start_episode(self) -> np.ndarray:
        self._is_episode_over = False
        observation = self._flatten_observation(self._reset_gym_env(None))
        self._flattener.check_finite(observation)
        return observation

    def _reset_gym_env(self, seed: int | None) -> Any:
        try:
            result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        except Exception as error:
            raise make_call_error(self._env_id, f"reset(seed={seed})", error) from error
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise make_value_error(self._env_id, "reset()", result, "(observation, info)")
        return result[0]

    def _convert_flag(self, field: str, value: Any) -> bool:
        number = convert_scalar(self._env_id, field, value)
        if number not in (0, 1):
            raise make_value_error(self._env_id, field, value, "a bool")
        return bool(number)
