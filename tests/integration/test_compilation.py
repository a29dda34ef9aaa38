"""Losses and recording policies under ``torch.compile``."""

import re
from functools import partial

import pytest
import torch
from agents import MAIN, SPECS, assert_recorded, compute_gradients, make_agent
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch._dynamo.utils import counters
from torchrl.collectors import Collector
from torchrl.modules import OneHotCategorical

pytestmark = pytest.mark.slow

ONE_PER_LOSS = {spec.parent: name for name, spec in reversed(SPECS.items())}.values()
COMPILED_WHOLE = ("ppo", "a2c", "ddpg")  # besides those without a value method


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    counters.clear()


def compute_value_loss(agent, batch):
    """Calls ``forward``, or only the method that SUFT overrides, which compiles much faster."""
    if agent.name in COMPILED_WHOLE or agent.spec.value_method is None:
        return agent.loss(batch)[agent.loss_key]
    return getattr(agent.loss, agent.spec.value_method)(batch)[0]


def compile_and_call(function, inputs):
    """Returns the compiled function, its output, and the reasons for its graph breaks."""
    function(inputs.clone())  # builds lazy state, such as a loss's value estimator
    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(function, backend="eager")
    output = compiled(inputs.clone())
    # A break is reported by each enclosing frame, with that frame's names for the graph inputs.
    reasons = {re.sub(r".*: graph input .*", "", reason) for reason in counters["graph_break"]}
    return compiled, output, reasons


@pytest.mark.parametrize("name", ONE_PER_LOSS)
def test_compiles_with_no_graph_break_that_the_parent_lacks(name):
    agent = make_agent(name)
    batch, eager = agent.make_batch(), partial(compute_value_loss, agent)
    if agent.spec.critic_kind in ("v", "qs"):
        assert agent.actor[-1].distribution_class is OneHotCategorical
    compiled, _, graph_breaks = compile_and_call(eager, batch)
    agent.loss.suft_coeff = 7
    results = []
    # FQL's flow policy compiles a scan of its own, even when called eagerly.
    with torch.compiler.set_stance("default" if name == "fql" else "fail_on_recompile"):
        for function in (eager, compiled):
            torch.manual_seed(0)
            gradients = compute_gradients(agent.loss, function(batch.clone()).mean())
            results.append([agent.loss.get_suft_metrics()["suft_term"], *gradients])
        torch.testing.assert_close(*results)
        batch["behavior_value"][:3] = torch.nan
        compiled(batch.clone())
    assert agent.loss.get_suft_metrics()["suft_coverage"] == 0.75
    if graph_breaks:
        parent = partial(compute_value_loss, make_agent(name, parent=True))
        assert graph_breaks <= compile_and_call(parent, batch)[2]


@pytest.mark.parametrize("name", MAIN)
def test_auto_compiles_whole_and_keeps_adapting(name):
    agents = [make_agent(name, suft_coeff="auto") for _ in range(2)]
    batch, results = agents[0].make_batch(), []
    agents[1].loss.load_state_dict(agents[0].loss.state_dict())
    for agent, backend in zip(agents, [None, "aot_eager"], strict=True):
        if name == "ppo":  # TorchRL's class has a graph break
            agent.actor[-1].distribution_class = torch.distributions.OneHotCategorical
        agent.loss(batch.clone())  # builds the value estimator
        agent.loss.suft_scale.need.fill_(-0.5)
        loss = torch.compile(agent.loss, backend=backend) if backend else agent.loss
        torch.manual_seed(0)
        first_coeff = loss(batch.clone())["suft_coeff"]
        with torch.compiler.set_stance("fail_on_recompile"):
            out = loss(batch.clone())
        assert out["suft_coeff"] != first_coeff
        results.append([out["suft_coeff"], *compute_gradients(agent.loss, out[agent.loss_key])])
    assert not counters["graph_break"]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", MAIN)
@torch.no_grad()
def test_recording_adds_no_graph_break(name):
    agent = make_agent(name)
    if name == "ppo":  # TorchRL's class has a graph break
        agent.actor[-1].distribution_class = torch.distributions.OneHotCategorical
    _, step, graph_breaks = compile_and_call(agent.make_policy(), agent.make_env().reset())
    assert not graph_breaks
    assert_recorded(agent, step)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("compiled_part", ["collector", "attached", "actor"])
def test_collector_with_a_compiled_policy(compiled_part, name):
    agent, options = make_agent(name), {"backend": "aot_eager"}
    actor = torch.compile(agent.explorer, **options) if compiled_part == "actor" else agent.explorer
    policy = agent.make_transform().attach(actor)
    collector = Collector(
        agent.make_env,
        torch.compile(policy, **options) if compiled_part == "attached" else policy,
        frames_per_batch=10,
        total_frames=40,
        init_random_frames=10,
        compile_policy=options if compiled_part == "collector" else None,
    )
    for batch in collector:
        assert_recorded(agent, batch)
        agent.change_weights()
        collector.update_policy_weights_()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_checksum_of_a_policy_compiled_under_autocast(device):
    agent = make_agent("ddpg", device=device)
    scale_action = TensorDictModule(lambda action: 1.7 * action.tanh(), ["action"], ["action"])
    agent.explorer = TensorDictSequential(agent.actor, scale_action)
    rows = TensorDict(observation=torch.randn(37, 3), batch_size=37, device=device)
    with torch.no_grad(), torch.autocast(torch.device(device).type, torch.bfloat16):
        agent.make_policy()(rows.clone())
        rows = torch.compile(agent.make_policy())(rows)
    assert agent.make_transform().get_mask(rows.cpu().float()).all()
