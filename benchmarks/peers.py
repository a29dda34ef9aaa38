"""Times ``suft train`` beside SB3, SBX and a plain TorchRL loop, interleaved on one core.

All get the settings that ``suft`` would use, and so make the same number of updates. The peers
train without SUFT and keep no logs or checkpoints. They train seeds one after another, so their
rate for ten seeds is that for one. Each process runs for half a second while the others are
stopped, so that a change in the machine's speed affects them all. Linux only.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from torchrl_suft.experiments.config.settings import AgentName, Settings, flag
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.storage.run import Run


class Job(NamedTuple):
    agent: AgentName
    env: str
    overrides: dict
    seed_counts: tuple[int, ...] = (1,)


JOBS = {
    "dqn-cartpole": Job("dqn", "CartPole-v1", {}, (1, 10)),
    "ppo-hopper": Job("ppo", "Hopper-v4", {}, (1, 10)),
    "sac-hopper": Job("sac", "Hopper-v4", {}),
    "dqn-boxing": Job("dqn", "ALE/Boxing-v5", {}),
    # A shorter rollout leaves the work per step unchanged.
    "ppo-boxing": Job("ppo", "ALE/Boxing-v5", {"rollout_steps": 256}),
    # The engine was not tuned on these.
    "dqn-acrobot": Job("dqn", "Acrobot-v1", {"buffer_size": 40_000}, (1, 10)),
    "dqn-wide": Job("dqn", "MountainCar-v0", {"hidden_sizes": (256, 256)}, (1, 10)),
    "ppo-walker": Job("ppo", "Walker2d-v4", {}),
    "sac-humanoid": Job("sac", "Humanoid-v4", {}),
    "dqn-seaquest": Job("dqn", "ALE/Seaquest-v5", {"buffer_size": 40_000}),
}
WARM_UP_STEPS = 200  # the first updates come before this
TIME_SLICE = 0.5  # seconds


def get_settings(job: Job) -> Settings:
    return make_settings(job.agent, job.env, **job.overrides)


def run_baselines(library: str, settings: Settings, device: str, report_step: Callable) -> None:
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    module = __import__("sbx" if library == "sbx" else "stable_baselines3")
    env: Any = settings.env
    policy = "MlpPolicy"
    options: dict[str, Any] = {
        "learning_rate": settings.learning_rate,
        "batch_size": settings.batch_size,
    }
    if settings.family == "atari":
        env, policy = VecFrameStack(make_atari_env(env), 4), "CnnPolicy"
    if settings.agent == "ppo":
        options["n_steps"] = settings.rollout_steps
    else:
        options |= {"buffer_size": settings.buffer_size, "train_freq": settings.train_every}
    if settings.agent == "dqn":
        options |= {"target_update_interval": settings.target_every, "exploration_fraction": 0.1}
        options["policy_kwargs"] = {"net_arch": list(settings.hidden_sizes)}
    model = getattr(module, settings.agent.upper())(policy, env, seed=0, device=device, **options)
    # A callback precedes the update that its step triggers, hence the 1.
    model.learn(settings.steps, callback=lambda *_: report_step(model.num_timesteps - 1) or True)


def run_torchrl(settings: Settings, device: str, report_step: Callable) -> None:
    from plain_loop import Loop

    rollout = settings.rollout_steps if settings.agent == "ppo" else None
    loop = Loop(settings.agent, settings.env, False, settings.learning_rate, rollout, device)
    step_count = rollout or settings.train_every
    for step in range(step_count, settings.steps, step_count):
        loop.collect()
        loop.update()
        report_step(step)


def run_peer(library: str, job_name: str, device: str, log_path: str) -> None:
    """Logs its progress as ``suft`` does, so that one clock times all processes."""
    warnings.simplefilter("ignore")
    settings = get_settings(JOBS[job_name])
    interval = settings.rollout_steps if settings.agent == "ppo" else 100

    def report_step(step: int) -> None:
        if step and step % interval == 0:
            with open(log_path, "a") as file:
                file.write(f"{step},0,0\n")

    if library == "torchrl":
        run_torchrl(settings, device, report_step)
    else:
        run_baselines(library, settings, device, report_step)


def make_suft_arguments(
    job: Job, seed_count: int, device: str, flags: str, output_directory: str
) -> list[str]:
    settings = get_settings(job)
    # suft logs 200 times per run, so a shorter run gives more readings.
    is_slow = settings.family == "atari" or settings.agent == "sac"
    values = {**job.overrides, "steps": 20_000 if is_slow else 1_000_000}
    if settings.agent == "dqn":
        values["exploration_steps"] = settings.exploration_steps
    values |= {"agent": job.agent, "env": job.env, "out": output_directory, "device": device}
    values |= {"seeds": tuple(range(seed_count)), "workers": 1}
    arguments = ["-m", "torchrl_suft.experiments", "train", *flags.split()]
    for name, value in values.items():
        arguments += [flag(name), *map(str, value if isinstance(value, tuple) else [value])]
    return arguments


class BenchmarkProcess:
    """A process that runs only during its time slices, with a clock that does the same."""

    def __init__(
        self,
        job_name: str,
        device: str,
        stack: ExitStack,
        peer: str = "",
        seed_count: int = 1,
        flags: str = "",
    ) -> None:
        self.name, self.seed_count = peer or f"suft, {seed_count} seed(s) {flags}", seed_count
        job, directory = JOBS[job_name], stack.enter_context(tempfile.TemporaryDirectory())
        self.log_path = (
            Run.from_root(Path(directory), get_settings(job), 0).directory / "losses.csv"
        )
        arguments = make_suft_arguments(job, seed_count, device, flags, directory)
        if peer:
            self.log_path.parent.mkdir(parents=True)
            arguments = [__file__, "--device", device, "--peer", peer, job_name, str(self.log_path)]
        core = {max(os.sched_getaffinity(0))}
        self.process = subprocess.Popen(
            [sys.executable, *arguments],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            preexec_fn=lambda: os.sched_setaffinity(0, core),
            process_group=0,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        stack.callback(self.process.wait)
        stack.callback(self.send_signal, signal.SIGKILL)
        self.clock = 0.0
        self.step_times: dict[int, float] = {}
        while not self.step_times:
            self.run_time_slice()

    def send_signal(self, number: int) -> None:
        os.killpg(self.process.pid, number)

    def read_step(self) -> int:
        """Reads only the last row, to leave the core's time to the process."""
        with suppress(OSError, ValueError, IndexError):
            return int(self.log_path.read_bytes()[-200:].split(b"\n")[-2].partition(b",")[0])
        return 0

    def run_time_slice(self) -> None:
        self.send_signal(signal.SIGCONT)
        start = time.perf_counter()
        while time.perf_counter() < start + TIME_SLICE:
            time.sleep(0.02)
            if (step := self.read_step()) >= WARM_UP_STEPS:
                self.step_times.setdefault(step, self.clock + time.perf_counter() - start)
        self.send_signal(signal.SIGSTOP)
        self.clock += time.perf_counter() - start
        if os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            raise SystemExit(f"{self.name} ended early: {self.process.args!r}")

    @property
    def measured_seconds(self) -> float:
        return max(self.step_times.values()) - min(self.step_times.values())

    def format_result(self) -> str:
        """Returns steady steps per second over all seeds, and the seconds of start-up."""
        (first_step, start), *_, (last_step, end) = self.step_times.items()
        rate = (last_step - first_step) / (end - start)
        return f"{self.name:32}{rate * self.seed_count:9,.1f} ({start - first_step / rate:.1f})"


def time_job(job_name: str, args: argparse.Namespace) -> None:
    job = JOBS[job_name]
    with ExitStack() as stack:
        processes = [
            BenchmarkProcess(job_name, args.device, stack, seed_count=count, flags=flags)
            for count in job.seed_counts
            for flags in args.suft
        ]
        peers = [peer for peer in args.peers if peer != "sbx" or "ALE/" not in job.env]
        processes += [BenchmarkProcess(job_name, args.device, stack, peer) for peer in peers]
        while active := [each for each in processes if each.measured_seconds < args.seconds]:
            for process in active:
                process.run_time_slice()
    for process in processes:
        print(f"{job_name:14}{process.format_result()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--seconds", type=float, default=8, help="of steady training per figure")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--peers", nargs="*", choices=["sb3", "sbx", "torchrl"], default=["sb3", "sbx"]
    )
    parser.add_argument(
        "--suft", action="append", default=[""], help="also with flags: --suft=--no-compile"
    )
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        library, job_name, log_path = args.peer
        return run_peer(library, job_name, args.device, log_path)
    print("Steps per second (seconds of start-up)")
    for job_name in args.jobs:
        time_job(job_name, args)


if __name__ == "__main__":
    main()
