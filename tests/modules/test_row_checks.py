"""No row enters the term with a value that is not its own, or from a critic that does not train."""

import pickle
from functools import cache
from pathlib import Path

import pytest
import torch
from agents import MAIN, assert_recorded, make_agent, make_mlp
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from torchrl.modules import QValueActor

from torchrl_suft import BehaviorValueTransform, SUFTDQNLoss, SUFTSACLoss
from torchrl_suft.modules.checksum import NO_VALUE
from torchrl_suft.objectives.coverage import MAX_UNCOVERED_UPDATES

VALUE, CHECKSUM = "behavior_value", "behavior_value_checksum"
CAPACITY = 16


@cache
def make_source_rows(name):
    """Returns an agent and rows that its current weights recorded."""
    agent = make_agent(name, suft_loss_function="l1")
    rows = Collector(agent.make_env, agent.make_policy(), frames_per_batch=64).next()
    return agent, agent.add_targets(rows).exclude("collector")


def edit_row(row, other_row, edit, size):
    if edit == "observation":
        row["observation"][0] += size
    elif edit == "negate":
        row["observation"].neg_()
    elif edit == "permute":
        row["observation"].copy_(row["observation"].flip(-1))
    elif edit == "zero":
        row[VALUE].zero_()
        row[CHECKSUM].zero_()
    else:
        for key in edit:
            row[key].copy_(other_row[key])


writes = st.tuples(
    st.integers(0, 56),
    st.integers(1, 8),
    st.sampled_from([(), (VALUE,), (CHECKSUM,), (VALUE, CHECKSUM)]),
)
edits = st.tuples(
    st.integers(0, CAPACITY - 1),
    st.integers(0, CAPACITY - 1),
    st.sampled_from(
        ["observation", "negate", "permute", "zero", ("action",), (VALUE,), (VALUE, CHECKSUM)]
    ),
    st.sampled_from([1e-6, 1e-3, -1.0, 1e4]),
)


@pytest.mark.parametrize("name", MAIN)
@given(st.lists(writes, max_size=5), st.lists(edits, max_size=6))
def test_exactly_the_intact_rows_reach_the_term(name, writes, edits):
    agent, source = make_source_rows(name)
    buffer = ReplayBuffer(storage=LazyTensorStorage(CAPACITY))
    buffer.extend(source[:CAPACITY])
    for start, row_count, dropped_keys in writes:
        buffer.extend(source[start : start + row_count].exclude(*dropped_keys))
    rows = buffer[:].clone()
    for index, other_index, edit, size in edits:
        edit_row(rows[index], rows[other_index], edit, size)

    # The oracle looks each row up among those that were recorded.
    keys = ["observation", VALUE, CHECKSUM, *([] if name == "ppo" else ["action"])]
    actual, recorded = (torch.cat([batch[key] for key in keys], -1) for batch in (rows, source))
    is_intact = (actual[:, None] == recorded).all(-1).any(-1)
    assert torch.equal(agent.make_transform().get_mask(rows), is_intact)
    out = agent.loss(rows)
    assert out["suft_term"] < 1e-6
    assert out["suft_coverage"] == is_intact.float().mean()


@pytest.mark.parametrize("has_checksum", [True, False])
def test_zero_filled_rows_are_excluded_from_the_term(has_checksum):
    agent, source = make_source_rows("sac")
    buffer = ReplayBuffer(storage=LazyTensorStorage(64))
    buffer.extend(source[:48].exclude(VALUE, CHECKSUM))
    buffer.extend(source[48:] if has_checksum else source[48:].exclude(CHECKSUM))
    out = agent.loss(buffer[:].clone())
    assert out["suft_term"] < 1e-6
    assert out["suft_coverage"] == 0.25


def test_uninitialized_memory_is_not_read_as_older_values():
    agent, source = make_source_rows("dqn")
    for values, checksums in [([torch.nan, 4e-41, 1e20], [0, 0, 0]), ([0.5, 1, 2], [0, 0, 0.3])]:
        rows = source[:6].clone()
        rows[VALUE][:3, 0], rows[CHECKSUM][:3, 0] = torch.tensor(values), torch.tensor(checksums)
        assert agent.make_transform().get_mask(rows).tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_value_of_exactly_zero_is_valid(compiled):
    agent = make_agent("dqn-categorical")
    rows, (_, _, weight, bias) = agent.make_batch(), agent.get_critic_weights()
    weight.data.zero_()
    bias.data.zero_()
    rows["observation"][:, 0] = -0.0
    policy = torch.compile(agent.make_policy()) if compiled else agent.make_policy()
    with torch.no_grad():
        rows = policy(rows)
    rows["observation"] += 0.0  # as some copies do, which turns -0.0 into 0.0
    bias.data += 1
    assert agent.loss(rows.clone())["suft_term"] == 1


def test_checksum_survives_casts_and_has_a_fixed_format():
    critic = TensorDictModule(lambda x, _: x[..., :1] * 2, ["observation", "action"], ["q"])
    transform = BehaviorValueTransform(critic, "q")
    rows = transform(TensorDict(observation=[[0.5, -3.0]], action=[1], batch_size=1))
    bits = [0x3F800000, 0x3F800000, 0x3F000000, 0xC0400000 - 2**32]  # 1.0, 1, 0.5 and -3.0
    total = sum(word * 5_421_377 ** (index + 1) for index, word in enumerate(bits))
    assert rows[CHECKSUM].item() == 2**23 + total % (2**23 - 15)
    assert transform.get_mask(rows.double()).all()


