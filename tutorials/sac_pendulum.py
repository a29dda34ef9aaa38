"""
SAC with SUFT on Pendulum
=========================

SAC trains two critics, so SUFT stores two values with each transition.

What you will learn:

- the two SUFT lines for SAC, marked ``# SUFT``;
- that random warm-up actions get their values too.
"""

import argparse
from statistics import fmean

import matplotlib.pyplot as plt
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, RewardSum
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SoftUpdate
from tqdm import tqdm

from torchrl_suft import BehaviorValueTransform, SUFTSACLoss

parser = argparse.ArgumentParser(description=__doc__.split("\n")[1])
parser.add_argument("--device", default="cpu", help="where the networks run")
parser.add_argument("--steps", type=int, default=20_000, help="environment steps")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="sac_pendulum.png", help="where to save the learning curve")
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)  # the networks are too small to gain from more

# %%
# The environment and the networks
# --------------------------------

env = GymEnv("Pendulum-v1").append_transform(RewardSum())
env.set_seed(args.seed)

mlp_options = {"num_cells": [64, 64], "activation_class": nn.ReLU, "device": args.device}
network = nn.Sequential(MLP(3, 2, **mlp_options), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    ["loc", "scale"],
    spec=env.action_spec.to(args.device),
    distribution_class=TanhNormal,
    distribution_kwargs={"low": -2.0, "high": 2.0},
)
critic = ValueOperator(MLP(4, 1, **mlp_options), ["observation", "action"])

# %%
# The loss
# --------
# The loss makes its own two copies of ``critic``, and the module above never trains. That is why
# the transform is built from the loss: it reads the copies.

loss = SUFTSACLoss(actor, critic, loss_function="l2", suft_coeff=0.6)  # SUFT
policy = BehaviorValueTransform.from_loss(loss).attach(actor)  # SUFT

# %%
# Training
# --------
# The collector skips the policy during ``init_random_frames``. The attached policy still records
# the critics' values for those random actions.

loss.make_value_estimator(gamma=0.98, device=args.device)
target_updater = SoftUpdate(loss, tau=0.02)
optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3, fused=True)
buffer = ReplayBuffer(storage=LazyTensorStorage(1000, device=args.device), batch_size=128)
collector = Collector(
    env,
    policy,
    frames_per_batch=10,
    total_frames=args.steps,
    init_random_frames=200,
    policy_device=args.device,
    env_device="cpu",
    auto_register_policy_transforms=False,
)

steps, returns = [], []
progress = tqdm(total=args.steps)
for batch in collector:
    done = batch["next", "done"][:, 0]
    steps += (progress.n + 1 + done.nonzero()[:, 0]).tolist()
    returns += batch["next", "episode_reward"][done, 0].tolist()
    progress.update(len(batch))
    buffer.extend(batch)
    for _ in range(len(batch) if len(buffer) >= 200 else 0):
        out = loss(buffer.sample())
        optimizer.zero_grad()
        (out["loss_actor"] + out["loss_qvalue"] + out["loss_alpha"]).backward()
        optimizer.step()
        target_updater.step()
        progress.set_postfix(suft_term=float(out["suft_term"]), refresh=False)
    collector.update_policy_weights_()
progress.close()
collector.shutdown()

plt.plot(steps, returns, ".", alpha=0.3, label="episodes")
plt.plot(
    steps, [fmean(returns[max(0, i - 9) : i + 1]) for i in range(len(steps))], label="mean of 10"
)
plt.gca().set(title="SAC with SUFT on Pendulum", xlabel="step", ylabel="return")
plt.legend()
plt.savefig(args.plot)
print(f"Last returns: {[round(value) for value in returns[-10:]]}. Saved {args.plot}")

# %%
# Conclusion
# ----------
# Each critic is regularized towards its own stored value, so the older the buffer's transitions
# are, the more slowly it changes. That is why the buffer here is small. SUFT is not needed to solve
# Pendulum; compare with ``suft_coeff=0``.
#
# Further reading
# ---------------
# - ``docs/losses.md`` for TD3, DDPG, REDQ and the others, which work the same way
# - The paper: https://arxiv.org/abs/2507.11269
