"""A stored value reaches the loss unchanged, through every kind of buffer."""

import pytest
import torch
from agents import MAIN, assert_recorded, make_agent, make_mlp
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import (
    HERReplayBuffer,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    MultiStep,
    PrioritizedSampler,
    RandomSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.envs import Compose, MultiStepTransform, ObservationNorm, RenameTransform, SerialEnv
from torchrl.modules import Actor, ValueOperator
from torchrl.objectives.value import GAE

from torchrl_suft import BehaviorValueTransform, SUFTDDPGLoss

SAMPLERS = {
    "uniform": RandomSampler,
    "prioritized": lambda: PrioritizedSampler(50, alpha=0.7, beta=0.5),
    "slice": lambda: SliceSampler(slice_len=2, traj_key=("collector", "traj_ids")),
}


def fill_buffer(agent, buffer, **collector_options):
    """Collects 80 frames under changing weights; returns the weights of each version."""
    snapshots = []
    for batch in Collector(
        agent.make_env,
        agent.make_policy(),
        frames_per_batch=20,
        total_frames=80,
        **collector_options,
    ):
        snapshots.append(agent.copy_critic_weights())
        buffer.extend(batch)
        agent.change_weights()
    return snapshots


def assert_rows_match_snapshots(agent, rows, snapshots):
    versions = rows["version"][:, 0].long()
    assert len(versions.unique()) > 1
    for version in versions.unique():
        assert_recorded(agent, rows[versions == version], snapshots[version])


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_wraparound_training_and_reloading(name, storage, sampler, tmp_path):
    agent = make_agent(name)
    buffer, reloaded = (
        TensorDictReplayBuffer(storage=storage(50), sampler=SAMPLERS[sampler](), batch_size=32)
        for _ in range(2)
    )
    snapshots = fill_buffer(agent, buffer)
    for _ in range(3):
        rows = buffer.sample()
        assert_rows_match_snapshots(agent, rows, snapshots)
        assert agent.loss(rows)["suft_term"] > 0
        buffer.update_tensordict_priority(rows)
    buffer.dumps(tmp_path)
    reloaded.loads(tmp_path)
    assert_rows_match_snapshots(agent, reloaded[:], snapshots)


@pytest.mark.parametrize("placement", ["collector", "buffer"])
@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_n_step_returns(name, placement):
    agent = make_agent(name)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(100),
        transform=MultiStepTransform(3, gamma=0.9) if placement == "buffer" else None,
    )
    postproc = MultiStep(gamma=0.9, n_steps=3) if placement == "collector" else None
    snapshots = fill_buffer(agent, buffer, postproc=postproc)
    assert buffer["steps_to_next_obs"].max() == 3
    assert_rows_match_snapshots(agent, buffer[:], snapshots)


def test_recomputing_gae_every_epoch():
    agent = make_agent("ppo")
    batch = Collector(agent.make_env, agent.make_policy(), frames_per_batch=20).next()
    behavior_weights = agent.copy_critic_weights()
    for _ in range(3):
        agent.change_weights()
        GAE(gamma=0.9, lmbda=0.9, value_network=agent.critic)(batch)
        assert agent.loss(batch)["suft_term"] > 0
        assert_recorded(agent, batch, behavior_weights)


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("name", MAIN)
def test_label_then_keep_collecting(name, storage, tmp_path):
    agent = make_agent(name)
    buffer = TensorDictReplayBuffer(storage=storage(100))
    buffer.extend(Collector(agent.make_env, agent.explorer, frames_per_batch=20).next())
    agent.make_transform().label(buffer, batch_size=7)
    snapshots = fill_buffer(agent, buffer)
    assert_rows_match_snapshots(agent, buffer[:], snapshots)

    buffer.dumps(tmp_path)
    reloaded = TensorDictReplayBuffer(storage=storage(100))
    reloaded.loads(tmp_path)
    with pytest.raises(ValueError, match="will not overwrite"):
        agent.make_transform().label(reloaded)
    assert_rows_match_snapshots(agent, reloaded[:], snapshots)


