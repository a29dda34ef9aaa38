"""Recording in one process: every agent, every kind of env, and every placement."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from agents import ALL, MAIN, assert_recorded, make_agent
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import AsyncBatchedCollector, Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import (
    Compose,
    ExplorationType,
    GymEnv,
    ParallelEnv,
    SerialEnv,
    set_exploration_type,
)
from torchrl.modules import MLP, QValueActor

from torchrl_suft import BehaviorValueTransform, SUFTDQNLoss


def select_keys(batch):
    """Random frames lack the policy's other outputs, and a storage needs constant keys."""
    return batch.select("observation", "action", "behavior_value", "behavior_value_checksum")


def get_weight_keys(module):
    return set(TensorDict.from_module(module).keys(True, True))


def check_while_training(agent, collector, batch_count=4):
    for _, batch in zip(range(batch_count), collector, strict=False):
        assert_recorded(agent, batch)
        agent.change_weights()
        collector.update_policy_weights_()
    collector.shutdown()


@pytest.mark.parametrize(
    ("name", "random_frame_count"), [*((name, 20) for name in ALL), *((name, 0) for name in MAIN)]
)
def test_attached(name, random_frame_count):
    agent = make_agent(name)
    collector = Collector(
        agent.make_env,
        agent.make_policy(),
        frames_per_batch=10,
        init_random_frames=random_frame_count,
    )
    check_while_training(agent, collector)


@pytest.mark.parametrize("in_compose", [False, True])
@pytest.mark.parametrize("name", [*MAIN, "qmixer", "distributional-dqn"])
def test_postproc_of_a_collector_that_was_built_before_the_loss(name, in_compose):
    agent = make_agent(name)
    collector = Collector(
        agent.make_env, agent.explorer, frames_per_batch=10, init_random_frames=10
    )
    transform = agent.make_transform()
    collector.postproc = Compose(transform, select_keys) if in_compose else transform
    check_while_training(agent, collector)


