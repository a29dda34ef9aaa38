"""Writes the tables and the figure on ``auto`` in ``learning.md`` from the records."""

from dataclasses import dataclass
from typing import Literal, cast

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from records import RESULTS_DIRECTORY, Key, Record, load_records
from render import (
    FIGURE_DIRECTORY,
    PAGE,
    compute_welch_interval,
    draw_runs,
    fill_tables,
    format_difference,
    format_env_name,
    format_estimate,
    format_number,
)
from scipy.stats import t as student

from torchrl_suft.experiments import stats
from torchrl_suft.experiments.config.settings import AgentName, Family, resolve_settings
from torchrl_suft.experiments.report.figures import STYLE, set_log_scale

ARM_COLORS = {"baseline": "0.35", "paper's λ": "C1", "auto": "C0"}
RESAMPLE_COUNT = 500_000  # one interval ends so near 0 that 2,000 would not determine its sign
TUNING_ENVS = ("Acrobot-v1", "CartPole-v1", "Pendulum-v1", "ALE/Boxing-v5")

type Coefficient = float | Literal["auto"]


@dataclass
class Setting:
    key: Key  # of any one auto run
    arms: dict[str, list[Record]]

    def get_scores(self, arm: str) -> np.ndarray:
        return np.array([record.score for record in self.arms[arm]])

    def get_scaled_scores(self, arm: str) -> np.ndarray:
        all_scores = np.concatenate([self.get_scores(name) for name in ARM_COLORS])
        return (self.get_scores(arm) - all_scores.min()) / np.ptp(all_scores)

    def make_row(self) -> dict[str, str]:
        baseline, fixed, auto = map(self.get_scores, ARM_COLORS)
        format_spec = ".2f" if abs(auto).max() <= 1 else ",.0f"
        return {
            "Env": format_env_name(self.key.env),
            "Agent": self.key.agent,
            "Baseline": format_number(baseline.mean(), format_spec),
            "Paper's λ": format_difference(fixed, baseline, format_spec),
            "`auto`": format_difference(auto, baseline, format_spec),
            "Of the fixed λ's effect, `auto`": _format_effect_fraction(baseline, fixed, auto),
        }


def load_settings() -> tuple[list[Setting], list[Setting]]:
    """Returns the settings that ran with ``auto``: those on ``TUNING_ENVS``, and the others."""
    records = load_records() | load_records(RESULTS_DIRECTORY / "auto")
    tuning: list[Setting] = []
    held_out: list[Setting] = []
    for key in records:
        if (key.suft_coeff, key.seed) == ("auto", 0):
            # key.run would build the env, and LunarLander needs Box2D. Only Atari has its own λ.
            family: Family = "atari" if key.env.startswith("ALE/") else "other"
            paper_coeff = resolve_settings(cast(AgentName, key.agent), key.env, family).suft_coeff
            coeffs: tuple[Coefficient, ...] = (
                0.0,
                paper_coeff,
                "auto",
            )
            arms = {
                name: _get_seed_records(records, key._replace(suft_coeff=coeff))
                for name, coeff in zip(ARM_COLORS, coeffs, strict=True)
            }
            (tuning if key.env in TUNING_ENVS else held_out).append(Setting(key, arms))
    return tuning, held_out


def _get_seed_records(records: dict[Key, Record], first_key: Key) -> list[Record]:
    """Returns an arm's records at ``first_key``'s precision or, if it has none, in bf16."""
    if first_key not in records:
        first_key = first_key._replace(precision="bf16")
    return [record for key, record in records.items() if key._replace(seed=0) == first_key]


