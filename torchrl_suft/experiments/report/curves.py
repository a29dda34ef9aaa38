"""Turns logged rows into the curves that the report plots."""

import numpy as np

from torchrl_suft.experiments.report.model import Curve
from torchrl_suft.experiments.storage.run import Run
from torchrl_suft.experiments.storage.run_directory import SCORED_EPISODES


def compute_return_curve(steps: np.ndarray, returns: np.ndarray) -> Curve:
    """The mean of the last episodes at each episode's end, so that a curve ends at the score."""
    sums, ends = np.concatenate([[0], returns.cumsum()]), np.arange(1, len(returns) + 1)
    starts = np.maximum(ends - SCORED_EPISODES, 0)
    return steps, (sums[ends] - sums[starts]) / (ends - starts)


def read_curves(run: Run) -> dict[str, Curve]:
    """The losses' curves omit the values that a logarithmic axis cannot show."""
    curves = {"return": compute_return_curve(*run.read_log("episodes.csv").T)}
    steps, *columns = run.read_log("losses.csv").T
    for name, values in zip(run.columns["losses.csv"], columns, strict=True):
        if name != "value_loss":
            is_positive = np.isfinite(values) & (values > 0)
            curves[name] = steps[is_positive], values[is_positive]
    return curves
