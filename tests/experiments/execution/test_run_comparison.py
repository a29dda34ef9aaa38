"""``run_comparison`` on users' training functions."""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

from torchrl_suft.experiments import run_comparison
from torchrl_suft.experiments.cli import run_command
from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.execution.function_identity import describe_function, find_difference
from torchrl_suft.experiments.execution.function_training import parse_episode
from torchrl_suft.experiments.report import write_report

TUTORIAL = Path(__file__).parents[3] / "tutorials" / "own_training_script.py"


def define_function(source, **variables):
    """Defines ``train`` as a notebook does. Workers then need not import this module and torch."""
    namespace = {"__name__": "__main__", "os": os, **variables}
    exec(source, namespace)
    return namespace["train"]


def run_script(*arguments, cwd):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


LINEAR = """
def train(seed, suft_coeff, scale=1):
    with open(CALL_LOG, "a") as file:
        print(seed, suft_coeff, file=file)
    gain = {0.0: 0, 0.5: 100, "auto": -100}[suft_coeff]
    for step in (10, 20, 30):
        yield step, scale * (gain + seed + step / 8)
"""


def test_verdicts_returns_and_skipping(tmp_path, capsys):
    call_log, root = tmp_path / "calls.txt", tmp_path / "out"
    train = define_function(LINEAR, CALL_LOG=call_log)
    run_comparison(train, root, suft_coeffs=[0.5], seeds=[0], env="My/Env")
    result = run_comparison(train, root, suft_coeffs=[0.5, "auto"], seeds=range(5), env="My/Env")

    calls = call_log.read_text().splitlines()
    assert len(calls) == len(set(calls)) == 15
    expected = {
        ("My/Env", arm, seed, step, gain + seed + step / 8)
        for arm, gain in [("baseline", 0), ("SUFT λ=0.5", 100), ("SUFT λ=auto", -100)]
        for seed in range(5)
        for step in (10, 20, 30)
    }
    for table in (result.returns, pd.read_csv(root / "returns.csv")):
        assert list(table) == ["env", "arm", "seed", "step", "return"]
        assert sorted(table.itertuples(index=False, name=None)) == sorted(expected)
    assert "SUFT λ=0.5 against baseline: SUFT helps" in result.report
    assert "SUFT λ=auto against baseline: SUFT hurts" in result.report
    assert not result.problems
    assert run_command(["report", str(root)]) == 0
    assert capsys.readouterr().out == result.report + "\n"

    with pytest.raises(UsageError, match="holds a run with scale = 1, not 2"):
        run_comparison(partial(train, scale=2), root, seeds=[7], env="My/Env")
    assert not list(root.rglob("seed-7"))


FAULTY = """
def train(seed, suft_coeff):
    if not suft_coeff or not seed:
        return [(5, 1.0)]
    if seed == 1:
        raise ValueError("first line\\nsecond line")
    if seed == 2:
        os.kill(os.getpid(), 9)
    if seed == 3:
        raise SystemExit(0)
    return {4: None, 5: [], 6: [(1, 1.0), (2, float("nan"))]}[seed]
"""


def test_failures_affect_one_run_and_are_retried(tmp_path):
    result = run_comparison(define_function(FAULTY), tmp_path, seeds=range(7))
    messages = [
        "ValueError: first line second line",
        "exit code -9",
        "SystemExit: 0",
        "train returned None",
        "train reported no episode",
        "(2, nan), but episode_return must be finite",
    ]
    for seed, (problem, message) in enumerate(zip(result.problems, messages, strict=True), 1):
        assert problem[0] == f"task/suft-1.0/seed-{seed}"
        assert message in problem[1]
        assert message in result.report
    assert len(result.returns) == 8
    assert write_report(tmp_path) == result.report

    baseline = tmp_path / "task" / "baseline"
    for seed, name in enumerate(["function.json", "summary.json", "episodes.csv"], 3):
        (baseline / f"seed-{seed}" / name).write_text("")
    (baseline / ".DS_Store").write_bytes(b"\0\xff")
    corrected = define_function("def train(seed, suft_coeff): return [(3, 2.0)]")
    result = run_comparison(corrected, tmp_path, seeds=[6])
    problems = dict(result.problems)
    assert result.returns.query("seed == 6")["return"].tolist() == [1.0, 2.0]
    assert "task/suft-1.0/seed-6" not in problems
    assert "earlier version of the code" in problems["task/baseline/seed-6"]
    assert all("damaged" in problems[f"task/baseline/seed-{seed}"] for seed in (3, 4, 5))


