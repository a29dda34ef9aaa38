"""
PPO with SUFT on Hopper
=======================

PPO has a state-value critic, so SUFT stores V(s) and adds its term to the critic's loss.

What you will learn:

- the two SUFT lines for PPO, marked ``# SUFT``;
- why the stored value has a key of its own, apart from GAE's ``state_value``.
"""

import argparse
from statistics import fmean

import gymnasium as gym
import matplotlib.pyplot as plt
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import DoubleToFloat, GymWrapper, RewardSum
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives.value import GAE
from tqdm import tqdm

from torchrl_suft import BehaviorValueTransform, SUFTClipPPOLoss

parser = argparse.ArgumentParser(description=__doc__.split("\n")[1])
parser.add_argument("--device", default="cpu", help="where the networks run")
parser.add_argument("--steps", type=int, default=163_840, help="environment steps")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="ppo_hopper.png", help="where to save the learning curve")
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)  # the networks are too small to gain from more

# %%
# The environment and the networks
# --------------------------------
# The actor samples unbounded actions, and the environment clips them.

env = GymWrapper(gym.wrappers.ClipAction(gym.make("Hopper-v5")))
env = env.append_transform(DoubleToFloat()).append_transform(RewardSum())
env.set_seed(args.seed)
(observation_size,) = env.observation_spec["observation"].shape
(action_size,) = env.action_spec.shape

mean = MLP(observation_size, action_size, num_cells=[64, 64])
mean[-1].weight.data *= 0.01  # start with actions near zero
network = nn.Sequential(mean, AddStateIndependentNormalScale(action_size))
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    ["loc", "scale"],
    distribution_class=IndependentNormal,
    return_log_prob=True,
).to(args.device)
critic = ValueOperator(MLP(observation_size, 1, num_cells=[64, 64])).to(args.device)

# %%
# The loss
# --------
# The paper uses a squared error, where TorchRL's default is smooth L1. The SUFT term takes the same
# distance, and ``critic_coeff`` scales it with the rest of the critic's loss.

settings = {"loss_critic_type": "l2", "critic_coeff": 0.5, "normalize_advantage": True}
loss = SUFTClipPPOLoss(actor, critic, entropy_bonus=False, suft_coeff=1.8, **settings)  # SUFT
policy = BehaviorValueTransform.from_loss(loss).attach(actor)  # SUFT

# %%
# Training
# --------
# GAE writes ``state_value`` whenever it runs. ``behavior_value`` keeps the critic's output from
# when the agent acted, so you can recompute advantages in every epoch.

advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, device=args.device)
optimizer = torch.optim.Adam(loss.parameters(), lr=3e-4, eps=1e-5, fused=True)
collector = Collector(
    env,
    policy,
    frames_per_batch=2048,
    total_frames=args.steps,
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
    with torch.no_grad():
        rollout = advantage(batch.to(args.device)).exclude("next", "collector")
    for _ in range(10):
        for minibatch in rollout[torch.randperm(len(rollout))].split(64):
            out = loss(minibatch)
            optimizer.zero_grad()
            (out["loss_objective"] + out["loss_critic"]).backward()  # "loss_critic" has the term
            nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()
    progress.set_postfix(suft_term=float(out["suft_term"]))
    collector.update_policy_weights_()
progress.close()
collector.shutdown()

plt.plot(steps, returns, ".", alpha=0.3, label="episodes")
plt.plot(
    steps, [fmean(returns[max(0, i - 9) : i + 1]) for i in range(len(steps))], label="mean of 10"
)
plt.gca().set(title="PPO with SUFT on Hopper", xlabel="step", ylabel="return")
plt.legend()
plt.savefig(args.plot)
print(f"Last returns: {[round(value) for value in returns[-10:]]}. Saved {args.plot}")

# %%
# Conclusion
# ----------
# The actor's loss is unchanged. SUFT only limits how far the critic moves on each rollout.
#
# Further reading
# ---------------
# - ``docs/pipelines.md`` for shared trunks, recurrent policies and ``PPOTrainer``
# - The paper: https://arxiv.org/abs/2507.11269
