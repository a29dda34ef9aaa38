"""The subcommands that train and report. Each dataclass's fields are its flags."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Literal

import tyro
from tabulate import tabulate

from torchrl_suft.experiments import paper
from torchrl_suft.experiments.cli.hyperparameters import (
    HyperparameterGrid,
    Hyperparameters,
    expand_grid,
    get_overrides,
)
from torchrl_suft.experiments.config.controls import make_controls
from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.config.settings import ENV_DERIVED_FIELDS, AgentName, resolve_settings
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.errors import UsageError, check_integer, check_unique
from torchrl_suft.experiments.execution.runs import execute_runs
from torchrl_suft.experiments.execution.validation import validate_options
from torchrl_suft.experiments.formatting import format_score, format_text
from torchrl_suft.experiments.storage.layout import ArmLayout
from torchrl_suft.experiments.storage.run import Run

Coefficient = float | Literal["auto"]
Statuses = Mapping[Run, dict[str, Any]]
TEN_SEEDS = tuple(range(10))


@dataclass(kw_only=True)
class _TrainingCommand:
    seeds: tuple[int, ...] = TEN_SEEDS
    """Each arm runs once with each seed."""
    out: Path = Path("runs")
    """The output directory. The same command resumes unfinished runs and skips finished ones."""
    dry_run: bool = False
    """Print the runs and their settings, and train nothing."""
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    execution: Options = field(default_factory=Options)

    def list_runs(self) -> list[Run]:
        raise NotImplementedError

    def print_results(self, statuses: Statuses) -> None:
        Report(self.out).execute()

    def execute(self) -> None:
        check_unique("--seeds", self.seeds)
        check_integer("--seeds", min(self.seeds), 0)
        if not self.dry_run:
            validate_options(self.execution)
        runs = self.list_runs()
        check_unique("The list of run directories", [str(run.directory) for run in runs])
        if all(getattr(self.hyperparameters, name, None) is None for name in ENV_DERIVED_FIELDS):
            runs = [run.inherit_stored_settings() for run in runs]
        if self.dry_run:
            _print_plan(runs)
            return
        errors = execute_runs(runs, self.out, self.execution)
        statuses = {run: run.get_status() for run in runs} | {
            run: {"status": "damaged", "score": None, "error": error}
            for run, error in errors.items()
        }
        try:
            self.print_results(statuses)
        finally:  # the failure of all runs explains an error of the report
            _check_statuses(statuses)

    def _make_arm(self, agent: AgentName, env: str, coeff: Coefficient | None) -> list[Run]:
        overrides = get_overrides(self.hyperparameters)
        settings = make_settings(agent, env, suft_coeff=coeff, **overrides)
        return [Run.from_root(self.out, settings, seed) for seed in self.seeds]


@dataclass(kw_only=True)
class _AgentCommand(_TrainingCommand):
    agent: AgentName
    """The DQN agents need discrete actions and sac bounded continuous ones; ppo takes either."""


@dataclass(kw_only=True)
class Train(_AgentCommand):
    """Train an agent on one or more seeds."""

    env: str
    """A Gymnasium id: CartPole-v1, ALE/Boxing-v5, Hopper-v4, your_module:YourEnv-v0."""
    seeds: tuple[int, ...] = (0,)
    """One run for each."""
    suft_coeff: Coefficient | None = None
    """The term's weight: 0 is the baseline, and auto adapts it. By default, the paper's."""

    def list_runs(self) -> list[Run]:
        return self._make_arm(self.agent, self.env, self.suft_coeff)

    def print_results(self, statuses: Statuses) -> None:
        rows = [
            {"seed": run.seed, **one, "directory": run.directory} for run, one in statuses.items()
        ]
        for row in rows:
            if row["score"] is not None:
                row["score"] = format_score(row["score"])
            if "error" in row:
                row["error"] = format_text(row["error"])
        print(tabulate(rows, "keys", disable_numparse=True))


@dataclass(kw_only=True)
class Compare(_AgentCommand):
    """Train the baseline and SUFT on the same seeds, and report whether SUFT helps."""

    env: tuple[str, ...]
    """Gymnasium ids: CartPole-v1, ALE/Boxing-v5, Hopper-v4, your_module:YourEnv-v0."""
    suft_coeff: tuple[Coefficient, ...] = ()
    """The coefficients to try against the baseline; auto adapts. By default, the paper's."""
    controls: bool = False
    """Add arms without SUFT: a target network, LayerNorm, and half the learning rate."""
    hyperparameters: HyperparameterGrid = field(default_factory=HyperparameterGrid)

    def list_runs(self) -> list[Run]:
        if self.suft_coeff and not any(self.suft_coeff):
            raise UsageError("The baseline always runs. Give --suft-coeff a value above 0.")
        coeffs: list[Coefficient | None] = [coeff for coeff in self.suft_coeff if coeff] or [None]
        check_unique("--suft-coeff", coeffs)
        check_unique("--env", self.env)
        fixed_values, variants = expand_grid(self.hyperparameters)
        arms = [
            (make_settings(self.agent, env, suft_coeff=coeff, **fixed_values, **variant), variant)
            for variant, env, coeff in product(variants, self.env, [0.0, *coeffs])
        ]
        if self.controls:
            arms += [
                (control, variant | {"control": name.lower().replace(" ", "-")})
                for settings, variant in arms
                if not settings.suft_coeff
                for name, control in make_controls(settings).items()
            ]
        layout = ArmLayout(self.out)
        runs = (run for arm in arms for run in layout.make_runs(*arm, self.seeds))
        return list(dict.fromkeys(runs))


