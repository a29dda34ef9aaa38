"""A compact record of an agent's actions."""

import base64
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from torchrl_suft.experiments.envs.spec import EnvSpec


class ActionHistory:
    """Stores 1 byte per index (4 with over 256 choices) and 4 bytes per float."""

    def __init__(self, spec: EnvSpec) -> None:
        choices = spec.action_choices
        self._values: array = array("f" if not choices else "B" if max(choices) <= 256 else "I")
        is_scalar = spec.is_discrete and not spec.is_multi_discrete
        self._action_shape = () if is_scalar else (len(choices) or spec.action_size,)
        self.append: Callable[[Any], None] = (
            self._values.append if is_scalar else self._values.fromlist
        )

    def __bool__(self) -> bool:
        return bool(self._values)

    def clear(self) -> None:
        del self._values[:]

    def serialize(self) -> str:
        return base64.b64encode(self._values).decode()

    def iter_serialized(self, text: str) -> Iterator[Any]:
        """Yields the actions of a result of :meth:`serialize`, as they were appended."""
        values = np.frombuffer(base64.b64decode(text), self._values.typecode)
        return (action.tolist() for action in values.reshape(-1, *self._action_shape))
