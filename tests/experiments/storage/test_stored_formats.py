"""What a released version stored must still open. Never regenerate an archive; add one.

``format-1.tar.gz`` was written by commit e6f5346. It holds the same three runs ``stopped`` at a
checkpoint and ``finished``, and a ``buffer`` of frames. ``format-2.tar.gz``, by commit 8200afd,
holds three such runs with the automatic coefficient.
"""

import shutil
from pathlib import Path

import pytest
import torch
from run_helpers import assert_close_logs, load_weights, make_trainer
from tensordict import TensorDict
from torch.nn.functional import conv2d
from torchrl.data import ReplayBuffer

from torchrl_suft.experiments.agents import make_agent
from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.frames import FrameStackStorage
from torchrl_suft.experiments.policies import evaluate
from torchrl_suft.experiments.report.run_directories import load_run_directories
from torchrl_suft.experiments.storage.migration import migrate_checkpoint, migrate_policy
from torchrl_suft.experiments.storage.run import Run
from torchrl_suft.experiments.training.trainer import train_runs


@pytest.fixture(params=["format-1", "format-2"])
def archive_directory(tmp_path, request):
    archive = Path(__file__).with_name(f"{request.param}.tar.gz")
    shutil.unpack_archive(archive, tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("agent", ["dqn", "ppo", "sac"])
def test_a_stopped_run_ends_as_the_release_ended_it(archive_directory, agent):
    finished, stopped = map(Run.read, sorted(archive_directory.glob(f"*/*/{agent}/*/seed-0")))
    assert 100 < stopped.get_checkpoint_step() < 320
    assert len(evaluate(stopped.directory, 1)) == 1
    train_runs([stopped], Options())
    # PPO's first drift in a rollout is rounding error, which shifts the automatic coefficient.
    assert_close_logs(stopped, finished, rtol=0.02 if agent == "ppo" else 1e-3)
    expected = migrate_policy(load_weights(finished), make_agent(finished.settings, 0).state)
    torch.testing.assert_close(load_weights(stopped), expected, rtol=0, atol=1e-4)
    assert evaluate(finished.directory, 1) == pytest.approx(evaluate(stopped.directory, 1), 0.01)


def test_finished_runs_are_reported(archive_directory):
    results = load_run_directories(archive_directory / "finished")
    assert (len(results.studies), results.problems) == (3, [])


@pytest.mark.parametrize("archive_directory", ["format-1"], indirect=True)
def test_a_buffer_of_frames_loads(archive_directory):
    buffer = ReplayBuffer(storage=FrameStackStorage(5, keys=["pixels"]))
    buffer.loads(archive_directory / "buffer")
    assert buffer[:]["action"].tolist() == [0, 1, 2, 3]
    assert buffer[2]["pixels"].tolist() == [[frame] * 3 for frame in (2, 3, 4, 5)]


def test_an_atari_checkpoint_keeps_its_network_and_frames(tmp_path):
    """A real one is too large for the repository, so this builds one in the released layout."""
    shapes = {"0.weight": (3136, 512), "0.bias": (512,)}
    for index, shape in enumerate([(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3)]):
        shapes[f"0.convolutions.{index}.weight"] = shape
        shapes[f"0.convolutions.{index}.bias"] = shape[:1]
    weights = {name: torch.randn(shape) / 20 for name, shape in shapes.items()}
    weights["1.flat"] = torch.randn(1, 513 * 16)
    tensors = {"sums": torch.zeros(2)}
    for index, (name, weight) in enumerate(weights.items()):
        tensors[f"value_network_params.q.{name}"] = weight
        tensors |= {f"adam.0.{index}.exp_avg": 2 * weight, f"adam.0.{index}.exp_avg_sq": weight**2}
    stacks = torch.randint(256, (8, 84, 84), dtype=torch.uint8).unfold(0, 4, 1).movedim(-1, 1)
    rows = TensorDict(observation=stacks[:-1], next_observation=stacks[1:], batch_size=[4])
    rows.update({"action": torch.arange(4), "next_terminated": torch.zeros(4, 1).bool()})
    rows.update({"behavior_value": torch.rand(4, 1), "next_reward": torch.rand(4, 1)})
    storage = FrameStackStorage(120, ["observation", "next_observation"])
    ReplayBuffer(storage=storage).extend(rows)
    agent = {"tensors": tensors, "updates": 7, "count": 0, "replay": {"rows": storage.state_dict()}}

    trainer = make_trainer(tmp_path, "dqn-no-target", "ALE/Pong-v5", batch_size=4)
    state = migrate_checkpoint(
        {"agent": agent}, trainer.engine.agent.state, trainer.engine.agent.loss
    )
    trainer.engine.load_state(0, state["tensors"])
    trainer.loop.load_state(0, state)
    sample = trainer.loop.update.inputs
    trainer.loop.buffer.gather(torch.arange(4)[None].numpy(), sample)
    for name, expected in rows.items():
        assert (sample[name.replace("next_", "next.")][0] == expected.numpy()).all()
    trainer.loop.update()
    assert trainer.engine.get_state(0)["metric_sums"][-2:].tolist() == [1, 1]  # full coverage
    trainer.engine.load_state(0, state["tensors"])
    restored = trainer.engine.get_state(0)
    assert restored["exp_avg.actor.encoder.7.weight"].equal(2 * restored["actor.encoder.7.weight"])

    x = stacks[:1] / 255
    for index, stride in enumerate((4, 2, 1)):
        layer = [weights[f"0.convolutions.{index}.{part}"] for part in ("weight", "bias")]
        x = conv2d(x, *layer, stride).relu()
    x = (x.movedim(1, 3).flatten(1) @ weights["0.weight"] + weights["0.bias"]).relu()
    head = weights["1.flat"].view(513, 16)
    outputs = trainer.loop.run_policy(stacks[:1].numpy())
    expected = (x @ head[:512] + head[512])[0, outputs["action"]]
    assert outputs["behavior_value"].item() == pytest.approx(expected.item(), rel=1e-4)
