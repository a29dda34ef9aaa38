"""Estimates the memory of runs, and partitions them into groups that share a worker."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.config.settings import Settings
from torchrl_suft.experiments.envs.spec import get_env_spec, uses_global_generator
from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.storage.run import Run

MAX_GROUP_SIZE = 32  # beyond this, env steps dominate and a larger group only delays results
WORKER_BYTES = 1_000_000_000  # a process that has imported torch and its compiler
ATARI_TRANSITION_BYTES = 7500  # one 84×84 frame, and its indices


def get_max_group_size(settings: Settings, options: Options) -> int:
    """Returns how many seeds one worker may train together, if memory allows."""
    # On a CPU, batching the Nature CNN over seeds saves no time.
    is_atari_on_cpu = settings.family == "atari" and options.device == "cpu"
    return 1 if is_atari_on_cpu or uses_global_generator(settings) else MAX_GROUP_SIZE


def _estimate_data_bytes(settings: Settings) -> int:
    spec = get_env_spec(settings)
    observation_bytes = math.prod(spec.observation_shape) * spec.observation_dtype.itemsize
    if settings.agent == "ppo":
        return settings.rollout_steps * (observation_bytes + 100)
    if spec.is_atari:
        return settings.capacity * ATARI_TRANSITION_BYTES
    transition_bytes = 2 * observation_bytes + 4 * spec.action_size + 20
    return 2 * settings.capacity * transition_bytes  # a checkpoint makes a copy


def _estimate_network_bytes(settings: Settings) -> int:
    """The factors cover targets, moments, gradients and copies, and were fitted to peak memory."""
    spec = get_env_spec(settings)
    input_size = math.prod(spec.observation_shape)
    sizes = [512 * len(spec.images) or input_size, *settings.hidden_sizes, spec.action_size]
    weight_count = sum(map(math.prod, pairwise(sizes)))
    weight_count += sum(512 * min(math.prod(image.shape[1:]), 168**2) for image in spec.images)
    activation_count = settings.batch_size * (input_size + sum(sizes))
    network_count = {"sac": 3, "ppo": 2}.get(settings.agent, 1)
    return network_count * (48 * weight_count + 20 * activation_count)


def estimate_run_bytes(settings: Settings) -> int:
    """Returns the approximate peak memory that one seed adds to a worker."""
    return _estimate_data_bytes(settings) + _estimate_network_bytes(settings)


def estimate_worker_bytes(group: Sequence[Run]) -> int:
    seed_count = len(group[0].read_group() or group)
    return WORKER_BYTES + seed_count * estimate_run_bytes(group[0].settings)


def check_memory(runs: Sequence[Run], memory_bytes: int) -> None:
    """Raises unless each run, alone, fits in one machine's ``memory_bytes``."""
    largest = max((run.settings for run in runs), key=estimate_run_bytes)
    if (required_bytes := WORKER_BYTES + estimate_run_bytes(largest)) > memory_bytes:
        flag = "--rollout-steps" if largest.agent == "ppo" else "--buffer-size"
        if _estimate_network_bytes(largest) > _estimate_data_bytes(largest):
            flag = "--hidden-sizes or --batch-size"
        remedy = f"Lower {flag}" if memory_bytes > WORKER_BYTES else "Free some memory"
        raise UsageError(
            f"One run on {largest.env} needs about {required_bytes / 1e9:.1f} GB, and "
            f"{memory_bytes / 1e9:.1f} GB of memory is available. {remedy}."
        )


def partition_runs(
    runs: Sequence[Run], options: Options, cpu_count: int, memory_bytes: int
) -> tuple[list[list[Run]], int]:
    """Returns groups of runs with equal settings, and the number of concurrent workers.

    Runs with a checkpoint stay in their earlier groups.
    """
    matches: dict[tuple[Settings, tuple[int, ...]], list[Run]] = {}
    for run in runs:
        matches.setdefault((run.settings, run.read_group()), []).append(run)
    largest_bytes = max(estimate_worker_bytes(matching[:1]) for matching in matches.values())
    worker_count = min(
        options.workers or max(1, cpu_count // options.threads),
        max(1, memory_bytes // largest_bytes),
    )
    groups = []
    for (settings, earlier_group), matching_runs in matches.items():
        group_size = len(earlier_group) or min(
            get_max_group_size(settings, options),
            (memory_bytes // worker_count - WORKER_BYTES) // estimate_run_bytes(settings),
            math.ceil(len(runs) / worker_count),
        )
        group_count = math.ceil(len(matching_runs) / group_size)
        groups += [matching_runs[start::group_count] for start in range(group_count)]
    return groups, worker_count
