"""Each tutorial runs briefly, and trains with the SUFT term."""

import runpy
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
import pytest
import torch

TUTORIALS = Path(__file__).parents[1] / "tutorials"

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run_tutorial(request, monkeypatch, tmp_path):
    def run_script(name, *arguments):
        plt.switch_backend("agg")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, "--device", request.param, *map(str, arguments)])
        variables = runpy.run_path(str(TUTORIALS / f"{name}.py"))
        assert len(plt.gca().lines[0].get_xdata())
        assert plt.imread(tmp_path / f"{name}.png").std() > 0
        return variables

    yield run_script
    plt.close("all")


def assert_loss_includes_term(loss, batch, loss_key, weight):
    """Asserts that ``loss_key`` exceeds its value at coefficient 0 by the weighted term."""
    batch, outputs = batch.to(next(loss.parameters()).device), []
    for coeff in (loss.suft_coeff, 0):
        loss.suft_coeff = coeff
        torch.manual_seed(0)
        outputs.append(loss(batch.clone()).detach())
    out, baseline = outputs
    assert out["suft_coverage"] == 1
    assert out["suft_term"] > 0
    difference = out[loss_key] - baseline[loss_key]
    torch.testing.assert_close(difference, weight * out["suft_term"], rtol=0.05, atol=0)


def test_cartpole(run_tutorial):
    mean_qs = run_tutorial("dqn_cartpole", "--steps", 600, "--seeds", 1)["mean_qs"]
    assert 0 < mean_qs["DQN + SUFT"][0] < mean_qs["DQN"][0] / 1.5


def test_hopper(run_tutorial):
    variables = run_tutorial("ppo_hopper", "--steps", 8192)
    returns = variables["returns"]
    assert fmean(returns[-20:]) > 1.5 * fmean(returns[:20])
    assert_loss_includes_term(variables["loss"], variables["rollout"], "loss_critic", 0.5 * 1.8)


def test_pendulum(run_tutorial):
    variables = run_tutorial("sac_pendulum", "--steps", 300)
    assert variables["buffer"]["behavior_value"].ne(0).sum(0).tolist() == [300, 300]
    assert_loss_includes_term(variables["loss"], variables["buffer"][:], "loss_qvalue", 0.6)


def test_atari(run_tutorial):
    variables = run_tutorial("dqn_atari", "--steps", 480)
    assert variables["buffer"]["behavior_value"].ne(0).all()
    assert_loss_includes_term(variables["loss"], variables["buffer"][:32], "loss", 1.0)


def test_own_loss(run_tutorial):
    variables = run_tutorial("own_loss", "--steps", 400)
    batch, compute_loss = variables["buffer"][:].clone(), variables["compute_loss"]
    td_loss, value = variables["compute_td_loss"](batch)
    distances = (value - batch["behavior_value"]).square()
    assert distances[:200].sum() > 0
    torch.testing.assert_close(compute_loss(batch), td_loss + distances.mean())

    # The function's mean excludes zero-filled rows, and the module's counts them as 0.
    batch["behavior_value"][200:] = batch["behavior_value_checksum"][200:] = 0
    term = distances[:200].mean()
    torch.testing.assert_close(compute_loss(batch), td_loss + term)
    torch.testing.assert_close(variables["loss_module"](batch)["loss"], td_loss + term / 2)


def test_trainers_hydra(run_tutorial):
    variables = run_tutorial("trainers_hydra", "--steps", 400)
    trainer = variables["trainer"]
    assert_loss_includes_term(trainer.loss_module, trainer.replay_buffer.sample(), "loss", 1.0)
    assert variables["logs"]["suft_term"][:, 1].min() > 0
    assert set(variables["logs"]["suft_coverage"][:, 1]) == {1}


def test_multi_agent(run_tutorial):
    variables = run_tutorial("multi_agent", "--steps", 8000)
    loss, rollout, returns = variables["loss"], variables["rollout"], variables["returns"]
    assert returns[-1] > 0.8 * returns[0]  # both are negative
    assert rollout["agents", "behavior_value"].shape == (1600, 3, 1)
    value = variables["critic"](rollout.clone())["agents", "state_value"]
    term = (value - rollout["agents", "behavior_value"]).square().mean()
    value_loss = (value - rollout["value_target"]).square().mean()
    assert term > 0
    torch.testing.assert_close(loss(rollout)["loss_critic"], value_loss + 1.8 * term)
