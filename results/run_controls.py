"""Trains SUFT beside the cheaper stabilizers, and appends each finished arm to ``controls.csv``.

``python results/run_controls.py minatar`` trains the arms of that grid that the file lacks. An
interrupted arm resumes from its checkpoints.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.config.settings import AgentName
from torchrl_suft.experiments.envs import make_env
from torchrl_suft.experiments.envs.spec import get_env_spec, make_settings
from torchrl_suft.experiments.execution.runs import execute_runs
from torchrl_suft.experiments.storage.files import make_slug
from torchrl_suft.experiments.storage.run import Run

RECORDS_PATH = Path(__file__).with_name("controls.csv")
COLUMNS = [
    "env",
    "arm",
    "seed",
    "status",
    "score",
    "episodes",
    "peak_term",
    "mean_coeff",
    "seconds",
]
RANDOM_ARM = "random"
RANDOM_EPISODES = 500

ARMS: dict[str, tuple[AgentName, dict[str, Any]]] = {
    "plain": ("dqn-no-target", {"suft_coeff": 0.0}),
    "LayerNorm": ("dqn-no-target", {"suft_coeff": 0.0, "layer_norm": True}),
    "λ=1": ("dqn-no-target", {"suft_coeff": 1.0}),
    "auto": ("dqn-no-target", {"suft_coeff": "auto"}),
    "target": ("dqn", {"suft_coeff": 0.0}),
    "target, λ=1": ("dqn", {"suft_coeff": 1.0}),
    "target, auto": ("dqn", {"suft_coeff": "auto"}),
    "half learning rate": ("dqn-no-target", {"suft_coeff": 0.0, "learning_rate": 5e-4}),
}


class Grid(NamedTuple):
    """Settings that are not listed are the command's defaults."""

    envs: list[str]
    arms: list[str]
    seeds: range
    settings: dict[str, Any]


GRIDS = {
    # The network, learning rate and target interval are those of the MinAtar paper's DQN.
    "minatar": Grid(
        [
            f"MinAtar/{game}-v1"
            for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
        ],
        list(ARMS)[:7],
        range(5),
        {"steps": 200_000, "hidden_sizes": (), "learning_rate": 2.5e-4, "target_every": 1000},
    ),
    # These seeds had no part in the design of the automatic coefficient.
    "classic": Grid(
        ["CartPole-v1", "Acrobot-v1"], list(ARMS), range(1000, 1020), {"steps": 40_000}
    ),
}


def summarize_run(run: Run) -> dict[str, Any]:
    losses = pd.read_csv(run.directory / "losses.csv")
    return run.get_status() | {
        "seed": run.seed,
        "peak_term": losses["suft_term"].max(),
        "mean_coeff": losses["suft_coeff"].mean() if run.settings.auto else None,
    }


def train_arm(grid: Grid, env: str, arm: str, output_directory: Path) -> list[dict[str, Any]]:
    """Trains an arm's seeds as one group, on one core."""
    agent, arm_settings = ARMS[arm]
    values = grid.settings | arm_settings
    if agent == "dqn-no-target":
        values.pop("target_every", None)
    directory = output_directory / make_slug(f"{env}-{arm}")
    settings = make_settings(agent, env, **values)
    runs = [Run.from_root(directory, settings, seed) for seed in grid.seeds]
    execute_runs(runs, directory, Options(workers=1))
    if not all(run.is_done for run in runs):
        raise SystemExit(f"{arm} on {env} did not finish; see {directory}.")
    return [summarize_run(run) for run in runs]


def evaluate_random_policy(env_id: str) -> dict[str, Any]:
    settings, generator = make_settings("dqn", env_id), np.random.default_rng(0)
    action_count = get_env_spec(settings).action_size
    with closing(make_env(settings, 0)) as env:
        while len(env.returns) < RANDOM_EPISODES:
            _, _, terminated, truncated = env.step(int(generator.integers(action_count)))
            if terminated or truncated:
                env.reset()
    return {
        "seed": 0,
        "status": "finished",
        "score": np.mean(env.returns),
        "episodes": len(env.returns),
    }


def run_grid(grid: Grid, records_path: Path, output_directory: Path, worker_count: int) -> None:
    if not records_path.exists():
        pd.DataFrame(columns=COLUMNS).to_csv(records_path, index=False)
    recorded = pd.read_csv(records_path).set_index(["env", "arm"]).index
    write_lock = Lock()

    def record_arm(env: str, arm: str) -> None:
        start = time.monotonic()
        if arm == RANDOM_ARM:
            rows = [evaluate_random_policy(env)]
        else:
            rows = train_arm(grid, env, arm, output_directory)
        seconds = round((time.monotonic() - start) / len(rows), 1)
        table = pd.DataFrame(rows, columns=COLUMNS).assign(env=env, arm=arm, seconds=seconds)
        with write_lock:
            table.to_csv(records_path, mode="a", header=False, index=False, float_format="%.6g")

    with ThreadPoolExecutor(worker_count) as pool:
        futures = [
            pool.submit(record_arm, env, arm)
            for env in grid.envs
            for arm in [RANDOM_ARM, *grid.arms]
            if (env, arm) not in recorded
        ]
    for future in futures:
        future.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grid", choices=GRIDS)
    parser.add_argument("--workers", type=int, default=os.process_cpu_count())
    parser.add_argument("--records", type=Path, default=RECORDS_PATH, help="the CSV file")
    parser.add_argument("--out", type=Path, default=Path("runs/controls"))
    arguments = parser.parse_args()
    run_grid(GRIDS[arguments.grid], arguments.records, arguments.out, arguments.workers)
