"""The report's figures, as PNG."""

import io
import math
import textwrap
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from torchrl_suft.experiments.formatting import format_text
from torchrl_suft.experiments.report.comparisons import Comparison
from torchrl_suft.experiments.report.model import BASELINE, Curve, Study
from torchrl_suft.experiments.report.sweeps import Sweep

POINT_COUNT = 200
STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
BASELINE_COLOR = "0.35"
PALETTE = [f"C{index}" for index in (1, 0, 2, 3, 4, 5, 6, 8, 9)]  # C7 is the baseline's grey
MAX_LABEL_LENGTH = 60
MAX_DETAILED_ENVS = 3


def assign_styles(studies: Sequence[Study]) -> dict[str, dict[str, str]]:
    """Gives each arm one line style for the whole report. Controls are dashed."""
    arms = sorted((arm for study in studies for arm in study.arms), key=lambda arm: arm.sort_key)
    styles = {BASELINE: {"color": BASELINE_COLOR, "linestyle": "-"}}
    for arm in arms:
        cycle, index = divmod(len(styles) - 1, len(PALETTE))
        linestyle = "--" if arm.is_control else ("-", ":", "-.")[cycle % 3]
        styles.setdefault(arm.name, {"color": PALETTE[index], "linestyle": linestyle})
    return styles


@matplotlib.rc_context(STYLE)  # type: ignore[arg-type]
def render_study_figures(
    study: Study, comparisons: list[Comparison], styles: dict[str, dict[str, str]]
) -> dict[str, bytes]:
    runs = [run for arm in study.arms for env_runs in arm.runs.values() for run in env_runs]
    quantities = {quantity for run in runs for quantity in run.curves}
    figures = {"learning-curves": _plot_curves(study, "return", styles)}
    if "suft_term" in quantities and len(study.envs) <= MAX_DETAILED_ENVS:
        figures["suft-term"] = _plot_curves(study, "suft_term", styles)
    if "suft_coeff" in quantities:
        figures["suft-coeff"] = _plot_curves(study, "suft_coeff", styles)
    for number, comparison in enumerate(comparisons, 1):
        if len(comparison.envs) > MAX_DETAILED_ENVS and comparison.reward_ratios:
            figures[f"improvement-{number}"] = _plot_improvements(comparison)
    return {name: _encode_png(figure) for name, figure in figures.items()}


@matplotlib.rc_context(STYLE)  # type: ignore[arg-type]
def render_sweep_figure(sweep: Sweep, styles: dict[str, dict[str, str]]) -> bytes:
    arms = [arm for study in sweep.studies for arm in study.arms]
    names = [name for name in styles if any(arm.name == name for arm in arms)]
    figure, panels = _make_panels(sweep.envs, names, styles, sweep.setting, "median score")
    for env, axes in panels.items():
        for arm_index, name in enumerate(names):
            # The offset keeps the arms' error bars apart.
            offset = 0.2 * ((arm_index + 0.5) / len(names) - 0.5)
            points = [
                (index + offset, arm.get_median(env), *np.percentile(arm.get_scores(env), [10, 90]))
                for index, study in enumerate(sweep.studies)
                for arm in study.arms
                if arm.name == name and env in arm.runs
            ]
            x, median, low, high = np.reshape(points, (-1, 4)).T
            axes.vlines(x, low, high, color=styles[name]["color"], alpha=0.35)
            axes.plot(x, median, marker="o", markersize=5, **styles[name])  # type: ignore[arg-type]
        labels = [textwrap.fill(_shorten_label(str(value)), 20) for value in sweep.values]
        axes.set_xticks(range(len(labels)), labels)
    return _encode_png(figure)


