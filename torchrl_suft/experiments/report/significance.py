"""Tests whether the scores of two arms differ.

A permutation test's error rate holds for any score distribution. A t-test's does not: with five
seeds and bimodal scores, it gives p near 0 for one in 500 pairs of identical arms. The test is
stratified by env, which ``scipy.stats.permutation_test`` does not support.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata, ttest_ind_from_stats

MAX_EXACT_PERMUTATIONS = 200_000  # covers 10 seeds per arm
MAX_RANDOM_PERMUTATIONS = 100_000
BATCH_SIZE = 1000
SUFFICIENT_TAIL_COUNT = 400  # gives p a relative standard error of at most 5%

ScorePair = tuple[list[float], list[float]]  # the candidate's scores, and the reference's


class Significance(NamedTuple):
    p_value: float
    is_higher: bool


def compute_significance(pairs: Sequence[ScorePair]) -> Significance:
    """On one env, Welch's t-test must agree: it allows for arms that differ only in variance."""
    significance = run_permutation_test(pairs)
    if len(pairs) > 1:
        return significance
    first, second = ((np.mean(side), np.std(side, ddof=1), len(side)) for side in pairs[0])
    welch_p_value = float(ttest_ind_from_stats(*first, *second, equal_var=False).pvalue)
    return significance._replace(p_value=max(significance.p_value, welch_p_value))


def run_permutation_test(pairs: Sequence[ScorePair]) -> Significance:
    """A two-sided test, given one pair for each env.

    The statistic is the difference in means on one env. On several it is the probability of
    improvement, which does not depend on their reward scales.
    """
    # Sorting makes p independent of the order of the runs.
    pools = [np.array(sorted(candidate) + sorted(reference)) for candidate, reference in pairs]
    counts = [len(candidate) for candidate, _ in pairs]
    if len(pairs) > 1:
        pools = [
            rankdata(pool) / (count * (len(pool) - count))
            for pool, count in zip(pools, counts, strict=True)
        ]
    strata = [(pool - pool.mean(), count) for pool, count in zip(pools, counts, strict=True)]
    observed = sum(pool[:count].sum() for pool, count in strata)
    tolerance = 1e-12 * sum(abs(pool).sum() for pool, _ in strata)
    total_count = upper_count = lower_count = 0
    for sums in _generate_null_sums(strata):
        total_count += len(sums)
        upper_count += int((sums >= observed - tolerance).sum())
        lower_count += int((sums <= observed + tolerance).sum())
        if min(upper_count, lower_count) >= SUFFICIENT_TAIL_COUNT:
            break
    p_value = min(1, 2 * min(upper_count, lower_count) / total_count)
    return Significance(p_value, bool(observed > 0))


def compute_min_p_value(seed_counts: Sequence[tuple[int, int]]) -> float:
    """The p-value of arms that do not overlap, given both seed counts on each env."""
    return 2 / math.prod(math.comb(sum(counts), counts[0]) for counts in seed_counts)


def _generate_null_sums(strata: list[tuple[np.ndarray, int]]) -> Iterator[np.ndarray]:
    """Yields the candidate's sum under all permutations, or under random ones if too many exist."""
    pool, count = strata[0]
    if len(strata) == 1 and math.comb(len(pool), count) <= MAX_EXACT_PERMUTATIONS:
        yield pool[_get_combinations(len(pool), count)].sum(1)
        return
    yield np.array([sum(pool[:count].sum() for pool, count in strata)])  # keeps p above 0
    generator = np.random.default_rng(0)
    for _ in range(MAX_RANDOM_PERMUTATIONS // BATCH_SIZE):
        sums = np.zeros(BATCH_SIZE)
        for pool, count in strata:
            sums += generator.permuted(np.tile(pool, (BATCH_SIZE, 1)), axis=1)[:, :count].sum(1)
        yield sums


@lru_cache(maxsize=4)
def _get_combinations(total_count: int, count: int) -> np.ndarray:
    return np.fromiter(combinations(range(total_count), count), np.dtype((np.int32, (count,))))
