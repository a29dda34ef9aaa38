"""Recording in other processes, while the weights change and are pushed in every way."""

import itertools
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from agents import assert_recorded, make_agent
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.collectors.distributed import RayCollector, RPCCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.weight_update import MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme

pytestmark = pytest.mark.slow

SCHEMES = {
    "pipe": MultiProcessWeightSyncScheme,
    "atomic": partial(SharedMemWeightSyncScheme, atomic=True),
    "live": partial(SharedMemWeightSyncScheme, atomic=False),
}


@contextmanager
def open_collector(cls, agent, scheme, *args, worker_count=1, **kwargs):
    collector = cls(
        [agent.make_env] * worker_count,
        *args,
        frames_per_batch=10,
        weight_sync_schemes={"policy": SCHEMES[scheme]()},
        **kwargs,
    )
    try:
        yield collector
    finally:
        collector.shutdown()


def iter_update_arguments(agent, policy):
    """Yields arguments of update_policy_weights_; the first two are those of Trainers."""
    source = getattr(agent.loss, "actor_network", agent.actor)
    if agent.explorer is not agent.actor:
        source = TensorDictSequential(source, agent.explorer[-1])
    return itertools.cycle(
        [
            lambda: [TensorDict.from_module(source)],
            lambda: [source],
            lambda: [],
            lambda: [policy],
        ]
    )


def assert_versions_match(agent, rows, snapshots):
    """A row holds the value of the weights that acted; a random frame, that of some snapshot."""
    rows = rows.reshape(-1)
    matches = torch.stack(
        [
            torch.isclose(
                rows["behavior_value"], agent.compute_values(rows, weights), atol=1e-5
            ).all(-1)
            for weights in snapshots
        ]
    )
    assert matches.any(0).all()
    versions = rows.get("version", torch.zeros(len(rows), 1))[:, 0].long()
    assert matches[versions, torch.arange(len(rows))][versions > 0].all()
    return set(versions.tolist())


def train_and_check(agent, policy, collector, exact):
    snapshots, versions = [agent.copy_critic_weights()], set()
    for push, batch in zip(
        itertools.islice(iter_update_arguments(agent, policy), 8), collector, strict=False
    ):
        if exact:
            assert_recorded(agent, batch)
        versions |= assert_versions_match(agent, batch, snapshots)
        agent.change_weights()
        snapshots.append(agent.copy_critic_weights())
        collector.update_policy_weights_(*push())
    assert len(versions) >= 4


@pytest.mark.parametrize(
    ("name", "random_frame_count"), [("dqn", 20), ("ppo", 0), ("sac", 20), ("td3", 20), ("ddpg", 0)]
)
@pytest.mark.usefixtures("preloaded_workers")
def test_sync_through_pipes(name, random_frame_count):
    agent = make_agent(name)
    policy = agent.make_policy()
    with open_collector(
        MultiSyncCollector, agent, "pipe", policy, init_random_frames=random_frame_count
    ) as collector:
        train_and_check(agent, policy, collector, exact=True)


@pytest.mark.parametrize(
    ("name", "scheme", "random_frame_count"), [("sac", "live", 20), ("ppo", "atomic", 0)]
)
@pytest.mark.usefixtures("preloaded_workers")
def test_sync_through_shared_memory(name, scheme, random_frame_count):
    agent = make_agent(name)
    policy = agent.make_policy()
    with open_collector(
        MultiSyncCollector,
        agent,
        scheme,
        policy,
        worker_count=2,
        init_random_frames=random_frame_count,
    ) as collector:
        train_and_check(agent, policy, collector, exact=True)


@pytest.mark.parametrize(
    ("name", "scheme", "random_frame_count"),
    [("dqn", "pipe", 20), ("ppo", "pipe", 0), ("sac", "pipe", 20), ("sac", "atomic", 0)],
)
@pytest.mark.usefixtures("preloaded_workers")
def test_async(name, scheme, random_frame_count):
    agent = make_agent(name)
    policy = agent.make_policy()
    with open_collector(
        MultiAsyncCollector, agent, scheme, policy, init_random_frames=random_frame_count
    ) as collector:
        train_and_check(agent, policy, collector, exact=False)