def test_augmented_images_stay_valid_and_replaced_actions_do_not():
    net = nn.Sequential(nn.Flatten(-3), make_mlp(32, 2))
    actor = QValueActor(net, in_keys=["pixels"], action_space="categorical")
    transform = BehaviorValueTransform.from_loss(SUFTDQNLoss(actor, action_space="categorical"))
    rows = transform.attach(actor)(TensorDict(pixels=torch.rand(4, 2, 4, 4), batch_size=4))
    rows["pixels"] = rows["pixels"].roll(1, -1)
    rows["action"][0] ^= 1
    assert transform.get_mask(rows).tolist() == [False, True, True, True]


def test_loss_raises_if_coverage_stays_zero():
    agent = make_agent("dqn")
    valid = agent.make_batch(4)
    invalid = valid.clone().set("observation", valid["observation"] + 1)
    invalid[CHECKSUM][0] = NO_VALUE
    for rows in (invalid, invalid, valid, *[invalid] * (MAX_UNCOVERED_UPDATES - 1)):
        agent.loss(rows)
    with pytest.raises(RuntimeError, match=r"suft_coverage was 0.*Likely causes"):
        agent.loss(invalid)


@pytest.mark.parametrize(
    "placement", ["policy", "rollout", pytest.param("compiled", marks=pytest.mark.slow), "postproc"]
)
def test_critic_of_a_rebuilt_loss_raises(placement):
    agent = make_agent("sac")
    transform, agent.loss = agent.make_transform(), SUFTSACLoss(agent.actor, agent.critic)
    policy = agent.actor if placement == "postproc" else transform.attach(agent.actor)
    collector = Collector(
        agent.make_env,
        policy,
        frames_per_batch=40,
        postproc=transform if placement == "postproc" else None,
        compile_policy={"backend": "eager"} if placement == "compiled" else None,
    )

    def train_agent():
        for _ in range(8):
            agent.make_env().rollout(40, policy) if placement == "rollout" else collector.next()
            agent.change_weights()

    with pytest.raises(RuntimeError, match="but not the recorded critic"):
        train_agent()


def test_stale_critic_inside_the_policy_raises():
    agent = make_agent("ppo")
    policy = agent.make_transform().attach(TensorDictSequential(agent.actor, agent.critic))

    def train_only_actor():
        for _ in range(8):
            agent.make_env().rollout(40, policy, break_when_any_done=False)
            for weight in agent.actor.parameters():
                weight.data += 0.1

    with pytest.raises(RuntimeError, match="but not the recorded critic"):
        train_only_actor()


def test_frozen_agent_in_a_policy_that_trains_does_not_raise():
    frozen, training = make_agent("sac"), make_agent("ddpg")
    frozen.loss.set_keys(behavior_value="frozen_value")
    policy = frozen.make_transform().attach(TensorDictSequential(frozen.actor, training.actor))
    collector = Collector(
        training.make_env, training.make_transform().attach(policy), frames_per_batch=40
    )
    for _ in range(8):
        assert_recorded(training, collector.next())
        training.change_weights()


def test_module_that_the_loss_has_copied_never_enters_the_term():
    agent = make_agent("sac", num_qvalue_nets=1)
    transform = BehaviorValueTransform(agent.critic, "state_action_value")
    assert agent.loss(transform(agent.make_batch()))["suft_coverage"] == 0


def test_copy_in_another_process_raises(monkeypatch):
    agent = make_agent("sac")
    duplicate = pickle.loads(pickle.dumps(agent.make_transform()))
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(RuntimeError, match=r"does not follow training.*attach"):
        duplicate(agent.make_batch())


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("name", ["dqn", "ppo", "td3"])
def test_state_and_rows_of_format_2_stay_valid(name, storage):
    """The file holds format 2, whose rows have no checksum."""
    saved = torch.load(Path(__file__).with_name("components-format-2.pt"), weights_only=True)[name]
    agent = make_agent(name, suft_coeff="auto")
    agent.make_policy().load_state_dict(saved["policy"])
    from_policy = agent.copy_critic_weights()
    agent.loss.load_state_dict(saved["loss"])
    torch.testing.assert_close(from_policy, agent.copy_critic_weights())

    buffer = ReplayBuffer(storage=storage(24))
    buffer.extend(TensorDict(saved["rows"], batch_size=12))
    torch.testing.assert_close(agent.loss(buffer[:].clone())["suft_term"], saved["suft_term"])
    with torch.no_grad():
        rows = agent.make_env().rollout(12, agent.make_policy(), break_when_any_done=False)
    buffer.extend(agent.add_targets(rows))
    assert_recorded(agent, buffer[12:24])
    out = agent.loss(buffer[:].clone())
    assert out["suft_coverage"] == 1
    torch.testing.assert_close(out["suft_term"], saved["suft_term"] / 2)
