"""Calls a user's training function in a worker process, and logs the episodes that it reports."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.reduction import ForkingPickler
from numbers import Real
from types import FunctionType
from typing import Any

import cloudpickle

from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.storage.function_run import FunctionRun

CONTRACT = "It must yield, or return a list of, (step, episode_return) pairs."


def train_function(pickled_function: bytes, run: FunctionRun, stop: Callable[[], bool]) -> None:
    ForkingPickler.reducer_override = _reduce_main_object  # type: ignore[method-assign,assignment]
    with run.lock():
        if run.is_done:
            return
        run.truncate_logs(None)
        name = run.function["name"]
        episodes = cloudpickle.loads(pickled_function)(seed=run.seed, suft_coeff=run.suft_coeff)
        is_scalar = getattr(episodes, "ndim", None) == 0
        if is_scalar or not isinstance(episodes, Iterable) or isinstance(episodes, str | Mapping):
            raise UsageError(f"{name} returned {reprlib.repr(episodes)}. {CONTRACT}")
        step = None
        for episode in episodes:
            step, episode_return = parse_episode(name, episode, step or 0)
            run.append("episodes.csv", [(step, episode_return)])
        if step is None:
            raise UsageError(f"{name} reported no episode. {CONTRACT}")
        run.finish(step, diverged=False)


def parse_episode(name: str, episode: Any, previous_step: int) -> tuple[int, float]:
    """``name`` is the training function's. A number may be a tensor or array of one element."""
    prefix = f"{name} reported {reprlib.repr(episode)}"
    try:
        step, episode_return = map(_convert_to_float, episode)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{prefix}, which is not a pair of numbers. {CONTRACT}") from error
    if not math.isfinite(episode_return):
        raise UsageError(f"{prefix}, but episode_return must be finite.")
    if not step.is_integer() or step < previous_step:
        raise UsageError(
            f"{prefix}, but step must be an integer of at least {previous_step}: "
            "the total of env steps when the episode ended."
        )
    return int(step), episode_return


def _convert_to_float(value: Any) -> float:
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, Real):
        raise TypeError(f"{number!r} is not a number")
    return float(number)


def _reduce_main_object(pickler: ForkingPickler, value: Any) -> Any:
    """Sends the classes and functions of the user's script to child processes by value.

    They cannot be pickled by name, since a worker's ``__main__`` is not that script.
    """
    if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
        return cloudpickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented
