"""Trains runs that share their settings side by side, in this process."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from torchrl_suft.experiments.agents import make_agent
from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.envs import make_env
from torchrl_suft.experiments.envs.resumable import ResumableEnv
from torchrl_suft.experiments.errors import format_error
from torchrl_suft.experiments.storage import checkpoints
from torchrl_suft.experiments.storage.migration import migrate_checkpoint
from torchrl_suft.experiments.storage.run import Run
from torchrl_suft.experiments.training.engine import Engine
from torchrl_suft.experiments.training.env_group import EnvGroup
from torchrl_suft.experiments.training.logs import RunLogger
from torchrl_suft.experiments.training.loops import make_loop
from torchrl_suft.objectives.functional import VALUE_LIMIT

MIN_STEPS_TO_COMPILE = 10_000  # a shorter run would not recover the time


class RestoredRun(NamedTuple):
    """A run with its env at the last checkpoint, whose ``state`` is ``None`` if there is none."""

    run: Run
    env: ResumableEnv
    state: dict[str, Any] | None


def restore_run(run: Run) -> RestoredRun:
    state, env = checkpoints.load_checkpoint(run), make_env(run.settings, run.seed)
    if state:
        env.load_state_dict(state["task"])
    run.truncate_logs(state["log_sizes"] if state else None)
    return RestoredRun(run, env, state)


def train_runs(runs: Sequence[Run], options: Options, stop: Callable[[], bool] = bool) -> None:
    """Takes each run from its last checkpoint to its end, or until ``stop()`` is true."""
    torch.set_num_threads(options.threads)
    with ExitStack() as stack:
        # Rounding can depend on a group's size, so a run resumes at its index in its first group.
        groups: dict[tuple[int, tuple[int, ...]], list[RestoredRun]] = {}
        for run in runs:
            stack.enter_context(run.lock())
            if run.is_done:
                continue
            try:
                restored = restore_run(run)
            except Exception as error:
                run.fail(format_error(error))
                continue
            stack.callback(restored.env.close)
            groups.setdefault((run.get_checkpoint_step(), run.read_group()), []).append(restored)
        while groups and not stop():
            (step_count, seeds), group = groups.popitem()
            seeds = seeds or tuple(member.run.seed for member in group)
            Trainer(group, seeds, step_count, options).train(stop)


class Trainer:
    """Trains a ``group`` of runs from ``step_count`` on. Any other of the ``seeds`` is idle."""

    def __init__(
        self, group: list[RestoredRun], seeds: tuple[int, ...], step_count: int, options: Options
    ) -> None:
        members = {seeds.index(member.run.seed): member for member in group}
        self.runs = {index: member.run for index, member in members.items()}
        self.settings = settings = group[0].run.settings
        self.options = options
        self.engine = engine = Engine(
            [make_agent(settings, seed) for seed in seeds],
            options.device,
            options.compile or (not options.no_compile and settings.steps >= MIN_STEPS_TO_COMPILE),
        )
        envs = {index: member.env for index, member in members.items()}
        self.envs = EnvGroup(envs, len(seeds), engine.agent.spec, step_count)
        self.loop = make_loop(engine, self.envs, seeds)
        for index, (_, _, state) in members.items():
            if state:
                migrated = migrate_checkpoint(state, engine.agent.state, engine.agent.loss)
                engine.load_state(index, migrated["tensors"])
                self.loop.load_state(index, migrated)
                state.clear()  # releases the checkpoint's memory
        self.loggers = {index: RunLogger(run, options.logger) for index, run in self.runs.items()}

    @property
    def step(self) -> int:
        return min(self.envs.step_count, self.settings.steps)

    def train(self, stop: Callable[[], bool]) -> None:
        log_interval = min(1000, math.ceil(self.settings.steps / 200))
        checkpoint_time = time.monotonic() + self.options.checkpoint_seconds
        try:
            while True:
                self._end_invalid_runs(self.loop.run_batch())
                is_last_batch = self.step == self.settings.steps or not self.envs.running
                if is_last_batch or self.step % log_interval < self.loop.steps_per_batch:
                    self._log_metrics()
                if is_last_batch:
                    break
                if (is_stopping := stop()) or time.monotonic() >= checkpoint_time:
                    self._save_checkpoints()
                    if is_stopping:
                        return
                    checkpoint_time = time.monotonic() + self.options.checkpoint_seconds
            for index in sorted(self.envs.running):
                tensors = self.engine.get_state(index).values()
                self._finish_run(index, diverged=not all(t.isfinite().all() for t in tensors))
        finally:
            for logger in self.loggers.values():
                logger.close()

    def _end_invalid_runs(self, behavior_values: np.ndarray) -> None:
        while self.envs.errors:
            index, error = self.envs.errors.popitem()
            self.runs[index].fail(format_error(error))
        if not np.abs(behavior_values).max() < VALUE_LIMIT:
            is_valid = (np.abs(behavior_values) < VALUE_LIMIT).all((0, 2))
            for index in sorted(self.envs.running):
                if not is_valid[index]:
                    self._finish_run(index, diverged=True)

    def _log_episodes(self, index: int) -> None:
        episodes = self.envs.episodes[index]
        self.loggers[index].append("episodes.csv", [row for row in episodes if row[0] <= self.step])
        episodes.clear()

    def _log_metrics(self) -> None:
        sums = self.engine.state["metric_sums"]
        means = (sums[:, :-1] / sums[:, -1:]).tolist()  # NaN before the first update
        sums.zero_()
        for index in self.envs.running:
            value_loss, term, coeff, coverage = means[index]
            if coverage < 0.99:
                raise RuntimeError(f"suft_coverage is {coverage}, not 1. Try --no-compile.")
            row = (self.step, value_loss, term, *([coeff] if self.settings.auto else []))
            self._log_episodes(index)
            self.loggers[index].append("losses.csv", [row])

    def _save_outputs(self, index: int) -> dict[str, torch.Tensor]:
        """Writes a run's episodes and policy, and returns its agent's state."""
        self._log_episodes(index)
        state = self.engine.get_state(index)
        weights = {k.removeprefix("actor."): t for k, t in state.items() if k.startswith("actor.")}
        checkpoints.save_policy(self.runs[index], weights)
        self.envs.running[index].save_normalization(self.runs[index].directory)
        return state

    def _save_checkpoints(self) -> None:
        for index in sorted(self.envs.running):
            state = {
                "step": self.step,
                "tensors": self._save_outputs(index),
                "task": self.envs.running[index].state_dict(),
                "log_sizes": self.runs[index].get_log_sizes(),
                **self.loop.get_state(index),
            }
            checkpoints.save_checkpoint(self.runs[index], state)
            self.runs[index].write_group(self.loop.seeds)

    def _finish_run(self, index: int, diverged: bool) -> None:
        self._save_outputs(index)
        del self.envs.running[index]
        self.runs[index].finish(self.step, diverged)
        checkpoints.delete_checkpoints(self.runs[index])
