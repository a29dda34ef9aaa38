"""Times each SUFT loss against its parent: forward and backward, and the whole training loop.

The agents are those of the tests, with two hidden layers. The loop collects one transition per
update (64 for an on-policy loss) on CartPole or Pendulum. "Second pass" is the same loop with the
critic run again, as it would be without reading the parent's own prediction.
"""

import argparse
import sys
import warnings
from pathlib import Path

import torch
from overhead import Step, format_ratio, time_interleaved
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.objectives import LossModule

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import agents


def make_loop(
    name: str, batch_size: int, parent: bool = False, second_pass: bool = False
) -> tuple[list[Step], LossModule]:
    """Returns the steps of one training loop: collection, loss and optimizer."""
    agent = agents.make_agent(name, parent=parent)
    if second_pass:
        agent.loss._captures_outputs = False
    frame_count = 64 if name in agents.ON_POLICY else 1
    policy = agent.explorer if parent else agent.make_policy()
    batches = iter(Collector(agent.make_env, policy, frames_per_batch=frame_count))
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000), batch_size=batch_size)
    optimizer = torch.optim.Adam(agent.loss.parameters(), lr=0.0)
    sample: list[TensorDictBase] = []

    def collect_sample() -> None:
        buffer.extend(agent.add_targets(next(batches)))
        sample[:] = [buffer.sample()]

    def compute_gradients() -> None:
        agents.sum_losses(agent.loss(sample[0])).backward()

    def step_optimizer() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return [collect_sample, compute_gradients, step_optimizer], agent.loss


def time_loss(name: str, batch_size: int, seconds: float) -> None:
    parent, _ = make_loop(name, batch_size, parent=True)
    suft, loss = make_loop(name, batch_size)
    rounds = time_interleaved(parent, suft, seconds)
    cells = [format_ratio(rounds, slice(1, 2)), format_ratio(rounds), ""]
    if loss._captures_outputs:
        second_pass, _ = make_loop(name, batch_size, second_pass=True)
        cells[-1] = format_ratio(time_interleaved(parent, second_pass, seconds))
    print("|", " | ".join([type(loss).__name__, *cells]), "|", flush=True)


if __name__ == "__main__":
    one_per_loss: dict[str, str] = {}
    for name, spec in agents.SPECS.items():
        one_per_loss.setdefault(spec.parent, name)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(one_per_loss.values()))
    parser.add_argument("--seconds", type=float, default=4, help="for each figure")
    parser.add_argument("--width", type=int, default=256, help="of both hidden layers")
    parser.add_argument("--batch-size", type=int, default=256)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    agents.HIDDEN_SIZES[:] = [args.width] * 2
    print("| Loss | Forward and backward | Whole loop | With a second pass |\n|---|---|---|---|")
    for name in args.names:
        time_loss(name, args.batch_size, args.seconds)
