import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from custom_envs import SpaceEnv, register_env
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from run_helpers import (
    assert_close,
    assert_identical,
    load_weights,
    make_runs,
    make_trainer,
    train_new_runs,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch._inductor import config as inductor_config
from torchrl.modules import MLP

from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.policies import evaluate, load_policy
from torchrl_suft.experiments.training.trainer import train_runs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(
    ("agent", "env", "overrides", "min_return"),
    [
        ("dqn-no-target", "Echo", {"layer_norm": True}, 8.5),
        ("double-dqn", "Echo", {"precision": "bf16"}, 8.5),
        ("dqn", "Stripe", {"steps": 400, "learning_rate": 0.001}, 8.5),
        ("ppo", "Echo", {"entropy_coeff": 0.01}, 8.5),
        ("ppo", "Levers", {}, 17),
        ("sac", "Target", {"steps": 700, "learning_rate": 0.01}, 8.5),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_agents_learn(tmp_path, agent, env, overrides, min_return, device):
    """A random policy's return is at most 0.6 times ``min_return``."""
    settings = {"steps": 800, "gamma": 0.3, "learning_rate": 0.003, **overrides}
    env, options = f"custom_envs:{env}-v0", Options(device=device)
    for run in train_new_runs(tmp_path, agent, env, (0, 1), options=options, **settings):
        assert min(evaluate(run.directory, 3)) > min_return


@pytest.mark.parametrize(
    ("agent", "action_space"),
    [("dqn", Discrete(3)), ("ppo", MultiDiscrete([2, 5, 3])), ("sac", Box(-1, 1, (2,)))],
)
def test_every_part_of_a_mixed_observation_is_trained(tmp_path, agent, action_space):
    images = {"camera": Box(0, 255, (170, 180, 3), np.uint8), "grid": Box(0, 1, (3, 7, 7), bool)}
    space = Dict(velocity=Box(-1, 1, (2,)), **images)
    env = register_env(lambda: SpaceEnv(space, action_space), max_episode_steps=5)
    size = {"rollout_steps": 10} if agent == "ppo" else {"learning_starts": 8}
    trainer = make_trainer(tmp_path, agent, env, steps=12, batch_size=4, layer_norm=True, **size)
    initial_state = trainer.engine.get_state(0)
    trainer.train(stop=bool)
    weights = load_weights(trainer.runs[0])
    assert {"encoder.0.1.weight", "encoder.1.0.weight"} < weights.keys()
    assert not any(w.equal(initial_state[f"actor.{name}"]) for name, w in weights.items())
    assert load_policy(trainer.runs[0].directory)(space.sample()) in action_space


def test_files_of_a_finished_run(tmp_path):
    (run,) = train_new_runs(tmp_path, "dqn", "CartPole-v1", seeds=[7], steps=3001)
    files = {path.name for path in run.directory.iterdir()} - {".lock"}
    assert files == {"config.json", "episodes.csv", "losses.csv", "policy.pt", "summary.json"}
    config = json.loads((run.directory / "config.json").read_text())
    assert (config["format_version"], config["seed"]) == (3, 7)
    assert config["versions"]["torch"] == torch.__version__.partition("+")[0]
    episodes = np.genfromtxt(run.directory / "episodes.csv", delimiter=",", names=True)
    assert (episodes["step"] == episodes["return_"].cumsum()).all()  # the reward is 1 per step
    assert len(episodes) > 100
    assert run.get_status()["score"] == episodes["return_"][-100:].mean()
    losses = run.read_log("losses.csv")
    assert losses[-1, 0] == 3001
    assert (losses[-100:, 1:] > 0).all()

    network = torch.nn.ModuleDict(
        {"head": MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU)}
    )
    network.load_state_dict(load_weights(run))
    observations, policy = torch.randn(50, 4), load_policy(run.directory)
    actions = network["head"](observations).argmax(1).tolist()
    assert actions == [policy(observation) for observation in observations.numpy()]
    assert set(actions) == {0, 1}


@pytest.mark.parametrize(
    ("agent", "env"), [("double-dqn", "CartPole-v1"), ("ppo", "Hopper-v4"), ("sac", "Hopper-v4")]
)
def test_a_seed_gives_the_same_run_in_any_group(tmp_path, agent, env):
    settings = {"suft_coeff": "auto", "steps": 192}
    (single,) = train_new_runs(tmp_path / "single", agent, env, seeds=[3], **settings)
    group = train_new_runs(tmp_path / "group", agent, env, seeds=range(5), **settings)
    assert_close(single, group[3])
    assert group[0].get_status()["score"] != group[3].get_status()["score"]


@pytest.mark.parametrize(
    ("agent", "env"), [("dqn", "CartPole"), ("ppo", "Pendulum"), ("sac", "Pendulum")]
)
def test_a_diverged_or_failed_seed_leaves_the_others_unchanged(tmp_path, agent, env):
    job = {"agent": agent, "env": f"custom_envs:Troubled{env}-v0", "steps": 200}
    expected = train_new_runs(tmp_path / "expected", seeds=[0, 3, 4, 5], **job)[0]
    trainer = make_trainer(tmp_path / "faults", seeds=[0, 1, 2, 3], **job)
    for name, tensor in trainer.engine.state.items():
        if name.endswith("weight"):
            tensor[3] = torch.nan
    trainer.train(stop=bool)
    healthy, invalid_reward, failed, diverged = trainer.runs.values()
    assert_identical(healthy, expected)
    assert diverged.get_status()["status"] == "diverged"
    assert "returned reward = nan" in invalid_reward.get_status()["error"]
    assert failed.get_status()["error"].endswith("<b>the simulator broke</b>")


def test_a_non_finite_observation_is_an_env_error(tmp_path):
    def corrupt_observation(observation):
        return observation * np.array([1, 1, np.inf if abs(observation[2]) > 0.1 else 1, 1])

    env = register_env(
        lambda: gym.wrappers.TransformObservation(
            gym.make("CartPole-v1"), corrupt_observation, None
        )
    )
    (run,) = train_new_runs(tmp_path, "dqn", env)
    assert run.get_status()["status"] == "failed"
    assert run.get_status()["error"].startswith(f"{env} returned observation[2] = ")


def test_a_failed_reset_affects_one_seed(tmp_path):
    class FailingReset(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            assert seed != 1, "invalid level"
            return super().reset(seed=seed)

    env = register_env(lambda: FailingReset(gym.make("CartPole-v1")))
    runs = train_new_runs(tmp_path, "dqn", env, seeds=[0, 1, 2], steps=120)
    assert [run.get_status()["status"] for run in runs] == ["finished", "failed", "finished"]


@pytest.mark.parametrize(
    ("agent", "env", "max_coeff"),
    [("dqn", "CartPole-v1", 1), ("ppo", "Hopper-v4", 1.8), ("sac", "Hopper-v4", 0.6)],
)
def test_auto_starts_at_the_default_coefficient_and_is_logged(tmp_path, agent, env, max_coeff):
    fixed, auto = (
        train_new_runs(tmp_path, agent, env, steps=108, batch_size=8, suft_coeff=coeff)[0]
        for coeff in (None, "auto")
    )
    assert auto.directory.parent.name == "suft-auto"
    header = (auto.directory / "losses.csv").read_text().splitlines()[0]
    assert header == "step,value_loss,suft_term,suft_coeff"
    first_row = np.isfinite(fixed.read_log("losses.csv")[:, 1]).argmax()
    expected = [*fixed.read_log("losses.csv")[first_row], max_coeff]
    assert auto.read_log("losses.csv")[first_row] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_auto_lowers_the_coefficient_while_values_follow_the_rewards(tmp_path, device):
    job = {"steps": 600, "suft_coeff": "auto", "options": Options(device=device)}
    for run in train_new_runs(tmp_path, "dqn", "Acrobot-v1", [0, 1], **job):
        assert run.read_log("losses.csv")[-1, 3] < 0.9


@pytest.mark.parametrize(("agent", "env"), [("dqn", "ALE/Pong-v5"), ("sac", "Hopper-v4")])
def test_bf16_keeps_float32_weights_and_stays_close(tmp_path, agent, env):
    settings = {"steps": 20, "learning_starts": 8, "batch_size": 4}
    float32, bf16 = (
        train_new_runs(tmp_path / precision, agent, env, precision=precision, **settings)[0]
        for precision in ("float32", "bf16")
    )
    assert {weight.dtype for weight in load_weights(bf16).values()} == {torch.float32}
    losses = [run.read_log("losses.csv")[-1, 1] for run in (float32, bf16)]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.2)


def test_tensorboard_gets_the_same_returns(tmp_path):
    (run,) = train_new_runs(tmp_path, "dqn", "CartPole-v1", options=Options(logger="tensorboard"))
    (events,) = run.directory.rglob("events.*")
    logged = EventAccumulator(str(events)).Reload().Scalars("return")
    assert [[event.step, event.value] for event in logged] == run.read_log("episodes.csv").tolist()


def test_training_without_a_compiler(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    job = {"agent": "dqn", "env": "CartPole-v1", "steps": 120, "hidden_sizes": (7,)}
    (run,) = make_runs(tmp_path / "fallback", **job)
    with inductor_config.patch({"cpp.cxx": ("missing-compiler",)}):
        train_runs([run], Options(compile=True))
    assert capsys.readouterr().err.count("compilation, which failed: InvalidCxxCompiler") == 1
    assert_identical(run, train_new_runs(tmp_path / "expected", **job)[0])
