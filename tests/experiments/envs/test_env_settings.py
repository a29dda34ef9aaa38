"""Env arguments and wrappers, and how ``config.json`` stores them."""

import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from custom_envs import RewardScale, register_env

from torchrl_suft.experiments.config.settings import (
    ENV_DERIVED_FIELDS,
    Settings,
    inherit_legacy_settings,
    resolve_settings,
)
from torchrl_suft.experiments.envs import make_env
from torchrl_suft.experiments.envs.spec import get_env_spec, make_settings


def test_arguments_and_wrappers_equal_those_applied_directly():
    wrappers = ["FrameStackObservation(2, padding_type='zero')", "custom_envs:RewardScale(3)"]
    wrappers += ["custom_envs.RewardScale"]
    env_kwargs = '{"g": 3.0, "max_episode_steps": 2}'
    env = make_env(make_settings("ppo", "Pendulum-v1", env_kwargs=env_kwargs, wrappers=wrappers), 0)
    expected_env = gym.make("Pendulum-v1", g=3.0, max_episode_steps=2)
    expected_env = gym.wrappers.FrameStackObservation(expected_env, 2, padding_type="zero")
    expected_env = RewardScale(expected_env, 6)
    expected_env.reset(seed=0)
    assert (env.observation == expected_env.reset()[0].ravel()).all()
    for _ in range(2):
        observation, *results = env.step([0.5])
        expected_observation, *expected_results, _ = expected_env.step(np.float32([0.5]))
        assert (observation == expected_observation.ravel()).all()
        assert results == pytest.approx(expected_results)


@pytest.mark.parametrize(
    ("env_id", "overrides", "expected_return"),
    [
        ("CartPole-v1", {"wrappers": ["NormalizeReward", "ClipReward(0, 0.5)"]}, 3),
        ("CartPole-v1", {"wrappers": ["custom_envs:RewardScale"]}, 3),
        ("CartPole-v1", {"wrappers": ["custom_envs:RewardScale"], "raw_returns": False}, 6),
        (register_env(lambda: gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))), {}, 3),
        (register_env(lambda: RewardScale(gym.make("CartPole-v1"))), {}, 6),
    ],
)
def test_returns_exclude_reward_normalization(env_id, overrides, expected_return):
    settings = make_settings("dqn", env_id, env_kwargs={"max_episode_steps": 3}, **overrides)
    env = make_env(settings, 0)
    for _ in range(2):
        assert sum(env.step(0)[1] for _ in range(3)) != 3
        env.reset()
    assert env.returns == [expected_return] * 2


def test_config_round_trip_keeps_settings_equal_and_hashable():
    settings = make_settings("dqn", "Pong-v4", env_kwargs='{"mode":1,  "difficulty":0}')
    config = json.loads(json.dumps(settings.to_config()))
    assert config["env_kwargs"] == {"difficulty": 0, "mode": 1}
    equivalent = make_settings("dqn", "Pong-v4", env_kwargs={"difficulty": 0, "mode": 1})
    assert len({settings, Settings(**config), equivalent}) == 1


@pytest.mark.parametrize(
    ("agent", "env_id"), [("dqn", "ALE/Pong-v5"), ("ppo", "Humanoid-v4"), ("sac", "Pendulum-v1")]
)
def test_paper_settings_do_not_depend_on_building_the_env(agent, env_id):
    settings = make_settings(agent, env_id)
    assert settings == resolve_settings(agent, env_id, settings.family)


@pytest.mark.parametrize(
    "env_id", ["custom_envs:Stripe-v0", "custom_envs:Target-v0", "PongNoFrameskip-v4"]
)
def test_legacy_config_keeps_its_behavior(env_id):
    settings = make_settings("ppo", env_id)
    new_fields = {*ENV_DERIVED_FIELDS, "env_kwargs", "wrappers", "channel_order"}
    config = {name: value for name, value in settings.to_config().items() if name not in new_fields}
    stored = Settings(**config)
    assert inherit_legacy_settings(settings, config) == stored != settings
    assert inherit_legacy_settings(stored, settings.to_config()) == stored
    assert not stored.rescale_actions
    assert (stored.encoder, stored.frames_per_step) == (
        ("cnn", 16) if "Pong" in env_id else ("mlp", None)
    )


def test_namespace_loads_only_its_own_plugin(tmp_path, monkeypatch):
    (tmp_path / "grid_plugin.py").write_text(
        "import gymnasium as gym\n"
        "def register_envs(): gym.register('GridPlugin/Stripe-v0', 'custom_envs:StripeEnv')\n"
    )
    metadata_directory = tmp_path / "grid_plugin-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "entry_points.txt").write_text(
        "[gymnasium.envs]\nGridPlugin = grid_plugin:register_envs\nOther = no_such_module:register"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert get_env_spec(make_settings("dqn", "GridPlugin/Stripe-v0")).images
    del sys.modules["grid_plugin"]
