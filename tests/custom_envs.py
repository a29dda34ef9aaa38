"""User-defined envs and wrappers, with ids such as ``custom_envs:Echo-v0``."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

_env_numbers = itertools.count()


def register_env(factory, **options):
    """Returns a new id for the envs that ``factory()`` builds."""
    env_id = f"Registered{next(_env_numbers)}-v0"
    gym.register(env_id, lambda: factory(), **options)
    return env_id


class EchoEnv(gym.Env):
    """Gives reward 1 for repeating the cue. Its actions start at 5, and it observes a dict."""

    observation_space = spaces.Dict(cue=spaces.Discrete(2))
    action_space = spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_cue(), {}

    def sample_cue(self):
        self.cue = int(self.np_random.integers(2))
        return {"cue": self.cue}

    def step(self, action):
        assert action in (5, 6)
        reward = float(action - 5 == self.cue)
        return self.sample_cue(), reward, False, False, {}


class TargetEnv(gym.Env):
    """The reward is 1 minus the distance from the action to 12. It never terminates."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(10, 13, (1, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.ones(1, np.float32), 1 - abs(action.item() - 12), False, False, {}


class FaultInjector(gym.Wrapper):
    """After 150 steps, seed 1 returns NaN rewards and seed 2 raises."""

    def __init__(self, base):
        super().__init__(gym.make(base).unwrapped)
        self.step_count = 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.step_count += 1
        if self.step_count > 150 and self.np_random_seed == 2:
            raise RuntimeError("<b>the simulator broke</b>")
        if self.step_count > 150 and self.np_random_seed == 1:
            reward = np.nan
        return observation, reward, *rest


class MultiDiscreteEnv(EchoEnv):
    """Gives reward 1 for each of two components that repeats the cue."""

    action_space = spaces.MultiDiscrete([2, 2])

    def step(self, action):
        reward = float((action == self.cue).sum())
        return self.sample_cue(), reward, False, False, {}


class StripeEnv(gym.Env):
    """Gives reward 1 for the index of the bright stripe. A random policy's return is 3.3."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Box(0, 255, (24, 24, 3), np.uint8)

    def sample_image(self):
        self.stripe = stripe = int(self.np_random.integers(3))
        image = np.full((24, 24, 3), 100, np.uint8)
        image[8 * stripe : 8 * stripe + 8, :, stripe] = 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_image(), {}

    def step(self, action):
        reward = float(action == self.stripe)
        return self.sample_image(), reward, False, False, {}


class SpaceEnv(gym.Env):
    """Samples any observation space. ``results`` replaces entries of each step's result."""

    def __init__(self, observation_space=None, action_space=None, **results):
        default_space = spaces.Box(-1, 1, (2,))
        self.observation_space = default_space if observation_space is None else observation_space
        self.action_space = action_space or spaces.Discrete(2)
        self.results = results

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.last_action, self.last_observation = action, self.observation_space.sample()
        defaults = {"reward": 1.0, "terminated": False, "truncated": False}
        return *({"observation": self.last_observation} | defaults | self.results).values(), {}


class CurriculumEnv(CartPoleEnv):
    """Doubles gravity from the 12th reset on, which no earlier observation reveals."""

    reset_count = 0

    def reset(self, *, seed=None, options=None):
        self.reset_count += 1
        self.gravity = 9.8 if self.reset_count < 12 else 19.6
        return super().reset(seed=seed)


class RewardScale(gym.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


gym.register("Echo-v0", EchoEnv, max_episode_steps=10)
gym.register("Target-v0", TargetEnv, max_episode_steps=10)
gym.register("Levers-v0", MultiDiscreteEnv, max_episode_steps=10)
gym.register("Stripe-v0", StripeEnv, max_episode_steps=10)
gym.register("Curriculum-v0", CurriculumEnv, max_episode_steps=500)
for name in ("CartPole", "Pendulum"):
    gym.register(
        f"Troubled{name}-v0",
        lambda base: FaultInjector(base),
        kwargs={"base": f"{name}-v1"},
        max_episode_steps=50,
    )
