import csv
import math
import tracemalloc
from importlib.resources import files

import pytest
from scipy.stats import mannwhitneyu

from torchrl_suft.experiments import paper, stats
from torchrl_suft.experiments.config.settings import resolve_settings


def read_paper_scores(table, variant):
    text = (files("torchrl_suft.experiments.paper") / "data" / "paper_scores.csv").read_text()
    rows = csv.DictReader(text.splitlines())
    return {
        r["env_id"]: float(r["score"])
        for r in rows
        if (int(r["table"]), r["variant"]) == (table, variant)
    }


@pytest.mark.parametrize(
    ("suft_table", "baseline_table", "expected", "game_count"),
    [
        (6, 6, 383.19, 29),
        (6, 8, 437.05, 28),
        (9, 9, 228.12, 43),
        (10, 10, 226.91, 40),
        (4, 4, 197.34, 42),
        (12, 12, 111.21, 5),
        (13, 13, 224.52, 5),  # the paper prints 224.53, the mean of its rounded ratios
    ],
)
def test_mean_reward_ratio_gives_the_papers_figures(
    suft_table, baseline_table, expected, game_count
):
    scores = read_paper_scores(suft_table, "suft"), read_paper_scores(baseline_table, "baseline")
    assert round(stats.mean_reward_ratio(*scores), 2) == expected
    assert len(stats.compute_reward_ratios(*scores)) == game_count


@pytest.mark.parametrize(
    ("table", "variant", "expected"),
    [
        (6, "baseline", 25.04),
        (8, "baseline", 29.29),
        (9, "baseline", 41.26),
        (10, "baseline", 42.31),
        (6, "suft", 63.45),
    ],
)
def test_human_normalized_mean_gives_table_1(table, variant, expected):
    assert round(stats.human_normalized_mean(read_paper_scores(table, variant)), 2) == expected


def test_scores_that_cannot_be_averaged():
    assert math.isnan(stats.mean_reward_ratio({"Acrobot-v1": -90}, {"Acrobot-v1": -100}))
    with pytest.raises(ValueError, match="one of suft and baseline has a score for Ant-v4"):
        stats.mean_reward_ratio({"Ant-v4": 5}, {})
    with pytest.raises(ValueError, match="no human score"):
        stats.human_normalized_mean({"Pong": 5})


def test_robust_statistics():
    assert stats.compute_median_score([4, 1, 3, 2]) == 3
    value, low, high = stats.estimate_interquartile_mean([[-99, 1, 2, 3], [4, 5, 6, 999]])
    assert low < value == 3.5 < high
    assert stats.estimate_interquartile_mean([[1, 1], [3, 3]]) == (
        2,
        2,
        2,
    )  # seeds are resampled, not envs
    suft, baseline = [[3, 5, 7], [1, 2]], [[3, 4], [0, 1, 9]]
    win_rates = [mannwhitneyu(s, b).statistic / 6 for s, b in zip(suft, baseline, strict=True)]
    assert stats.estimate_improvement_probability(suft, baseline).value == pytest.approx(
        sum(win_rates) / 2
    )


def test_bootstrap_memory_is_linear_in_the_seed_count():
    def measure_peak_bytes(seed_count):
        scores = [list(range(seed_count))]
        tracemalloc.start()
        stats.estimate_improvement_probability(scores, scores)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(120) < 5 * measure_peak_bytes(30)


def test_the_papers_score_needs_the_papers_settings():
    def get_score(**overrides):
        return paper.get_published_score(
            resolve_settings("dqn-no-target", "ALE/Boxing-v5", "atari", **overrides)
        )

    assert (get_score(), get_score(suft_coeff=0, precision="bf16")) == (17.4, -29.9)
    assert get_score(suft_coeff=0, buffer_size=100_000) == -28.7
    for change in (
        {"steps": 100_000},
        {"protocol": "standard"},
        {"suft_coeff": 2},
        {"buffer_size": 500},
    ):
        assert get_score(**change) is None