@dataclass(kw_only=True)
class Demo(_TrainingCommand):
    """Compare on CartPole with no target network, a setting where SUFT helps."""

    seeds: tuple[int, ...] = tuple(range(30))
    """Each arm runs once with each seed. 30 give the test a power above 95%."""
    out: Path = Path("runs/demo")
    """The output directory of the runs and the report."""

    def list_runs(self) -> list[Run]:
        arms = (self._make_arm("dqn-no-target", "CartPole-v1", coeff) for coeff in (0.0, None))
        return [run for arm in arms for run in arm]


@dataclass
class Reproduce(_TrainingCommand):
    """Run one of the paper's comparisons, or a subset of it, and report on it."""

    name: tyro.conf.Positional[paper.Name]
    """An agent against its baseline; buffer (SUFT at 4K against the baseline at 100K); table-1."""
    games: tuple[str, ...] = ()
    """Only these games or tasks, such as Boxing Enduro, or Hopper."""

    def list_runs(self) -> list[Run]:
        family, arms = paper.EXPERIMENTS[self.name]
        overrides = get_overrides(self.hyperparameters)
        # Building 57 games is slow, and only these two flags change what the settings derive.
        builds_envs = not self.dry_run or overrides.keys() & {"env_kwargs", "wrappers"}
        runs = []
        for env, arm in product(self._select_envs(paper.envs_of(family)), arms):
            values, root = overrides | {"suft_coeff": None if arm.suft else 0.0}, self.out
            if arm.large_buffer:
                values["buffer_size"], root = paper.LARGE_BUFFER, self.out / "buffer-100k"
            if builds_envs:
                settings = make_settings(arm.agent, env, **values)
            else:
                settings = resolve_settings(arm.agent, env, family, **values)
            runs += [Run.from_root(root, settings, seed) for seed in self.seeds]
        return runs

    def _select_envs(self, envs: Sequence[str]) -> Sequence[str]:
        by_name = {name.lower(): env for env in envs for name in (env, env.split("/")[-1][:-3])}
        if unknown := [game for game in self.games if game.lower() not in by_name]:
            raise UsageError(f"{self.name} has no game {unknown[0]!r}. --dry-run lists its games.")
        selected_envs = [by_name[game.lower()] for game in self.games] or envs
        check_unique("--games", selected_envs)
        return selected_envs


@dataclass
class Report:
    """Write an HTML report and its figures, and print the tables and verdicts."""

    path: tyro.conf.Positional[Path]
    """An output directory, or a CSV file with the columns env,arm,seed,step,return."""

    def execute(self) -> None:
        from torchrl_suft.experiments.report import write_report  # imports SciPy, Matplotlib

        print(write_report(self.path))


def _check_statuses(statuses: Statuses) -> None:
    failures = [one for one in statuses.values() if one["status"] not in ("finished", "diverged")]
    if failures:
        cause = next((one["error"] for one in failures if "error" in one), "the disk may be full")
        raise UsageError(
            f"{len(failures)} of {len(statuses)} runs did not finish. Repeat the command to "
            f"continue them. The first error: {format_text(cause)}"
        )


def _print_plan(runs: Sequence[Run]) -> None:
    run_counts = Counter(
        ", ".join(f"{key} {value}" for key, value in run.settings.as_dict().items() if key != "env")
        for run in runs
    )
    for text, run_count in run_counts.items():
        print(f"{run_count} runs with {text}\n")
    print("Envs:", *dict.fromkeys(run.settings.env for run in runs))
    print("Seeds:", *dict.fromkeys(run.seed for run in runs))
    step_count, done_count = sum(run.settings.steps for run in runs), sum(r.is_done for r in runs)
    print(f"In all: {len(runs):,} runs, {step_count:,} steps; {done_count} runs are already done.")