@pytest.mark.parametrize(("name", "random_frame_count"), [("dqn", 20), ("sac", 0), ("sac", 20)])
@pytest.mark.usefixtures("preloaded_workers")
def test_started_and_writing_to_a_buffer(name, random_frame_count):
    agent = make_agent(name)
    policy = agent.make_policy()
    buffer = ReplayBuffer(storage=LazyTensorStorage(100_000), shared=True)
    snapshots = [agent.copy_critic_weights()]
    with open_collector(
        MultiAsyncCollector,
        agent,
        "pipe",
        policy,
        init_random_frames=random_frame_count,
        replay_buffer=buffer,
    ) as collector:
        collector.start()
        for push in itertools.islice(iter_update_arguments(agent, policy), 5):
            target_count = buffer.write_count + 30
            while buffer.write_count < target_count:
                time.sleep(0.01)
            agent.change_weights()
            snapshots.append(agent.copy_critic_weights())
            collector.update_policy_weights_(*push())
        rows = buffer[:].clone()
    rows["version"][:random_frame_count] = 0  # random frames skip the actor, which writes it
    assert_versions_match(agent, rows, snapshots)
    assert not torch.allclose(
        rows["behavior_value"][-1], agent.compute_values(rows[-1], snapshots[0])
    )


@pytest.mark.parametrize(("name", "random_frame_count"), [("dqn", 20), ("ppo", 0), ("sac", 20)])
def test_ray(local_ray, name, random_frame_count):
    agent = make_agent(name)
    policy = agent.make_policy()
    collector = RayCollector(
        [agent.make_env],
        policy,
        frames_per_batch=10,
        total_frames=1000,
        init_random_frames=random_frame_count,
        sync=True,
        remote_configs={"num_cpus": 1, "num_gpus": 0},
    )
    try:
        train_and_check(agent, policy, collector, exact=True)
    finally:
        collector.shutdown()


def test_rpc_collector_with_stacked_critics(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    monkeypatch.setattr("socket.gethostname", lambda: "localhost")
    agent = make_agent("sac")
    policy = agent.make_policy()
    collector = RPCCollector(
        [agent.make_env], policy, frames_per_batch=10, total_frames=30, sync=True, launcher="mp"
    )
    try:
        for batch in collector:
            assert_recorded(agent, batch)
            agent.change_weights()
            collector.update_policy_weights_(TensorDict.from_module(policy).data)
    finally:
        collector.shutdown()


def make_sac_policy():
    return make_agent("sac").make_policy()


def test_factory_policy_follows_the_attached_one_and_raises_on_the_bare_actor(capfd):
    agent = make_agent("sac")

    def push_actor_only(collector):
        for _ in range(2):
            agent.change_weights()
            collector.update_policy_weights_(agent.actor)
            collector.next()

    with open_collector(
        MultiSyncCollector, agent, "pipe", policy_factory=make_sac_policy
    ) as collector:
        for _ in range(3):
            agent.change_weights()
            collector.update_policy_weights_(agent.make_policy())
            assert_recorded(agent, collector.next())
        with pytest.raises(RuntimeError) as error:
            push_actor_only(collector)
    assert "but not the recorded critic" in str(error.value) + capfd.readouterr().err


@pytest.mark.usefixtures("preloaded_workers")
def test_postproc_of_a_sync_collector():
    agent = make_agent("sac")
    with open_collector(
        MultiSyncCollector, agent, "pipe", agent.actor, postproc=agent.make_transform()
    ) as collector:
        train_and_check(agent, agent.actor, collector, exact=True)


@pytest.mark.usefixtures("preloaded_workers")
def test_postproc_of_an_async_collector_records_the_live_critic():
    agent = make_agent("sac")
    transform = agent.make_transform()
    with open_collector(
        MultiAsyncCollector, agent, "pipe", agent.actor, postproc=transform
    ) as collector:
        for _, batch in zip(range(3), collector, strict=False):
            assert_recorded(agent, batch)
            agent.change_weights()


@pytest.mark.parametrize(("name", "is_attached"), [("sac", False), ("sac", True), ("dqn", False)])
@pytest.mark.usefixtures("preloaded_workers")
def test_shared_buffer_that_is_initialized_before_workers_write(name, is_attached):
    agent = make_agent(name)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(1000), shared=True)
    buffer.append_transform(agent.make_transform())
    buffer.extend(agent.make_env().rollout(1))
    buffer.empty()
    policy = agent.make_policy() if is_attached else agent.explorer
    with open_collector(
        MultiSyncCollector, agent, "pipe", policy, replay_buffer=buffer
    ) as collector:
        for _, _ in zip(range(3), collector, strict=False):
            assert_recorded(agent, buffer[len(buffer) - 10 : len(buffer)])
            agent.change_weights()
            collector.update_policy_weights_()
