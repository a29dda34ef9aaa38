"""Small runs, trained in the test's own process."""

import itertools

import torch

from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.storage.run import Run
from torchrl_suft.experiments.training.trainer import Trainer, restore_run, train_runs

SMALL_SETTINGS = {
    "ppo": {"rollout_steps": 64, "epochs": 2, "batch_size": 32},
    "sac": {"hidden_sizes": (16, 16), "batch_size": 16, "buffer_size": 120},
    "dqn": {"buffer_size": 120, "target_every": 50},
    "double-dqn": {"buffer_size": 120, "target_every": 50},
    "dqn-no-target": {"buffer_size": 120},
}


def make_runs(root, agent, env, seeds=(0,), steps=320, **overrides):
    settings = make_settings(agent, env, steps=steps, **SMALL_SETTINGS[agent] | overrides)
    runs = [Run.from_root(root, settings, seed) for seed in seeds]
    for run in runs:
        run.create("cpu")
    return runs


def train_new_runs(root, *args, options=None, **kwargs):
    runs = make_runs(root, *args, **kwargs)
    train_runs(runs, options or Options())
    return runs


def make_trainer(root, *args, options=None, **kwargs):
    runs = make_runs(root, *args, **kwargs)
    seeds = tuple(run.seed for run in runs)
    return Trainer([restore_run(run) for run in runs], seeds, 0, options or Options())


def stop_after(call_count):
    counter = itertools.count()
    return lambda: next(counter) >= call_count


def load_weights(run):
    return torch.load(run.directory / "policy.pt", weights_only=True)


def assert_close_logs(run, expected, rtol=1e-3):
    for log in ("episodes.csv", "losses.csv"):
        torch.testing.assert_close(
            run.read_log(log), expected.read_log(log), rtol=rtol, atol=1e-4, equal_nan=True
        )


def assert_close(run, expected):
    """For runs that may round differently, such as those of groups with other sizes."""
    assert_close_logs(run, expected)
    torch.testing.assert_close(load_weights(run), load_weights(expected), rtol=0, atol=1e-4)


def assert_identical(run, expected):
    for name in ("episodes.csv", "losses.csv", "summary.json"):
        assert (run.directory / name).read_text() == (expected.directory / name).read_text(), name
    torch.testing.assert_close(load_weights(run), load_weights(expected), rtol=0, atol=0)
