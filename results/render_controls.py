"""Writes the tables and the figure on SUFT and its controls from ``controls.csv``."""

from collections.abc import Callable, Mapping
from pathlib import Path

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from records import RESULTS_DIRECTORY
from render import (
    FIGURE_DIRECTORY,
    compute_welch_interval,
    fill_tables,
    format_difference,
    format_env_name,
    format_estimate,
    format_number,
    format_two_digits,
)
from run_controls import ARMS, RANDOM_ARM, RECORDS_PATH
from scipy.stats import sem
from scipy.stats import t as student

from torchrl_suft.experiments import stats
from torchrl_suft.experiments.report.figures import STYLE

PAGES = [RESULTS_DIRECTORY / "controls.md", RESULTS_DIRECTORY.parent / "docs/when-suft-helps.md"]
RESAMPLE_COUNT = 20_000
LABELS = {
    "plain": "no target network",
    "LayerNorm": "no target, LayerNorm",
    "half learning rate": "no target, half learning rate",
    "λ=1": "no target, SUFT λ=1",
    "auto": "no target, SUFT auto",
    "target": "target network",
    "target, λ=1": "target, SUFT λ=1",
    "target, auto": "target, SUFT auto",
}
COLORS = {0.0: "0.35", 1.0: "C1", "auto": "C0"}  # by coefficient
# The arm that differs from each SUFT arm only by its coefficient. The other arms are controls.
BASELINES = {"λ=1": "plain", "auto": "plain", "target, λ=1": "target", "target, auto": "target"}

type Row = dict[str, str]


class Results:
    """``scores[env][arm]`` has one score per seed."""

    def __init__(self, path: Path = RECORDS_PATH) -> None:
        self.records = pd.read_csv(path)
        self.scores: dict[str, dict[str, np.ndarray]] = {}
        for (env, arm), runs in self.records.groupby(["env", "arm"]):
            self.scores.setdefault(str(env), {})[str(arm)] = runs["score"].to_numpy()
        self.random_scores = {env: arms.pop(RANDOM_ARM)[0] for env, arms in self.scores.items()}
        self.envs = sorted(self.scores, key=lambda env: not env.startswith("MinAtar/"))
        self.common_arms = [a for a in LABELS if all(a in self.scores[env] for env in self.envs)]

    def get_best_control(self, env: str) -> str:
        arms = self.scores[env]
        return max((arm for arm in arms if arm not in BASELINES), key=lambda a: arms[a].mean())

    def normalize_scores(self, env: str, arm: str) -> np.ndarray:
        best_mean = self.scores[env][self.get_best_control(env)].mean()
        random_score = self.random_scores[env]
        return 100 * (self.scores[env][arm] - random_score) / (best_mean - random_score)

    def estimate_aggregate(
        self, arm: str, reference: str | None = None, envs: list[str] | None = None
    ) -> stats.Estimate:
        """The mean normalized score of ``arm`` over ``envs``, minus that of ``reference``.

        The best control is selected again in each resample, so the interval includes its noise.
        """
        envs = envs or self.envs
        keys = [(env, name) for env in envs for name in self.scores[env]]

        def compute_aggregate(*samples: np.ndarray) -> np.ndarray:
            gains: dict[str, dict[str, np.ndarray]] = {env: {} for env in envs}
            for (env, name), sample in zip(keys, samples, strict=True):
                gains[env][name] = sample.mean(-1) - self.random_scores[env]
            return np.mean([_normalize_gain(gains[env], arm, reference) for env in envs], 0)

        samples = [self.scores[env][name] for env, name in keys]
        return stats.bootstrap_statistic(samples, compute_aggregate, RESAMPLE_COUNT)

    def compare_with_best_control(self, env: str, arm: str) -> int:
        """Returns 1 if ``arm`` is clearly better, -1 if it is clearly worse, and otherwise 0."""
        arms = self.scores[env]
        difference, half_width = compute_welch_interval(arms[arm], arms[self.get_best_control(env)])
        return int(np.sign(difference)) if abs(difference) > half_width else 0


def _normalize_gain(gains: Mapping[str, np.ndarray], arm: str, reference: str | None) -> np.ndarray:
    best_gain = np.max([gain for name, gain in gains.items() if name not in BASELINES], 0)
    return 100 * (gains[arm] - (gains[reference] if reference else 0)) / best_gain


def _get_format_spec(results: Results, env: str) -> str:
    largest = max(abs(scores.mean()) for scores in results.scores[env].values())
    return ".0f" if largest >= 100 else ".1f" if largest >= 5 else ".2f"


def _make_env_cells(results: Results, format_cell: Callable[[str], str]) -> Row:
    return {format_env_name(env): format_cell(env) for env in results.envs}


