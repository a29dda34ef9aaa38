"""The report's tables, as text for both the page and the terminal."""

import math
from collections.abc import Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple

from torchrl_suft.experiments import stats
from torchrl_suft.experiments.formatting import format_score, format_text
from torchrl_suft.experiments.report.comparisons import Comparison, ComparisonFamily
from torchrl_suft.experiments.report.model import Arm, Study
from torchrl_suft.experiments.report.sweeps import Sweep
from torchrl_suft.experiments.report.verdicts import format_outcome, format_p_value

EMPTY_CELL = "-"
OUTCOME_MARKS = {"better": " ▲", "worse": " ▼"}
MAX_CELL_LENGTH = 300  # an error message can quote a whole damaged file


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def _make_table(title: str, rows: Sequence[dict[str, str]]) -> Table:
    """Omits the columns in which every cell is empty."""
    header = [
        name
        for name in dict.fromkeys(name for row in rows for name in row)
        if any(row.get(name, EMPTY_CELL) != EMPTY_CELL for row in rows)
    ]
    cells = [
        [format_text(row.get(name, EMPTY_CELL))[:MAX_CELL_LENGTH] for name in header]
        for row in rows
    ]
    return Table(format_text(title), list(map(format_text, header)), cells)


def _format_number(value: float | None, pattern: str | None = None) -> str:
    if value is None or math.isnan(value):
        return EMPTY_CELL
    return format(value, pattern) if pattern else format_score(value)


def _format_estimate(estimate: stats.Estimate, pattern: str | None = None) -> str:
    value, low, high = (_format_number(part, pattern) for part in estimate)
    return value if low == EMPTY_CELL else f"{value} [{low}, {high}]"


def make_score_table(study: Study, family: ComparisonFamily) -> Table:
    rows = []
    for env in study.envs:
        for arm in (arm for arm in study.arms if env in arm.runs):
            scores = arm.get_scores(env)
            row = {
                "Env": env,
                "Arm": arm.name,
                "Seeds": str(len(scores)),
                "Median": format_score(arm.get_median(env)),
                "Range": f"{format_score(min(scores))} to {format_score(max(scores))}",
                "Paper": _format_number(arm.get_paper_score(env)),
                "p": EMPTY_CELL,
            }
            if comparison := family.find_baseline_comparison(study, arm, env):
                if significance := comparison.get_significance(env):
                    row["p"] = format_p_value(significance.p_value)
                outcome = comparison.get_outcome(env, family.threshold)
                row["Against baseline"] = format_outcome(comparison, outcome)
            elif not (study.baseline and env in study.baseline.runs):
                row["Against baseline"] = "no baseline"
            rows.append(row)
    return _make_table("Scores", rows)


def _normalize_by_human(arm: Arm, games: Sequence[str]) -> list[list[float]]:
    return [
        [stats.normalize_by_human(game, score) for score in arm.get_scores(game)] for game in games
    ]


def make_aggregate_table(study: Study, family: ComparisonFamily) -> Table:
    rows = []
    for comparison in family.comparisons[study]:
        candidate, reference = comparison.candidate, comparison.reference
        reference_row = _make_summary_row(study, reference, comparison)
        if not reference.is_control and reference_row not in rows:
            rows.append(reference_row)
        rows.append(_make_summary_row(study, candidate, comparison) | _make_effect_row(comparison))
    return _make_table("Effect sizes, with uncorrected 95% intervals", rows)


def _make_summary_row(study: Study, arm: Arm, comparison: Comparison) -> dict[str, str]:
    envs = comparison.envs
    if len(study.envs) == 1:
        unit, scores = "", [arm.get_scores(envs[0])]
    elif study.is_atari:
        unit, scores = " (% of human)", _normalize_by_human(arm, envs)
    else:
        unit, scores = " (% of reference)", _normalize_by_median(arm, comparison.reference, envs)
    estimate = stats.estimate_interquartile_mean(scores)
    row = {"Arm": arm.name, "Reference": EMPTY_CELL}
    row[f"Interquartile mean{unit}"] = _format_estimate(estimate)
    if study.is_atari:
        mean = stats.human_normalized_mean(arm.get_medians(envs))
        row["Human-normalised mean (%)"] = _format_number(mean)
    return row


def _make_effect_row(comparison: Comparison) -> dict[str, str]:
    row = {
        "Reference": comparison.reference.name,
        "Probability of improvement": _format_estimate(comparison.improvement_probability, ".2f"),
    }
    if ratios := comparison.reward_ratios:
        env_count = len(comparison.envs)
        counted = f" on {len(ratios)} of {env_count} envs" if env_count > 1 else ""
        row["Mean reward ratio (%)"] = format_score(fmean(ratios.values())) + counted
    return row


def _normalize_by_median(arm: Arm, reference: Arm, envs: list[str]) -> list[list[float]]:
    return [
        [100 + 100 * (score - median) / (abs(median) or 1) for score in arm.get_scores(env)]
        for env, median in reference.get_medians(envs).items()
    ]


def make_sweep_table(sweep: Sweep, family: ComparisonFamily) -> Table:
    rows = []
    for env, study in product(sweep.envs, sweep.studies):
        row = {"Env": env, sweep.setting: str(study.settings[sweep.setting])}
        for arm in (arm for arm in study.arms if env in arm.runs):
            comparison = family.find_baseline_comparison(study, arm, env)
            outcome = comparison.get_outcome(env, family.threshold) if comparison else ""
            row[arm.name] = format_score(arm.get_median(env)) + OUTCOME_MARKS.get(outcome, "")
        rows.append(row)
    return _make_table("Median scores; ▲ is better and ▼ is worse than the baseline", rows)


def make_atari_table(studies: Sequence[Study]) -> Table:
    """The paper's Table 1: each Atari arm by itself, on the games that all of them have."""
    atari_studies = [study for study in studies if study.is_atari]
    arms = [(study, arm) for study in atari_studies for arm in study.arms]
    game_sets = [set(arm.runs) for _, arm in arms]
    games = sorted(set.intersection(*game_sets)) if len(atari_studies) > 1 else []
    rows = []
    for study, arm in arms if games else ():
        published = {
            game: score for game in games if (score := arm.get_paper_score(game)) is not None
        }
        estimate = stats.estimate_interquartile_mean(_normalize_by_human(arm, games))
        rows.append(
            {
                "Setting": study.format_title(study.changed_settings),
                "Arm": arm.name,
                "Mean": _format_number(stats.human_normalized_mean(arm.get_medians(games))),
                "Paper's mean": _format_number(stats.human_normalized_mean(published)),
                "Interquartile mean": _format_estimate(estimate),
            }
        )
    title = f"Human-normalised scores (%) on the {len(games)} games that all arms have"
    return _make_table(title, rows)


def make_problem_table(problems: Sequence[tuple[str, str]]) -> Table:
    rows = [{"Run": label, "Problem": message} for label, message in problems]
    return _make_table("Runs with problems", rows)