def test_no_finished_run_raises_the_first_error(tmp_path):
    with pytest.raises(UsageError, match=r"No run finished.*ZeroDivisionError"):
        run_comparison(define_function("def train(seed, suft_coeff): 1 / 0"), tmp_path, seeds=[0])


def test_episodes_may_be_tensors_and_arrays():
    episode = torch.tensor(7), torch.tensor([1.5], requires_grad=True)
    assert parse_episode("train", episode, 7) == (7, 1.5)
    assert parse_episode("train", np.array([7.0, -2.0]), 0) == (7, -2.0)


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (3.0, "not a pair of numbers"),
        ((9, 1, 2), "not a pair of numbers"),
        ((9, "1"), "not a pair of numbers"),
        ((9, None), "not a pair of numbers"),
        ((9, torch.ones(2)), "not a pair of numbers"),
        ({"step": 9, "return": 1}, "not a pair of numbers"),
        ((9, np.inf), "episode_return must be finite"),
        ((9.5, 1), "step must be an integer"),
        ((np.nan, 1), "step must be an integer"),
        ((4, 1), "of at least 5"),
    ],
)
def test_invalid_episodes(episode, message):
    with pytest.raises(UsageError, match=message):
        parse_episode("train", episode, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": lambda seed, coeff: []}, "callable as train"),
        ({"train": [(1, 1.0)]}, "callable as train"),
        ({"train": partial(lambda seed, suft_coeff, lock: [], lock=threading.Lock())}, "be sent"),
        ({"seeds": 10}, "seeds must be a list"),
        ({"seeds": []}, "seeds needs at least one value"),
        ({"seeds": [1, 1]}, "duplicate value 1"),
        ({"seeds": [-1]}, "at least 0"),
        ({"suft_coeffs": "auto"}, "suft_coeffs must be a list"),
        ({"suft_coeffs": [0]}, "a value above 0"),
        ({"suft_coeffs": [np.nan]}, "must be finite"),
        ({"env": ".."}, "env must be a name"),
        ({"workers": 0}, "workers must be an integer of at least 1"),
        ({"ray_gpus": 1}, "needs ray_address"),
    ],
)
def test_usage_error_is_raised_before_creating_output(tmp_path, arguments, message):
    defaults = {"train": lambda seed, suft_coeff: [], "output_directory": tmp_path / "out"}
    with pytest.raises(UsageError, match=message):
        run_comparison(**defaults | arguments)
    assert not (tmp_path / "out").exists()


def test_unrelated_returns_file_is_kept(tmp_path):
    (tmp_path / "returns.csv").write_text("the user's data")
    with pytest.raises(UsageError, match="would be overwritten"):
        run_comparison(lambda seed, suft_coeff: [], tmp_path)


def make_closure(rate):
    return lambda seed, suft_coeff: rate


class Experiment:
    def __init__(self, rate):
        self.config = {"rate": torch.tensor([rate]), "lock": threading.Lock()}

    def __call__(self, seed, suft_coeff):
        return self.config


@pytest.mark.parametrize(
    "make_function",
    [
        make_closure,
        Experiment,
        lambda rate: partial(define_function("def train(rate, seed, suft_coeff): pass"), rate),
        lambda rate: define_function(f"def train(seed, suft_coeff, rate={rate}): pass"),
        lambda rate: define_function(f"def f{rate}(seed, suft_coeff): pass\ntrain = f{rate}"),
        lambda rate: define_function(f"train = lambda seed, suft_coeff: max(seed, {rate})"),
        lambda rate: define_function(
            "class Net:\n def build(self): return RATE\ndef train(seed, suft_coeff): Net()",
            RATE=rate,
        ),
        lambda rate: define_function(
            "def train(seed, suft_coeff): return args.rate",
            args=argparse.Namespace(rate=rate, seeds=time.monotonic_ns()),
            rate=time.monotonic_ns(),
        ),
    ],
)
def test_only_changed_names_and_values_differ(make_function):
    first, equal, changed = (describe_function(make_function(rate)) for rate in (1, 1, 2))
    assert first == equal
    assert find_difference(first, changed)