def collect_rows(agent, policy, row_count):
    batch = Collector(agent.make_env, policy, frames_per_batch=row_count).next()
    return batch.exclude("collector")


@pytest.mark.parametrize("name", MAIN)
def test_buffer_transform_fills_rows_on_write_and_never_when_sampling(name):
    agent, snapshots = make_agent(name), []
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(100), transform=agent.make_transform()
    )
    for _ in range(2):
        snapshots.append(agent.copy_critic_weights())
        buffer.extend(collect_rows(agent, agent.explorer, 10))
        buffer.add(collect_rows(agent, agent.explorer, 1)[0])
        agent.change_weights()
    assert_rows_match_snapshots(agent, buffer.sample(64), snapshots)

    rows, behavior_weights = (
        collect_rows(agent, agent.make_policy(), 10),
        agent.copy_critic_weights(),
    )
    rows["observation"][5:] += 1
    agent.change_weights()
    buffer.extend(rows)
    assert_recorded(agent, buffer[22:27], behavior_weights)
    assert_recorded(agent, buffer[27:32])


def test_buffer_transform_with_other_transforms():
    agent = make_agent("dqn")
    transforms = Compose(agent.make_transform(), MultiStepTransform(3, gamma=0.9))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20), transform=transforms)
    for rows in collect_rows(agent, agent.explorer, 10).split(1):
        buffer.extend(rows)
    assert_recorded(agent, buffer[:])
    buffer.append_transform(ObservationNorm(0.0, 2.0, in_keys=["observation"]))
    with pytest.raises(RuntimeError, match="changes 'observation' when the buffer is sampled"):
        buffer.extend(collect_rows(agent, agent.explorer, 10))


def test_hindsight_relabeling():
    keys = ["observation", "desired_goal"]
    actor = Actor(make_mlp(4, 1), in_keys=keys)
    loss = SUFTDDPGLoss(actor, ValueOperator(make_mlp(5, 1), [*keys, "action"]))
    states, goals = torch.randn(201, 2), torch.randn(10, 2).repeat_interleave(20, 0)
    current, next_rows = (
        TensorDict(observation=x, achieved_goal=x, desired_goal=goals, batch_size=[200]).clone()
        for x in (states[:-1], states[1:])
    )
    with torch.no_grad():
        rows = BehaviorValueTransform.from_loss(loss).attach(actor)(current)
    done = (torch.arange(200) % 20 == 19)[:, None]
    rows["next"] = next_rows.update({"reward": done.float(), "done": done, "terminated": done})
    buffer = HERReplayBuffer(
        lambda batch: -(batch["achieved_goal"] - batch["desired_goal"]).norm(dim=-1, keepdim=True),
        storage=LazyTensorStorage(200),
        batch_size=100,
    )
    buffer.extend(rows)
    sample = buffer.sample()
    unchanged_goal_fraction = torch.isin(sample["desired_goal"][:, 0], goals[:, 0]).float().mean()
    out = loss(sample)
    assert 0 < out["suft_coverage"] == unchanged_goal_fraction < 1
    assert out["suft_term"] < 1e-9


def test_label_uses_the_buffers_transforms_and_all_its_dimensions():
    agent = make_agent("sac")
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(90, ndim=2), transform=RenameTransform(["raw"], ["observation"])
    )
    batch = SerialEnv(3, agent.make_env).rollout(10)
    buffer.extend(batch.rename_key_("observation", "raw"))
    agent.make_transform().label(buffer, batch_size=4)
    assert buffer[:].shape == torch.Size([3, 10])
    assert_recorded(agent, buffer[:])


@pytest.mark.parametrize("storage", [ListStorage, LazyTensorStorage])
def test_label_raises_for_lists_and_empty_buffers(storage):
    with pytest.raises(ValueError, match="call the transform on each batch"):
        make_agent("dqn").make_transform().label(TensorDictReplayBuffer(storage=storage(5)))
