"""A lock around the weight swaps that a loss makes in the user's modules."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from multiprocessing import parent_process
from typing import Any

from torch.compiler import is_compiling


class SwapLock:
    """Held while a loss has other weights, such as the target's, swapped into the user's modules.

    Without it, a collector in a background thread would sometimes record the target's values.
    Compiled code swaps nothing at run time, and a copy has its own modules, and so a new lock.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._learner: tuple[int, int] | None = None

    def hold(self) -> AbstractContextManager[Any]:
        return nullcontext() if is_compiling() else self._lock

    def register_learner(self) -> None:
        """Records that the loss runs in the calling thread."""
        if not is_compiling():
            self._learner = os.getpid(), threading.get_ident()

    def is_learner_thread(self) -> bool:
        """Returns whether the loss runs in the calling thread, by default the main one."""
        if self._learner is None:
            return (
                parent_process() is None and threading.current_thread() is threading.main_thread()
            )
        return self._learner == (os.getpid(), threading.get_ident())

    def __reduce__(self) -> tuple[type[SwapLock], tuple[()]]:
        return SwapLock, ()
