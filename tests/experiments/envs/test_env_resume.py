"""A restored env continues exactly as an uninterrupted one, or raises."""

import json

import gymnasium as gym
import numpy as np
import pytest
from custom_envs import SpaceEnv, register_env

from torchrl_suft.experiments.envs import EnvError, make_env
from torchrl_suft.experiments.envs.spec import get_env_spec, make_settings


class Float64ActionEnv(SpaceEnv):
    """The reward is the action, with more precision than the action history has."""

    def __init__(self):
        super().__init__(action_space=gym.spaces.Box(-1, 1, (1,), np.float64))

    def step(self, action):
        self.results = {"reward": action}
        return super().step(action)


def run_random_steps(env, settings, step_count):
    """Returns every result of ``step_count`` fixed pseudorandom actions."""
    spec, generator, results = get_env_spec(settings), np.random.default_rng(0), []
    env.returns.clear()
    for _ in range(step_count):
        if not spec.is_discrete:
            action = generator.uniform(-1, 1, spec.action_size).tolist()
        else:
            action = generator.integers(spec.action_choices).tolist()
            action = action if spec.is_multi_discrete else action[0]
        observation, *result = env.step(action)
        results.append((observation.tobytes(), *result))
        if any(result[1:]):
            results.append(env.reset().tobytes())
    return results, list(env.returns)


def restore_env(settings, state):
    env = make_env(settings, 3)
    env.load_state_dict(json.loads(json.dumps(state)))
    return env


@pytest.mark.parametrize(
    ("agent", "env_id", "overrides"),
    [
        ("dqn", "CartPole-v1", {}),
        ("dqn", "Taxi-v4", {"env_kwargs": {"is_rainy": True, "max_episode_steps": 20}}),
        ("sac", "Hopper-v4", {}),
        ("dqn", "CartPole-v1", {"wrappers": ["NormalizeObservation"]}),
        ("dqn", "CartPole-v1", {"wrappers": ["StickyAction(0.5)"]}),
        ("ppo", "Pendulum-v1", {"wrappers": ["TimeLimit(10)", "NormalizeReward"]}),
        ("dqn", "custom_envs:Curriculum-v0", {}),
        ("ppo", "custom_envs:Levers-v0", {}),
        ("dqn", register_env(SpaceEnv, max_episode_steps=7), {}),  # has its own generator
        ("ppo", register_env(Float64ActionEnv), {}),
        ("dqn", "Breakout-v0", {"env_kwargs": {"max_episode_steps": 30}}),
    ],
)
def test_resume_is_exact(agent, env_id, overrides):
    settings = make_settings(agent, env_id, **overrides)
    expected_env, env = make_env(settings, 3), make_env(settings, 3)
    for step_count in (0, 70, 25 if settings.family == "atari" else 250):
        expected = run_random_steps(expected_env, settings, step_count)
        assert run_random_steps(env, settings, step_count) == expected
        env = restore_env(settings, env.state_dict())
        assert env.returns == []
    assert run_random_steps(env, settings, 30) == run_random_steps(expected_env, settings, 30)


def test_state_loads_into_an_env_that_has_stepped():
    settings = make_settings("dqn", "CartPole-v1", wrappers=["NormalizeObservation"])
    env = make_env(settings, 3)
    run_random_steps(env, settings, 40)
    state, expected = env.state_dict(), run_random_steps(env, settings, 40)
    env.load_state_dict(state)
    assert run_random_steps(env, settings, 40) == expected


@pytest.mark.parametrize("field", ["observation", "reward"])
def test_unseeded_randomness_in_an_earlier_episode_is_detected(field):
    class UnseededEnv(SpaceEnv):
        step_count = 0

        def step(self, action):
            self.step_count += 1
            noise = np.random.default_rng().random(2 if field == "observation" else 1)
            self.results = {field: noise} if self.step_count == 2 else {}
            return super().step(action)

    settings = make_settings("dqn", register_env(UnseededEnv, max_episode_steps=5))
    env = make_env(settings, 3)
    run_random_steps(env, settings, 12)
    with pytest.raises(EnvError, match=f"{settings.env} is not reproducible"):
        restore_env(settings, env.state_dict())


def test_state_size_is_bounded_by_the_episode_or_linear_in_steps():
    for wrappers, max_size in {(): 400, ("NormalizeObservation",): 2800}.items():
        settings = make_settings("dqn", "CartPole-v1", wrappers=wrappers)
        env = make_env(settings, 3)
        run_random_steps(env, settings, 2000)
        assert len(json.dumps(env.state_dict())) < max_size


@pytest.mark.parametrize("env_id", ["CartPole-v1", "custom_envs:Curriculum-v0"])
def test_legacy_state_loads_and_can_be_saved_again(env_id):
    gym_env = gym.make(env_id)
    gym_env.reset(seed=11)
    start = {"random": gym_env.np_random.bit_generator.state}
    gym_env.reset()
    expected_observation = [gym_env.step(action)[0] for action in (0, 1, 1)][-1]
    settings = make_settings("dqn", env_id)
    env = restore_env(settings, {"start": json.dumps(start), "actions": "[0, 1, 1]"})
    assert (env.observation == expected_observation).all()
    run_random_steps(env, settings, 50)
    restored_env = restore_env(settings, env.state_dict())
    assert run_random_steps(restored_env, settings, 300) == run_random_steps(env, settings, 300)
