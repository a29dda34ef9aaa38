"""The ``suft`` command as users run it, and everything that can interrupt it."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from custom_envs import register_env
from gymnasium.envs.classic_control import CartPoleEnv
from run_helpers import assert_identical, make_runs

from torchrl_suft.experiments import cli
from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.execution.runs import train_group
from torchrl_suft.experiments.formatting import format_score
from torchrl_suft.experiments.policies import evaluate
from torchrl_suft.experiments.storage.run import Run

TRAIN = "train --agent dqn --env CartPole-v1 --steps 3000 --seeds 0 1 --workers 1"
TRAIN_WITH_CHECKPOINTS = f"{TRAIN} --checkpoint-seconds 0.3"


def run_command(command, output_directory):
    return cli.run_command([*command.split(), "--out", str(output_directory)])


def start_command(command, output_directory, **options):
    module = "torchrl_suft.experiments"
    return subprocess.Popen(
        [sys.executable, "-m", module, *command.split(), "--out", output_directory],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job ignores SIGINT, and the command would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def read_runs(directory):
    return [Run.read(path.parent) for path in sorted(directory.rglob("config.json"))]


def wait_for_step(directory, get_step, timeout=120):
    deadline = time.monotonic() + timeout
    while not any(map(get_step, read_runs(directory))):
        assert time.monotonic() < deadline, [run.get_status() for run in read_runs(directory)]
        time.sleep(0.02)


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    assert run_command(TRAIN, directory) == 0
    return directory


def assert_same_runs(directory, reference_directory):
    for run, expected in zip(read_runs(directory), read_runs(reference_directory), strict=True):
        assert_identical(run, expected)


@pytest.mark.parametrize("fault", ["ctrl-c", "kill", "full disk"])
def test_the_same_command_resumes(tmp_path, reference_directory, fault, capsys):
    process = start_command(TRAIN_WITH_CHECKPOINTS, tmp_path)
    wait_for_step(tmp_path, Run.get_checkpoint_step)
    children = psutil.Process(process.pid).children()
    if fault == "ctrl-c":
        assert run_command(TRAIN, tmp_path) == 1
        assert "Another suft process is writing" in capsys.readouterr().err
        os.killpg(process.pid, signal.SIGINT)
    elif fault == "kill":
        process.kill()
    else:
        for child in children:
            child.rlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))  # less than a checkpoint
    error = process.communicate()[1]
    assert "Traceback" not in error
    assert process.returncode == {"ctrl-c": 130, "kill": -9, "full disk": 1}[fault]
    assert fault == "kill" or "Repeat the command to continue" in error
    assert all(not run.is_done for run in read_runs(tmp_path))
    assert any(run.get_checkpoint_step() for run in read_runs(tmp_path))

    for path in tmp_path.rglob("*.csv"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert run_command(TRAIN, tmp_path) == 0
    assert_same_runs(tmp_path, reference_directory)


def test_finished_runs_are_skipped_and_other_settings_rejected(reference_directory, capsys):
    policy_path = next(reference_directory.rglob("policy.pt"))
    modification_time = policy_path.stat().st_mtime_ns
    assert run_command(TRAIN, reference_directory) == 0
    assert capsys.readouterr().out.count("finished") == 2
    assert run_command(f"{TRAIN} --gamma 0.9", reference_directory) == 1
    assert "holds a run with --gamma 0.99, not 0.9" in capsys.readouterr().err
    assert policy_path.stat().st_mtime_ns == modification_time


def test_run_of_an_older_format_keeps_its_derived_settings(tmp_path, capsys):
    settings = make_settings("ppo", "custom_envs:Stripe-v0")
    run = Run.from_root(tmp_path, settings, 0)
    run.create("cpu")
    run.finish(settings.steps, diverged=False)
    config = json.loads((run.directory / "config.json").read_text())
    assert config["settings"].pop("encoder") == "cnn"  # formats 1 and 2 flattened images
    (run.directory / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    command = "train --agent ppo --env custom_envs:Stripe-v0"
    assert run_command(command, tmp_path) == 0
    assert run_command(f"{command} --encoder cnn", tmp_path) == 1
    assert "holds a run with --encoder mlp, not cnn" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["config.json", "summary.json"])
def test_damaged_file_affects_one_row(tmp_path, reference_directory, capsys, name):
    shutil.copytree(reference_directory, tmp_path, dirs_exist_ok=True)
    path = read_runs(tmp_path)[0].directory / name
    path.write_text('{"sta')
    assert run_command(TRAIN, tmp_path) == 1
    output = capsys.readouterr()
    assert re.findall(r"^(\d) +(\w+)", output.out, re.M) == [("0", "damaged"), ("1", "finished")]
    assert f"{name} is damaged" in output.err
    assert path.read_text() == '{"sta'


@pytest.mark.parametrize("pattern", ["losses.csv", "checkpoints/**/*.pt"])
def test_truncated_file_affects_one_seed_of_a_group(tmp_path, reference_directory, pattern):
    expected_runs = read_runs(reference_directory)
    runs = [Run.from_root(tmp_path, run.settings, run.seed) for run in expected_runs]
    for run in runs:
        run.create("cpu")
    train_group(runs, Options(), lambda: runs[0].get_logged_step() > 100)
    os.truncate(next(runs[0].directory.glob(pattern)), 40)
    train_group(runs, Options(), lambda: False)
    assert runs[0].get_status()["status"] == "failed"
    assert_identical(runs[1], expected_runs[1])


class FailingResetEnv(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        if seed == 1:
            raise RuntimeError("no connection")
        return super().reset(seed=seed)


def test_failed_reset_affects_one_seed_of_a_group(tmp_path):
    runs = make_runs(tmp_path, "dqn", register_env(FailingResetEnv), seeds=range(3), steps=120)
    train_group(runs, Options(), lambda: False)
    assert [run.get_status()["status"] for run in runs] == ["finished", "failed", "finished"]
    assert "no connection" in runs[1].get_status()["error"]


def test_evaluate_one_run_and_a_directory(tmp_path, reference_directory, capsys):
    shutil.copytree(reference_directory, tmp_path, dirs_exist_ok=True)
    damaged, intact = (run.directory for run in read_runs(tmp_path))
    expected = format_score(sum(evaluate(intact, 2)) / 2)
    assert cli.run_command(["evaluate", str(intact), "--episodes", "2"]) == 0
    assert f"Mean return {expected}," in capsys.readouterr().out

    (damaged / "policy.pt").write_bytes(b"PK")
    (intact.parent / ".DS_Store").touch()
    assert cli.run_command(["evaluate", str(intact.parent), "--max-steps", "3"]) == 1
    output = capsys.readouterr()
    assert re.search(r"^seed-0 +\D", output.out, re.M)
    assert re.search(r"^seed-1 +3\.0 +3\.0 +3\.0", output.out, re.M)
    assert "truncated at max_steps=3" in output.err
    assert "1 of 2 runs could not be evaluated" in output.err


def kill_ray_task(directory, step):
    """Waits for a checkpoint after ``step``, and returns the number of killed Ray workers."""
    wait_for_step(directory, lambda run: run.get_checkpoint_step() > step)
    killed_count = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith("ray::suft"):
                process.kill()
                killed_count += 1
    return killed_count


def test_ray_with_ctrl_c_and_a_killed_worker(tmp_path, tmp_path_factory, local_ray):
    # A run of 3,000 steps can finish before Ray delivers the cancellation.
    command, reference_directory = TRAIN.replace("3000", "9900"), tmp_path_factory.mktemp("local")
    assert run_command(command, reference_directory) == 0
    command += f" --ray-address {local_ray.address_info['address']}"
    process = start_command(f"{command} --checkpoint-seconds 1000", tmp_path)
    wait_for_step(tmp_path, Run.get_logged_step)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    step = min(run.get_checkpoint_step() for run in read_runs(tmp_path))
    assert 0 < step < 9900

    with ThreadPoolExecutor() as executor:
        killed_count = executor.submit(kill_ray_task, tmp_path, step)
        assert run_command(f"{command} --checkpoint-seconds 0.3", tmp_path) == 0
    assert killed_count.result() == 1
    assert_same_runs(tmp_path, reference_directory)


def test_compare_on_a_users_env_with_a_failing_seed(tmp_path):
    command = "compare --agent dqn --env custom_envs:TroubledCartPole-v0 --steps 300"
    command += " --seeds 0 1 2 --suft-coeff 0.5"
    process = start_command(
        command, tmp_path, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE
    )
    output, error = process.communicate()
    assert process.returncode == 1
    assert "4 of 6 runs did not finish" in error
    assert "SUFT λ=0.5 against baseline: inconclusive" in output
    assert output.count("the simulator broke") == output.count("returned reward = nan") == 2
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --agent dqn --env Cartpole-v1", "Did you mean: `CartPole`"),
        ("train --agent dqn --env nowhere:Env-v0", "No module named 'nowhere'"),
        ("train --agent dqn --env Pendulum-v1", "needs discrete actions"),
        ("train --agent sac --env CartPole-v1", "needs bounded continuous actions"),
        ("train --agent dqn --env custom_envs:Levers-v0", "needs one Discrete action"),
        ("train --agent dqn --env ./my.py:E-v0", "is not a module name"),
        ("train --agent dqn --env CartPole-v1 --env-kwargs {g:5}", "must be a JSON object"),
        ("train --agent ppo --env CartPole-v1 --buffer-size 5", "ppo does not use --buffer-size"),
        (
            "train --agent dqn --env ALE/Pong-v5 --buffer-size 1000000000 --steps 1000000000",
            "Lower --buffer-size",
        ),
        ("train --agent dqn --env CartPole-v1 --suft-coeff nan", "--suft-coeff must be finite"),
        ("demo --steps 0", "--steps must be above 0"),
        ("demo --seeds 1 1", "--seeds contains the duplicate value 1"),
        ("compare --agent dqn --env CartPole-v1 --suft-coeff 1 1 --dry-run", "duplicate value"),
        ("compare --agent dqn --env CartPole-v1 --gamma 0.9 0.9", "--gamma contains the duplicate"),
        ("compare --agent dqn --env CartPole-v1 --gamma", "--gamma needs at least one value"),
        ("compare --agent dqn --env CartPole-v1 Pendulum-v1", "needs discrete actions"),
        ("demo --layer-norm True False", "--layer-norm takes one value"),
        ("demo --device cuda:1 --ray-address local", "Ray assigns the devices"),
        ("demo --compile --no-compile", "contradict each other"),
        ("demo --seeds -1", "--seeds must be an integer of at least 0"),
        ("demo --seeds", "--seeds needs at least one value"),
        ("demo --protocol standard", "is for Atari games"),
        ("demo --device cuda:99", "Cannot use --device cuda:99"),
        ("reproduce sac --games Pong", "sac has no game 'Pong'"),
    ],
)
def test_usage_error_exits_before_creating_output(tmp_path, capsys, command, message):
    assert run_command(command, tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_help_into_a_closed_pipe_has_no_traceback(tmp_path):
    process = start_command("reproduce --help", tmp_path, stdout=subprocess.PIPE)
    process.stdout.close()
    (line,) = process.communicate()[1].splitlines()
    assert "Broken pipe" in line


@pytest.mark.parametrize(
    ("module", "extra"),
    [("ale_py", "atari"), ("mujoco", "mujoco"), ("tyro", "experiments"), ("scipy", "experiments")],
)
def test_a_missing_extra_is_named(tmp_path, module, extra):
    script = f"import sys; sys.modules[{module!r}] = None\n"
    script += "from torchrl_suft.experiments.__main__ import main; main()"
    name = "sac" if module == "mujoco" else "dqn"
    result = subprocess.run(
        [sys.executable, "-c", script, "reproduce", name],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    (line,) = result.stderr.splitlines()
    assert f"pip install '.[{extra}]'" in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "plan"),
    [
        ("reproduce double-dqn", "1,140 runs, 456,000,000 steps"),
        ("reproduce table-1", "2,850 runs"),
        ("reproduce ppo-atari --games boxing ALE/Pong-v5 --seeds 0", "4 runs, 1,600,000 steps"),
        ("reproduce ppo-atari", "suft_coeff 5.0"),
        ("reproduce ppo-mujoco", "100 runs, 100,000,000 steps"),
        ("reproduce buffer --steps 1000", "exploration_steps 40000"),
        ("demo", "60 runs, 2,400,000 steps"),
    ],
)
def test_dry_run(tmp_path, capsys, command, plan):
    assert run_command(f"{command} --dry-run", tmp_path) == 0
    assert plan in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_auto_is_a_separate_arm_with_a_coefficient_plot(tmp_path, capsys):
    command = "compare --agent dqn --env CartPole-v1 --steps 400 --seeds 0 --suft-coeff auto 1"
    assert run_command(command, tmp_path) == 0
    arms = re.findall(r"CartPole-v1 +(baseline|SUFT \S+) +1 ", capsys.readouterr().out)
    assert arms == ["baseline", "SUFT λ=1", "SUFT λ=auto"]
    assert len(list(tmp_path.glob("figures/*suft-coeff.png"))) == 1
