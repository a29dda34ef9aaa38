"""TorchRL's Trainers record behavior values, log the term, and minimize it."""

from statistics import fmean

import pytest
import torch
from agents import MAIN, assert_recorded, make_agent
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import RewardSum
from torchrl.objectives import SoftUpdate
from torchrl.record import CSVLogger
from torchrl.trainers.algorithms import DQNTrainer, PPOTrainer, SACTrainer, TD3Trainer
from torchrl.trainers.algorithms.td3 import TD3OptimizationStepper
from torchrl.weight_update import MultiProcessWeightSyncScheme

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded_workers")]

FRAME_COUNT, LEARNING_RATE = 60, 5e-3


def read_log(log_directory, name):
    (log,) = log_directory.rglob(f"*{name}.csv")
    return [float(line.split(",")[1]) for line in log.read_text().split()]


def make_collector(agent, in_worker):
    make_base_env, policy = agent.make_env, agent.make_policy()

    def make_env():
        return make_base_env().append_transform(RewardSum(["reward"], ["reward_sum"]))

    options = {
        "frames_per_batch": 20,
        "total_frames": FRAME_COUNT,
        "init_random_frames": 20 if agent.name in ("dqn", "sac") else 0,
    }
    if not in_worker:
        return Collector(make_env(), policy, **options)
    schemes = {"policy": MultiProcessWeightSyncScheme()}
    return MultiSyncCollector([make_env], policy, weight_sync_schemes=schemes, **options)


def make_trainer(agent, in_worker, log_directory):
    # TD3Trainer logs each batch's first update, in which only older rows have drifted.
    loss, capacity = agent.loss, FRAME_COUNT if agent.name == "td3" else 20
    options = {
        "collector": make_collector(agent, in_worker),
        "total_frames": FRAME_COUNT,
        "frame_skip": 1,
        "optim_steps_per_batch": 8,
        "loss_module": loss,
        "replay_buffer": TensorDictReplayBuffer(storage=LazyTensorStorage(capacity), batch_size=10),
        "logger": CSVLogger("run", str(log_directory)),
        "log_interval": 0,
        "progress_bar": False,
    }
    if agent.name != "ppo":
        options["target_net_updater"] = SoftUpdate(loss, tau=0.1)
    if agent.name == "td3":
        optimizers = [
            torch.optim.SGD(list(params.values(True, True)), LEARNING_RATE)
            for params in (loss.actor_network_params, loss.qvalue_network_params)
        ]
        trainer = TD3Trainer(
            optimization_stepper=TD3OptimizationStepper(*optimizers),
            exploration_module=agent.explorer[-1],
            enable_logging=False,
            **options,
        )
        trainer.register_op("post_optim_log", loss.get_suft_metrics)
        return trainer
    options["optimizer"] = torch.optim.SGD(loss.parameters(), LEARNING_RATE)
    if agent.name == "ppo":
        update_map = {"policy": "loss_module.actor_network"} if in_worker else None
        return PPOTrainer(weight_update_map=update_map, num_epochs=2, **options)
    if agent.name == "dqn":
        return DQNTrainer(greedy_module=agent.explorer[-1], **options)
    return SACTrainer(**options)


def check_term_counts_once(agent, optimizer):
    """Asserts in each step that the critic's gradient is that of the loss's own output."""
    parameters = agent.loss.named_parameters()
    *_, bias = (p for name, p in parameters if name.endswith("2.bias") and p.requires_grad)
    expected = []
    agent.loss.register_forward_hook(
        lambda _, __, out: expected.extend(
            torch.autograd.grad(out[agent.loss_key], bias, retain_graph=True)
        )
    )
    optimizer.register_step_pre_hook(
        lambda *_: torch.testing.assert_close(bias.grad, expected.pop())
    )


def measure_drift(name, suft_coeff, in_worker, log_directory):
    """Trains while checking the stored values and logs; returns the mean squared value drift."""
    agent = make_agent(name, suft_coeff=suft_coeff, suft_loss_function="l2")
    trainer = make_trainer(agent, in_worker, log_directory)
    trainer.register_op("batch_process", lambda batch: assert_recorded(agent, batch))
    drifts = []

    def record_drift():
        rows = trainer.replay_buffer[:]
        drifts.append((agent.compute_values(rows) - rows["behavior_value"]).square().mean().item())

    trainer.register_op("post_steps", record_drift)
    if name != "td3":  # its stepper does not call forward()
        check_term_counts_once(agent, trainer.optimizer)
    try:
        trainer.train()
    finally:
        trainer.collector.shutdown()
    assert set(read_log(log_directory, "suft_coverage")) == {1}
    assert max(read_log(log_directory, "suft_term")) > 1e-6
    return fmean(drifts)


@pytest.mark.parametrize(
    ("name", "in_worker"), [*((name, False) for name in MAIN), *((n, True) for n in [*MAIN, "td3"])]
)
def test_trainer_reduces_value_drift(name, in_worker, tmp_path):
    drift = measure_drift(name, 20, in_worker, tmp_path / "suft")
    baseline_drift = measure_drift(name, 0, False, tmp_path / "baseline")
    assert drift < baseline_drift / 3
