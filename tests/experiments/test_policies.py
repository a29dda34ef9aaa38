"""Saved policies in the env's own spaces, and their evaluation."""

import shutil
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pytest
import torch
from custom_envs import SpaceEnv, register_env

from torchrl_suft.experiments import policies
from torchrl_suft.experiments.envs import EnvError, make_env
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.policies import evaluate, load_env, load_policy
from torchrl_suft.experiments.storage.run import Run


@pytest.fixture
def save_run(tmp_path, monkeypatch):
    """Saves a run whose network is the given function, so that expected actions are known."""

    def save(agent, env_id, network, **overrides):
        run = Run(tmp_path, make_settings(agent, env_id, **overrides), 0)
        run.create("cpu")
        torch.save({}, tmp_path / "policy.pt")
        monkeypatch.setattr(policies, "_load_network", lambda run: network)
        return run

    return save


def train_normalizer(run):
    """Returns the function that normalizes with the statistics of a short rollout."""
    env = make_env(run.settings, 0)
    for _ in range(30):
        env.step([0.5])
    env.save_normalization(run.directory)
    statistics = env.env.get_wrapper_attr("obs_rms")
    return lambda observation: (observation - statistics.mean) / np.sqrt(statistics.var + 1e-8)


def test_released_policies_act_in_the_env_space(tmp_path):
    shutil.unpack_archive(
        Path(__file__).parent / "storage" / "format-2.tar.gz", tmp_path, filter="data"
    )
    [dqn_directory] = tmp_path.glob("finished/*/dqn/*/seed-0")
    assert load_policy(dqn_directory)([0.0, 0.0, 0.1, 0.0]) in (0, 1)
    [sac_directory] = tmp_path.glob("finished/*/sac/*/seed-0")
    policy, env = load_policy(sac_directory), gym.make("Pendulum-v1")
    env.reset(seed=5)
    observation, expected_return = env.reset()[0], 0
    for _ in range(200):
        observation, reward, *_ = env.step(policy(observation))
        expected_return += reward
    assert evaluate(sac_directory, 1, seed=5) == pytest.approx([expected_return])


def test_policy_returns_actions_in_the_env_space(save_run):
    run = save_run("sac", "custom_envs:Target-v0", lambda observation: observation.tolist())
    action = load_policy(run.directory)([0.5])
    np.testing.assert_array_equal(action, np.float32([[12.25]]), strict=True)


def test_policy_takes_the_env_observation_or_its_flattened_form(save_run):
    run = save_run("dqn", "custom_envs:Echo-v0", lambda observation: int(observation.argmax()))
    policy = load_policy(run.directory)
    assert [policy({"cue": 0}), policy({"cue": 1}), policy([0.0, 1.0])] == [5, 6, 6]
    assert evaluate(run.directory, 2) == [10, 10]
    with pytest.raises(EnvError, match=r"observation\['cue'\] = 2"):
        policy({"cue": 2})


def test_policy_transposes_images_as_training_does(save_run):
    def find_brightest_channel(observation):
        return int(observation.reshape(3, -1).sum(1).argmax())

    run = save_run("dqn", "custom_envs:Stripe-v0", find_brightest_channel)
    policy, env = load_policy(run.directory), gym.make("Stripe-v0")
    for seed in range(6):
        assert policy(env.reset(seed=seed)[0]) == env.unwrapped.stripe


@pytest.mark.parametrize(
    ("outer_wrappers", "shape"),
    [
        ([], (3,)),
        (["NormalizeReward", "ReshapeObservation((3, 1))"], (3,)),
        (["FrameStackObservation(2)"], (2, 3)),
    ],
)
def test_policy_applies_frozen_statistics(save_run, outer_wrappers, shape):
    inputs = []
    wrappers = ["NormalizeObservation", *outer_wrappers]
    run = save_run("sac", "Pendulum-v1", lambda x: inputs.append(x) or [0.0], wrappers=wrappers)
    normalize, policy = train_normalizer(run), load_policy(run.directory)
    for observation in np.random.default_rng(0).random((3, *shape)):
        policy(observation)
        assert inputs[-1] == pytest.approx(normalize(observation).ravel(), rel=1e-5)