def draw_band(axes: Axes, curves: list[Curve], end_step: float, **line_style: str) -> None:
    """Draws the median over seeds, and shades from the 10th to the 90th percentile."""
    if not (curves := [curve for curve in curves if len(curve[0])]):
        return
    start_step = max(steps[0] for steps, _ in curves)
    grid = np.linspace(start_step, end_step, POINT_COUNT)
    values = np.array([np.interp(grid, *curve) for curve in curves])
    low, high = np.percentile(values, [10, 90], axis=0)
    axes.fill_between(grid, low, high, color=line_style["color"], alpha=0.2, linewidth=0)
    (line,) = axes.plot(grid, np.sort(values, 0)[len(values) // 2])
    line.set(**line_style)
    if start_step >= end_step:  # final scores only
        line.set(marker="o", clip_on=False)


def format_step_axis(axes: Axes, end_step: float, tick_count: int) -> None:
    axes.set_xlim(0, end_step or 1)
    axes.xaxis.set(major_locator=MaxNLocator(tick_count), major_formatter=EngFormatter(sep=""))


def set_log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")


def _encode_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()


def _shorten_label(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    label, half = format_text(text), max_length // 2
    return label if len(label) <= max_length else f"{label[:half]}…{label[1 - half :]}"


def _make_panels(
    envs: list[str], names: list[str], styles: dict[str, dict[str, str]], xlabel: str, ylabel: str
) -> tuple[Figure, dict[str, Axes]]:
    """One panel for each env, below a legend of the arms in ``names``."""
    column_count = min(len(envs), 3 if len(envs) < 10 else 5)
    row_count = math.ceil(len(envs) / column_count)
    width, panel_height = max(8.5, 2.8 * column_count), 3.3 if len(envs) < 3 else 2.3
    labels = list(map(_shorten_label, names))
    max_columns = max(1, int(width / (0.7 + 0.075 * max(map(len, labels)))))
    legend_row_count = math.ceil(len(labels) / max_columns)
    top_margin = 0.5 + 0.22 * legend_row_count
    height = panel_height * row_count + 0.15 + top_margin
    figure = Figure((width, height))
    # Margins in inches: an automatic layout would take most of the time of a large report.
    figure.subplots_adjust(
        0.95 / width, 0.6 / height, 1 - 0.3 / width, 1 - top_margin / height, 0.3, 0.45
    )
    handles = [Line2D([], [], **styles[name]) for name in names]  # type: ignore[arg-type]
    legend_column_count = math.ceil(len(labels) / legend_row_count)
    figure.legend(handles, labels, loc="upper center", ncols=legend_column_count, frameon=False)
    panels = {}
    for index, env in enumerate(envs):
        title = _shorten_label(env, max(26, MAX_LABEL_LENGTH // column_count))
        axes = panels[env] = figure.add_subplot(row_count, column_count, index + 1, title=title)
        if index % column_count == 0:
            axes.set_ylabel(ylabel)
        if index >= len(envs) - column_count:
            axes.set_xlabel(xlabel)
    return figure, panels


def _plot_curves(study: Study, quantity: str, styles: dict[str, dict[str, str]]) -> Figure:
    arms = [
        arm
        for arm in study.arms
        if quantity == "return"
        or any(quantity in run.curves for runs in arm.runs.values() for run in runs)
    ]
    figure, panels = _make_panels(study.envs, [arm.name for arm in arms], styles, "step", quantity)
    for env, axes in panels.items():
        for arm in (arm for arm in arms if env in arm.runs):
            curves = [run.curves[quantity] for run in arm.runs[env] if quantity in run.curves]
            draw_band(axes, curves, max(run.end_step for run in arm.runs[env]), **styles[arm.name])
        end_step = max(run.end_step for arm in study.arms for run in arm.runs.get(env, ()))
        format_step_axis(axes, end_step, 4)
        if quantity != "return" and axes.lines:
            set_log_scale(axes)
    return figure


def _plot_improvements(comparison: Comparison) -> Figure:
    arms = comparison.candidate, comparison.reference
    ratios = comparison.reward_ratios
    envs = sorted(ratios, key=ratios.__getitem__)
    gains = [ratios[env] - 100 for env in envs]
    figure = Figure((8, 1.5 + 0.22 * len(envs)), layout="constrained")
    axes = figure.add_subplot(title=" against ".join(_shorten_label(arm.name, 30) for arm in arms))
    colors = ["C1" if gain > 0 else BASELINE_COLOR for gain in gains]
    bars = axes.barh(range(len(envs)), gains, color=colors)
    axes.set_yticks(range(len(envs)), [_shorten_label(env, 30) for env in envs])
    axes.bar_label(bars, fmt="{:+.0f}%", padding=3, fontsize=8)
    axes.set_xscale("symlog", linthresh=100)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(0.12, 0.01)
    counted = f"{len(envs)} of {len(comparison.envs)} envs where both exceed the random score"
    axes.set_xlabel(f"improvement in %, on the {counted}")
    return figure
