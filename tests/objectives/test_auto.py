"""``suft_coeff="auto"``, against the rule as docs/auto.md states it."""

import copy
import math

import numpy as np
import pytest
import torch
from agents import MAIN, SPECS, WITH_SCALAR_TARGET, compute_gradients, make_agent, sum_losses
from torchrl.objectives import ValueEstimators

from torchrl_suft.objectives.auto import AutoScale

MAX_COEFFS = {"dqn": 1.0, "ppo": 1.8, "sac": 0.6}
ALL_ROWS = slice(None)
INITIAL_STATE = -0.5  # far enough below the margin that every step changes the coefficient


def compute_cosine(a, b):
    a, b = (np.asarray(array, float).ravel() for array in np.broadcast_arrays(a, b))
    return a @ b / math.sqrt((a @ a) * (b @ b))


def compute_next_state(state, value, stored, target, reward):
    drift = value - stored
    inflation = 0 if reward is None else compute_cosine(value, target - reward - value)
    signal = (
        inflation - compute_cosine(target - value, drift) / 2 - max(0, -compute_cosine(1, drift))
    )
    return 0.99 * state + 0.01 * signal


def compute_coeff_scale(state):
    return min(1, math.exp(5 * (state + 0.1)))


def run_loss(loss, batch):
    torch.manual_seed(1)
    return loss(batch.clone())


def make_auto_agent(name, **kwargs):
    agent = make_agent(name, suft_coeff="auto", **kwargs)
    agent.loss.suft_scale.need.fill_(INITIAL_STATE)
    return agent, agent.make_batch()


def compute_parent_target(agent, batch, estimator=None):
    """Returns the target of a parent loss with the same weights."""
    if agent.spec.critic_kind == "v":
        return batch["value_target"]
    parent, targets = make_agent(agent.name, parent=True).loss, []
    parent.load_state_dict(agent.loss.state_dict(), strict=False)
    parent.make_value_estimator(**estimator or {})
    estimate = parent.value_estimator.value_estimate
    parent.value_estimator.value_estimate = lambda *args, **kwargs: (
        targets.append(estimate(*args, **kwargs)) or targets[0]
    )
    run_loss(parent, batch)
    return targets[0].detach()


def compute_expected_state(agent, batch, rows=ALL_ROWS, estimator=None):
    value, stored = agent.compute_values(batch).detach(), batch["behavior_value"]
    target = compute_parent_target(agent, batch, estimator)
    reward = None if agent.spec.critic_kind == "v" or estimator else batch["next", "reward"][rows]
    return compute_next_state(INITIAL_STATE, value[rows], stored[rows], target[rows], reward)


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}], ids=str)
@pytest.mark.parametrize("name", WITH_SCALAR_TARGET)
def test_equals_the_fixed_loss_at_the_coefficient_that_the_rule_gives(name, options):
    options = {} if name == "qmixer" else options  # it has no reduction
    agent, batch = make_auto_agent(name, suft_max_coeff=3, **options)
    state = compute_expected_state(agent, batch)
    fixed = make_agent(name, suft_coeff=3 * compute_coeff_scale(state), **options).loss
    fixed.load_state_dict(agent.loss.state_dict(), strict=False)
    out = run_loss(agent.loss, batch)
    assert agent.loss.suft_scale.need.item() == pytest.approx(state, abs=1e-6)
    coeff = out.pop("suft_coeff")
    torch.testing.assert_close(
        coeff, torch.full_like(out["suft_term"], 3 * compute_coeff_scale(state))
    )
    expected = run_loss(fixed, batch)
    torch.testing.assert_close(out.to_dict(), expected.to_dict())
    torch.testing.assert_close(
        compute_gradients(agent.loss, sum_losses(out)),
        compute_gradients(fixed, sum_losses(expected)),
    )


@pytest.mark.parametrize("name", MAIN)
def test_starts_at_the_papers_coefficient_and_never_exceeds_it(name):
    agent = make_agent(name, suft_coeff="auto")
    batch = agent.make_batch()
    assert agent.loss.suft_coeff == "auto"
    assert agent.loss.out_keys[-3:] == ["suft_term", "suft_coverage", "suft_coeff"]
    assert run_loss(agent.loss, batch)["suft_coeff"] == pytest.approx(MAX_COEFFS[name])
    agent.loss.suft_scale.need.fill_(1)
    assert run_loss(agent.loss, batch)["suft_coeff"] == pytest.approx(MAX_COEFFS[name])


