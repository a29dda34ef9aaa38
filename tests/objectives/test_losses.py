"""The tests that every loss shares."""

import copy
import inspect
import pickle

import pytest
import torch
from agents import (
    ALL,
    MAIN,
    ON_POLICY,
    SPECS,
    WITH_SCALAR_TARGET,
    compute_gradients,
    make_agent,
    make_mlp,
    sum_losses,
)
from tensordict import TensorDict
from torchrl import objectives
from torchrl.modules import ValueOperator
from torchrl.objectives import LossModule, SoftUpdate, ValueEstimators

import torchrl_suft
from torchrl_suft import BehaviorValueTransform, SUFTMixin, SUFTSACLoss, ValuePredictor

DISTANCES = {
    "l1": torch.abs,
    "l2": torch.square,
    "smooth_l1": lambda difference: torch.where(
        difference.abs() < 1, difference**2 / 2, difference.abs() - 0.5
    ),
}
L2 = {"suft_coeff": 2, "suft_loss_function": "l2"}
SECOND_PASS = ["sac-v1", "crossq"]


def run_loss(loss, batch):
    torch.manual_seed(1)
    batch = batch.clone()
    out = loss(batch)
    return out, compute_gradients(loss, sum_losses(out)), batch


def make_pair(name, suft_kwargs, **kwargs):
    """Returns a SUFT agent, its parent with equal weights, and a batch from earlier weights."""
    agent = make_agent(name, **suft_kwargs, **kwargs)
    parent = make_agent(name, parent=True, **kwargs)
    batch = agent.make_batch()
    parent.loss.load_state_dict(agent.loss.state_dict())
    return agent, parent, batch


def compute_row_terms(agent, batch, distance):
    difference = agent.compute_values(batch) - batch["behavior_value"].nan_to_num()
    distances = DISTANCES[distance](difference)
    if agent.name == "redq" and agent.loss.reduction != "mean":
        return distances.T  # its loss has one row per critic and transition
    return distances.mean(-1) if agent.spec.averages_critics else distances.sum(-1)


def assert_equal_outputs(out, expected):
    torch.testing.assert_close(out.to_dict(), expected.to_dict(), rtol=0, atol=0)


def check_against_oracle(agent, parent, batch, coeff, distance, reduce=torch.mean, coverage=1):
    out, grads, written = run_loss(agent.loss, batch)
    parent_out, parent_grads, parent_written = run_loss(parent.loss, batch)
    term = reduce(compute_row_terms(agent, batch, distance))
    assert term.sum() > 1e-4
    weighted = term * coeff * agent.spec.term_scale

    assert out.pop("suft_coverage").mean() == pytest.approx(coverage)
    torch.testing.assert_close(out.pop("suft_term"), term.detach())
    torch.testing.assert_close(out.pop(agent.loss_key), parent_out.pop(agent.loss_key) + weighted)
    assert_equal_outputs(out, parent_out)
    term_grads = compute_gradients(agent.loss, weighted.sum())
    expected_grads = [a + b for a, b in zip(parent_grads, term_grads, strict=True)]
    torch.testing.assert_close(grads, expected_grads, rtol=1e-4, atol=1e-5)
    if "td_error" in parent_written:
        assert torch.equal(written["td_error"], parent_written["td_error"])


@pytest.mark.parametrize(
    ("name", "distance"),
    [*((name, "l2") for name in ALL), *((name, d) for name in MAIN for d in ("l1", "smooth_l1"))],
)
def test_loss_and_gradients(name, distance):
    agent, parent, batch = make_pair(name, {"suft_coeff": 0.7, "suft_loss_function": distance})
    check_against_oracle(agent, parent, batch, 0.7, distance)


@pytest.mark.parametrize(
    ("name", "coeff", "distance"),
    [
        ("dqn", 1.0, "l2"),
        ("ppo", 1.8, "smooth_l1"),
        ("sac", 0.6, "smooth_l1"),
        ("distributional-dqn", 1.0, "l2"),
        ("fql", 0.6, "l2"),
    ],
)
def test_default_coefficient_and_distance(name, coeff, distance):
    check_against_oracle(*make_pair(name, {}), coeff, distance)


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("name", [name for name in ALL if name != "qmixer"])
def test_reductions(name, reduction):
    agents = make_pair(name, L2, reduction=reduction)
    check_against_oracle(*agents, 2, "l2", torch.sum if reduction == "sum" else lambda rows: rows)


