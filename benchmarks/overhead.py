"""What the two SUFT lines cost a plain TorchRL pipeline, and what SUFT costs ``suft train``.

Both pipelines alternate in one process. Each figure is the median over rounds of SUFT's time
divided by the baseline's. The learning rate is 0, so both see episodes of the same lengths.
"""

import argparse
import os
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import median, quantiles
from typing import Any

import torch
from plain_loop import Loop
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer

from torchrl_suft.experiments.agents import make_agent
from torchrl_suft.experiments.config.settings import AgentName, Settings
from torchrl_suft.experiments.envs import make_env
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.training.engine import Engine
from torchrl_suft.experiments.training.env_group import EnvGroup
from torchrl_suft.experiments.training.loops import make_loop

# agent, env, steps per collection (short PPO rollouts give more rounds)
LOOPS = [
    ("dqn", "CartPole-v1", None),
    ("ppo", "Hopper-v5", 256),
    ("sac", "Hopper-v5", None),
    ("dqn", "ALE/Boxing-v5", None),
    ("ppo", "ALE/Boxing-v5", 8),
]
# agent, env, seeds, settings
COMMANDS: list[tuple[AgentName, str, int, dict[str, Any]]] = [
    ("dqn", "CartPole-v1", 1, {"learning_starts": 0}),
    ("dqn", "CartPole-v1", 10, {"learning_starts": 0}),
    ("ppo", "Hopper-v4", 1, {"rollout_steps": 256}),
    ("sac", "Hopper-v4", 1, {"learning_starts": 0}),
]
FRAME_COUNT = 200

Step = Callable[[], object]
Rounds = list[list[list[float]]]  # seconds, indexed by round, side and step


def time_call(function: Step) -> float:
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_interleaved(baseline: Sequence[Step], suft: Sequence[Step], seconds: float) -> Rounds:
    """Each side is a list of functions; returns both sides' times for each round."""
    rounds: Rounds = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(rounds) < 8:
        order = -1 if len(rounds) % 2 else 1
        sides = (baseline, suft)[::order]
        rounds.append([[time_call(step) for step in side] for side in sides][::order])
    return rounds[2:]


def format_ratio(rounds: Rounds, part: slice = slice(None)) -> str:
    ratios = [sum(suft[part]) / sum(baseline[part]) for baseline, suft in rounds]
    low, _, high = quantiles(ratios)
    # The notch of a box plot: about a 95% interval for the median.
    return f"{median(ratios):.3f} ± {1.57 * (high - low) / len(ratios) ** 0.5:.3f}"


def time_loops(seconds: float, device: str, coeff: str | None) -> None:
    print("| Agent | Env | Collection | Update | Whole loop |\n|---|---|---|---|---|")
    for agent, env_id, steps in LOOPS:
        loops = [Loop(agent, env_id, suft, 0.0, steps, device, coeff) for suft in (False, True)]
        baseline, suft = ([loop.collect, loop.update] for loop in loops)
        rounds = time_interleaved(baseline, suft, seconds)
        ratios = [format_ratio(rounds, part) for part in (slice(1), slice(1, 2), slice(2))]
        print("|", " | ".join([agent, env_id, *ratios]), "|", flush=True)