@pytest.mark.parametrize("name", WITH_SCALAR_TARGET)
def test_masked_rows_are_ignored(name):
    agent, batch = make_auto_agent(name)
    batch["collector", "mask"] = torch.arange(12) > 4
    batch["behavior_value"][0] = torch.nan
    state = compute_expected_state(agent, batch, slice(5, None))
    run_loss(agent.loss, batch)
    assert agent.loss.suft_scale.need.item() == pytest.approx(state, abs=1e-6)


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_priority_weights_scale_the_term_but_not_the_signal(name):
    agent, batch = make_auto_agent(name, use_prioritized_weights=True, suft_loss_function="l2")
    batch["priority_weight"] = weights = torch.linspace(0.1, 1, 12)
    terms = (agent.compute_values(batch) - batch["behavior_value"]).square().sum(-1).detach()
    state, out = compute_expected_state(agent, batch), run_loss(agent.loss, batch)
    assert agent.loss.suft_scale.need.item() == pytest.approx(state, abs=1e-6)
    torch.testing.assert_close(out["suft_term"], weights @ terms / weights.sum())


@pytest.mark.parametrize(
    "estimator", [{"value_type": ValueEstimators.TDLambda}, {"average_rewards": True}]
)
@pytest.mark.parametrize("name", ["sac", "ddpg"])
def test_other_rewards_in_the_target_do_not_count_as_inflation(name, estimator):
    agent, batch = make_auto_agent(name)
    batch = batch.reshape(3, 4)
    agent.loss.make_value_estimator(**estimator)
    state = compute_expected_state(agent, batch, estimator=estimator)
    run_loss(agent.loss, batch)
    assert agent.loss.suft_scale.need.item() == pytest.approx(state, abs=1e-6)


@pytest.mark.parametrize("name", MAIN)
def test_validation_and_overflow_preserve_the_state(name):
    agent, batch = make_auto_agent(name)
    with torch.no_grad():
        run_loss(agent.loss, batch)
    run_loss(agent.loss.eval(), batch)
    batch["value_target" if name == "ppo" else ("next", "reward")][0] = torch.inf
    run_loss(agent.loss.train(), batch)
    assert agent.loss.suft_scale.need == INITIAL_STATE


@pytest.mark.parametrize("name", MAIN)
def test_state_dicts_and_copies_include_the_state(name):
    agent, batch = make_auto_agent(name)
    run_loss(agent.loss, batch)
    loaded, duplicate = make_agent(name, suft_coeff="auto").loss, copy.deepcopy(agent.loss)
    loaded.load_state_dict(agent.loss.state_dict())
    coeffs = [run_loss(loss, batch)["suft_coeff"] for loss in (agent.loss, loaded, duplicate)]
    assert coeffs[0] == coeffs[1] == coeffs[2] < MAX_COEFFS[name] / 2


def test_half_precision_does_not_round_the_state():
    scale = AutoScale()
    scale.need.fill_(-0.123456)
    assert scale.to(torch.bfloat16).need.item() == pytest.approx(-0.123456)


def test_scale_is_independent_of_the_reward_unit():
    value, stored = torch.randn(2, 16, 2)
    target, reward = torch.randn(2, 16, 1)
    expected = compute_coeff_scale(compute_next_state(INITIAL_STATE, value, stored, target, reward))
    scale = AutoScale()
    scale.need.fill_(INITIAL_STATE)
    inputs = [1000 * tensor for tensor in (value.requires_grad_(), stored, target, reward)]
    assert scale(*inputs, None).item() == pytest.approx(expected)


def test_invalid_cap_raises():
    for coeff, cap in [(1, 2), (None, 2), ("auto", 0), ("auto", math.nan)]:
        with pytest.raises(ValueError, match="suft_max_coeff is the cap"):
            make_agent("dqn", suft_coeff=coeff, suft_max_coeff=cap)


@pytest.mark.parametrize("name", sorted(set(SPECS) - set(WITH_SCALAR_TARGET)))
def test_loss_without_a_scalar_target_raises(name):
    with pytest.raises(ValueError, match="needs a scalar target"):
        make_agent(name, suft_coeff="auto")


@pytest.mark.parametrize("name", MAIN)
def test_switching_equals_a_loss_built_with_the_new_setting(name):
    agent = make_agent(name, suft_coeff=0.5)
    batch, agent.loss.suft_max_coeff = agent.make_batch(), 3
    for coeff, options in [("auto", {"suft_max_coeff": 3}), (0.25, {})]:
        agent.loss.suft_coeff = coeff
        expected = make_agent(name, suft_coeff=coeff, **options).loss
        expected.load_state_dict(agent.loss.state_dict())
        assert agent.loss.out_keys == expected.out_keys
        torch.testing.assert_close(
            run_loss(agent.loss, batch).to_dict(), run_loss(expected, batch).to_dict()
        )
