"""Checks tensor values cheaply on the CPU, and without synchronization on other devices."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def is_in_function_transform() -> bool:
    """Returns whether ``vmap`` or ``grad`` is running, which support no value-dependent checks."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_readable(tensor: Tensor) -> bool:
    """Returns whether the host can read ``tensor`` without synchronizing or escaping a trace."""
    return tensor.is_cpu and not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )


def assert_true(condition: Any, message: str) -> None:
    """Raises ``RuntimeError`` unless ``condition`` holds. CUDA limits ``message`` to 255 bytes."""
    if not isinstance(condition, Tensor):
        if not condition:
            raise RuntimeError(message)
    elif not is_in_function_transform():
        torch._assert_async(condition, message)
