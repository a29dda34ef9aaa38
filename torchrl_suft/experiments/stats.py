"""The paper's statistics, and more robust ones. Scores are keyed by env id."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, median_high
from typing import NamedTuple

import numpy as np
from scipy import stats

from torchrl_suft.experiments.paper import load_reference_scores

RESAMPLE_COUNT = 2000

Samples = Sequence[Sequence[float] | np.ndarray]


class Estimate(NamedTuple):
    """A value and its 95% interval, which is NaN unless every env has two or more seeds."""

    value: float
    low: float
    high: float


def compute_median_score(seed_scores: Sequence[float]) -> float:
    """The median over seeds: the upper of the two middle values, as in the paper."""
    return median_high(seed_scores)


def compute_reward_ratios(
    suft: Mapping[str, float], baseline: Mapping[str, float]
) -> dict[str, float]:
    """100 (S - R) / (B - R), where both S and B exceed the random score R by more than 1.

    R is 0 outside the 57 Atari games.
    """
    if suft.keys() != baseline.keys():
        raise ValueError(
            f"Only one of suft and baseline has a score for {min(suft.keys() ^ baseline.keys())}."
        )
    random = {env: load_reference_scores().get(env, (0.0,))[0] for env in suft}
    gains = {env: (suft[env] - random[env], baseline[env] - random[env]) for env in suft}
    return {env: 100 * s / b for env, (s, b) in gains.items() if s > 1 and b > 1}


def mean_reward_ratio(suft: Mapping[str, float], baseline: Mapping[str, float]) -> float:
    """The paper's mean of :func:`compute_reward_ratios`, in percent; NaN if no env counts.

    Examples:
        >>> mean_reward_ratio({"Hopper-v4": 300.0}, {"Hopper-v4": 200.0})
        150.0
    """
    ratios = compute_reward_ratios(suft, baseline)
    return fmean(ratios.values()) if ratios else math.nan


def normalize_by_human(env: str, score: float) -> float:
    """Percent of the distance from the random to the human score; higher is always better."""
    if env not in load_reference_scores():
        raise ValueError(f"There is no human score for {env!r}. Ids look like 'ALE/Pong-v5'.")
    random, human = load_reference_scores()[env]
    return 100 * (score - random) / abs(human - random)


def human_normalized_mean(scores: Mapping[str, float]) -> float:
    """The paper's mean, in percent, over the games where agent and human exceed the random score.

    Examples:
        >>> round(human_normalized_mean({"ALE/Alien-v5": 6371.3, "ALE/Amidar-v5": 0.0}))
        100
    """
    values = {env: normalize_by_human(env, score) for env, score in scores.items()}
    reference = load_reference_scores()
    counted = [
        value
        for env, value in values.items()
        if value > 0 and reference[env][1] > reference[env][0]
    ]
    return fmean(counted) if counted else math.nan


def bootstrap_statistic(
    samples: Samples, statistic: Callable[..., np.ndarray], resample_count: int = RESAMPLE_COUNT
) -> Estimate:
    """Resamples the seeds within each sample. ``statistic`` reduces the last axis."""
    arrays = [np.asarray(sample, float) for sample in samples]
    value = float(statistic(*arrays))
    if min(map(len, arrays)) < 2:
        return Estimate(value, math.nan, math.nan)
    result = stats.bootstrap(
        arrays,
        lambda *resamples, axis: statistic(*resamples),
        n_resamples=resample_count,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value, *map(float, result.confidence_interval))


def estimate_interquartile_mean(scores: Samples) -> Estimate:
    """The mean of the middle half of all runs, given each env's normalised seed scores."""
    return bootstrap_statistic(
        scores, lambda *envs: stats.trim_mean(np.concatenate(envs, -1), 0.25, -1)
    )


def estimate_improvement_probability(candidate: Samples, reference: Samples) -> Estimate:
    """P(a candidate run outscores a reference run) on a random env; ties count half."""

    def compute_probability(*samples: np.ndarray) -> np.ndarray:
        pairs = zip(samples[: len(candidate)], samples[len(candidate) :], strict=True)
        return np.mean([_compute_win_rate(*pair) for pair in pairs], 0)

    return bootstrap_statistic([*candidate, *reference], compute_probability)


def _compute_win_rate(candidate: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Uses ranks, because comparing all pairs takes memory quadratic in the seed count."""
    count = candidate.shape[-1]
    ranks = stats.rankdata(np.concatenate([candidate, reference], -1), axis=-1)
    return (ranks[..., :count].mean(-1) - (count + 1) / 2) / reference.shape[-1]