SLEEPING_SCRIPT = """
import os, subprocess, sys, time
from torchrl_suft.experiments import run_comparison

def train(seed, suft_coeff):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    print(os.getpid(), child.pid, flush=True)
    if os.environ["FAULT"] == "crash":
        os._exit(3)
    time.sleep(60)

run_comparison(train, "out", seeds=[0], workers=1)
"""


@pytest.mark.parametrize("fault", ["SIGINT", "SIGKILL", "crash"])
def test_no_process_outlives_the_comparison(tmp_path, fault):
    with subprocess.Popen(
        [sys.executable, "-c", SLEEPING_SCRIPT],
        cwd=tmp_path,
        env=os.environ | {"FAULT": fault},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        worker_pid, child_pid = map(int, process.stdout.readline().split())
        if fault != "crash":
            process.send_signal(signal.Signals[fault])
        wait_until(lambda: not is_running(worker_pid) and not is_running(child_pid), timeout=10)


COLLECTOR_SOURCE = """
import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymEnv

class PushLeft(TensorDictModuleBase):
    in_keys, out_keys = [], ["action"]

    def forward(self, tensordict):
        return tensordict.set("action", torch.tensor(0))

def make_env():
    return GymEnv("CartPole-v1", categorical_action_encoding=True)

def train(seed, suft_coeff):
    collector = MultiSyncCollector([make_env], PushLeft(), frames_per_batch=30, total_frames=30)
    collector.set_seed(seed)
    for batch in collector:
        yield 30, batch["next", "reward"].sum() + batch["action"].sum()
    collector.shutdown()
"""


def test_function_starts_torchrl_workers_with_a_class_from_main(tmp_path):
    result = run_comparison(define_function(COLLECTOR_SOURCE), tmp_path, seeds=[0])
    assert result.returns["return"].tolist() == [30, 30]


def test_ray_retries_a_crash_and_isolates_an_exception(tmp_path, local_ray):
    source = """
def train(seed, suft_coeff):
    yield 1, 1.0
    if suft_coeff == "auto":
        raise ValueError("no convergence")
    if suft_coeff and not MARKER.exists():
        MARKER.touch()
        os._exit(3)
    yield 2, float("RAY_JOB_ID" in os.environ)
"""
    result = run_comparison(
        define_function(source, MARKER=tmp_path / "crashed"),
        tmp_path,
        suft_coeffs=[1, "auto"],
        seeds=[0],
        ray_address=local_ray.address_info["address"],
    )
    assert (tmp_path / "crashed").exists()
    assert result.returns[["step", "return"]].to_numpy().tolist() == [[1, 1], [2, 1]] * 2
    assert result.problems == [
        ("task/suft-auto/seed-0", "failed, left out: ValueError: no convergence")
    ]


def test_import_loads_no_torch(tmp_path):
    script = "from torchrl_suft.experiments import cli, run_comparison; import sys\n"
    assert run_script("-c", script + "print('torch' in sys.modules)", cwd=tmp_path) == "False\n"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tutorial(tmp_path, device):
    output = run_script(TUTORIAL, "--device", device, "--steps", 200, "--seeds", 1, cwd=tmp_path)
    assert "SUFT λ=1 against baseline: inconclusive" in output
    returns = pd.read_csv(tmp_path / "runs" / "own-training-script" / "returns.csv")
    assert set(returns["arm"]) == {"baseline", "SUFT λ=1"}
    # CartPole's reward is 1 per step.
    assert (returns.groupby("arm")["return"].cumsum() == returns["step"]).all()
