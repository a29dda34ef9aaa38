"""
DQN with SUFT on Atari, from pixels
===================================

This is the paper's main setting: a DQN with no target network and only 4,000 transitions of replay.

What you will learn:

- that the two SUFT lines, marked ``# SUFT``, are the same for a convolutional network;
- that recording costs DQN no extra forward pass, and four bytes per transition.
"""

import argparse
from statistics import fmean

import gymnasium as gym
import matplotlib.pyplot as plt
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper, RewardSum, SignTransform
from torchrl.modules import EGreedyModule, QValueActor
from tqdm import tqdm

from torchrl_suft import BehaviorValueTransform, SUFTDQNLoss

parser = argparse.ArgumentParser(description=__doc__.split("\n")[1])
parser.add_argument("--device", default="cpu", help="where the networks run")
parser.add_argument("--steps", type=int, default=20_000, help="environment steps")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--game", default="Boxing")
parser.add_argument("--plot", default="dqn_atari.png", help="where to save the learning curve")
args = parser.parse_args()
torch.manual_seed(args.seed)

# %%
# The game
# --------
# One step lasts 16 emulator frames, as it does in the paper; the usual choice is 4. The agent
# learns from clipped rewards, and the plot shows the unclipped score.

game = gym.make(f"ale_py:ALE/{args.game}-v5", frameskip=1)
game = FrameStackObservation(AtariPreprocessing(game, frame_skip=16), 4)
env = GymWrapper(game, categorical_action_encoding=True)
env = env.append_transform(RewardSum()).append_transform(SignTransform(["reward"]))
env.set_seed(args.seed)
spec = env.action_spec.to(args.device)

# %%
# The agent
# ---------
# Frames stay bytes until they reach the network, which keeps the buffer small.


class NatureCNN(nn.Sequential):
    def forward(self, frames):
        images = frames.reshape(-1, 4, 84, 84).contiguous(memory_format=torch.channels_last)
        return super().forward(images / 255).reshape(*frames.shape[:-3], -1)


network = NatureCNN(
    *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU()),
    *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
    *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
    *(nn.Linear(3136, 512), nn.ReLU()),
    nn.Linear(512, spec.n),
).to(args.device)
actor = QValueActor(network, spec=spec)
exploration = EGreedyModule(spec, eps_end=0.05, annealing_num_steps=10_000, device=args.device)
policy = TensorDictSequential(actor, exploration)

loss = SUFTDQNLoss(actor, action_space=spec, delay_value=False, suft_coeff=1.0)  # SUFT
policy = BehaviorValueTransform.from_loss(loss).attach(policy)  # SUFT

# %%
# Training
# --------
# The policy has just computed Q for every action, so recording only selects one entry.

optimizer = torch.optim.Adam(loss.parameters(), lr=1e-4, fused=True)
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
progress = tqdm(total=args.steps)
for batch in collector:
    done = batch["next", "done"][:, 0]
    steps += (progress.n + 1 + done.nonzero()[:, 0]).tolist()
    returns += batch["next", "episode_reward"][done, 0].tolist()
    progress.update(len(batch))
    buffer.extend(batch)
    exploration.step(len(batch))
    if len(buffer) >= 100:
        out = loss(buffer.sample())
        optimizer.zero_grad()
        out["loss"].backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 10)
        optimizer.step()
        progress.set_postfix(suft_term=float(out["suft_term"]), refresh=False)
    collector.update_policy_weights_()
progress.close()
collector.shutdown()

plt.plot(steps, returns, ".", alpha=0.3, label="episodes")
plt.plot(
    steps, [fmean(returns[max(0, i - 9) : i + 1]) for i in range(len(steps))], label="mean of 10"
)
plt.gca().set(title=f"DQN with SUFT on {args.game}", xlabel="step", ylabel="return")
plt.legend()
plt.savefig(args.plot)
print(f"Last returns: {[round(value) for value in returns[-10:]]}. Saved {args.plot}")

# %%
# Conclusion
# ----------
# A few minutes on a CPU exercise the pipeline, but do not train a good policy: on Boxing, the
# first greedy policies score below a random one. The paper trains for 400,000 steps. Set
# ``suft_coeff=0`` for the baseline, which is then exactly ``DQNLoss``.
#
# Further reading
# ---------------
# - ``docs/pipelines.md`` for other collectors, buffers and devices
# - The paper: https://arxiv.org/abs/2507.11269