@pytest.mark.parametrize("name", ALL)
def test_masked_rows_may_hold_nan(name):
    agent, parent, batch = make_pair(name, L2)
    batch["collector", "mask"] = torch.arange(12) > 1
    batch["shifted_valid"] = (torch.arange(12) < 9)[:, None]
    batch["behavior_value"][[0, 11]] = torch.nan
    check_against_oracle(agent, parent, batch, 2, "l2", lambda rows: rows[2:9].mean())


@pytest.mark.parametrize("name", ALL)
def test_edited_rows_are_excluded_from_the_term_and_still_train_the_parent(name):
    agent, parent, batch = make_pair(name, L2)
    batch["observation"][:3] += 0.5
    check_against_oracle(agent, parent, batch, 2, "l2", lambda rows: rows[3:].sum() / 12, 0.75)


@pytest.mark.parametrize("name", [name for name in ALL if name not in ON_POLICY])
def test_priority_weights_scale_the_term_but_not_the_priorities(name):
    agent, parent, batch = make_pair(name, L2)
    weights = batch["priority_weight"] = torch.rand(12)
    check_against_oracle(agent, parent, batch, 2, "l2", lambda rows: rows @ weights / weights.sum())


@pytest.mark.parametrize("name", ["dqn", "sac", "td3", "ddpg", "iql"])
def test_other_value_estimators_on_trajectories(name):
    agent, parent, batch = make_pair(name, L2)
    for loss in (agent.loss, parent.loss):
        loss.make_value_estimator(ValueEstimators.TDLambda, gamma=0.5, lmbda=0.5)
    assert agent.loss.value_estimator.gamma == 0.5
    check_against_oracle(agent, parent, batch.reshape(3, 4), 2, "l2")


@pytest.mark.parametrize("name", ALL)
def test_zero_coefficient_equals_the_parent_bit_for_bit(name):
    agent, parent, batch = make_pair(name, {"suft_coeff": 0})
    missing = batch.exclude("behavior_value", "behavior_value_checksum")
    not_finite = missing.clone().set("behavior_value", batch["behavior_value"] * torch.nan)
    for rows in (batch, not_finite, missing):
        out, grads, _ = run_loss(agent.loss, rows)
        parent_out, parent_grads, _ = run_loss(parent.loss, rows)
        assert (out.pop("suft_term") > 0) == out.pop("suft_coverage") == (rows is batch)
        assert_equal_outputs(out, parent_out)
        torch.testing.assert_close(grads, parent_grads, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in ALL if name not in SECOND_PASS])
def test_no_second_forward_pass(name):
    agent, parent, batch = make_pair(name, {})
    if name in WITH_SCALAR_TARGET:
        agent.loss.suft_coeff = "auto"

    def count_critic_calls(agent):
        calls = []
        agent.critic_mlp.register_forward_hook(lambda *_: calls.append(1))
        agent.loss(batch.clone())
        return len(calls)

    assert count_critic_calls(agent) == count_critic_calls(parent) > 0


@pytest.mark.parametrize("name", ALL)
def test_second_pass_gives_the_same_term(name):
    """A critic with dropout or batch normalization takes this path in every loss."""
    agent, parent, batch = make_pair(name, L2)
    agent.loss._captures_outputs = False
    check_against_oracle(agent, parent, batch, 2, "l2")


@pytest.mark.parametrize("name", MAIN)
def test_coefficient_follows_a_schedule(name):
    agent, parent, batch = make_pair(name, {"suft_coeff": 0, "suft_loss_function": "l1"})
    agent.loss.suft_coeff = 0.6
    check_against_oracle(agent, parent, batch, 0.6, "l1")
    agent.loss.suft_coeff *= torch.tensor(0.5)
    check_against_oracle(agent, parent, batch, 0.3, "l1")


