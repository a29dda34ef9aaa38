from copy import deepcopy

import numpy as np
import pytest
import torch
from run_helpers import make_trainer
from torch._subclasses.fake_tensor import FakeTensorMode

from torchrl_suft.experiments.training import backends, engine
from torchrl_suft.experiments.training.tracing import batch_graph, trace_method


def test_a_traced_method_reads_and_writes_the_state_that_it_is_given():
    state = {"ensemble": torch.zeros(2, 3), "total": torch.zeros(()), "unused": torch.zeros(1)}
    member, constant = state["ensemble"][1], torch.tensor([1.0, 2.0, 3.0])

    def accumulate(batch):
        product = (batch["next", "x"] * member * constant).sum(-1)
        state["total"].data.add_(product.sum())
        return {"product": product}

    trace = trace_method(accumulate, {"next.x": torch.ones(4, 3)}, state)
    assert (trace.state_names, trace.output_names) == (["ensemble", "total"], ["product"])
    x, ensemble, total = torch.randn(5, 4, 3), torch.randn(5, 2, 3), torch.ones(5)
    (product,) = batch_graph(trace.graph, [x, ensemble, total], {})(x, ensemble, total)
    expected = torch.einsum("sbi,si,i->sb", x, ensemble[:, 1], constant)
    torch.testing.assert_close((product, total), (expected, 1 + expected.sum(1)))


@pytest.mark.parametrize(
    ("agent", "env"),
    [("double-dqn", "custom_envs:Stripe-v0"), ("ppo", "CartPole-v1"), ("sac", "Pendulum-v1")],
)
def test_graphs_keep_every_tensor_on_cuda(tmp_path, monkeypatch, agent, env):
    """Fake tensors raise on mixed devices, and on reading a value, which a CUDA graph forbids."""
    devices = set()

    def batch_on_both_devices(graph, arguments, decompositions):
        batched = batch_graph(graph, arguments, decompositions)
        graph = torch.fx.GraphModule(graph, deepcopy(graph.graph))
        with FakeTensorMode(allow_non_fake_inputs=True):
            arguments = [torch.empty_like(argument, device="cuda") for argument in arguments]
            on_cuda = batch_graph(graph, arguments, decompositions)
            interpreter = torch.fx.Interpreter(on_cuda, garbage_collect_values=False)
            interpreter.run(*arguments)
        for node, value in interpreter.env.items():
            is_python_number = node.op == "call_function" and not node.all_input_nodes
            if torch.is_tensor(value) and not (is_python_number and value.ndim == 0):
                devices.add(value.device.type)
        return batched

    monkeypatch.setattr(engine, "batch_graph", batch_on_both_devices)
    make_trainer(tmp_path, agent, env, suft_coeff="auto")
    assert devices == {"cuda"}


def test_device_function_transfers_inputs_and_outputs():
    def add_to_total(increment, total):
        return [total.add_(increment) * 2]

    total = torch.ones(2)
    function = backends.DeviceFunction(add_to_total, [torch.ones(2), total], input_count=1)
    assert total.tolist() == [1, 1]  # the warm-up call leaves the state unchanged
    function.inputs[0].numpy()[:] = np.array([3, 4])
    assert function()[0].tolist() == [8, 10]
