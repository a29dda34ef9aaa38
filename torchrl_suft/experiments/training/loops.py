"""When to act and when to update, for off-policy and on-policy agents."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchrl_suft.experiments.agents import DQNAgent
from torchrl_suft.experiments.agents.random_streams import PerSeedRandomStream, StreamSpec
from torchrl_suft.experiments.training.engine import Engine, Program
from torchrl_suft.experiments.training.env_group import EnvGroup
from torchrl_suft.experiments.training.replay import TransitionBuffer

Arrays = dict[str, np.ndarray]


def _repeat_rows(examples: Mapping[str, np.ndarray], batch_size: int) -> Arrays:
    return {name: array[:, None].repeat(batch_size, 1) for name, array in examples.items()}


class Loop(ABC):
    """Collects batches of ``steps_per_batch`` steps from ``envs``, and learns from them."""

    buffer: TransitionBuffer
    steps_per_batch: int

    def __init__(self, engine: Engine, envs: EnvGroup, seeds: Sequence[int]) -> None:
        self.engine, self.envs, self.seeds = engine, envs, seeds
        self.agent, self.settings = engine.agent, engine.agent.settings
        self.policy_streams = self.make_streams(self.agent.policy_streams)
        examples = {name: stream[0] for name, stream in self.policy_streams.items()}
        examples |= {"observation": envs.observation, "step": np.zeros(len(seeds), np.float32)}
        self._act = Program(engine, self.agent.act, _repeat_rows(examples, 1))
        self._act_inputs = {name: array[:, 0] for name, array in self._act.inputs.items()}
        self.build({"observation": envs.observation, **self.run_policy(envs.observation)})

    @abstractmethod
    def build(self, examples: Arrays) -> None:
        """Sets ``buffer`` and ``steps_per_batch``, given one step's observations and outputs."""

    @abstractmethod
    def run_batch(self) -> np.ndarray:
        """Collects a batch and learns. Returns its values, shaped ``[time, seeds, critics]``."""

    def get_state(self, index: int) -> dict[str, Any]:
        """Returns what one seed's next batch depends on, besides its agent and its env."""
        return {}

    def load_state(self, index: int, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restores the result of :meth:`get_state`."""

    def make_streams(self, specs: Mapping[str, StreamSpec]) -> dict[str, PerSeedRandomStream]:
        return {name: PerSeedRandomStream(spec, self.seeds) for name, spec in specs.items()}

    def run_policy(self, observation: np.ndarray) -> Arrays:
        step, inputs = self.envs.step_count, self._act_inputs
        inputs["observation"][...] = observation
        inputs["step"].fill(step)
        for name, stream in self.policy_streams.items():
            inputs[name][...] = stream[step]
        return self._act()

    def collect_step(self) -> None:
        """Steps the envs, and stores the observations and the policy's outputs."""
        envs = self.envs
        row = self.run_policy(envs.observation)
        row["observation"] = envs.observation
        self.buffer.write(envs.step_count, row)
        envs.step(row["action"].tolist())


class OffPolicyLoop(Loop):
    def build(self, examples: Arrays) -> None:
        settings, agent = self.settings, self.agent
        self.steps_per_batch = settings.train_every
        self._results = self.get_result_columns()
        examples |= self._results
        stack_names = ("observation", "next.observation") if settings.family == "atari" else ()
        self.buffer = TransitionBuffer(examples, settings.capacity, stack_names)

        sampling_spec = StreamSpec("replay", "random", (settings.batch_size,))
        self.sampling_stream = PerSeedRandomStream(sampling_spec, self.seeds)
        self.update_streams = self.make_streams(agent.update_streams)
        noises = {name: stream[0].swapaxes(1, 2) for name, stream in self.update_streams.items()}
        rows = _repeat_rows(self.select_update_inputs(examples), settings.batch_size)
        self.update = Program(self.engine, agent.update, rows | noises)

    def get_result_columns(self) -> Arrays:
        """Returns the arrays that are stored after each step, which the envs update in place."""
        return {f"next.{k}": self.envs.result[k] for k in ("observation", "reward", "terminated")}

    def select_update_inputs(self, columns: Arrays) -> Arrays:
        return columns

    def collect_batch(self) -> None:
        for step in range(self.envs.step_count, self.envs.step_count + self.steps_per_batch):
            self.collect_step()
            self.buffer.write(step, self._results)

    def gather_batch(self, indices: np.ndarray) -> None:
        self.buffer.gather(indices, self.update.inputs)

    def run_batch(self) -> np.ndarray:
        buffer, first_step = self.buffer, self.envs.step_count
        self.collect_batch()
        if (step_count := self.envs.step_count) > self.settings.learning_starts:
            batch_index = step_count // self.steps_per_batch
            row_count = np.float64(min(step_count, buffer.capacity))
            self.gather_batch((self.sampling_stream[batch_index] * row_count).astype(int))
            for name, stream in self.update_streams.items():
                self.update.inputs[name][:] = stream[batch_index].swapaxes(1, 2)
            self.update()
        return buffer.columns["behavior_value"].take(
            np.arange(first_step, step_count), 0, mode="wrap"
        )

    def get_state(self, index: int) -> dict[str, Any]:
        return self.buffer.get_state(index, self.envs.step_count)

    def load_state(self, index: int, state: Mapping[str, Any]) -> None:
        self.buffer.load_state(index, state)


class TargetNetworkLoop(OffPolicyLoop):
    """Also copies a DQN's weights to its target network every ``target_every`` steps."""

    agent: DQNAgent

    def build(self, examples: Arrays) -> None:
        self._copy_weights = Program(self.engine, self.agent.update_target, {}, compile=False)
        super().build(examples)

    def update_target(self) -> None:
        self._copy_weights()

    def collect_batch(self) -> None:
        super().collect_batch()
        if self.envs.step_count % self.settings.target_every < self.steps_per_batch:
            self.update_target()


class CachedTargetLoop(TargetNetworkLoop):
    """Stores each transition's target value, which is NaN until the current target computes it."""

    def build(self, examples: Arrays) -> None:
        rows = _repeat_rows({"next.observation": self.envs.observation}, 4)
        self._evaluate_target = Program(self.engine, self.agent.evaluate_target, rows)
        super().build(examples)

    def get_result_columns(self) -> Arrays:
        missing_value = np.full_like(self.envs.result["reward"], np.nan)
        return super().get_result_columns() | {"next.state_value": missing_value}

    def select_update_inputs(self, columns: Arrays) -> Arrays:
        return {name: array for name, array in columns.items() if name != "next.observation"}

    def update_target(self) -> None:
        super().update_target()
        self.buffer.columns["next.state_value"][:] = np.nan

    def gather_batch(self, indices: np.ndarray) -> None:
        cache, evaluate = self.buffer.columns["next.state_value"][..., 0].T, self._evaluate_target
        is_missing = np.isnan(np.take_along_axis(cache, indices, 1))
        missing_first = np.take_along_axis(indices, np.argsort(~is_missing, stable=True), 1)
        chunk_size = evaluate.inputs["next.observation"].shape[1]
        for start in range(0, is_missing.sum(1).max(), chunk_size):
            chunk = missing_first.take(range(start, start + chunk_size), 1, mode="clip")
            self.buffer.gather(chunk, evaluate.inputs)
            np.put_along_axis(cache, chunk, evaluate()["state_value"][..., 0], 1)
        super().gather_batch(indices)


class OnPolicyLoop(Loop):
    def build(self, examples: Arrays) -> None:
        settings, value = self.settings, examples["behavior_value"]
        self.steps_per_batch = step_count = settings.rollout_steps
        examples |= {"advantage": value, "value_target": value}
        self.buffer = TransitionBuffer(examples, step_count)
        shuffle_spec = StreamSpec("shuffle", "random", (settings.epochs, step_count))
        self.shuffle_stream = PerSeedRandomStream(shuffle_spec, self.seeds)
        self._updates = {
            size: Program(self.engine, self.agent.update, _repeat_rows(examples, size))
            for size in {min(settings.batch_size, step_count), step_count % settings.batch_size}
            if size
        }

    def run_batch(self) -> np.ndarray:
        self._collect_rollout()
        batch_size = self.settings.batch_size
        noise = self.shuffle_stream[self.envs.step_count // self.steps_per_batch]
        for order in noise.argsort(stable=True).swapaxes(0, 1):
            for indices in np.split(order, range(batch_size, self.steps_per_batch, batch_size), 1):
                update = self._updates[indices.shape[1]]
                self.buffer.gather(indices, update.inputs)
                update()
        return self.buffer.columns["behavior_value"]

    def _collect_rollout(self) -> None:
        """Fills the buffer. GAE takes V(s) from the behavior values."""
        values, advantages = self.buffer.columns["behavior_value"], self.buffer.columns["advantage"]
        gamma, result = self.settings.gamma, self.envs.result
        rewards, discounts = np.zeros_like(values), np.full_like(values, gamma)
        for index in range(self.steps_per_batch):
            self.collect_step()
            rewards[index] = result["reward"]
            if self.envs.reset_observations:
                discounts[index] *= ~result["done"]
                if (is_truncated := result["done"] & ~result["terminated"]).any():
                    final_value = self.run_policy(result["observation"])["behavior_value"]
                    rewards[index] += np.where(is_truncated, gamma * final_value, 0)

        last_value = self.run_policy(self.envs.observation)["behavior_value"]
        next_values = np.concatenate([values[1:], last_value[None]])
        advantages[:] = rewards + discounts * next_values - values
        decays = discounts * self.settings.gae_lambda
        for index in reversed(range(self.steps_per_batch - 1)):
            advantages[index] += decays[index] * advantages[index + 1]
        self.buffer.columns["value_target"][:] = advantages + values


def make_loop(engine: Engine, envs: EnvGroup, seeds: Sequence[int]) -> Loop:
    agent = engine.agent
    loop_class: type[Loop] = OnPolicyLoop if agent.settings.agent == "ppo" else OffPolicyLoop
    if isinstance(agent, DQNAgent) and agent.loss.delay_value:
        loop_class = CachedTargetLoop if agent.caches_next_values else TargetNetworkLoop
    return loop_class(engine, envs, seeds)
