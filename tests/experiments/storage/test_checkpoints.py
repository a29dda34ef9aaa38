import os
import tracemalloc

import numpy as np
import pytest
import torch
from run_helpers import assert_identical, load_weights, make_runs, stop_after, train_new_runs

from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.policies import evaluate
from torchrl_suft.experiments.storage import checkpoints
from torchrl_suft.experiments.training.replay import TransitionBuffer
from torchrl_suft.experiments.training.trainer import train_runs

ATARI_DQN = {"steps": 80, "learning_starts": 20, "buffer_size": 40, "target_every": 30}
# agent, env, settings, batches between interrupts
JOBS = [
    ("double-dqn", "CartPole-v1", {"suft_coeff": "auto", "wrappers": ["NormalizeObservation"]}, 33),
    ("ppo", "Hopper-v4", {"suft_coeff": "auto", "batch_size": 24}, 2),
    ("sac", "Hopper-v4", {"suft_coeff": "auto", "steps": 240}, 110),
    ("dqn", "ALE/Breakout-v5", {"batch_size": 8, **ATARI_DQN}, 8),
]


@pytest.mark.parametrize(("agent", "env", "settings", "batch_count"), JOBS)
def test_resume_is_exact(tmp_path, agent, env, settings, batch_count):
    expected_runs = train_new_runs(tmp_path / "expected", agent, env, [0, 1], **settings)
    runs = make_runs(tmp_path / "resumed", agent, env, [0, 1], **settings)
    train_runs(runs, Options(), stop_after(batch_count))
    assert 0 < runs[0].get_checkpoint_step() < runs[0].settings.steps
    for log in ("episodes.csv", "losses.csv"):
        with (runs[0].directory / log).open("a") as file:
            file.write("300,1.0\n31")  # what a kill leaves after the checkpoint
    for run, expected in zip(runs, expected_runs, strict=True):
        train_runs([run], Options())  # alone, so the other seed of its group is idle
        assert_identical(run, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("agent", "env", "settings", "batch_count"), JOBS)
def test_a_run_moves_to_cuda_and_back(tmp_path, agent, env, settings, batch_count):
    expected_runs = train_new_runs(tmp_path / "expected", agent, env, [0, 1], **settings)
    runs = make_runs(tmp_path / "moved", agent, env, [0, 1], **settings)
    for device in ("cpu", "cuda"):
        train_runs(runs, Options(device=device), stop_after(batch_count))
    assert not runs[0].is_done
    train_runs(runs, Options())
    for run, expected in zip(runs, expected_runs, strict=True):
        torch.testing.assert_close(load_weights(run), load_weights(expected), rtol=0, atol=0.01)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage_file"),
    [
        ("state.pt", flip_bit),
        ("manifest.json", lambda path: os.truncate(path, 0)),
    ],
)
def test_a_damaged_checkpoint_fails_one_seed_and_is_kept(tmp_path, name, damage_file):
    runs = make_runs(tmp_path, "dqn", "CartPole-v1", [0, 1], steps=140)
    train_runs(runs, Options(), stop_after(30))
    (runs[0].directory / "checkpoints" / ".DS_Store").touch()
    damage_file(next(runs[1].directory.rglob(name)))
    train_runs(runs, Options())
    assert runs[0].get_status()["status"] == "finished"
    assert "checkpoints is damaged" in runs[1].get_status()["error"]
    assert runs[1].get_checkpoint_step() == 120


def test_frames_are_saved_without_a_copy_and_verified(tmp_path):
    (run,) = make_runs(tmp_path, "dqn", "ALE/Pong-v5")
    stacks = np.random.default_rng(0).integers(256, size=(500, 1, 4, 84, 84), dtype=np.uint8)
    examples = {"observation": stacks[0], "action": np.zeros(1, int)}
    buffer, restored = (TransitionBuffer(examples, 500, ("observation",)) for _ in range(2))
    for step, stack in enumerate(stacks):
        buffer.write(step, {"observation": stack})
    checkpoints.save_checkpoint(run, {"step": 1})  # imports what saving needs
    tracemalloc.start()
    checkpoints.save_checkpoint(run, {"step": 500, **buffer.get_state(0, 500)})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < stacks.nbytes / 10

    restored.load_state(0, checkpoints.load_checkpoint(run))
    sample = {"observation": np.zeros_like(stacks.swapaxes(0, 1), order="C")}
    restored.gather(np.arange(500)[None], sample)
    assert (sample["observation"][0] == stacks[:, 0]).all()
    flip_bit(next(run.directory.rglob("frames.zip")))
    with pytest.raises(UsageError, match="is damaged"):
        checkpoints.load_checkpoint(run)


class PicklePayload:
    def __reduce__(self):
        return pytest.fail, ("a stored file ran code",)


def test_nothing_is_unpickled_from_a_run_directory(tmp_path):
    (run,) = make_runs(tmp_path, "dqn", "CartPole-v1")
    checkpoints.save_checkpoint(run, {"step": 4, "payload": PicklePayload()})
    train_runs([run], Options())
    assert "Weights only load failed" in run.get_status()["error"]
    torch.save(PicklePayload(), run.directory / "policy.pt")
    with pytest.raises(UsageError, match="Weights only load failed"):
        evaluate(run.directory)
