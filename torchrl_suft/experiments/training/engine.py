"""Runs an agent's methods for many seeds at once, without Python between tensor operations."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from torchrl_suft.experiments.agents import Agent
from torchrl_suft.experiments.errors import format_first_line
from torchrl_suft.experiments.training import backends
from torchrl_suft.experiments.training.tracing import Method, batch_graph, trace_method


def _get_tensors(agent: Agent) -> dict[str, Tensor]:
    """Returns the agent's state, and its loss's constants and counters."""
    addresses = {tensor.data_ptr() for tensor in agent.state.values()}
    buffers = agent.loss.named_buffers("loss")
    return {name: b for name, b in buffers if b.data_ptr() not in addresses} | agent.state


def _stack_tensors(tensors: list[Tensor], device: torch.device) -> Tensor:
    """Unlike ``torch.stack``, this keeps the memory format of each tensor."""
    first = tensors[0]
    shape, strides = (len(tensors), *first.shape), (first.numel(), *first.stride())
    stack = torch.empty_strided(shape, strides, dtype=first.dtype, device=device)
    return stack.copy_(torch.stack(tensors).detach())


class Engine:
    """Holds the state of ``agents`` on ``device``, stacked along a first dimension of seeds.

    No operation mixes seeds, so one seed's data, even NaN, never changes another's weights.
    """

    def __init__(self, agents: Sequence[Agent], device: str, compile: bool) -> None:
        self.device, self.compile = torch.device(device), compile
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)
        self.agent = agents[0]  # only traced from here on
        tensors = [_get_tensors(agent) for agent in agents]
        self.state = {
            name: _stack_tensors([each[name] for each in tensors], self.device)
            for name in tensors[0]
        }

    def get_state(self, index: int) -> dict[str, Tensor]:
        """Returns a CPU copy of one seed's state, which loads into a group of any size."""
        options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        return {name: self.state[name][index].to("cpu", **options) for name in self.agent.state}

    def load_state(self, index: int, state: Mapping[str, Tensor]) -> None:
        for name in self.agent.state:
            self.state[name][index] = state[name]

    def build_function(
        self, graph: fx.GraphModule, arguments: list[Tensor], input_count: int, compile: bool
    ) -> Callable[[], Sequence[Tensor]]:
        """Returns a function that calls one seed's ``graph`` on the stacked ``arguments``."""

        def bind_arguments(function: Callable) -> Callable[[], Sequence[Tensor]]:
            if self.device.type == "cpu":
                return partial(function, *arguments)
            return backends.DeviceFunction(function, arguments, input_count)

        if not (compile and self.compile):
            batched = batch_graph(graph, arguments, backends.EAGER_DECOMPOSITIONS)
            return bind_arguments(backends.make_eager_function(batched))
        batched = batch_graph(graph, arguments, backends.COMPILED_DECOMPOSITIONS)
        try:  # includes the binding, whose warm-up call builds Triton's launcher
            return bind_arguments(backends.compile_graph(batched, arguments))
        except Exception as error:  # a missing compiler, header or Triton has no common class
            reason = format_first_line(error)
            print(f"suft: training without compilation, which failed: {reason}", file=sys.stderr)
            self.compile = False
            return self.build_function(graph, arguments, input_count, compile=False)


class Program:
    """An agent's method for all seeds. Write to ``inputs``, then call it to get named outputs.

    Both are host arrays with a first dimension of seeds. The inputs are shaped as ``examples`` are,
    ``[seeds, batch, ...]``. The next call may overwrite the outputs.
    """

    def __init__(
        self,
        engine: Engine,
        method: Method,
        examples: Mapping[str, np.ndarray],
        compile: bool = True,
    ) -> None:
        inputs = {k: torch.from_numpy(np.zeros(a.shape, a.dtype)) for k, a in examples.items()}
        first_inputs = {name: tensor[0] for name, tensor in inputs.items()}
        trace = trace_method(method, first_inputs, _get_tensors(engine.agent))
        arguments = [tensor.to(engine.device) for tensor in inputs.values()]
        arguments += [engine.state[name] for name in trace.state_names]
        self._run = engine.build_function(trace.graph, arguments, len(inputs), compile)
        if isinstance(self._run, backends.DeviceFunction):
            inputs = dict(zip(inputs, self._run.inputs, strict=True))
        self.inputs = {name: tensor.numpy() for name, tensor in inputs.items()}
        self._output_names = trace.output_names

    def __call__(self) -> dict[str, np.ndarray]:
        return dict(zip(self._output_names, map(Tensor.numpy, self._run()), strict=False))