@pytest.mark.parametrize("name", ALL)
def test_state_dicts_load_both_ways(name):
    agent, parent, _ = make_pair(name, {"suft_coeff": 3})
    parent.change_weights()
    agent.loss.load_state_dict(parent.loss.state_dict())
    assert list(agent.loss.state_dict()) == list(parent.loss.state_dict())
    torch.testing.assert_close(agent.copy_critic_weights(), parent.copy_critic_weights())
    assert agent.loss.suft_coeff == 3


@pytest.mark.parametrize("name", ["dqn", "sac", "discrete-sac", "td3", "ddpg", "redq", "iql"])
def test_term_does_not_depend_on_the_target_network(name):
    agent, parent, batch = make_pair(name, L2)
    before = run_loss(agent.loss, batch)[0]
    for loss in (agent.loss, parent.loss):
        SoftUpdate(loss, tau=0.5).step()
    assert sum_losses(run_loss(agent.loss, batch)[0]) != sum_losses(before)
    check_against_oracle(agent, parent, batch, 2, "l2")


@pytest.mark.parametrize("name", ALL)
def test_nested_key_and_output_selection(name):
    agent = make_agent(name, **L2)
    agent.loss.set_keys(behavior_value=("suft", "q"))
    batch = agent.make_batch()
    assert "behavior_value" not in batch
    assert {("suft", "q"), "suft_q_checksum"} <= set(agent.loss.in_keys)
    expected = compute_row_terms(
        agent, batch.clone().set("behavior_value", batch["suft", "q"]), "l2"
    )
    out = agent.loss.select_out_keys("suft_term")(batch)
    assert agent.loss.out_keys == ["suft_term"]
    assert "suft_coverage" not in out
    torch.testing.assert_close(out["suft_term"], expected.mean().detach())


@pytest.mark.parametrize("name", [*MAIN, "a2c", "tqc"])
def test_a_copy_of_the_loss_is_independent(name):
    agent = make_agent(name)
    batch = agent.make_batch()
    expected, duplicate = run_loss(agent.loss, batch)[0], copy.deepcopy(agent.loss)
    agent.change_weights()
    assert_equal_outputs(run_loss(duplicate, batch)[0], expected)
    assert pickle.loads(pickle.dumps(agent.loss.tensor_keys)) == agent.loss.tensor_keys


def test_call_with_plain_tensors():
    agent = make_agent("dqn")
    batch = agent.make_batch()
    names = [key if isinstance(key, str) else "_".join(key) for key in agent.loss.in_keys]
    loss, term, coverage = agent.loss(**batch.flatten_keys("_").select(*names))
    expected = TensorDict(loss=loss, suft_term=term, suft_coverage=coverage)
    assert_equal_outputs(agent.loss(batch), expected)
    assert coverage == 1


@pytest.mark.parametrize("name", [name for name in ALL if SPECS[name].value_method])
def test_value_loss_called_directly_includes_the_term(name):
    agent, parent, batch = make_pair(name, L2)
    results = []
    for loss in (agent.loss, parent.loss):
        torch.manual_seed(1)
        results.append(getattr(loss, agent.spec.value_method)(batch.clone())[0].mean())
    term = compute_row_terms(agent, batch, "l2").mean()
    torch.testing.assert_close(results[0], results[1] + 2 * agent.spec.term_scale * term)
    torch.testing.assert_close(agent.loss.get_suft_metrics()["suft_term"], term.detach())


@pytest.mark.parametrize("name", sorted({spec.parent for spec in SPECS.values()}))
def test_signature_extends_the_parents(name):
    def list_arguments(cls):
        parameters = inspect.signature(cls.__init__).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if not p.name.startswith("suft_")]

    assert list_arguments(getattr(torchrl_suft, f"SUFT{name}")) == list_arguments(
        getattr(objectives, name)
    )


def test_every_exported_loss_is_tested():
    exported = {name for name in torchrl_suft.__all__ if name.endswith("Loss")}
    assert exported == {f"SUFT{spec.parent}" for spec in SPECS.values()}


