"""The Atari buffer's memory and checkpoints, and the time that start-up and a large report take."""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

from torchrl_suft.experiments import paper
from torchrl_suft.experiments.config.settings import resolve_settings
from torchrl_suft.experiments.storage import checkpoints
from torchrl_suft.experiments.storage.run import Run
from torchrl_suft.experiments.training.replay import TransitionBuffer

EPISODE_LENGTH = 50  # steps; every frame is different, which is the worst case
STACK_NAMES = ("observation", "next.observation")


def time_call(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def fill_buffer(buffer: TransitionBuffer) -> None:
    generator = np.random.default_rng(0)
    for step in range(buffer.capacity):
        if step % EPISODE_LENGTH == 0:
            frames = generator.integers(256, size=(1, EPISODE_LENGTH + 4, 84, 84), dtype=np.uint8)
            frames[:, :3] = 0
        for offset, name in enumerate(STACK_NAMES, step % EPISODE_LENGTH):
            buffer.write(step, {name: frames[:, offset : offset + 4]})


def measure_buffer(size: int, directory: Path) -> None:
    run = Run.from_root(directory, resolve_settings("dqn", "ALE/Pong-v5", "atari"), 0)
    stack = np.zeros((1, 4, 84, 84), np.uint8)
    examples = dict.fromkeys(STACK_NAMES, stack) | {"action": np.zeros(1, int)}
    initial_bytes = psutil.Process().memory_info().rss
    fill_buffer(buffer := TransitionBuffer(examples, size, STACK_NAMES))
    memory = psutil.Process().memory_info().rss - initial_bytes
    sample = {name: stack[:, None].repeat(32, 1) for name in STACK_NAMES}
    batches = np.random.default_rng(0).integers(size, size=(200, 1, 32))
    sample_seconds = median(time_call(buffer.gather, indices, sample) for indices in batches)
    save_seconds = time_call(
        lambda: checkpoints.save_checkpoint(run, {"step": size, **buffer.get_state(0, size)})
    )
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_bytes
    disk = sum(path.stat().st_size for path in run.directory.rglob("*.*"))
    print(
        f"{size} transitions: {memory / size:.0f} bytes each in memory, {peak / size:.0f} while "
        f"saving and {disk / size:.0f} on disk; a sample takes {1000 * sample_seconds:.2f} ms and "
        f"a checkpoint {save_seconds:.2f} s"
    )


def time_command(*arguments: str) -> None:
    run_command = partial(subprocess.run, check=True, capture_output=True)
    print(f"{' '.join(arguments)}: {time_call(run_command, [sys.executable, *arguments]):.2f} s")


def write_synthetic_runs(directory: Path, game_count: int) -> None:
    """Writes ten seeds of both arms on each game, with 1,000 episodes of noise each."""
    generator = np.random.default_rng(0)
    for env in paper.envs_of("atari")[:game_count]:
        for seed, coeff in np.ndindex(10, 2):
            run = Run.from_root(
                directory, resolve_settings("dqn", env, "atari", suft_coeff=float(coeff)), seed
            )
            run.create("cpu")
            run.truncate_logs(None)
            returns = generator.normal(1000, 100, 1000).tolist()
            run.append("episodes.csv", zip(range(400, 400_001, 400), returns, strict=True))
            run.append("losses.csv", [(step, 1.0, 1.0) for step in range(1000, 400_001, 1000)])
            run.finish(400_000, diverged=False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        measure_buffer(100_000, Path(root))
        time_command("-c", "import torchrl_suft")
        time_command("-c", "from torchrl.objectives import DQNLoss")
        time_command("-c", "from torchrl_suft import BehaviorValueTransform, SUFTDQNLoss")
        time_command("-m", "torchrl_suft.experiments", "--help")
        for game_count in (6, 57):
            write_synthetic_runs(directory := Path(root) / f"{20 * game_count}-runs", game_count)
            time_command("-m", "torchrl_suft.experiments", "report", str(directory))
