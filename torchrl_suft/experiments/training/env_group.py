"""The envs of several seeds, stepped together."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchrl_suft.experiments.envs.resumable import MAX_FLOAT32, ResumableEnv
from torchrl_suft.experiments.envs.spec import EnvSpec


class EnvGroup:
    """Steps the envs in ``running``, keyed by their index among ``size`` seeds.

    An env that fails moves to ``errors``. ``episodes[index]`` collects ``(step, return)`` rows.
    """

    def __init__(
        self, envs: Mapping[int, ResumableEnv], size: int, spec: EnvSpec, step_count: int
    ) -> None:
        self.running, self.step_count = dict(envs), step_count
        self.episodes: dict[int, list[tuple[int, float]]] = {index: [] for index in envs}
        self.errors: dict[int, Exception] = {}
        self._has_float_actions = not spec.is_discrete
        self._has_float_observations = spec.observation_dtype == np.float32
        self.observation = np.zeros((size, *spec.observation_shape), spec.observation_dtype)
        for index, env in envs.items():
            self.observation[index] = env.observation
        # The result of the last step, whose "observation" precedes any reset.
        self.result = {
            "observation": self.observation.copy(),
            "reward": np.zeros((size, 1), np.float32),
            "terminated": np.zeros((size, 1), bool),
            "done": np.zeros((size, 1), bool),
        }
        self.reset_observations: dict[int, np.ndarray] = {}

    def step(self, actions: Sequence[Any]) -> None:
        """Takes one action per seed, and resets the envs whose episode ends."""
        observations, rewards, terminated, done = self.result.values()
        self.step_count += 1
        if self.reset_observations:
            self.reset_observations.clear()
            terminated[:] = done[:] = False
        for index, env in list(self.running.items()):
            # A diverged policy's NaN must not reach a simulator; the trainer ends that run.
            if self._has_float_actions and not math.isfinite(sum(actions[index])):
                continue
            try:
                observation, reward, is_terminated, is_truncated = env.step(actions[index])
                if not -MAX_FLOAT32 <= reward <= MAX_FLOAT32:
                    env.check_step(observation, reward)
                observations[index], rewards[index, 0] = observation, reward
                if is_terminated or is_truncated:
                    self.reset_observations[index] = env.reset()
                    terminated[index], done[index] = is_terminated, True
                    self.episodes[index] += [(self.step_count, value) for value in env.returns]
                    env.returns.clear()
            except Exception as error:
                self._remove_env(index, error)
        if (
            self._has_float_observations
            and np.count_nonzero(np.isfinite(observations)) < observations.size
        ):
            self._remove_non_finite_envs()
        self.observation[...] = observations
        for index, observation in self.reset_observations.items():
            self.observation[index] = observation

    def _remove_non_finite_envs(self) -> None:
        for index, env in list(self.running.items()):
            try:
                env.check_step(self.result["observation"][index], 0.0)
            except Exception as error:
                self._remove_env(index, error)

    def _remove_env(self, index: int, error: Exception) -> None:
        self.errors[index], self.result["observation"][index] = error, 0
        del self.running[index]
