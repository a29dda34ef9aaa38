"""The runs and directories that a command line gives, without training."""

import json
import shlex

import pytest

from torchrl_suft.experiments.cli import parse_command

COMPARE = "compare --agent dqn-no-target --env CartPole-v1"
AGENT_DIRECTORY = "CartPole-v1/dqn-no-target"


def list_runs(command, root):
    """Returns the runs of seed 0 by the directory of their arm."""
    runs = parse_command([*shlex.split(command), "--seeds", "0", "--out", str(root)]).list_runs()
    runs_by_directory = {str(run.directory.parent.relative_to(root)): run for run in runs}
    assert len(runs_by_directory) == len(runs)
    return runs_by_directory


def test_single_values_keep_the_released_directories(tmp_path):
    runs = list_runs(f"{COMPARE} --hidden-sizes 32 16 --gamma 0.9 --suft-coeff 0.5 auto", tmp_path)
    assert list(runs) == [
        f"{AGENT_DIRECTORY}/{arm}" for arm in ("baseline", "suft-0.5", "suft-auto")
    ]
    assert {(run.settings.hidden_sizes, run.settings.gamma) for run in runs.values()} == {
        ((32, 16), 0.9)
    }


def test_grid_has_every_combination(tmp_path):
    flags = "Acrobot-v1 --hidden-sizes 8 8 --hidden-sizes 4 --buffer-size 100 200 --gamma 0.5"
    runs = list_runs(f"{COMPARE} {flags}", tmp_path)
    expected = {
        f"hidden-sizes={name}/buffer-size={size}/{env}/dqn-no-target/{arm}": (sizes, size, env, 0.5)
        for name, sizes in [("8-8", (8, 8)), ("4", (4,))]
        for size in (100, 200)
        for env in ("CartPole-v1", "Acrobot-v1")
        for arm in ("baseline", "suft-1.0")
    }
    names = "hidden_sizes", "buffer_size", "env", "gamma"
    assert expected == {
        directory: tuple(getattr(run.settings, name) for name in names)
        for directory, run in runs.items()
    }


@pytest.mark.parametrize("subcommand", ["train", "compare"])
def test_env_flags_and_plain_layer_norm(tmp_path, subcommand):
    command = (
        f"""{subcommand} --agent sac --env Pendulum-v1 --layer-norm --env-kwargs '{{"g": 5}}'"""
    )
    *_, run = list_runs(
        f"{command} --wrappers 'TimeLimit(9)' 'RescaleAction(-1, 1)'", tmp_path
    ).values()
    run.create("cpu")
    settings = json.loads((run.directory / "config.json").read_text())["settings"]
    assert settings["env_kwargs"] == {"g": 5}
    assert settings["wrappers"] == ["TimeLimit(9)", "RescaleAction(-1, 1)"]
    assert settings["layer_norm"] is True


def test_values_with_equal_slugs_have_different_directories(tmp_path):
    command = """compare --agent sac --env Pendulum-v1 --env-kwargs '{"g": 5}' '{"g": [5]}'"""
    assert len(list_runs(command, tmp_path)) == 4


def test_controls(tmp_path):
    runs = list_runs(f"{COMPARE} --controls", tmp_path)
    names = "agent", "suft_coeff", "layer_norm", "learning_rate"
    assert {
        directory: tuple(getattr(run.settings, name) for name in names)
        for directory, run in runs.items()
    } == {
        f"{AGENT_DIRECTORY}/baseline": ("dqn-no-target", 0, False, 1e-3),
        f"{AGENT_DIRECTORY}/suft-1.0": ("dqn-no-target", 1, False, 1e-3),
        "control=target-network/CartPole-v1/dqn/baseline": ("dqn", 0, False, 1e-3),
        f"control=layernorm/{AGENT_DIRECTORY}/baseline": ("dqn-no-target", 0, True, 1e-3),
        f"control=half-learning-rate/{AGENT_DIRECTORY}/baseline": ("dqn-no-target", 0, False, 5e-4),
    }


@pytest.mark.parametrize(
    ("flags", "arm_count"),
    [
        ("--learning-rate 0.001 0.0005 --controls", 2 * 5 - 1),
        ("--layer-norm False True --controls", 5 + 4 - 1),
        ("--suft-loss-function l1 l2", 3),
    ],
)
def test_equal_arms_of_one_command_are_shared(tmp_path, flags, arm_count):
    assert len(list_runs(f"{COMPARE} {flags}", tmp_path)) == arm_count


def test_later_commands_reuse_equal_arms(tmp_path):
    for run in list_runs(f"{COMPARE} --controls", tmp_path).values():
        run.create("cpu")
    for run in list_runs(f"{COMPARE} --learning-rate 0.0005", tmp_path / "other").values():
        run.create("cpu")
    assert list(list_runs(f"{COMPARE} --learning-rate 0.001 0.0005", tmp_path)) == [
        f"{AGENT_DIRECTORY}/baseline",
        f"{AGENT_DIRECTORY}/suft-1.0",
        f"control=half-learning-rate/{AGENT_DIRECTORY}/baseline",
        f"learning-rate=0.0005/{AGENT_DIRECTORY}/suft-1.0",
    ]