@pytest.mark.parametrize(
    "options",
    [
        {"max_frames_per_traj": 4},  # the collector wraps the env after it inspects the policy
        {"use_buffers": False},
        {"policy_device": "cpu:0", "env_device": "cpu"},  # the collector copies the policy
        {"storing_device": "cpu", "reset_at_each_iter": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", MAIN)
def test_collector_options(name, options):
    agent = make_agent(name)
    collector = Collector(
        agent.make_env, agent.make_policy(), frames_per_batch=10, init_random_frames=20, **options
    )
    check_while_training(agent, collector)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(
    "kind",
    ["serial", *(pytest.param(k, marks=pytest.mark.slow) for k in ("parallel", "gymnasium"))],
)
def test_batched_envs(kind, name, preloaded_workers):
    agent = make_agent(name)
    if kind == "gymnasium":
        env = agent.make_env(num_envs=2)
    else:
        env = (SerialEnv if kind == "serial" else ParallelEnv)(2, agent.make_env)
    collector = Collector(env, agent.make_policy(), frames_per_batch=60, init_random_frames=60)
    check_while_training(agent, collector)


@pytest.mark.parametrize("random_frame_count", [0, 20])
@pytest.mark.parametrize("extend", [True, False])
@pytest.mark.parametrize("name", MAIN)
def test_writing_to_a_buffer(name, extend, random_frame_count):
    agent = make_agent(name)
    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    collector = Collector(
        agent.make_env,
        agent.make_policy(),
        frames_per_batch=10,
        total_frames=40,
        init_random_frames=random_frame_count,
        replay_buffer=buffer,
        extend_buffer=extend,
        postproc=select_keys if extend else None,
    )
    for _ in collector:
        assert_recorded(agent, buffer[len(buffer) - 10 : len(buffer)])
        agent.change_weights()
    assert len(buffer) == 40


@pytest.mark.slow
@pytest.mark.parametrize("random_frame_count", [0, 20])
@pytest.mark.parametrize("name", ["dqn", "ppo", "sac", "td3", "ddpg"])
def test_background_thread_with_a_concurrent_learner(name, random_frame_count):
    agent = make_agent(name)
    batch, snapshots = agent.make_batch(), []
    agent.loss(batch.clone())

    def update_weights():
        agent.change_weights()
        with agent.loss._swap_lock.hold():  # the oracle reads the same module
            snapshots.append(agent.copy_critic_weights())

    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    collector = Collector(
        agent.make_env,
        agent.make_policy(),
        frames_per_batch=20,
        total_frames=100,
        init_random_frames=random_frame_count,
        replay_buffer=buffer,
        postproc=select_keys,
        pre_collect_hook=update_weights,
    )
    collector.start()
    while collector.is_running():
        agent.loss(batch.clone())  # swaps target weights into the networks that it was given
    collector.async_shutdown()
    assert len(buffer) == 100
    for rows, weights in zip(buffer[:].split(20), snapshots, strict=True):
        assert_recorded(agent, rows, weights)


def test_dqn_stores_exploratory_actions_without_another_pass():
    agent = make_agent("dqn-categorical")
    calls = []
    agent.critic_mlp.register_forward_hook(lambda *_: calls.append(1))
    with set_exploration_type(ExplorationType.RANDOM):
        batch = agent.make_env().rollout(40, agent.make_policy(), break_when_any_done=False)
    assert len(calls) == 42  # two of them verify that the policy's output can be reused
    assert (batch["action"] != batch["action_value"].argmax(-1)).any()
    assert_recorded(agent, batch)


def test_dqn_policy_that_copies_the_network_stores_its_own_values():
    agent = make_agent("dqn")
    policy, behavior_weights = (
        agent.make_transform().attach(copy.deepcopy(agent.explorer)),
        agent.copy_critic_weights(),
    )
    agent.change_weights()
    collector = Collector(
        agent.make_env, policy, frames_per_batch=10, total_frames=20, init_random_frames=10
    )
    assert_recorded(agent, torch.cat(list(collector)), behavior_weights)


def test_dqn_loss_given_a_plain_module():
    agent = make_agent("dqn")
    agent.loss = SUFTDQNLoss(agent.critic_mlp, action_space="one-hot")
    assert_recorded(agent, agent.make_env().rollout(5, agent.make_policy()))


def test_lazy_network():
    env = GymEnv("CartPole-v1")
    net = MLP(out_features=2, num_cells=[8])
    actor = QValueActor(net, spec=env.action_spec)
    policy = BehaviorValueTransform.from_loss(SUFTDQNLoss(actor, delay_value=False)).attach(actor)
    batch = Collector(env, policy, frames_per_batch=10, init_random_frames=10).next()
    torch.testing.assert_close(
        batch["behavior_value"][:, 0], net(batch["observation"])[batch["action"] == 1]
    )


@pytest.mark.parametrize("name", ALL)
def test_recording_adds_four_bytes_per_critic_and_a_checksum_and_changes_nothing_else(name):
    agent = make_agent(name)
    rollouts = []
    for policy in (agent.make_policy(), agent.explorer):
        env = agent.make_env()
        env.set_seed(0)
        torch.manual_seed(0)
        rollouts.append(env.rollout(8, policy))
    critic_count = len(agent.get_critic_weights()[0])
    assert rollouts[0].pop("behavior_value").nbytes == 8 * 4 * critic_count
    assert rollouts[0].pop("behavior_value_checksum").nbytes == 8 * 4
    assert (rollouts[0] == rollouts[1]).all()


@pytest.mark.parametrize("name", MAIN)
def test_attached_policy_can_replace_the_original(name):
    agent = make_agent(name)
    state_dict, weight_keys = agent.explorer.state_dict(), get_weight_keys(agent.explorer)
    policy = agent.make_policy()
    assert policy[-1] is agent.explorer[-1]
    assert getattr(policy, "spec", None) is getattr(agent.explorer, "spec", None)
    copy.deepcopy(policy)
    assert get_weight_keys(agent.explorer) == weight_keys
    assert list(policy.parameters()) == list(agent.explorer.parameters())
    assert list(agent.explorer.state_dict()) == list(state_dict)
    policy.load_state_dict(state_dict)
    agent.explorer.load_state_dict(state_dict)
    policy.eval()
    assert not agent.explorer.training
    assert agent.critic.training == (name != "dqn")


@pytest.mark.parametrize("extend", [True, False])
def test_collector_keeps_its_hooks_and_attributes_and_can_be_garbage_collected(extend):
    agent, calls = make_agent("ppo"), []
    env, buffer = agent.make_env(), ReplayBuffer(storage=LazyTensorStorage(40))
    postproc = select_keys if extend else None
    collector = Collector(
        env,
        agent.make_policy(),
        frames_per_batch=5,
        init_random_frames=10,
        replay_buffer=buffer,
        extend_buffer=extend,
        postproc=postproc,
        pre_collect_hook=lambda: calls.append(1),
    )
    for _ in range(4):
        collector.next()
        assert collector.postproc is postproc
        assert collector.replay_buffer is buffer
    assert len(calls) == 4
    assert "rollout" not in vars(collector)
    assert "rand_action" not in vars(env)
    collector.shutdown()

    collector = Collector(agent.make_env, agent.make_policy(), frames_per_batch=5)
    gc.disable()
    try:
        reference = weakref.ref(collector)
        del collector
        assert reference() is None
    finally:
        gc.enable()


def test_synchronous_collector_runs_the_critic_once_per_rollout():
    agent, calls = make_agent("ppo"), []
    collector = Collector(agent.make_env, agent.make_policy(), frames_per_batch=10)
    collector.next()
    agent.change_weights()
    agent.critic_mlp.register_forward_hook(lambda *_: calls.append(1))
    assert_recorded(agent, collector.next())
    assert len(calls) == 1
    assert_recorded(agent, agent.make_env().rollout(3, collector.policy))


@pytest.mark.parametrize("iterates_first", [False, True])
def test_direct_calls_of_rollout(iterates_first):
    agent = make_agent("sac")
    collector = Collector(agent.make_env, agent.make_policy(), frames_per_batch=10)
    if iterates_first:
        collector.next()
    for _ in range(3):
        agent.change_weights()
        assert_recorded(agent, collector.rollout())


def test_learner_in_another_thread_than_the_collector():
    agent = make_agent("sac")
    learner = threading.Thread(target=agent.loss, args=[agent.make_batch()])
    learner.start()
    learner.join()
    collector = Collector(agent.make_env, agent.make_policy(), frames_per_batch=4)
    snapshots = []

    def update_weights(*_):
        agent.change_weights()
        snapshots.append(agent.copy_critic_weights())

    agent.actor.register_forward_pre_hook(update_weights)
    for row, weights in zip(collector.next(), snapshots, strict=True):
        assert_recorded(agent, row, weights)


def assert_mask_selects_correct_rows(agent, batch, coverage):
    """Asserts that a row enters the term if and only if its stored value is correct."""
    is_correct = torch.isclose(batch["behavior_value"], agent.compute_values(batch), atol=1e-6).all(
        -1
    )
    assert torch.equal(agent.make_transform().get_mask(batch), is_correct)
    out = agent.loss(batch)
    assert out["suft_term"] < 1e-9
    assert out["suft_coverage"] == is_correct.float().mean()
    assert coverage[0] <= out["suft_coverage"] <= coverage[1]


def test_exploration_after_recording():
    agent = make_agent("dqn")
    policy = TensorDictSequential(agent.make_transform().attach(agent.actor), agent.explorer[-1])
    batch = Collector(agent.make_env, policy, frames_per_batch=100).next()
    assert_mask_selects_correct_rows(agent, batch, (0.6, 0.9))


@pytest.mark.parametrize("placement", ["wrapped", "sequence"])
def test_policy_that_hides_random_frames(placement):
    agent = make_agent("sac")
    steps = (
        [agent.make_policy()] if placement == "wrapped" else [agent.actor, agent.make_transform()]
    )
    collector = Collector(
        agent.make_env,
        TensorDictSequential(*steps),
        frames_per_batch=5,
        total_frames=20,
        init_random_frames=5,
    )
    assert_mask_selects_correct_rows(agent, torch.cat(list(collector)), (0.75, 0.75))


def test_random_actions_in_a_manual_loop():
    agent, rows = make_agent("dqn"), []
    env, policy = agent.make_env(), agent.make_policy()
    step = env.reset()
    with torch.no_grad():
        for index in range(40):
            step = env.rand_action(step) if index % 4 == 3 else policy(step)
            row, step = env.step_and_maybe_reset(step)
            rows.append(row.select("observation", "action", "next", *policy.out_keys[-2:]).clone())
            step.update(rows[-1].select(*policy.out_keys[-2:]))  # also after a reset
    assert_mask_selects_correct_rows(agent, torch.stack(rows), (0.75, 0.75))


def test_postproc_in_a_background_thread():
    agent, buffer = make_agent("sac"), ReplayBuffer(storage=LazyTensorStorage(20))
    collector = Collector(
        agent.make_env,
        agent.explorer,
        frames_per_batch=5,
        total_frames=5,
        replay_buffer=buffer,
        postproc=agent.make_transform(),
    )
    collector.start()
    collector.async_shutdown()
    assert_recorded(agent, buffer[:])


def test_async_batched_collector():
    agent = make_agent("sac")
    collector = AsyncBatchedCollector(
        [agent.make_env] * 2,
        policy=agent.make_policy(),
        frames_per_batch=10,
        env_backend="threading",
    )
    snapshots, rows = [agent.copy_critic_weights()], []
    try:
        for _, batch in zip(range(8), collector, strict=False):
            rows.append(batch.clone())
            with agent.loss._swap_lock.hold():  # or a row could see a partial update
                agent.change_weights()
            snapshots.append(agent.copy_critic_weights())
    finally:
        collector.shutdown()
    rows = torch.cat(rows)
    versions = rows["version"][:, 0].long()
    assert len(versions.unique()) > 1
    for version in versions.unique():
        assert_recorded(agent, rows[versions == version], snapshots[version])


def test_env_placement_raises():
    agent = make_agent("dqn")
    with pytest.raises(RuntimeError, match="attach"):
        agent.make_env().append_transform(agent.make_transform()).reset()


def test_invalid_arguments_raise():
    agent = make_agent("dqn")
    with pytest.raises(TypeError, match="DQNLoss does not read behavior values"):
        BehaviorValueTransform.from_loss(make_agent("dqn", parent=True).loss)
    with pytest.raises(TypeError, match="Wrap it in a TensorDictModule"):
        agent.make_transform().attach(lambda td: td)
    with pytest.raises(ValueError, match="Attach once"):
        agent.make_transform().attach(agent.make_policy())
    with pytest.raises(KeyError, match="not 'q'"):
        BehaviorValueTransform(agent.actor, "q")
    with pytest.raises(KeyError, match="No 'action'"):
        agent.make_transform()(TensorDict(observation=torch.zeros(4)))
