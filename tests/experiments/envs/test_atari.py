"""The preprocessing against Gymnasium's own env; benchmarks/check_atari.py compares with SB3."""

import cv2
import numpy as np
import pytest

from torchrl_suft.experiments.envs import make_env
from torchrl_suft.experiments.envs.factory import make_gym_env
from torchrl_suft.experiments.envs.spec import get_env_spec, make_settings


def make_atari_env(env_id, **env_kwargs):
    return make_env(make_settings("dqn", env_id, env_kwargs=env_kwargs), seed=0)


@pytest.mark.parametrize(
    ("env_id", "overrides", "frames_per_step", "sticky_action_probability"),
    [
        ("ALE/Pong-v5", {}, 16, 0.25),
        ("ALE/Pong-v5", {"protocol": "standard"}, 4, 0.25),
        ("ALE/Pong-v5", {"env_kwargs": {"frameskip": 2, "repeat_action_probability": 0.1}}, 8, 0.1),
        ("ALE/Pong-v5", {"env_kwargs": {"obs_type": "ram"}}, 4, 0.25),
        ("PongNoFrameskip-v4", {}, 4, 0),
        ("Pong-v4", {}, (8, 16), 0),
    ],
)
def test_config_states_the_emulator_settings(
    env_id, overrides, frames_per_step, sticky_action_probability
):
    settings = make_settings("dqn", env_id, **overrides)
    assert settings.to_config()["frames_per_step"] == frames_per_step
    assert settings.to_config()["sticky_action_probability"] == sticky_action_probability
    env = make_env(settings, 0)
    ale, frame_numbers = env.env.unwrapped.ale, []
    for _ in range(10):
        env.step(0)
        frame_numbers.append(ale.getEpisodeFrameNumber())
    frame_counts = np.diff(frame_numbers)
    assert np.min(frames_per_step) <= min(frame_counts)
    assert max(frame_counts) <= np.max(frames_per_step)
    assert ale.getFloat("repeat_action_probability") == pytest.approx(sticky_action_probability)


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "actions"),
    [
        ("ALE/SpaceInvaders-v5", {}, [1, 2, 4, 1, 0]),
        ("SpaceInvaders-v4", {"obs_type": "grayscale", "full_action_space": True}, [1, 3, 17, 14]),
    ],
)
def test_step_equals_four_gymnasium_steps_pooled_and_resized(env_id, env_kwargs, actions):
    env, gym_env = make_atari_env(env_id, **env_kwargs), make_gym_env(env_id, **env_kwargs)
    gym_env.reset()
    env.step(0)
    gym_env.unwrapped.restore_state(env.env.unwrapped.clone_state(include_rng=True))
    gym_env.np_random.bit_generator.state = env.env.np_random.bit_generator.state
    assert not env.observation[:2].any()
    unclipped_rewards = []
    for action in actions * 12:
        previous_stack = env.observation
        observation, reward, *_ = env.step(action)
        screens, rewards, *_ = zip(*(gym_env.step(action) for _ in range(4)), strict=True)
        screen = np.maximum(*screens[2:])
        grey = screen if env_kwargs else cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY)
        assert (observation[3] == cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA)).all()
        assert (observation[:3] == previous_stack[1:]).all()
        assert reward == np.sign(sum(rewards))
        unclipped_rewards.append(sum(rewards))
    assert max(unclipped_rewards) > 1


def test_lost_life_terminates_but_returns_are_unclipped_and_per_game():
    env, generator = make_atari_env("ALE/SpaceInvaders-v5"), np.random.default_rng(0)
    lost_life_count = clipped_return = 0
    while not env.returns:
        _, reward, terminated, truncated = env.step(int(generator.integers(6)))
        clipped_return += reward
        assert not truncated
        if terminated:
            lost_life_count += 1
            assert not env.reset()[:3].any()
    assert lost_life_count == 3
    assert env.returns[0] >= 5 * clipped_return > 0


def test_max_episode_steps_truncates_each_game():
    env = make_atari_env("ALE/Pong-v5", max_episode_steps=5)
    for game_count in (1, 2):
        assert [env.step(0)[2:] for _ in range(5)] == [(False, False)] * 4 + [(False, True)]
        assert len(env.returns) == game_count
        env.reset()


def test_frame_limit_truncates():
    env = make_atari_env("ALE/Boxing-v5", max_num_frames_per_episode=400)
    remaining_steps = -((env.env.unwrapped.ale.getEpisodeFrameNumber() - 400) // 16)
    flags = [env.step(0)[2:] for _ in range(remaining_steps)]
    assert flags == [(False, False)] * (remaining_steps - 1) + [(False, True)]
    assert len(env.returns) == 1


def test_wrappers_replace_the_built_in_preprocessing():
    wrappers = ["AtariPreprocessing(screen_size=42)", "FrameStackObservation(2)"]
    settings = make_settings("dqn", "PongNoFrameskip-v4", wrappers=wrappers)
    assert (settings.family, settings.frames_per_step) == ("other", None)
    assert get_env_spec(settings).images[0].shape == (2, 42, 42)
