"""In a plain TorchRL loop, the agents learn a known optimal policy with less value drift."""

from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest
import torch
from agents import MAIN, make_agent, sum_losses
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, GymWrapper, set_exploration_type

pytestmark = pytest.mark.slow


class SignMatchingEnv(gym.Env):
    """One-step episodes with a reward of up to 1 for an action with the sign of the observation."""

    def __init__(self, continuous):
        self.observation_space = gym.spaces.Box(-1, 1, (3 if continuous else 4,))
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = np.full(
            self.observation_space.shape, self.np_random.choice([-1, 1]), np.float32
        )
        return self.observation, {}

    def step(self, action):
        signed_action = action[0] if np.ndim(action) else 2 * action - 1
        return self.observation, float(signed_action * self.observation[0]), True, False, {}


def evaluate_actor(actor, env):
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        return env.rollout(40, actor, break_when_any_done=False)["next", "reward"].mean()


def train_agent(name, suft_coeff, batch_count):
    """Returns the final greedy reward, and the squared value drift after each batch's updates."""
    options = {"alpha_init": 0.05} if name == "sac" else {}
    agent = make_agent(name, suft_coeff=suft_coeff, suft_loss_function="l2", **options)
    env = GymWrapper(SignMatchingEnv(continuous=name == "sac"))
    env.set_seed(0)
    if evaluate_actor(agent.actor, env) > 0.5:  # the initial policy must not solve the task
        agent.actor[0][1].module[-1].weight.data.neg_()
    assert evaluate_actor(agent.actor, env) < 0.5

    optimizer, drifts = torch.optim.Adam(agent.loss.parameters(), 0.02), []
    buffer = ReplayBuffer(storage=LazyTensorStorage(32 if name == "ppo" else 128), batch_size=32)
    policy = agent.make_policy()
    for batch in Collector(env, policy, frames_per_batch=32, total_frames=32 * batch_count):
        buffer.extend(agent.add_targets(batch))
        for _ in range(4):
            optimizer.zero_grad()
            sum_losses(agent.loss(buffer.sample())).backward()
            optimizer.step()
        drift = agent.compute_values(buffer[:]) - buffer["behavior_value"]
        drifts.append(drift.square().mean().item())
    return evaluate_actor(agent.actor, env), drifts


@pytest.mark.parametrize("name", MAIN)
def test_learns_with_less_value_drift_than_the_baseline(name):
    reward, drifts = train_agent(name, suft_coeff=3, batch_count=30)
    _, baseline_drifts = train_agent(name, suft_coeff=0, batch_count=6)
    assert reward > 0.8
    assert fmean(drifts[:6]) < fmean(baseline_drifts) / 2
