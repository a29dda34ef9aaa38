"""
SUFT with TorchRL's Trainers and Hydra
======================================

A TorchRL Trainer runs the whole training loop, and Hydra builds it from a config. Here we take an
ordinary DQN config and add SUFT without editing it. This needs the ``hydra`` extra.

What you will learn:

- the import and the two overrides that add SUFT to a trainer config, marked ``# SUFT``;
- how to read the term from the Trainer's logs.
"""

import argparse
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import hydra
import matplotlib.pyplot as plt
import numpy as np
import torch
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from torchrl.trainers.algorithms.configs import instantiate_trainer

import torchrl_suft.configs  # SUFT  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__.split("\n")[1])
parser.add_argument("--device", default="cpu", help="where the networks run")
parser.add_argument("--steps", type=int, default=30_000, help="environment steps")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="trainers_hydra.png", help="where to save the learning curve")
args = parser.parse_args()
torch.manual_seed(args.seed)  # Hydra builds the network before the Trainer sets its seed
torch.set_num_threads(1)  # the network is too small to gain from more

# %%
# A config without SUFT
# ---------------------
# The ``defaults`` list selects TorchRL's components, and the rest sets their fields. In a project
# this is a YAML file. ``_partial_`` leaves the collector for the trainer's factory to build.

CONFIG = """
defaults:
  - env: transformed_env
  - env@env.base_env: gym
  - transform@env.transform: reward_sum
  - network: mlp
  - model: qvalue
  - collector: sync
  - replay_buffer: base
  - storage@replay_buffer.storage: lazy_tensor
  - loss: dqn
  - target_net_updater: hard
  - optimizer: adam
  - logger: csv
  - trainer: dqn
  - _self_

device: cpu
env:
  base_env: {env_name: CartPole-v1}
  transform: {in_keys: [reward], out_keys: [reward_sum]}
network:
  in_features: 4
  out_features: 2
  num_cells: [64, 64]
  activation_class: {_target_: torch.nn.ReLU, _partial_: true}
  device: ${device}
model:
  network: ${network}
  in_keys: [observation]
  action_space: one-hot
collector:
  _partial_: true
  create_env_fn: ${env}
  frames_per_batch: 40
  total_frames: ${trainer.total_frames}
  init_random_frames: 120
  policy_device: ${device}
  env_device: cpu
replay_buffer:
  storage:
    max_size: 4000
    device: ${device}
  batch_size: 32
loss:
  value_network: ${model}
  action_space: one-hot
target_net_updater: {value_network_update_interval: 1}
optimizer: {lr: 1.0e-3}
logger: {exp_name: cartpole}
trainer:
  collector: ${collector}
  replay_buffer: ${replay_buffer}
  value_network: ${model}
  loss_module: ${loss}
  target_net_updater: ${target_net_updater}
  optimizer: ${optimizer}
  logger: ${logger}
  optim_steps_per_batch: 10
  annealing_num_steps: 4000
  clip_norm: 10.0
  log_interval: 0
  save_trainer_file: null
"""
ConfigStore.instance().store("cartpole", OmegaConf.create(CONFIG))

# %%
# The overrides
# -------------
# ``loss=suft_dqn`` adds the term. ``trainer=suft_dqn`` is TorchRL's ``DQNTrainer`` with a policy
# that records the behavior values; without it, the first update raises a ``KeyError``. Both keep
# the fields of the options that they replace, so the config above applies as it is.

log_directory = TemporaryDirectory()
overrides = [
    "loss=suft_dqn",  # SUFT
    "trainer=suft_dqn",  # SUFT
    "loss.suft_coeff=1.0",
    f"device={args.device}",
    f"trainer.seed={args.seed}",
    f"trainer.total_frames={args.steps}",
    f"logger.log_dir='{log_directory.name}'",
]
with hydra.initialize(config_path=None, version_base="1.3"):
    config = hydra.compose("cartpole", overrides)
trainer = instantiate_trainer(config)

# %%
# Training
# --------
# The result is an ordinary Trainer, so it takes hooks. This one records each episode's return.
# DQN's returns on CartPole vary widely between seeds, and can drop again late in a run.

steps, returns = [], []


def record_returns(batch):
    done = batch["next", "done"][:, 0]
    steps.extend((trainer.collected_frames + 1 + done.nonzero()[:, 0]).tolist())
    returns.extend(batch["next", "reward_sum"][done, 0].tolist())


trainer.register_op("batch_process", record_returns)
trainer.train()

# %%
# The logs
# --------
# The Trainer logs ``suft_term`` and ``suft_coverage`` beside the loss. The second is the fraction
# of sampled rows that have a behavior value, and is 1 when recording works.

logs = {
    path.stem: np.loadtxt(path, delimiter=",", ndmin=2)
    for path in Path(log_directory.name).rglob("suft_*.csv")
}
log_directory.cleanup()

_, (return_axes, term_axes) = plt.subplots(2, sharex=True, height_ratios=[2, 1])
return_axes.plot(steps, returns, ".", alpha=0.3, label="episodes")
mean_returns = [fmean(returns[max(0, i - 9) : i + 1]) for i in range(len(steps))]
return_axes.plot(steps, mean_returns, label="mean of 10")
return_axes.set(title="DQNTrainer with SUFT on CartPole", ylabel="return")
return_axes.legend()
term_axes.plot(*logs["suft_term"].T)
term_axes.set(xlabel="step", ylabel="suft_term")
plt.savefig(args.plot)
print(f"\nLowest suft_coverage: {logs['suft_coverage'][:, 1].min():g}")
print(f"Last returns: {[round(value) for value in returns[-10:]]}. Saved {args.plot}")

# %%
# Conclusion
# ----------
# The same two overrides work on TorchRL's own trainer configs, with any number of workers:
# ``python -m torchrl_suft.configs config.yaml loss=suft_sac trainer=suft_sac``.
#
# Further reading
# ---------------
# - ``docs/hydra.md`` for all options and their limits
# - The paper: https://arxiv.org/abs/2507.11269