def make_agent_without_suft(settings: Settings, seed: int) -> Any:
    """At coefficient 0, tracing drops the term and the recording once nothing reads them."""
    agent: Any = make_agent(replace(settings, suft_coeff=0.0), seed)
    act = agent.act

    def act_without_recording(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = act(inputs)
        del outputs["behavior_value_checksum"]
        if settings.agent != "ppo":  # PPO needs its values either way
            outputs["behavior_value"] = torch.zeros_like(outputs["behavior_value"])
        return outputs

    agent.act = act_without_recording
    agent.finish_update = lambda _: agent.state["update_count"].add_(1)
    return agent


def make_command_loop(
    agent_factory: Callable[[Settings, int], Any], settings: Settings, seed_count: int, device: str
) -> Step:
    seeds = range(seed_count)
    engine = Engine([agent_factory(settings, seed) for seed in seeds], device, compile=True)
    envs = {seed: make_env(settings, seed) for seed in seeds}
    return make_loop(engine, EnvGroup(envs, seed_count, engine.agent.spec, 0), seeds).run_batch


def time_command(seconds: float, device: str, coeff: str | None) -> None:
    print("| Agent | Env | Seeds | Whole loop |\n|---|---|---|---|")
    for agent, env, seed_count, overrides in COMMANDS:
        settings = make_settings(agent, env, suft_coeff=coeff, learning_rate=1e-30, **overrides)
        baseline, suft = (
            [make_command_loop(factory, settings, seed_count, device)]
            for factory in (make_agent_without_suft, make_agent)
        )
        ratio = format_ratio(time_interleaved(baseline, suft, seconds))
        print(f"| {agent} | {env} | {seed_count} | {ratio} |", flush=True)


def make_collection_step(kind: str, loop: Loop, stack: ExitStack) -> Step:
    """Returns a function that collects a fixed number of frames with a collector of ``kind``."""
    options = {"frames_per_batch": FRAME_COUNT}
    if kind == "start()":

        def collect_in_background() -> None:
            buffer = ReplayBuffer(storage=LazyTensorStorage(5 * FRAME_COUNT))
            collector = Collector(
                env, loop.policy, total_frames=5 * FRAME_COUNT, replay_buffer=buffer, **options
            )
            collector.start()
            while collector.is_running():
                time.sleep(0.002)

        env = loop.make_env()
        return collect_in_background
    if kind == "RayCollector":
        from torchrl.collectors.distributed import RayCollector

        remote = {"num_cpus": 0, "num_gpus": 0}
        collector = RayCollector(
            [loop.make_env],
            loop.policy,
            sync=True,
            total_frames=10**9,
            remote_configs=remote,
            ray_init_config={
                "address": "local",
                "include_dashboard": False,
                "log_to_driver": False,
            },
            **options,
        )
    elif kind == "Collector":
        collector = Collector(loop.make_env, loop.policy, **options)
    else:
        cls = MultiSyncCollector if kind == "MultiSyncCollector" else MultiAsyncCollector
        collector = cls([loop.make_env], loop.policy, **options)
    stack.callback(collector.shutdown)
    batches = iter(collector)
    # An async worker runs ahead while the other side is timed, so take several batches.
    return lambda: [next(batches) for _ in range(5 if kind == "MultiAsyncCollector" else 1)]


def time_collectors(seconds: float, device: str, coeff: str | None) -> None:
    if device != "cpu" or coeff:
        raise SystemExit("Collectors are timed on the CPU, with no loss. Drop --device and --auto.")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # keeps Ray on 127.0.0.1
        PYTHONPATH=os.path.dirname(os.path.abspath(__file__)),
    )
    jobs = [("dqn", "CartPole-v1"), ("ppo", "Hopper-v5"), ("sac", "Hopper-v5")]
    print("| Collection only | dqn | ppo | sac |\n|---|---|---|---|")
    for kind in [
        "Collector",
        "start()",
        "MultiSyncCollector",
        "MultiAsyncCollector",
        "RayCollector",
    ]:
        ratios = []
        for job in jobs:
            with ExitStack() as stack:
                loops = [Loop(*job, use_suft) for use_suft in (False, True)]
                baseline, suft = ([make_collection_step(kind, loop, stack)] for loop in loops)
                ratios.append(format_ratio(time_interleaved(baseline, suft, seconds)))
        print("|", " | ".join([kind, *ratios]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {"loops": time_loops, "collectors": time_collectors, "command": time_command}
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--seconds", type=float, default=20, help="for each figure")
    parser.add_argument("--device", default="cpu", help="where the networks run")
    parser.add_argument("--auto", action="store_true", help='use suft_coeff="auto"')
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    benchmarks[args.benchmark](args.seconds, args.device, "auto" if args.auto else None)
