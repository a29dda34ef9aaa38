"""How a traced graph runs: its kernels, its compilation, and its capture in a CUDA graph."""

import math
from collections.abc import Callable
from typing import Any

import torch
from tensordict.utils import expand_as_right
from torch import Tensor, fx

from torchrl_suft.experiments.agents.optimizer import BETA1, BETA2, apply_adam


def _materialize(tensor: Tensor) -> Tensor:
    """Keeps the compiler from recomputing ``tensor`` inside the loops that read it."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(tensor, tensor.stride())


def _decompose_adam(*args: Any) -> None:
    """Spells out ``apply_adam``, so that the compiler can fuse it with its neighbors."""
    *tensor_lists, gradient_scale, update_count, learning_rate, eps = args
    step = update_count + 1
    correction1, correction2 = (-(step * math.log(beta)).expm1() for beta in (BETA1, BETA2))
    scale = torch.ones_like(step) if gradient_scale is None else gradient_scale
    scalars = torch.stack([scale, learning_rate / correction1, correction2.rsqrt()])
    scale, step_size, correction = _materialize(scalars)
    for weight, gradient, exp_avg, exp_avg_sq in zip(*tensor_lists, strict=True):
        gradient = gradient * expand_as_right(scale, weight)
        exp_avg.lerp_(gradient, 1 - BETA1)
        exp_avg_sq.lerp_(gradient.square(), 1 - BETA2)
        denominator = exp_avg_sq.sqrt() * expand_as_right(correction, weight) + eps
        weight.sub_(expand_as_right(step_size, weight) * exp_avg / denominator)


def _multiply_row_vector(left: Tensor, right: Tensor) -> Any:
    """One row is multiplied faster in a generated loop than through a library call."""
    if left.shape[1] > 1:
        return NotImplemented
    return (_materialize(left).unsqueeze(3) * right.unsqueeze(1)).sum(2)


# The operators to replace while a graph is batched.
EAGER_DECOMPOSITIONS = {torch.ops.torchrl_suft.adam.default: apply_adam}
COMPILED_DECOMPOSITIONS = {
    torch.ops.torchrl_suft.adam.default: _decompose_adam,
    torch.ops.aten.bmm.default: _multiply_row_vector,
}
_METHOD_OPERATORS = {
    *(f"{name}.Tensor" for name in ("add", "add_", "div", "eq", "mul", "sub")),
    *(f"{name}.default" for name in ("bmm", "gather", "relu", "tanh", "unsqueeze", "view")),
    *("permute.default", "select.int", "squeeze.dims", "sum.dim_IntList", "transpose.int"),
}


def make_eager_function(graph: fx.GraphModule) -> Callable:
    """Calls the most frequent operators as tensor methods, which parse their arguments faster."""
    for node in graph.graph.nodes:
        if str(node.target).removeprefix("aten.") in _METHOD_OPERATORS and isinstance(
            node.args[0], fx.Node
        ):
            node.op, node.target = "call_method", str(node.target).split(".")[1]
    graph.recompile()
    return torch.inference_mode()(graph.forward)


def compile_graph(graph: fx.GraphModule, arguments: list[Tensor]) -> Callable:
    from torch import _inductor

    options = {
        "cpp_wrapper": arguments[0].is_cpu,  # removes Python between kernels, as a CUDA graph does
        "size_asserts": False,
        "force_layout_optimization": True,  # keeps convolutions channels-last
        "cpp.vec_isa_ok": True,  # skips compiling a test program for each instruction set
        "compile_threads": 1,  # the other cores belong to other workers
    }
    # Unlike _inductor.compile, this finds the result of an earlier process in the cache.
    return _inductor.standalone_compile(
        graph,
        [*arguments],
        dynamic_shapes="from_example_inputs",
        options={"config_patches": options},
    )


class DeviceFunction:
    """Calls ``function`` on an accelerator, with its first arguments and its results on the host.

    On CUDA, the transfers and the kernels are one launch of a CUDA graph.
    """

    def __init__(self, function: Callable, arguments: list[Tensor], input_count: int) -> None:
        self._function, self._arguments, self._graph = function, arguments, None
        self._is_cuda = arguments[0].is_cuda
        # On copies, and before the capture, because the first call selects and tunes kernels.
        outputs = function(*[argument.clone() for argument in arguments])
        self.inputs, self._outputs = (
            [tensor.cpu().pin_memory() if self._is_cuda else tensor.cpu() for tensor in tensors]
            for tensors in (arguments[:input_count], outputs)
        )
        if self._is_cuda:
            self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            with torch.cuda.graph(self._graph):
                self._run()

    def _run(self) -> None:
        for argument, host_input in zip(self._arguments, self.inputs, strict=False):
            argument.copy_(host_input, self._is_cuda)
        for host_output, output in zip(
            self._outputs, self._function(*self._arguments), strict=True
        ):
            host_output.copy_(output, self._is_cuda)

    def __call__(self) -> list[Tensor]:
        if self._graph is None:
            self._run()
        else:
            self._graph.replay()
            self._stream.synchronize()
        return self._outputs
