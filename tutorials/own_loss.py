"""
SUFT in a loss of your own
==========================

The SUFT losses are wrappers around one function, ``suft_term``. Here we add it to a hand-written
Expected SARSA, an agent that TorchRL has no loss for and that the paper did not test.

What you will learn:

- how to record behavior values without a SUFT loss;
- how to add the term to any value loss, in the lines marked ``# SUFT``;
- how ``SUFTMixin`` does the same for a ``LossModule``.
"""

import argparse
from statistics import fmean

import matplotlib.pyplot as plt
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, RewardSum
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import LossModule
from tqdm import tqdm

from torchrl_suft import BehaviorValueTransform, SUFTMixin, ValuePredictor, suft_term

parser = argparse.ArgumentParser(description=__doc__.split("\n")[1])
parser.add_argument("--device", default="cpu", help="where the networks run")
parser.add_argument("--steps", type=int, default=40_000, help="environment steps")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="own_loss.png", help="where to save the learning curve")
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)  # the network is too small to gain from more

env = GymEnv("CartPole-v1", categorical_action_encoding=True).append_transform(RewardSum())
env.set_seed(args.seed)
spec = env.action_spec.to(args.device)
network = MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU, device=args.device)
actor = QValueActor(network, spec=spec)
exploration = EGreedyModule(spec, eps_end=0.05, annealing_num_steps=4000, device=args.device)

# %%
# Recording
# ---------
# Without a SUFT loss, specify the network and its output. ``action_space`` means that the output
# has one value per action; omit it for a network that gives V(s) or Q(s, a) directly.

transform = BehaviorValueTransform(actor, "action_value", action_space=spec)
policy = transform.attach(TensorDictSequential(actor, exploration))  # SUFT

# %%
# The loss
# --------
# Pass ``suft_term`` the prediction that you already have, from the network that is being trained
# and not from a target network. Its shape must be that of the stored value, ``[batch, 1]``. The
# mask excludes rows whose stored value was not computed for them, such as zero-filled ones.


def compute_td_loss(batch):
    value = network(batch["observation"]).gather(-1, batch["action"].unsqueeze(-1))
    with torch.no_grad():
        next_values = network(batch["next", "observation"])
        expected = next_values.amax(-1, keepdim=True).lerp(
            next_values.mean(-1, True), exploration.eps
        )
        target = batch["next", "reward"] + 0.99 * ~batch["next", "terminated"] * expected
    return torch.nn.functional.mse_loss(value, target), value


def compute_loss(batch):
    td_loss, value = compute_td_loss(batch)
    term = suft_term(value, batch["behavior_value"], "l2", mask=transform.get_mask(batch))  # SUFT
    return td_loss + 1.0 * term  # SUFT


# %%
# Training
# --------

optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)
buffer = ReplayBuffer(storage=LazyTensorStorage(2000, device=args.device), batch_size=32)
collector = Collector(
    env,
    policy,
    frames_per_batch=4,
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
    buffer.extend(batch)
    exploration.step(len(batch))
    optimizer.zero_grad()
    compute_loss(buffer.sample()).backward()
    optimizer.step()
    collector.update_policy_weights_()
progress.close()
collector.shutdown()

plt.plot(steps, returns, ".", alpha=0.3, label="episodes")
plt.plot(
    steps, [fmean(returns[max(0, i - 9) : i + 1]) for i in range(len(steps))], label="mean of 10"
)
plt.gca().set(title="Expected SARSA with SUFT on CartPole", xlabel="step", ylabel="return")
plt.legend()
plt.savefig(args.plot)
print(f"Last returns: {[round(value) for value in returns[-10:]]}. Saved {args.plot}")

# %%
# The same with a LossModule
# --------------------------
# If your loss is a ``LossModule``, leave it as it is and subclass it with ``SUFTMixin`` first among
# the bases. Name the output that gains the term, and describe the critic with a ``ValuePredictor``.


class ExpectedSarsaLoss(LossModule):
    def __init__(self, value_network):
        super().__init__()
        self.value_network = value_network

    def forward(self, tensordict):
        return TensorDict(loss=compute_td_loss(tensordict)[0])


class SUFTExpectedSarsaLoss(SUFTMixin, ExpectedSarsaLoss):
    suft_loss_key = "loss"

    def make_value_predictor(self):
        return ValuePredictor(self.value_network, "action_value", action_space=spec)


# %%
# The subclass takes ``suft_coeff``, applies the mask, outputs ``suft_term`` and ``suft_coverage``,
# and works with ``from_loss``, at the cost of a second pass through the critic. Its ``"loss"``
# equals that of the function above, unless rows are masked: the module's mean counts them as 0.

loss_module = SUFTExpectedSarsaLoss(actor, suft_coeff=1.0)
policy = BehaviorValueTransform.from_loss(loss_module).attach(
    TensorDictSequential(actor, exploration)
)
batch = buffer.sample()
print(f"Function: {compute_loss(batch):.4f}, module: {loss_module(batch)['loss']:.4f}")

# %%
# Conclusion
# ----------
# Any agent with a Q or V network can use SUFT. ``suft_term`` also takes ``reduction="none"`` if you
# weight rows yourself.
#
# Further reading
# ---------------
# - ``docs/api.md`` for the arguments of ``suft_term``, ``SUFTMixin`` and ``ValuePredictor``
# - The paper: https://arxiv.org/abs/2507.11269
