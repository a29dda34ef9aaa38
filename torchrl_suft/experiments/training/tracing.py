"""Turns an agent's method into a graph of tensor operations, for one seed or many."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, fx
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten
_VIEW_OPERATORS = (aten.alias, aten.expand, aten.squeeze, aten.view, aten._unsafe_view)

Method = Callable[[TensorDictBase], Mapping[str, Tensor] | None]


class Trace(NamedTuple):
    """``graph`` takes the inputs, then the state tensors in ``state_names``."""

    graph: fx.GraphModule
    state_names: list[str]
    output_names: list[str]


def trace_method(
    method: Method, inputs: Mapping[str, Tensor], state: Mapping[str, Tensor]
) -> Trace:
    """Runs ``method`` on ``inputs``. The tensors of ``state`` that it uses become arguments."""
    output_names: list[str] = []

    def call_method(*tensors: Tensor) -> list[Tensor]:
        batch = TensorDict(dict(zip(inputs, tensors, strict=True)), [len(t) for t in tensors[:1]])
        outputs = method(batch.unflatten_keys()) or {}
        output_names[:] = outputs
        return list(outputs.values())

    call_method(*inputs.values())  # the first call initializes caches and checks tensor values
    module = _make_graph(call_method, list(inputs.values()), _VMAP_DECOMPOSITIONS)
    state_names = _lift_state(module, state)
    return Trace(_simplify(module), state_names, output_names)


def _make_graph(function: Callable, arguments: list[Tensor], decompositions: Any) -> fx.GraphModule:
    # Without a mode in the context, make_fx spends half its time creating one for each node.
    with tracing(TracingContext(detect_fake_mode(arguments) or FakeTensorMode())):
        return make_fx(function, decompositions)(*arguments)


def _lerp_each(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    _copy_each(tensors, [t.lerp(end, weight) for t, end in zip(tensors, ends, strict=True)])


def _copy_each(tensors: list[Tensor], sources: list[Tensor], *_: bool) -> None:
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source)


_VMAP_DECOMPOSITIONS = {
    # TorchRL's target updaters use these two, which vmap does not support.
    aten._foreach_lerp_.Scalar: _lerp_each,
    aten._foreach_copy_.default: _copy_each,
    aten.addmm.default: lambda bias, left, right: (left @ right).add_(bias),  # fewer operations
}


def _lift_state(module: fx.GraphModule, state: Mapping[str, Tensor]) -> list[str]:
    """Replaces each constant that shares memory with a state tensor by a new argument."""
    graph = module.graph
    names = {tensor.untyped_storage().data_ptr(): name for name, tensor in state.items()}
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    arguments: dict[str, fx.Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        constant = getattr(module, str(node.target))
        if (name := names.get(constant.untyped_storage().data_ptr())) is None:
            continue
        if name not in arguments:
            with graph.inserting_before(first_operation):
                arguments[name] = graph.placeholder(f"state_{len(arguments)}")
        replacement = arguments[name]
        if constant.shape != state[name].shape:  # one member of an ensemble
            index = constant.storage_offset() // constant.numel()
            assert constant.is_set_to(state[name][index]), name
            with graph.inserting_before(node):
                replacement = graph.call_function(aten.select.int, (replacement, 0, index))
        node.replace_all_uses_with(replacement)
    return list(arguments)


def _is_identity(node: Any) -> bool:
    if getattr(node.target, "overloadpacket", None) not in _VIEW_OPERATORS:
        return False
    source, result = node.args[0].meta.get("val"), node.meta["val"]
    return source is not None and (source.shape, source.dtype) == (result.shape, result.dtype)


def _simplify(module: fx.GraphModule) -> fx.GraphModule:
    graph = module.graph
    for node in list(graph.nodes):
        if node.target is aten._assert_async.msg:  # one diverged seed must not stop the others
            graph.erase_node(node)
        elif node.target is aten.detach.default or _is_identity(node):
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()
    for node in graph.nodes:
        node.meta.clear()  # the compiler rejects tensors of another FakeTensorMode
    return fx.GraphModule(module, graph)


def batch_graph(
    graph: fx.GraphModule, arguments: Sequence[Tensor], decompositions: Mapping[Any, Callable]
) -> fx.GraphModule:
    """Returns ``graph`` for ``arguments`` on any device, with a leading dimension of seeds."""
    device = arguments[0].device
    for node in graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    graph.to(device).recompile()
    batched = _make_graph(torch.vmap(graph), [a.clone() for a in arguments], decompositions)
    return _simplify(batched)
