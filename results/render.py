"""Writes the tables and figures of ``learning.md``, except those on ``auto``, from the records."""

import re
from collections.abc import Iterator
from dataclasses import replace

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import ArrayLike
from records import RESULTS_DIRECTORY, Key, Record, load_records
from scipy.stats import ttest_ind

from torchrl_suft.experiments import paper
from torchrl_suft.experiments.config.settings import Settings, resolve_settings
from torchrl_suft.experiments.report.comparisons import Comparison, build_family
from torchrl_suft.experiments.report.figures import (
    STYLE,
    draw_band,
    format_step_axis,
    set_log_scale,
)
from torchrl_suft.experiments.report.model import Arm, RunResult, Study
from torchrl_suft.experiments.report.studies import build_studies
from torchrl_suft.experiments.report.verdicts import format_outcome
from torchrl_suft.experiments.stats import Estimate

PAGE = RESULTS_DIRECTORY / "learning.md"
FIGURE_DIRECTORY = RESULTS_DIRECTORY / "figures"
VERDICT_MARKUP = {"SUFT helps": "**", "SUFT hurts": "*"}
PAPER_COLORS = {0.0: "0.35"}  # by coefficient; any other is "C1"
SMALL_COLORS = PAPER_COLORS | {0.3: "C0", 5.0: "C3"}
LABELS = {"return": "return, last 100 episodes", "suft_term": "suft_term"}
TABLE_1_STYLES = {
    paper.Arm("dqn-no-target", suft=False): ("0.35", "no target network"),
    paper.Arm("dqn-no-target", suft=True): ("C1", "no target network, SUFT"),
    paper.Arm("dqn-no-target", suft=False, large_buffer=True): ("C4", "no target, 100K buffer"),
    paper.Arm("dqn", suft=False): ("C0", "target network"),
    paper.Arm("double-dqn", suft=False): ("C2", "double DQN"),
}


def _build_env_studies(records: dict[Key, Record]) -> dict[Key, Study]:
    """Each study has one env and no controls, like the report of one ``suft compare``."""
    groups: dict[Key, list[RunResult]] = {}
    for key, record in records.items():
        result = record.to_result(key.steps, key.run.settings)
        groups.setdefault(key._replace(suft_coeff=0.0, seed=0), []).append(result)
    return {key: build_studies(runs)[0] for key, runs in groups.items()}


def _get_runs(arm: Arm) -> list[RunResult]:
    (runs,) = arm.runs.values()
    return runs


def _get_settings(arm: Arm) -> Settings:
    settings = _get_runs(arm)[0].settings
    assert settings is not None
    return settings


def _get_baseline(study: Study) -> Arm:
    assert study.baseline is not None
    return study.baseline


def _get_verdicts(study: Study) -> list[tuple[Comparison, str]]:
    family = build_family([study])
    return [
        (
            comparison,
            format_outcome(comparison, comparison.get_outcome(study.envs[0], family.threshold)),
        )
        for comparison in family.comparisons[study]
    ]