def make_summary_row(results: Results, arm: str) -> Row:
    def format_score(env: str) -> str:
        if arm not in results.scores[env]:
            return ""
        text = format_number(results.scores[env][arm].mean(), _get_format_spec(results, env))
        if arm == results.get_best_control(env):
            return f"**{text}**"
        return text + {1: " ▲", 0: "", -1: " ▼"}[results.compare_with_best_control(env, arm)]

    has_aggregate = arm in results.common_arms
    aggregate = format_estimate(results.estimate_aggregate(arm), ".0f") if has_aggregate else ""
    return {"DQN with": LABELS[arm], "Aggregate": aggregate} | _make_env_cells(
        results, format_score
    )


def make_difference_row(results: Results, arm: str, reference: str | None = None) -> Row:
    """Compares ``arm`` with ``reference``, by default each env's best control."""

    def format_cell(env: str) -> str:
        arms = results.scores[env]
        reference_scores = arms[reference or results.get_best_control(env)]
        return format_difference(arms[arm], reference_scores, _get_format_spec(results, env))

    return {"Arm": LABELS[arm]} | _make_env_cells(results, format_cell)


def make_aggregate_row(results: Results, arm: str, envs: list[str], envs_name: str) -> Row:
    return {"Arm": LABELS[arm], "Envs": envs_name} | {
        LABELS[control]: format_estimate(results.estimate_aggregate(arm, control, envs), "+.0f")
        for control in results.common_arms
        if control not in BASELINES
    }


def make_diagnostic_row(results: Results, name: str, arm: str, values: pd.Series) -> Row:
    is_arm = results.records["arm"] == arm
    medians = values[is_arm].groupby(results.records["env"]).median()
    cells = _make_env_cells(results, lambda env: format_two_digits(medians[env]))
    return {"Quantity": name, "Arm": LABELS[arm]} | cells


def make_tables(results: Results) -> dict[str, list[Row]]:
    records = results.records
    env_groups = {
        "all": results.envs,
        "MinAtar": [env for env in results.envs if env.startswith("MinAtar/")],
        "all but Seaquest": [env for env in results.envs if "Seaquest" not in env],
    }
    random_cells = _make_env_cells(
        results, lambda e: format_number(results.random_scores[e], _get_format_spec(results, e))
    )
    return {
        "summary": [
            *(make_summary_row(results, arm) for arm in LABELS),
            {"DQN with": "random actions", "Aggregate": "0"} | random_cells,
        ],
        "best-control": [make_difference_row(results, arm) for arm in BASELINES],
        "baseline": [
            make_difference_row(results, arm, baseline) for arm, baseline in BASELINES.items()
        ],
        "aggregate": [
            make_aggregate_row(results, arm, envs, name)
            for name, envs in env_groups.items()
            for arm in BASELINES
        ],
        "diagnostics": [
            make_diagnostic_row(results, name, arm, values)
            for name, arms, values in (
                ("peak drift", ("plain", "LayerNorm", "target"), records["peak_term"] ** 0.5),
                ("mean λ", ("auto", "target, auto"), records["mean_coeff"]),
            )
            for arm in arms
        ],
    }


def _draw_estimate(axes: Axes, arm: str, estimate: stats.Estimate) -> None:
    row, color = list(LABELS).index(arm), COLORS[ARMS[arm][1]["suft_coeff"]]
    axes.plot([estimate.low, estimate.high], [row, row], color=color, linewidth=2)
    axes.plot(estimate.value, row, "o", color=color)


def plot_results(results: Results) -> Figure:
    figure = Figure((11, 5.6), layout="constrained")
    grid = figure.subplots(2, 4, sharey=True)
    aggregate_axes, *env_axes = grid.flat
    for arm in results.common_arms:
        _draw_estimate(aggregate_axes, arm, results.estimate_aggregate(arm))
    aggregate_axes.set_title(f"Mean of the {len(results.envs)} envs", size=10, weight="bold")
    for axes, env in zip(env_axes, results.envs, strict=True):
        for arm in results.scores[env]:
            scores = results.normalize_scores(env, arm)
            interval = student.interval(0.95, len(scores) - 1, scores.mean(), sem(scores))
            axes.plot(scores, np.full_like(scores, list(LABELS).index(arm)), "|", color="0.7")
            _draw_estimate(axes, arm, stats.Estimate(scores.mean(), *interval))
        axes.set_title(f"{format_env_name(env)}, {len(scores)} seeds", size=10)
    for axes in grid.flat:
        axes.axvline(100, color="0.35", linestyle=":", zorder=0)
        axes.axvline(0, color="0.85", linewidth=1, zorder=0)
        axes.axhline(list(LABELS).index("target") - 0.5, color="0.85", linewidth=1)
    aggregate_axes.set_yticks(range(len(LABELS)), LABELS.values())
    aggregate_axes.invert_yaxis()
    figure.supxlabel(
        "score, from random actions (0) to the env's best arm without SUFT (100): "
        "mean, 95% interval and seeds",
        size=10,
    )
    return figure


if __name__ == "__main__":
    results = Results()
    tables = make_tables(results)
    for page in PAGES:
        page.write_text(fill_tables(page.read_text("utf-8"), tables), "utf-8")
    with matplotlib.style.context(STYLE):
        plot_results(results).savefig(FIGURE_DIRECTORY / "controls.png", dpi=100)