def _format_effect_fraction(baseline: np.ndarray, fixed: np.ndarray, auto: np.ndarray) -> str:
    effect, half_width = compute_welch_interval(fixed, baseline)
    if abs(effect) <= half_width:
        return ""

    def compute_fraction(baseline: np.ndarray, fixed: np.ndarray, auto: np.ndarray) -> np.ndarray:
        retained = (auto.mean(-1) - baseline.mean(-1)) / (fixed.mean(-1) - baseline.mean(-1))
        return retained if effect > 0 else 1 - retained

    fraction = format_estimate(
        stats.bootstrap_statistic([baseline, fixed, auto], compute_fraction), ".0%"
    )
    return f"keeps {fraction}" if effect > 0 else f"removes {fraction}"


def _compute_welch_half_width(samples: list[np.ndarray]) -> float:
    """Half the 95% interval of any sum or difference of the samples' means."""
    sizes = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    return student.ppf(0.975, degrees_of_freedom) * variances.sum() ** 0.5


def make_overall_row(settings: list[Setting], reference_arm: str, name: str) -> dict[str, str]:
    auto_scores, reference_scores = (
        [setting.get_scaled_scores(arm) for setting in settings] for arm in ("auto", reference_arm)
    )

    def compute_difference(*samples: np.ndarray) -> np.ndarray:
        means = np.array([sample.mean(-1) for sample in samples])
        return (means[: len(settings)] - means[len(settings) :]).mean(0)

    half_width = _compute_welch_half_width(auto_scores + reference_scores) / len(settings)
    return {
        "`auto` against": reference_arm,
        "Settings": name,
        "Difference in mean scaled score": format_estimate(
            stats.bootstrap_statistic(
                auto_scores + reference_scores, compute_difference, RESAMPLE_COUNT
            ),
            "+.3f",
        ),
        "Welch's interval": f"± {half_width:.3f}",
        "Probability of improvement": format_estimate(
            stats.estimate_improvement_probability(auto_scores, reference_scores), ".2f"
        ),
    }


def render_text(tuning: list[Setting], held_out: list[Setting]) -> str:
    without_sac = [setting for setting in held_out if setting.key.agent != "sac"]
    tables = {
        "tuning": [setting.make_row() for setting in tuning],
        "held-out": [setting.make_row() for setting in held_out],
        "overall": [
            make_overall_row(held_out, "baseline", "all eight"),
            make_overall_row(held_out, "paper's λ", "all eight"),
            make_overall_row(without_sac, "paper's λ", "all but SAC"),
        ],
    }
    return fill_tables(PAGE.read_text("utf-8"), tables)


def plot_settings(held_out: list[Setting]) -> Figure:
    """Rows of four settings: their returns, and below them the coefficient that auto chose."""
    row_count = -(-len(held_out) // 4)
    figure = Figure((12, 4.2 * row_count), layout="constrained")
    grid = figure.subplots(2 * row_count, 4, height_ratios=[2, 1] * row_count)
    for setting, return_axes, coeff_axes in zip(
        held_out, grid[::2].flat, grid[1::2].flat, strict=False
    ):
        runs = {
            name: [record.to_result(setting.key.steps) for record in records]
            for name, records in setting.arms.items()
        }
        for name, color in ARM_COLORS.items():
            draw_runs(return_axes, runs[name], "return", color, name)
        draw_runs(coeff_axes, runs["auto"], "suft_coeff", ARM_COLORS["auto"], "auto")
        set_log_scale(coeff_axes)
        coeff_axes.set(ylim=(1e-3, 2.5), yticks=[0.001, 0.01, 0.1, 1])
        return_axes.set_title(f"{format_env_name(setting.key.env)}, {setting.key.agent}", size=10)
    for axes, label in zip(grid[:, 0], ["return", "λ"] * row_count, strict=True):
        axes.set_ylabel(label)
    figure.supxlabel("step", size=10)
    legend = grid[0, 0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    tuning, held_out = load_settings()
    PAGE.write_text(render_text(tuning, held_out), "utf-8")
    with matplotlib.style.context(STYLE):
        plot_settings(held_out).savefig(FIGURE_DIRECTORY / "auto.png", dpi=85)
