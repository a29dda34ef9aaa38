import numpy as np
import pytest
from scipy import stats

from torchrl_suft.experiments.report.comparisons import build_family
from torchrl_suft.experiments.report.model import Arm, RunResult, Study
from torchrl_suft.experiments.report.significance import compute_significance, run_permutation_test

DISTRIBUTIONS = {
    "normal": lambda rng, count: rng.normal(size=count),
    "skewed": lambda rng, count: rng.lognormal(0, 2, count),
    "bimodal": lambda rng, count: 100 * rng.integers(2, size=count) + rng.normal(size=count),
    "tied": lambda rng, count: np.minimum(rng.integers(4, size=count), 2),
}


def simulate_verdict_rate(distribution, shape, report_count):
    """Returns the fraction of reports with any verdict, when all arms are identical."""
    study_count, env_count, arm_count, control_count, seed_count = shape
    rng = np.random.default_rng(0)

    def sample_arm(name, is_control=False):
        runs = {
            f"env {index}": [RunResult(score, 1) for score in distribution(rng, seed_count)]
            for index in range(env_count)
        }
        return Arm(name, runs, is_control)

    def sample_study():
        arms = [sample_arm(f"arm {index}") for index in range(arm_count)]
        controls = [sample_arm(f"control {index}", True) for index in range(control_count)]
        return Study([sample_arm("baseline"), *arms, *controls])

    def has_verdict(family):
        return any(
            comparison.get_outcome(env, family.threshold) in ("better", "worse")
            for comparisons in family.comparisons.values()
            for comparison in comparisons
            for env in [*comparison.envs, *[None] * (env_count > 1)]
        )

    families = (
        build_family([sample_study() for _ in range(study_count)]) for _ in range(report_count)
    )
    return np.mean([has_verdict(family) for family in families])


@pytest.mark.parametrize(
    ("name", "shape", "report_count"),
    [
        # The shape is the number of studies, envs, arms, controls and seeds.
        ("normal", (1, 1, 1, 0, 5), 1000),
        ("skewed", (1, 2, 4, 0, 6), 150),
        ("tied", (3, 1, 2, 3, 6), 100),
        ("bimodal", (20, 1, 5, 0, 5), 50),
    ],
)
def test_at_most_5_percent_of_null_reports_have_a_verdict(name, shape, report_count):
    rate = simulate_verdict_rate(DISTRIBUTIONS[name], shape, report_count)
    assert rate * report_count <= stats.binom.ppf(0.95, report_count, 0.05)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_p_value_on_one_env_matches_scipy(name):
    rng = np.random.default_rng(1)
    pair = DISTRIBUTIONS[name](rng, 5) + 1, DISTRIBUTIONS[name](rng, 7)
    expected = stats.permutation_test(pair, lambda x, y, axis: x.mean(axis) - y.mean(axis))
    pairs = [tuple(map(list, pair))]
    assert run_permutation_test(pairs) == (pytest.approx(expected.pvalue), expected.statistic > 0)
    welch = stats.ttest_ind(*pair, equal_var=False)
    assert compute_significance(pairs).p_value == pytest.approx(max(expected.pvalue, welch.pvalue))


def test_p_value_on_several_envs_matches_the_convolved_rank_distribution():
    pairs = [([3, 5, 8, 9, 10], [1, 2, 4, 6, 7]), ([2e6, 4, 5e6, 7e6, 9e6], [1, 2, 3, 3e6, 6e6])]
    null = stats.permutation_test(
        (range(5), range(5, 10)), lambda x, y: (x[:, None] > y).sum(), vectorized=False
    ).null_distribution
    observed = sum(stats.mannwhitneyu(*pair).statistic for pair in pairs)
    expected = 2 * np.mean(null[:, None] + null >= observed)
    assert run_permutation_test(pairs) == (pytest.approx(expected, rel=0.1), True)


def test_floating_point_error_gives_no_verdict():
    def make_arm(name, scores):
        return Arm(name, {"E": [RunResult(score, 1) for score in scores]})

    study = Study([make_arm("baseline", [0.3] * 9), make_arm("A", [0.1 + 0.2] * 8 + [0.3])])
    ((comparison,),) = build_family([study]).comparisons.values()
    assert comparison.get_outcome("E", 0.05) == "constant scores"