@pytest.mark.parametrize("name", [*MAIN, "redq"])
def test_invalid_batches_raise(name):
    agent = make_agent(name)
    batch = agent.make_batch().exclude("behavior_value_checksum")
    stored = batch.pop("behavior_value")
    with pytest.raises(KeyError, match=r"no 'behavior_value' in the batch.*attach"):
        agent.loss(batch.clone())
    for invalid in (stored[:, 0], stored[:, :1].expand(12, 4)):
        with pytest.raises(ValueError, match="as many critics"):
            agent.loss(batch.clone().set("behavior_value", invalid))
    stored[3] = torch.nan
    with pytest.raises(RuntimeError, match="behavior value is NaN"):
        agent.loss(batch.set("behavior_value", stored))


@pytest.mark.parametrize("coeff", [-0.1, float("nan"), float("inf"), "1"])
def test_invalid_coefficients_raise(coeff):
    with pytest.raises(ValueError, match="finite number, 0 or more"):
        make_agent("dqn", suft_coeff=coeff)
    loss = make_agent("sac").loss
    with pytest.raises(ValueError, match="finite number, 0 or more"):
        loss.suft_coeff = coeff
    assert loss.suft_coeff == 0.6


def test_ppo_without_a_critic_loss_accepts_only_a_zero_coefficient():
    loss = make_agent("ppo", critic_coeff=0, suft_coeff=0).loss
    out = loss(make_agent("ppo").make_batch())
    assert out["suft_term"] == out["suft_coverage"] == 0
    with pytest.raises(ValueError, match="critic_coeff above 0"):
        loss.suft_coeff = 1


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="critic_coeff above 0"):
        make_agent("ppo", critic_coeff=0)
    with pytest.raises(TypeError, match="Unknown argument suft_coef"):
        make_agent("ppo", suft_coef=5)
    with pytest.raises(ValueError, match="Unknown SUFT loss function"):
        make_agent("dqn", suft_loss_function="mse")


def test_subclass_that_replaces_the_value_loss_raises():
    class OwnValueLoss(SUFTSACLoss):
        def qvalue_v2_loss(self, tensordict):
            return torch.zeros(()), {"td_error": torch.zeros(tensordict.shape)}

    sac = make_agent("sac")
    with pytest.raises(RuntimeError, match="combine it with SUFTMixin"):
        OwnValueLoss(sac.actor, sac.critic)(sac.make_batch())


class RewardLoss(LossModule):
    def __init__(self, critic):
        super().__init__()
        self.critic = critic

    def forward(self, tensordict):
        value = self.critic(tensordict.copy())["state_value"]
        return TensorDict(loss_reward=(value - tensordict["next", "reward"]).square().mean())


class SUFTRewardLoss(SUFTMixin, RewardLoss):
    suft_loss_key = "loss_reward"

    def make_value_predictor(self):
        return ValuePredictor(self.critic, "state_value")


def test_mixin_on_a_users_own_loss():
    agent = make_agent("ppo", parent=True)
    parent = copy.copy(agent)
    agent.loss, parent.loss = SUFTRewardLoss(agent.critic, suft_coeff=3), RewardLoss(agent.critic)
    batch = agent.make_batch()
    term = (agent.compute_values(batch) - batch["behavior_value"]).square().mean()
    expected = parent.loss(batch)["loss_reward"] + 3 * term
    out, grads, _ = run_loss(agent.loss, batch)
    assert term > 1e-4
    torch.testing.assert_close(out["loss_reward"], expected)
    torch.testing.assert_close(grads, compute_gradients(agent.loss, expected))
    agent.loss.suft_coeff = "auto"
    with pytest.raises(RuntimeError, match="needs the target"):
        agent.loss(batch)


def test_unsupported_losses_are_explained():
    critic = ValueOperator(make_mlp(4, 1))
    for loss, message in [
        (objectives.DreamerValueLoss(critic), "model-based"),
        (objectives.TransitiveQLoss(critic, critic), "draws each goal"),
        (RewardLoss(critic), "add SUFTMixin"),
    ]:
        with pytest.raises(TypeError, match=message):
            BehaviorValueTransform.from_loss(loss)