class Page:
    def __init__(self) -> None:
        studies = _build_env_studies(load_records())
        self.paper_studies = [
            study for study in studies.values() if study.settings["family"] != "other"
        ]
        others = [study for study in studies.values() if study not in self.paper_studies]
        self.small_studies = [study for study in others if study.settings["precision"] == "float32"]
        self.bf16_studies = [study for study in others if study.settings["precision"] == "bf16"]

    def render_text(self) -> str:
        tables = {
            "paper": [
                _make_paper_row(study, arm) for study in self.paper_studies for arm in study.arms
            ],
            "small": [_make_small_row(study) for study in self.small_studies],
            "bf16": [row for study in self.bf16_studies for row in self._make_bf16_rows(study)],
            "drift": [self._make_drift_row(study) for study in self.small_studies],
        }
        return fill_tables(PAGE.read_text("utf-8"), tables)

    def _make_bf16_rows(self, study: Study) -> Iterator[dict[str, str]]:
        cells = _make_setting_cells(study)
        (float32_study,) = (
            other for other in self.small_studies if _make_setting_cells(other) == cells
        )
        for arm in study.arms:
            float32_arm = next(other for other in float32_study.arms if other.name == arm.name)
            yield cells | {
                "Arm": arm.name,
                "float32": format_number(float32_arm.get_median(study.envs[0]), ".0f"),
                "bf16": format_number(arm.get_median(study.envs[0]), ".0f"),
                "Difference": _format_comparison(Comparison(arm, float32_arm), ".0f"),
            }

    def _make_drift_row(self, study: Study) -> dict[str, str]:
        row = _make_setting_cells(study)
        for arm in study.arms:
            last_terms = [run.curves["suft_term"][1][-10:] for run in _get_runs(arm)]
            row[arm.name.removeprefix("SUFT ")] = format_two_digits(
                np.median(np.mean(last_terms, 1))
            )
        return row

    def _draw_panel(
        self, axes: Axes, study: Study, quantity: str, colors: dict[float, str]
    ) -> None:
        for arm in study.arms:
            color = colors.get(_get_settings(arm).max_coeff, "C1")
            draw_runs(axes, _get_runs(arm), quantity, color, arm.name)

    def _draw_paper_panel(self, axes: Axes, study: Study) -> None:
        self._draw_panel(axes, study, "return", PAPER_COLORS)
        seed_count = min(len(_get_runs(arm)) for arm in study.arms)
        cells = _make_setting_cells(study)
        seeds = f"{seed_count} seeds" if seed_count > 1 else "one seed"
        axes.set_title(f"{cells['Env']}, {cells['Agent']}, {seeds}", size=10)
        _draw_random_score(axes, study.envs[0])

    def plot_paper_studies(self, studies: list[Study]) -> Figure:
        """A column for each study: its returns and its ``suft_term``."""
        figure = Figure((3.2 * len(studies), 5.6), layout="constrained")
        grid = figure.subplots(2, len(studies), sharex="col", squeeze=False)
        for column, study in zip(grid.T, studies, strict=True):
            self._draw_paper_panel(column[0], study)
            self._draw_panel(column[1], study, "suft_term", PAPER_COLORS)
            set_log_scale(column[1])
            column[-1].set_xlabel("step")
        for axes, label in zip(grid[:, 0], LABELS.values(), strict=True):
            axes.set_ylabel(label)
        handles, _ = grid[0, 0].get_legend_handles_labels()
        names = ["baseline", "SUFT, at the paper's λ", "random play"]
        figure.legend(handles, names, loc="outside upper center", ncols=3, frameon=False)
        return figure

    def plot_table_1(self, env: str, steps: int) -> Figure:
        """SUFT and the other stabilizers of DQN."""
        figure = Figure((9.6, 3.4), layout="constrained")
        return_axes, term_axes = panels = figure.subplots(1, 2)
        arms = [
            arm
            for study in self.paper_studies
            if (study.envs[0], study.settings["steps"]) == (env, steps)
            for arm in study.arms
        ]
        for axes, (quantity, label) in zip(panels, LABELS.items(), strict=True):
            for arm in arms:
                settings = _get_settings(arm)
                paper_arm = paper.Arm(
                    settings.agent,
                    suft=settings.suft_coeff != 0,
                    large_buffer=settings.buffer_size == paper.LARGE_BUFFER,
                )
                draw_runs(axes, _get_runs(arm), quantity, *TABLE_1_STYLES[paper_arm])
            axes.set(xlabel="step", ylabel=label)
        seed_count = min(len(_get_runs(arm)) for arm in arms)
        return_axes.set_title(f"{format_env_name(env)}, {seed_count} seeds", size=10)
        _draw_random_score(return_axes, env)
        set_log_scale(term_axes)
        figure.legend(
            *return_axes.get_legend_handles_labels(), loc="outside right center", frameon=False
        )
        return figure

    def plot_small_tasks(self) -> Figure:
        figure = Figure((10, 10), layout="constrained")
        grid = figure.subplots(len(self.small_studies) // 3, 3, sharex=True, sharey="row")
        for axes, study in zip(grid.flat, self.small_studies, strict=True):
            self._draw_panel(axes, study, "return", SMALL_COLORS)
            axes.set_title(
                "{Env}, {Agent}, buffer {Buffer}".format(**_make_setting_cells(study)), size=10
            )
        figure.supxlabel("step", size=10)
        figure.supylabel("return, mean of the last 100 episodes", size=10)
        legend = grid[0, 0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside upper center", ncols=4, frameon=False)
        return figure

    def write_files(self) -> None:
        PAGE.write_text(self.render_text(), "utf-8")
        FIGURE_DIRECTORY.mkdir(exist_ok=True)
        paired_studies = [study for study in self.paper_studies if len(study.arms) > 1]
        no_target = [
            study for study in paired_studies if study.settings["agent"] == "dqn-no-target"
        ]
        with_target = [study for study in paired_studies if study.settings["agent"] == "dqn"]
        actor_critic = [study for study in paired_studies if study not in no_target + with_target]
        no_target.sort(key=lambda study: (study.envs[0], study.settings["steps"]))
        dqn = list({study.envs[0]: study for study in no_target}.values())  # each game's longest
        with matplotlib.style.context(STYLE):
            self.plot_small_tasks().savefig(FIGURE_DIRECTORY / "small-tasks.png", dpi=90)
            self.plot_paper_studies(dqn + with_target).savefig(FIGURE_DIRECTORY / "dqn.png", dpi=90)
            self.plot_paper_studies(actor_critic).savefig(
                FIGURE_DIRECTORY / "actor-critic.png", dpi=90
            )
            self.plot_table_1("ALE/Boxing-v5", 100_000).savefig(
                FIGURE_DIRECTORY / "table-1.png", dpi=90
            )


def fill_tables(text: str, tables: dict[str, list[dict[str, str]]]) -> str:
    """Replaces the text between each ``<!-- name -->`` and the next ``<!-- end -->``."""
    for name, rows in tables.items():
        block = f"<!-- {name} -->\n{_format_markdown(rows) if rows else ''}<!-- end -->"
        text = re.sub(f"(?s)<!-- {name} -->.*?<!-- end -->", block, text)
    return text


def draw_runs(axes: Axes, runs: list[RunResult], quantity: str, color: str, label: str) -> None:
    curves = [run.curves[quantity] for run in runs]
    draw_band(axes, curves, runs[0].end_step, color=color, label=label)
    format_step_axis(axes, runs[0].end_step, 5)


def _draw_random_score(axes: Axes, env: str) -> None:
    if reference := paper.load_reference_scores().get(env):
        axes.axhline(reference[0], color="0.35", linestyle=":", label="random play")


def format_number(value: float, format_spec: str) -> str:
    return format(value, format_spec).replace("-", "−")


def format_estimate(estimate: Estimate, format_spec: str) -> str:
    return "{} ({} to {})".format(*(format_number(part, format_spec) for part in estimate))


def _format_steps(steps: int) -> str:
    return EngFormatter(sep="")(steps).upper()


def format_two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.12g}"


def _format_markdown(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_env_name(env: str) -> str:
    return env.rpartition("/")[2].rpartition("-")[0]


def _make_setting_cells(study: Study) -> dict[str, str]:
    settings = _get_settings(study.arms[0])
    return {
        "Env": format_env_name(settings.env),
        "Agent": settings.agent,
        "Buffer": "" if settings.agent == "ppo" else f"{settings.buffer_size:,}",
    }


def compute_welch_interval(scores: ArrayLike, baseline: ArrayLike) -> tuple[float, float]:
    """The difference of the means, and half the width of Welch's 95% interval."""
    low, high = ttest_ind(scores, baseline, equal_var=False).confidence_interval()
    return (low + high) / 2, (high - low) / 2


def format_difference(scores: ArrayLike, baseline: ArrayLike, format_spec: str) -> str:
    center, half_width = compute_welch_interval(scores, baseline)
    return f"{format_number(center, '+' + format_spec)} ± {half_width:{format_spec}}"


def _format_comparison(comparison: Comparison, format_spec: str) -> str:
    (env,) = comparison.envs
    if comparison.count_seeds(env) < 2:
        return "one seed: no interval"
    return format_difference(*comparison.scores[env], format_spec)


def _make_small_row(study: Study) -> dict[str, str]:
    env, baseline = study.envs[0], _get_baseline(study)
    row = _make_setting_cells(study) | {"baseline": format_number(baseline.get_median(env), ".0f")}
    for comparison, verdict in _get_verdicts(study):
        markup = VERDICT_MARKUP.get(verdict, "")
        median = format_number(comparison.candidate.get_median(env), ".0f")
        cell = f"{markup}{median}{markup} ({_format_comparison(comparison, '.0f')})"
        row[comparison.candidate.name.removeprefix("SUFT ")] = cell
    return row


def _make_paper_row(study: Study, arm: Arm) -> dict[str, str]:
    env, settings = study.envs[0], _get_settings(arm)
    full_length = resolve_settings(settings.agent, env, settings.family).steps
    published = paper.get_published_score(replace(settings, steps=full_length))
    assert published is not None
    scores = arm.get_scores(env)
    format_spec = ",.0f" if min(scores) > 1000 else ",.1f"
    return _make_setting_cells(study) | {
        "Arm": arm.name,
        "Steps": _format_steps(settings.steps),
        "Precision": settings.precision,
        "Seeds": str(len(scores)),
        "Median": format_number(arm.get_median(env), format_spec),
        "Range": " to ".join(
            format_number(end(scores), format_spec) for end in (min, max) if scores[1:]
        ),
        "Difference": ""
        if arm.is_baseline
        else _format_comparison(Comparison(arm, _get_baseline(study)), format_spec),
        "The paper's median": f"{format_number(published, ',g')} at {_format_steps(full_length)}",
    }


if __name__ == "__main__":
    Page().write_files()