def test_evaluation_applies_frozen_statistics_and_reports_raw_returns(save_run):
    def compute_action(observation):
        return [float(np.tanh(observation[2]))]

    overrides = {"env_kwargs": {"max_episode_steps": 20}}
    overrides["wrappers"] = ["NormalizeObservation", "NormalizeReward"]
    run = save_run("sac", "Pendulum-v1", compute_action, **overrides)
    normalize, env = train_normalizer(run), gym.make("Pendulum-v1")
    env.reset(seed=5)
    observation, expected_return = env.reset()[0], 0
    for _ in range(20):
        observation, reward, *_ = env.step(2 * np.float32(compute_action(normalize(observation))))
        expected_return += reward
    assert evaluate(run.directory, 1, seed=5) == pytest.approx([expected_return], rel=1e-4)


def test_stateful_wrapper_after_the_normalizer_requires_load_env(save_run):
    wrappers = ["NormalizeObservation", "TimeAwareObservation"]
    run = save_run("sac", "Pendulum-v1", lambda x: [x[0].item() / 100], wrappers=wrappers)
    normalize = train_normalizer(run)
    with pytest.raises(UsageError, match=r"TimeAwareObservation.*normalize=False"):
        load_policy(run.directory)
    observation = load_env(run.directory).reset(seed=1)[0]
    expected = normalize(gym.make("Pendulum-v1").reset(seed=1)[0])[0] / 50
    action = load_policy(run.directory, normalize=False)(observation)
    assert action == pytest.approx([expected], abs=1e-6)


def test_missing_statistics_warn_and_corrupted_ones_raise(save_run):
    run = save_run("dqn", "CartPole-v1", lambda _: 0, wrappers=["NormalizeObservation"])
    with pytest.warns(UserWarning, match="normalization.npz is missing"):
        evaluate(run.directory, 1)
    make_env(run.settings, 0).save_normalization(run.directory)
    path = run.directory / "normalization.npz"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UsageError, match="is corrupted"):
        evaluate(run.directory, 1)


def test_evaluation_truncates_an_env_without_a_time_limit(save_run):
    run = save_run("dqn", "CliffWalking-v1", lambda _: 0)
    with pytest.warns(UserWarning, match=r"2 of 2 episodes .* max_steps=7"):
        assert evaluate(run.directory, 2, max_steps=7) == [-7, -7]
    with pytest.warns(UserWarning, match="max_steps=27000"):
        assert evaluate(run.directory, 1) == [-27_000]


@pytest.mark.filterwarnings("error")
def test_episode_that_ends_at_max_steps_does_not_warn(save_run):
    run = save_run("dqn", "custom_envs:Echo-v0", lambda _: 0)
    assert len(evaluate(run.directory, 2, max_steps=10)) == 2


def test_atari_evaluation_counts_steps_across_lives(save_run):
    inputs = []
    run = save_run("dqn", "ALE/Breakout-v5", lambda x: inputs.append(x) or 1)
    with pytest.warns(UserWarning, match="2 of 2 episodes"):
        evaluate(run.directory, 2, max_steps=12)
    assert len(inputs) == 24
    assert sum(not stack[0].any() and not stack[2].any() for stack in inputs) > 2
    assert load_policy(run.directory)(inputs[0]) == 1


def test_non_finite_values_stop_the_evaluation(save_run):
    run = save_run("sac", "Pendulum-v1", lambda _: [np.nan])
    with pytest.raises(UsageError, match="diverged"):
        evaluate(run.directory)
    (run.directory / "config.json").unlink()
    run = save_run("dqn", register_env(lambda: SpaceEnv(reward=np.inf)), lambda _: 0)
    with pytest.raises(EnvError, match="reward = inf"):
        evaluate(run.directory)


@pytest.mark.parametrize("name", ["a:b/video.mp4", "video.gif"])
def test_video_has_one_rendered_frame_per_step(save_run, name):
    class RenderedEnv(SpaceEnv):
        metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

        def render(self):
            return np.broadcast_to(np.uint8([255, 0, 0]), (161, 163, 3))

    env_id = f"Rendered{name[-3:]}-v0"
    gym.register(env_id, lambda render_mode=None: RenderedEnv(), max_episode_steps=4)
    run = save_run("dqn", env_id, lambda _: 0)
    assert evaluate(run.directory, 2, video_path=run.directory / name) == [4, 4]
    with av.open(run.directory / name) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert len(frames) == 8
    assert np.mean(frames, (0, 1, 2)) == pytest.approx([255, 0, 0], abs=8)
    with pytest.raises(UsageError, match="must end in"):
        evaluate(run.directory, video_path=run.directory / "video.txt")
