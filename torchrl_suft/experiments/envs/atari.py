"""The paper's Atari preprocessing, driving the emulator directly."""

from typing import Any
from zlib import crc32

import cv2
import gymnasium as gym
import numpy as np
from ale_py import Action, ALEState

from torchrl_suft.experiments.envs.resumable import ResumableEnv, StepResult
from torchrl_suft.experiments.envs.spec import ATARI_ACTION_REPEAT, ATARI_IMAGE

MAX_NO_OPS = 30

cv2.setNumThreads(1)


class ResumableAtariEnv(ResumableEnv):
    """Stacks of four 84x84 grey frames, clipped rewards, and a terminal step at each lost life.

    A step repeats the action four times, and each repeat runs a quarter of
    ``settings.frames_per_step`` frames. An episode in ``returns`` is a whole game.
    """

    def _reset_gym_env(self, seed: int | None) -> Any:
        """Only seeds the emulator: later games start in :meth:`_start_game`."""
        screen = super()._reset_gym_env(seed)
        game: gym.Env = self.env.unwrapped
        self._ale = ale = game.ale
        self._action_names = game.get_action_meanings()
        self._action_set = [getattr(Action, name) for name in self._action_names]
        self._read_screen = ale.getScreenRGB if screen.ndim == 3 else ale.getScreenGrayscale
        self._screens = np.zeros((2, *screen.shape), np.uint8)
        frames_per_step: Any = self._settings.frames_per_step
        frame_range = np.broadcast_to(frames_per_step, 2) // ATARI_ACTION_REPEAT
        self._min_frameskip, self._max_frameskip = frame_range.tolist()
        return screen

    def step(self, action: int) -> StepResult:
        self._record_action(action)
        screen, reward, terminated, truncated = self._repeat_action(action)
        self._game_step_count += 1
        time_limit = self._settings.max_episode_steps
        if self._game_step_count == time_limit and not self._is_episode_over:
            truncated = True
            self.end_episode()
        self.observation = self._push_frame(self.observation, screen)
        self._checksum = crc32(self.observation[-1], self._checksum)
        return self.observation, float(np.sign(reward)), terminated, truncated

    def _take_snapshot(self) -> dict[str, Any]:
        emulator_state = self._ale.cloneState(include_rng=True).serialize()
        return {**super()._take_snapshot(), "emulator": emulator_state.hex()}

    def _restore_snapshot(self, snapshot: dict[str, Any]) -> None:
        super()._restore_snapshot(snapshot)
        self._ale.restoreState(ALEState(bytes.fromhex(snapshot["emulator"])))

    def _start_episode(self) -> np.ndarray:
        screen = self._start_life()
        if "FIRE" in self._action_names:
            for action in (1, 2):  # some games wait for FIRE, and some for a move after it
                screen, _, terminated, truncated = self._repeat_action(action)
                if terminated or truncated:
                    self._start_life()
        return self._push_frame(np.zeros(ATARI_IMAGE.shape, np.uint8), screen)

    def _start_life(self) -> np.ndarray:
        if not self._is_episode_over:
            screen = self._repeat_action(0)[0]
        if self._is_episode_over:
            screen = self._start_game()
        self._lives = self._ale.lives()
        return screen

    def _start_game(self) -> np.ndarray:
        self._reset_emulator()
        for _ in range(self.env.np_random.integers(1, MAX_NO_OPS + 1)):
            self._step_emulator(0)
            if self._is_episode_over:
                self._reset_emulator()
        self._game_step_count = 0
        return self._read_screen()

    def _reset_emulator(self) -> None:
        self._ale.reset_game()
        self._is_episode_over = False

    def _step_emulator(self, action: int) -> float:
        """Equals ``AtariEnv.step``, without copying the screen."""
        ale, ale_action, frameskip = self._ale, self._action_set[action], self._min_frameskip
        if frameskip < self._max_frameskip:
            frameskip = self.env.np_random.integers(frameskip, self._max_frameskip + 1)
        reward = sum(ale.act(ale_action) for _ in range(frameskip))
        self._episode_return += reward
        if ale.game_over():
            self.end_episode()
        return reward

    def _repeat_action(self, action: int) -> StepResult:
        ale, reward = self._ale, 0.0
        for index in range(ATARI_ACTION_REPEAT):
            reward += self._step_emulator(action)
            if index >= ATARI_ACTION_REPEAT - 2:
                self._read_screen(self._screens[index % 2])
            if self._is_episode_over:
                break
        previous_lives, self._lives = self._lives, ale.lives()
        # Some games report 0 lives for a few frames before they end.
        terminated = ale.game_over(with_truncation=False) or 0 < self._lives < previous_lives
        return np.maximum(*self._screens), reward, terminated, ale.game_truncated()

    def _push_frame(self, stack: np.ndarray, screen: np.ndarray) -> np.ndarray:
        grey = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY) if screen.ndim == 3 else screen
        frame = cv2.resize(grey, ATARI_IMAGE.shape[1:], interpolation=cv2.INTER_AREA)
        return np.concatenate([stack[1:], frame[None]])
