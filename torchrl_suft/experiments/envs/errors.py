"""One-line errors that name the env, the field and the value."""

import reprlib
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_suft.experiments.errors import UsageError


class EnvError(UsageError):
    """The env cannot be built or restored, raised an exception, or returned an invalid value."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


def make_value_error(env_id: str, field: str, value: Any, expected: str) -> EnvError:
    if isinstance(value, np.ndarray):
        text = f"{reprlib.repr(value.ravel()[:7].tolist())} ({value.dtype}, shape {value.shape})"
    else:
        text = reprlib.repr(value.item() if isinstance(value, np.generic) else value)
    return EnvError(f"{env_id} returned {field} = {text}; expected {expected}.")


def make_call_error(env_id: str, operation: str, error: Exception) -> EnvError:
    """Describes an exception of the env, with its source line in place of a traceback."""
    if isinstance(error, EnvError):
        return error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f"{Path(frame.filename).name}:{frame.lineno}"
    return EnvError(f"{env_id}: {operation} raised {type(error).__name__} at {location}: {error}")
