"""Decides all verdicts of a report, at one family-wise error rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean
from typing import Literal

from torchrl_suft.experiments import stats
from torchrl_suft.experiments.report.model import Arm, Study
from torchrl_suft.experiments.report.significance import (
    ScorePair,
    Significance,
    compute_min_p_value,
    compute_significance,
)

MIN_SEEDS = 5
ERROR_RATE = 0.05

Outcome = Literal["better", "worse", "inconclusive", "too few seeds", "constant scores"]


@dataclass(eq=False)
class Comparison:
    """Two arms. Each ``env`` parameter is one env, or ``None`` for all envs together."""

    candidate: Arm
    reference: Arm

    def __post_init__(self) -> None:
        self.get_significance = cache(self._compute_significance)

    @cached_property
    def envs(self) -> list[str]:
        return sorted(self.candidate.runs.keys() & self.reference.runs.keys())

    @cached_property
    def scores(self) -> dict[str, ScorePair]:
        arms = self.candidate, self.reference
        return {env: (arms[0].get_scores(env), arms[1].get_scores(env)) for env in self.envs}

    @cached_property
    def testable_envs(self) -> list[str]:
        """If neither arm's score varies, its seeds may be copies of one run."""
        return [
            env
            for env, pair in self.scores.items()
            if self.count_seeds(env) >= MIN_SEEDS and any(len(set(side)) > 1 for side in pair)
        ]

    @cached_property
    def improvement_probability(self) -> stats.Estimate:
        return stats.estimate_improvement_probability(*zip(*self.scores.values(), strict=True))

    @cached_property
    def reward_ratios(self) -> dict[str, float]:
        arms = self.candidate, self.reference
        return stats.compute_reward_ratios(*(arm.get_medians(self.envs) for arm in arms))

    def count_seeds(self, env: str) -> int:
        return min(map(len, self.scores[env]))

    def count_tests(self) -> int:
        """One for each env, and one for all envs together if that is another test."""
        return len(self.testable_envs) + (len(self.testable_envs) > 1)

    def get_outcome(self, env: str | None, threshold: float) -> Outcome:
        if (significance := self.get_significance(env)) is None:
            seed_count = max(map(self.count_seeds, [env] if env else self.envs))
            return "too few seeds" if seed_count < MIN_SEEDS else "constant scores"
        if significance.p_value < threshold:
            return "better" if significance.is_higher else "worse"
        seed_counts = [(len(first), len(second)) for first, second in self._get_pairs(env)]
        return "inconclusive" if compute_min_p_value(seed_counts) < threshold else "too few seeds"

    def _get_pairs(self, env: str | None) -> list[ScorePair]:
        return [self.scores[name] for name in self.testable_envs if env in (name, None)]

    def _compute_significance(self, env: str | None) -> Significance | None:
        return compute_significance(pairs) if (pairs := self._get_pairs(env)) else None


@dataclass
class ComparisonFamily:
    """The comparisons to show. Bonferroni's correction holds however they depend on each other."""

    comparisons: dict[Study, list[Comparison]]
    test_count: int

    @property
    def threshold(self) -> float:
        return ERROR_RATE / max(self.test_count, 1)

    @property
    def required_seed_count(self) -> int:
        """The fewest seeds per arm with which one env can reach the threshold."""
        count = MIN_SEEDS
        while compute_min_p_value([(count, count)]) >= self.threshold:
            count += 1
        return count

    def find_baseline_comparison(self, study: Study, arm: Arm, env: str) -> Comparison | None:
        for comparison in self.comparisons[study]:
            if comparison.candidate is arm and comparison.reference.is_baseline:
                return comparison if env in comparison.envs else None
        return None


def build_family(studies: Sequence[Study]) -> ComparisonFamily:
    comparisons = {}
    test_count = 0
    for study in studies:
        arms = [arm for arm in study.arms if not arm.is_baseline]
        candidates = [arm for arm in arms if not arm.is_control]
        controls = [arm for arm in arms if arm.is_control]
        shown = _pair_arms(candidates, [study.baseline, study.large_buffer_baseline])
        of_controls = _pair_arms(controls, [study.baseline])
        test_count += sum(comparison.count_tests() for comparison in shown + of_controls)
        for candidate in candidates:
            # The scores select the best control, so the test against every control counts.
            against_controls = _pair_arms([candidate], controls)
            test_count += sum(comparison.count_tests() for comparison in against_controls)
            shown += sorted(against_controls, key=lambda one: _rank_control(one, controls))[:1]
        comparisons[study] = shown + of_controls
    return ComparisonFamily(comparisons, test_count)


def _pair_arms(candidates: Sequence[Arm], references: Sequence[Arm | None]) -> list[Comparison]:
    pairs = (Comparison(arm, other) for arm in candidates for other in references if other)
    return [comparison for comparison in pairs if comparison.envs]


def _rank_control(comparison: Comparison, controls: list[Arm]) -> float:
    """The number of controls with a higher median than this one, averaged over the envs."""
    return fmean(
        sum(
            other.get_median(env) > comparison.reference.get_median(env)
            for other in controls
            if env in other.runs
        )
        for env in comparison.envs
    )
