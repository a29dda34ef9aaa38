"""Loads a table with one row per episode."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from torchrl_suft.experiments.config.controls import make_controls
from torchrl_suft.experiments.config.settings import resolve_settings
from torchrl_suft.experiments.report.curves import compute_return_curve
from torchrl_suft.experiments.report.model import Arm, Results, RunResult, Study, has_human_score
from torchrl_suft.experiments.storage.run_directory import SCORED_EPISODES

RUN_COLUMNS = ["env", "arm", "seed"]
COLUMNS = [*RUN_COLUMNS, "step", "return"]
# Every control applies to this agent.
CONTROL_NAMES = set(make_controls(resolve_settings("dqn-no-target", "CartPole-v1", "other")))


def load_returns_table(returns: pd.DataFrame, problems: Sequence[tuple[str, str]] = ()) -> Results:
    table = returns.reindex(columns=COLUMNS) if returns.empty else returns[COLUMNS]
    table = table.astype(dict.fromkeys(RUN_COLUMNS, str) | {"step": float, "return": float})
    env_end_steps = table.groupby("env")["step"].max()
    all_problems = list(problems)
    suites: dict[bool, dict[str, Arm]] = {}
    for (env, name, seed), rows in table.sort_values(["step", "return"]).groupby(RUN_COLUMNS):
        label = f"{env}, {name}, seed {seed}"
        if not np.isfinite(rows[["step", "return"]]).all(axis=None):
            all_problems.append((label, "a step or a return is not finite, left out"))
            continue
        run = _score_run(rows)
        if run.end_step < env_end_steps[env] / 2:
            steps = f"{run.end_step:,.0f} of {env_end_steps[env]:,.0f}"
            all_problems.append((label, f"ends at step {steps}, scored there"))
        arms = suites.setdefault(has_human_score(env), {})
        arm = arms.setdefault(name, Arm(name, is_control=name in CONTROL_NAMES))
        arm.runs.setdefault(env, []).append(run)
    return Results([Study(list(arms.values())) for arms in suites.values()], all_problems)


def _score_run(rows: pd.DataFrame) -> RunResult:
    # Episodes that end at the same step have no order, so each counts as their mean.
    returns = rows.groupby("step")["return"].transform("mean").to_numpy()
    steps = rows["step"].to_numpy()
    score = float(returns[-SCORED_EPISODES:].mean())
    return RunResult(score, steps[-1], {"return": compute_return_curve(steps, returns)})
