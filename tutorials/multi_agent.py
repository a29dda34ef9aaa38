"""
Multi-agent PPO with SUFT
=========================

In MAPPO each agent acts on its own observation, while a centralized critic sees those of all
agents. SUFT stores that critic's value for each agent. The paper did not test multi-agent training.

What you will learn:

- the two SUFT lines for MAPPO, marked ``# SUFT``;
- how to store the behavior value in the group of the agents, beside their other entries.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, StepCounter
from torchrl.modules import IndependentNormal, MultiAgentMLP, ProbabilisticActor
from torchrl.objectives.value import MultiAgentGAE
from tqdm import tqdm

from torchrl_suft import BehaviorValueTransform, SUFTMAPPOLoss

parser = argparse.ArgumentParser(description=__doc__.split("\n")[1])
parser.add_argument("--device", default="cpu", help="where the environment and the networks run")
parser.add_argument("--steps", type=int, default=64_000, help="environment steps")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="multi_agent.png", help="where to save the learning curve")
args = parser.parse_args()
torch.set_num_threads(1)  # the networks are too small to gain from more

AGENT_COUNT, ENV_COUNT, EPISODE_LENGTH = 3, 64, 25

# %%
# The environment
# ---------------
# Each agent moves in a plane and observes its offset from its own goal. The team has one reward,
# minus the mean distance to the goals, which no agent can predict from its own observation.
# Per-agent entries are in the ``"agents"`` group, as in TorchRL's VMAS wrapper.


class NavigationEnv(EnvBase):
    def __init__(self, device):
        super().__init__(batch_size=[ENV_COUNT], device=device)
        vector = Unbounded((ENV_COUNT, AGENT_COUNT, 2), device=device)
        group = {"shape": vector.shape[:2]}
        self.observation_spec = Composite(
            agents=Composite(observation=vector, **group), shape=self.batch_size
        )
        self.action_spec = Composite(
            agents=Composite(action=vector, **group), shape=self.batch_size
        )
        self.reward_spec = Unbounded((ENV_COUNT, 1))
        self.done_spec = Categorical(2, (ENV_COUNT, 1), dtype=torch.bool)

    def _reset(self, tensordict):
        state = self.observation_spec.zero()
        state["agents", "observation"].uniform_(-1, 1)
        return state.update(self.full_done_spec.zero())

    def _step(self, tensordict):
        agents = tensordict["agents"]
        offset = agents["observation"] + 0.1 * agents["action"].clamp(-1, 1)
        return self.full_done_spec.zero().update(
            {
                "agents": TensorDict(observation=offset, batch_size=agents.shape),
                "reward": -offset.norm(dim=-1).mean(-1, keepdim=True),
            }
        )

    def _set_seed(self, seed):
        torch.manual_seed(seed)


env = NavigationEnv(args.device).append_transform(StepCounter(EPISODE_LENGTH))
env.set_seed(args.seed)

# %%
# The networks
# ------------
# The agents share their weights. ``centralized=True`` on the critic is what makes this MAPPO; for
# IPPO, set it to ``False`` and use ``SUFTIPPOLoss``.

options = {"n_agents": AGENT_COUNT, "share_params": True, "depth": 2, "num_cells": 64}
network = nn.Sequential(
    MultiAgentMLP(2, 2, centralized=False, device=args.device, **options),
    AddStateIndependentNormalScale(2, device=args.device),
)
distribution_keys = [("agents", "loc"), ("agents", "scale")]
actor = ProbabilisticActor(
    TensorDictModule(network, [("agents", "observation")], distribution_keys),
    distribution_keys,
    [env.action_key],
    distribution_class=IndependentNormal,
    return_log_prob=True,
)
critic = TensorDictModule(
    MultiAgentMLP(2, 1, centralized=True, device=args.device, **options),
    [("agents", "observation")],
    [("agents", "state_value")],
)

# %%
# The loss
# --------
# Set the keys before ``from_loss``, which reads them. The policy then runs the centralized critic
# during collection and writes ``("agents", "behavior_value")``, shaped ``[*batch, n_agents, 1]``.
# The actions do not depend on it, so you can deploy ``actor`` alone.

loss = SUFTMAPPOLoss(actor, critic, loss_critic_type="l2", suft_coeff=1.8)  # SUFT
loss.set_keys(
    action=env.action_key,
    sample_log_prob=actor.log_prob_key,
    value=("agents", "state_value"),
    behavior_value=("agents", "behavior_value"),
)
policy = BehaviorValueTransform.from_loss(loss).attach(actor)  # SUFT

# %%
# Training
# --------
# ``MultiAgentGAE`` broadcasts the team's reward to the agents. Each batch holds one whole episode
# of every environment.

advantage = MultiAgentGAE(gamma=0.9, lmbda=0.9, value_network=critic, device=args.device)
advantage.set_keys(value=("agents", "state_value"))
optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
collector = Collector(
    env,
    policy,
    frames_per_batch=ENV_COUNT * EPISODE_LENGTH,
    total_frames=args.steps,
    auto_register_policy_transforms=False,
)

steps, returns = [], []
progress = tqdm(total=args.steps)
for batch in collector:
    progress.update(batch.numel())
    steps.append(progress.n)
    returns.append(batch["next", "reward"].sum(1).mean().item())
    with torch.no_grad():
        rollout = advantage(batch).reshape(-1)
    for _ in range(4):
        for minibatch in rollout[torch.randperm(len(rollout))].split(200):
            out = loss(minibatch)
            optimizer.zero_grad()
            # "loss_critic" includes the term.
            (out["loss_objective"] + out["loss_entropy"] + out["loss_critic"]).backward()
            optimizer.step()
    progress.set_postfix(suft_term=float(out["suft_term"]))
    collector.update_policy_weights_()
progress.close()
collector.shutdown()

plt.plot(steps, returns)
plt.gca().set(title="MAPPO with SUFT", xlabel="step", ylabel=f"return (mean of {ENV_COUNT})")
plt.savefig(args.plot)
print(f"Mean return: {returns[0]:.1f} initial, {returns[-1]:.1f} final. Saved {args.plot}")

# %%
# Conclusion
# ----------
# Multi-agent training takes the same two lines as any other. For value decomposition,
# ``SUFTQMixerLoss`` stores one mixed Q value for the team instead of one value per agent.
#
# Further reading
# ---------------
# - ``docs/hydra.md`` for TorchRL's multi-agent trainer configs, which run on VMAS
# - MAPPO: https://arxiv.org/abs/2103.01955
# - The paper: https://arxiv.org/abs/2507.11269
