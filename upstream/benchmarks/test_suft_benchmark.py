"""Times the SUFT losses against their parents, on the same networks and batch."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.data import Bounded
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, DQNLoss, SACLoss, SoftUpdate

from torchrl_suft import BehaviorValueTransform, SUFTClipPPOLoss, SUFTDQNLoss, SUFTSACLoss

OBSERVATION_SIZE, ACTION_SIZE, BATCH_SIZE = 8, 4, 128


def make_mlp(in_features, out_features):
    return MLP(in_features, out_features, depth=3, num_cells=128)


def make_gaussian_actor():
    network = torch.nn.Sequential(
        make_mlp(OBSERVATION_SIZE, 2 * ACTION_SIZE), NormalParamExtractor()
    )
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=Bounded(-1, 1, (ACTION_SIZE,)),
        distribution_class=TanhNormal,
        return_log_prob=True,
    )


def make_dqn(loss_class):
    actor = QValueActor(make_mlp(OBSERVATION_SIZE, ACTION_SIZE), action_space="categorical")
    loss = loss_class(actor, action_space="categorical")
    SoftUpdate(loss, tau=0.005)
    return actor, loss


def make_ppo(loss_class):
    actor = make_gaussian_actor()
    return actor, loss_class(actor, ValueOperator(make_mlp(OBSERVATION_SIZE, 1)))


def make_sac(loss_class):
    actor = make_gaussian_actor()
    critic = ValueOperator(make_mlp(OBSERVATION_SIZE + ACTION_SIZE, 1), ["observation", "action"])
    loss = loss_class(actor, critic)
    SoftUpdate(loss, tau=0.005)
    return actor, loss


AGENTS = {
    "dqn": (make_dqn, DQNLoss, SUFTDQNLoss),
    "ppo": (make_ppo, ClipPPOLoss, SUFTClipPPOLoss),
    "sac": (make_sac, SACLoss, SUFTSACLoss),
}


@torch.no_grad()
def make_batch(policy):
    batch = {
        "observation": torch.randn(BATCH_SIZE, OBSERVATION_SIZE),
        "advantage": torch.randn(BATCH_SIZE, 1),
        "value_target": torch.randn(BATCH_SIZE, 1),
        ("next", "observation"): torch.randn(BATCH_SIZE, OBSERVATION_SIZE),
        ("next", "reward"): torch.randn(BATCH_SIZE, 1),
        ("next", "done"): torch.zeros(BATCH_SIZE, 1, dtype=torch.bool),
        ("next", "terminated"): torch.zeros(BATCH_SIZE, 1, dtype=torch.bool),
    }
    return policy(TensorDict(batch, BATCH_SIZE))


@pytest.mark.parametrize("use_suft", [False, True], ids=["parent", "suft"])
@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compile"])
@pytest.mark.parametrize("agent", AGENTS)
def test_suft_loss_speed(benchmark, agent, compile, use_suft):
    make_agent, parent_class, suft_class = AGENTS[agent]
    torch.manual_seed(0)
    with torch.device("cuda:0" if torch.cuda.is_available() else "cpu"):
        policy, loss = make_agent(suft_class if use_suft else parent_class)
        if use_suft:
            policy = BehaviorValueTransform.from_loss(loss).attach(policy)
        batch = make_batch(policy)
    loss(batch)  # builds the value estimator before compilation
    torch.compiler.reset()
    compute_loss = torch.compile(loss, fullgraph=True) if compile else loss

    def run_forward_and_backward():
        output = compute_loss(batch)
        sum(value for key, value in output.items() if key.startswith("loss")).backward()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return output

    benchmark.group = f"suft-{agent}-{'compile' if compile else 'eager'}"
    output = benchmark.pedantic(
        run_forward_and_backward, setup=loss.zero_grad, warmup_rounds=5, rounds=50
    )
    if use_suft:
        assert output["suft_coverage"] == 1
