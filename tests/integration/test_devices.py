"""Precisions and devices."""

import copy
import warnings

import pytest
import torch
from agents import ALL, MAIN, assert_recorded, make_agent, sum_losses
from tensordict.nn import CudaGraphModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import DTypeCastTransform


@pytest.mark.parametrize("name", MAIN)
def test_float64_chosen_after_attaching(name):
    agent = make_agent(name, suft_coeff=0.6, suft_loss_function="l2")
    policy = agent.make_policy()
    agent.make_env().rollout(2, policy)
    agent.loss.double()
    cast = DTypeCastTransform(torch.float32, torch.float64, in_keys=["observation", "reward"])
    agent.change_weights()
    with torch.no_grad():
        batch = agent.make_env().append_transform(cast).rollout(5, policy)
    assert_recorded(agent, batch)

    agent.change_weights()
    results = []
    for coeff in (None, 0):
        if coeff is not None:
            agent.loss.suft_coeff = coeff
        torch.manual_seed(0)
        results.append(agent.loss(batch.clone())[agent.loss_key])
    term = (agent.compute_values(batch) - batch["behavior_value"]).square().sum(-1).mean()
    weight = 0.3 if name == "ppo" else 0.6
    torch.testing.assert_close(results[0], results[1] + weight * term, rtol=1e-12, atol=0)


@pytest.mark.parametrize("name", ALL)
def test_bf16_autocast(name):
    agent = make_agent(name, suft_loss_function="l1")
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        step = agent.make_policy()(agent.make_env().reset())
    assert step["behavior_value"].dtype == torch.float32
    torch.testing.assert_close(
        step["behavior_value"], agent.compute_values(step).detach(), atol=0.03, rtol=0.03
    )

    batch = agent.make_batch()
    with torch.autocast("cpu", torch.bfloat16):
        term = agent.loss(batch.clone())["suft_term"]
    assert term.dtype == torch.float32
    torch.testing.assert_close(term, agent.loss(batch)["suft_term"], atol=0.02, rtol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("cudagraph", [False, True])
@pytest.mark.parametrize("buffer_device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("name", MAIN)
def test_cpu_env_with_networks_on_cuda(name, buffer_device, cudagraph):
    agent = make_agent(name, device="cuda:0")
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(40, device=buffer_device))
    for batch in Collector(
        agent.make_env,
        agent.make_policy(),
        frames_per_batch=10,
        total_frames=40,
        init_random_frames=10,
        policy_device="cuda:0",
        env_device="cpu",
        storing_device=buffer_device,
        cudagraph_policy=cudagraph,
    ):
        assert_recorded(agent, batch.cpu(), agent.copy_critic_weights())
        buffer.extend(batch)
        agent.change_weights()
    assert agent.loss(buffer[:].to("cuda:0"))["suft_term"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_a_batch_on_the_cpu_is_labeled_by_networks_on_cuda(name):
    batch = make_agent(name).make_batch().exclude("behavior_value")
    agent = make_agent(name, device="cuda:0")
    assert agent.make_transform()(batch)["behavior_value"].is_cpu
    assert_recorded(agent, batch, agent.copy_critic_weights())


def count_synchronizations(loss, batch):
    loss(batch.clone())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            loss(batch.clone())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_the_term_on_cuda_is_correct_and_adds_no_synchronization(name):
    agent = make_agent(name, suft_loss_function="l2")
    batch = agent.make_batch()
    distances = (agent.compute_values(batch) - batch["behavior_value"]).square()
    term = (distances if agent.spec.averages_critics else distances.sum(-1)).mean()
    batch, loss = batch.to("cuda:0"), agent.loss.to("cuda:0")
    torch.testing.assert_close(loss(batch.clone())["suft_term"].cpu(), term.detach())

    parent = make_agent(name, parent=True).loss.to("cuda:0")
    assert count_synchronizations(loss, batch) == count_synchronizations(parent, batch)
    assert count_synchronizations(lambda rows: rows["behavior_value"].sum().item(), batch) == 1


@pytest.mark.gpu
def test_loss_neither_synchronizes_nor_breaks_a_cuda_graph():
    agent = make_agent("dqn")
    batch = agent.make_batch().to("cuda:0")
    loss = agent.loss.to("cuda:0")
    assert count_synchronizations(loss, batch) == 0

    graphed = CudaGraphModule(lambda td: loss(td).detach(), in_keys=[], out_keys=[], warmup=3)
    for coeff in (*range(1, 8), 0):
        loss.suft_coeff = coeff
        torch.testing.assert_close(
            sum_losses(graphed(batch.clone())), sum_losses(loss(batch.clone())).detach()
        )


@pytest.mark.gpu
def test_auto_adapts_inside_a_cuda_graph_as_it_does_on_the_cpu():
    agent = make_agent("dqn", suft_coeff="auto")
    agent.loss.suft_scale.need.fill_(-0.5)
    batch, loss = agent.make_batch(), copy.deepcopy(agent.loss).to("cuda:0")
    assert count_synchronizations(copy.deepcopy(loss), batch.to("cuda:0")) == 0

    graphed = CudaGraphModule(lambda td: loss(td).detach(), in_keys=[], out_keys=[], warmup=3)
    coeffs = [graphed(batch.to("cuda:0"))["suft_coeff"].item() for _ in range(8)]
    assert coeffs == pytest.approx(
        [agent.loss(batch.clone())["suft_coeff"].item() for _ in range(8)], rel=1e-4
    )
    assert len(set(coeffs)) == 8
