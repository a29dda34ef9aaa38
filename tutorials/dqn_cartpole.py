"""
DQN on CartPole, with and without SUFT
======================================

An agent computes a Q value each time it acts, and normally discards it. SUFT stores that value
with the transition and, during training, penalizes the distance between it and the current one.

What you will learn:

- the two lines that add SUFT to a TorchRL pipeline, marked ``# SUFT``;
- how SUFT stabilizes a DQN that has a small buffer and no target network.
"""

import argparse
from statistics import fmean, median

import matplotlib.pyplot as plt
import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, RewardSum
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss
from tqdm import tqdm

from torchrl_suft import BehaviorValueTransform, SUFTDQNLoss

parser = argparse.ArgumentParser(description=__doc__.split("\n")[1])
parser.add_argument("--device", default="cpu", help="where the networks run")
parser.add_argument("--steps", type=int, default=40_000, help="environment steps")
parser.add_argument("--seeds", type=int, default=2, help="runs with and without SUFT")
parser.add_argument("--plot", default="dqn_cartpole.png", help="where to save the learning curve")
args = parser.parse_args()
torch.set_num_threads(1)  # the network is too small to gain from more

# %%
# One run
# -------
# Everything here is unmodified TorchRL, except for the branch on ``use_suft``.


def train_agent(use_suft, seed):
    torch.manual_seed(seed)
    env = GymEnv("CartPole-v1", categorical_action_encoding=True).append_transform(RewardSum())
    env.set_seed(seed)
    spec = env.action_spec.to(args.device)

    network = MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU, device=args.device)
    actor = QValueActor(network, spec=spec)
    exploration = EGreedyModule(spec, eps_end=0.05, annealing_num_steps=4000, device=args.device)
    policy = TensorDictSequential(actor, exploration)

    # Attach to the whole policy, so that the stored value is that of the action taken.
    if use_suft:
        loss = SUFTDQNLoss(actor, action_space=spec, delay_value=False, suft_coeff=1.0)  # SUFT
        policy = BehaviorValueTransform.from_loss(loss).attach(policy)  # SUFT
    else:
        loss = DQNLoss(actor, action_space=spec, delay_value=False)

    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3, fused=True)
    buffer = ReplayBuffer(storage=LazyTensorStorage(4000, device=args.device), batch_size=32)
    collector = Collector(
        env,
        policy,
        frames_per_batch=4,
        total_frames=args.steps,
        init_random_frames=100,
        policy_device=args.device,
        env_device="cpu",
        auto_register_policy_transforms=False,
    )

    steps, returns = [], []
    progress = tqdm(total=args.steps, desc=f"{'SUFT' if use_suft else 'DQN '} seed {seed}")
    for batch in collector:
        done = batch["next", "done"][:, 0]
        steps += (progress.n + 1 + done.nonzero()[:, 0]).tolist()
        returns += batch["next", "episode_reward"][done, 0].tolist()
        progress.update(len(batch))
        buffer.extend(batch)
        exploration.step(len(batch))
        if len(buffer) >= 100:
            optimizer.zero_grad()
            loss(buffer.sample())["loss"].backward()  # with SUFT, "loss" includes the term
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 10)
            optimizer.step()
        collector.update_policy_weights_()
    progress.close()
    collector.shutdown()
    with torch.no_grad():
        mean_q = network(buffer["observation"]).amax(-1).mean().item()
    return steps, returns, mean_q


# %%
# The comparison
# --------------
# Single runs of DQN have high variance, so both arms get the same seeds. Two are too few for a
# significance test: ``suft demo`` runs ten and tests the difference.

scores, mean_qs = {}, {}
grid = np.linspace(0, args.steps, 200)
for name, color in [("DQN", "C0"), ("DQN + SUFT", "C1")]:
    curves, scores[name], mean_qs[name] = [], [], []
    for seed in range(args.seeds):
        steps, returns, mean_q = train_agent("SUFT" in name, seed)
        mean_returns = [fmean(returns[max(0, i - 19) : i + 1]) for i in range(len(returns))]
        curves.append(np.interp(grid, steps, mean_returns))
        scores[name].append(round(fmean(returns[-100:])))
        mean_qs[name].append(round(mean_q, 1))
        plt.plot(grid, curves[-1], color, alpha=0.2)
    plt.plot(grid, np.median(curves, axis=0), color, label=f"{name} (median)")

plt.gca().set(title="CartPole, no target network", xlabel="step", ylabel="return (mean of 20)")
plt.legend()
plt.savefig(args.plot)
for name, values in scores.items():
    print(f"{name}: mean of the last 100 episodes {values}, median {median(values)}")
    print(f"{name}: final mean Q {mean_qs[name]}; the discounted return is at most 100")
print(f"Saved {args.plot}")

# %%
# Conclusion
# ----------
# The term limits how fast Q changes, as a target network does. That helps here. With a target
# network or a larger buffer, it can slow learning instead.
#
# Further reading
# ---------------
# - ``docs/method.md`` for the term and its bound
# - The paper: https://arxiv.org/abs/2507.11269
