"""
A verdict on your own training script
=====================================

Whether SUFT helps depends on the task and on the pipeline, and a few runs are inconclusive.
``run_comparison`` calls your training function for the baseline and each coefficient on the same
seeds, in parallel, and writes the report of the ``suft`` command. It needs the extra
``experiments``. Each of the ten runs takes about two minutes on one core.

What you will learn:

- how to turn a training script into a function of a seed and a coefficient;
- how to run the comparison, continue it, and read its result.
"""

import argparse

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, RewardSum
from torchrl.modules import MLP, EGreedyModule, QValueActor

from torchrl_suft import BehaviorValueTransform, SUFTDQNLoss
from torchrl_suft.experiments import run_comparison

parser = argparse.ArgumentParser(description=__doc__.split("\n")[1])
parser.add_argument("--device", default="cpu", help="where the networks run")
parser.add_argument("--steps", type=int, default=40_000, help="environment steps")
parser.add_argument("--seeds", type=int, default=5, help="runs per arm; a verdict needs 5")
parser.add_argument("--out", default="runs/own-training-script", help="the output directory")
args = parser.parse_args()

# %%
# The training function
# ---------------------
# This is the DQN of ``dqn_cartpole.py``. The function takes ``seed`` and ``suft_coeff``, and yields
# ``(step, episode_return)`` whenever an episode ends. The baseline gets ``suft_coeff=0.0``, for
# which a SUFT loss equals TorchRL's, so both arms run the same code.
#
# Each call has its own process, which does not execute this script's top-level statements. So
# seeding, and set-up such as ``gymnasium.register``, belong inside the function.


def train(seed, suft_coeff):
    torch.manual_seed(seed)
    env = GymEnv("CartPole-v1", categorical_action_encoding=True).append_transform(RewardSum())
    env.set_seed(seed)
    spec = env.action_spec.to(args.device)

    network = MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU, device=args.device)
    actor = QValueActor(network, spec=spec)
    exploration = EGreedyModule(spec, eps_end=0.05, annealing_num_steps=4000, device=args.device)
    loss = SUFTDQNLoss(actor, action_space=spec, delay_value=False, suft_coeff=suft_coeff)
    policy = BehaviorValueTransform.from_loss(loss).attach(TensorDictSequential(actor, exploration))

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

    step = 0
    for batch in collector:
        for index in batch["next", "done"][:, 0].nonzero()[:, 0]:
            yield step + index + 1, batch["next", "episode_reward"][index]
        step += len(batch)
        buffer.extend(batch)
        exploration.step(len(batch))
        if len(buffer) >= 100:
            optimizer.zero_grad()
            loss(buffer.sample())["loss"].backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 10)
            optimizer.step()
        collector.update_policy_weights_()
    collector.shutdown()


# %%
# The comparison
# --------------
# The baseline always runs. ``suft_coeffs`` may list several values and ``"auto"``, and
# ``ray_address`` sends the runs to a cluster. Running the script again skips the finished runs, so
# ``--seeds 10`` adds five per arm. Another ``--steps`` needs another ``--out``: ``train`` reads it,
# and ``run_comparison`` raises an error instead of pooling the results.

result = run_comparison(
    train, args.out, suft_coeffs=[1.0], seeds=range(args.seeds), env="CartPole-v1"
)
print(result.report)

# %%
# The data
# --------
# ``result.returns`` is a pandas table with one row per episode, also saved as ``returns.csv``.

print(result.returns.groupby("arm")["return"].describe())

# %%
# Conclusion
# ----------
# Open ``report.html`` for the learning curves. "Inconclusive" means that the difference is not
# significant. Choose the number of seeds beforehand: adding seeds until a verdict appears produces
# false verdicts.
#
# Further reading
# ---------------
# - ``docs/command.md`` for all arguments of ``run_comparison``
# - ``docs/report.md`` for the statistics
# - ``tutorials/choosing_lambda.md`` for choosing a coefficient and checking the choice
