"""The number of workers and the size of their groups."""

import random
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from custom_envs import register_env

from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.execution import capacity
from torchrl_suft.experiments.execution.planning import estimate_worker_bytes, partition_runs
from torchrl_suft.experiments.storage.run import Run


def test_groups_fill_the_cores_and_fit_in_memory(tmp_path):
    def plan_groups(env, cpu_count, gigabytes, threads=1, **overrides):
        runs = [
            Run.from_root(tmp_path, make_settings("dqn", env, suft_coeff=coeff, **overrides), seed)
            for coeff in (0, 1)
            for seed in range(10)
        ]
        options = Options(threads=threads)
        groups, worker_count = partition_runs(runs, options, cpu_count, gigabytes * 10**9)
        assert sorted((run for group in groups for run in group), key=runs.index) == runs
        return [len(group) for group in groups], worker_count

    assert plan_groups("CartPole-v1", 2, 16) == ([10, 10], 2)
    assert plan_groups("CartPole-v1", 8, 16, threads=2) == ([5] * 4, 4)
    # Each worker takes 1 GB, 0.2 GB for the network, and 0.75 GB for 100,000 frames.
    assert plan_groups("ALE/Pong-v5", 8, 6, buffer_size=100_000) == ([1] * 20, 3)
    assert plan_groups("ALE/Pong-v5", 8, 6, buffer_size=10**9, steps=100_000) == ([1] * 20, 3)


def test_the_estimate_covers_wide_networks(tmp_path):
    """This group's measured peak was 2.9 GB."""
    settings = make_settings("sac", "Pendulum-v1", hidden_sizes=(1024, 1024))
    runs = [Run.from_root(tmp_path, settings, seed) for seed in range(16)]
    assert 2.9e9 < estimate_worker_bytes(runs) < 2 * 2.9e9


def test_runs_with_a_checkpoint_keep_their_group(tmp_path):
    runs = [Run.from_root(tmp_path, make_settings("dqn", "CartPole-v1"), s) for s in range(8)]
    for run in runs[:6]:
        (run.directory / "checkpoints").mkdir(parents=True)
        run.write_group(range(run.seed % 2, 6, 2))
    groups, _ = partition_runs(runs, Options(), 8, 10**11)
    assert [[run.seed for run in group] for group in groups] == [[0, 2, 4], [1, 3, 5], [6], [7]]


@pytest.mark.parametrize("module", [np.random, random])
def test_envs_that_share_a_global_generator_get_a_process_each(tmp_path, module):
    class GlobalSeed(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            module.seed(seed)
            return super().reset(seed=seed)

    settings = make_settings("dqn", register_env(lambda: GlobalSeed(gym.make("CartPole-v1"))))
    runs = [Run.from_root(tmp_path, settings, seed) for seed in range(3)]
    assert partition_runs(runs, Options(), 1, 10**11)[0] == [[run] for run in runs]


V1_MEMBERSHIP = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n"
CGROUPS = {
    "no cgroups": (None, {}, (64, 9000)),
    "v2 unlimited": (
        "0::/\n",
        {"cpu.max": "max 100000", "memory.max": "max", "memory.current": "500"},
        (64, 9000),
    ),
    "v2 container": (
        "0::/\n",
        {
            "cpu.max": "250000 100000",
            "memory.max": "4000",
            "memory.current": "1500",
            "memory.stat": "anon 1000\nfile 500\nactive_file 100\ninactive_file 300",
        },
        (3, 2900),
    ),
    "v2 limit of an ancestor": (
        "0::/job/step\n",
        {
            "job/cpu.max": "50000 100000",
            "job/step/cpu.max": "400000 100000",
            "job/memory.max": "2000",
            "job/memory.current": "700",
            "job/step/memory.max": "max",
        },
        (1, 1300),
    ),
    "v1 container": (
        V1_MEMBERSHIP,
        {
            "cpu/cpu.cfs_quota_us": "200000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "4000",
            "memory/memory.usage_in_bytes": "1500",
            "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 300",
        },
        (2, 2800),
    ),
    "v1 unlimited": (
        V1_MEMBERSHIP,
        {
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/memory.usage_in_bytes": "1500",
        },
        (64, 9000),
    ),
}


@pytest.mark.parametrize(("membership", "files", "expected"), CGROUPS.values(), ids=CGROUPS)
def test_cgroup_limits(tmp_path, monkeypatch, membership, files, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    if membership:
        (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(capacity, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(capacity, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9000))
    assert (capacity.get_cpu_count(), capacity.get_available_memory()) == expected
