"""Plain TorchRL training loops with the paper's settings, with or without the two SUFT lines."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    AddStateIndependentNormalScale,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl import modules, objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorSpec
from torchrl.envs import DoubleToFloat, EnvBase, GymWrapper

import torchrl_suft

# The policy, then the positional and keyword arguments of the loss.
Networks = tuple[nn.Module, list[nn.Module], dict[str, Any]]


def make_env(env_id: str) -> EnvBase:
    if env_id.startswith("ALE/"):
        game = gym.wrappers.AtariPreprocessing(
            gym.make(f"ale_py:{env_id}", frameskip=1), frame_skip=16
        )
        env = gym.wrappers.FrameStackObservation(game, 4)
    else:
        env = gym.make(env_id)
    wrapped = GymWrapper(env, categorical_action_encoding=True)
    if env.observation_space.dtype == "float64":
        wrapped = wrapped.append_transform(DoubleToFloat())
    wrapped.set_seed(0)
    return wrapped


class NatureCNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        cnn = modules.ConvNet(4, None, [32, 64, 64], [8, 4, 3], [4, 2, 1], activation_class=nn.ReLU)
        self.layers = nn.Sequential(cnn, nn.Linear(3136, 512), nn.ReLU())

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.layers(frames / 255)


def make_mlp(
    input_size: int, output_size: int, width: int = 64, activation: type[nn.Module] = nn.ReLU
) -> nn.Module:
    return modules.MLP(
        input_size, output_size, num_cells=[width, width], activation_class=activation
    )


def make_dqn_networks(shape: torch.Size, spec: TensorSpec) -> Networks:
    is_image = len(shape) > 1
    net = (
        nn.Sequential(NatureCNN(), nn.Linear(512, spec.n))
        if is_image
        else make_mlp(shape[0], spec.n)
    )
    actor = modules.QValueActor(net, spec=spec)
    policy = TensorDictSequential(actor, modules.EGreedyModule(spec, 0.05, 0.05))
    return policy, [actor], {"action_space": spec}


def make_ppo_networks(shape: torch.Size, spec: TensorSpec) -> Networks:
    if len(shape) > 1:
        head = modules.ProbabilisticActor(
            TensorDictModule(nn.Linear(512, spec.n), ["hidden"], ["logits"]),
            ["logits"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        )
        trunk = TensorDictModule(NatureCNN(), ["observation"], ["hidden"])
        actor_critic = modules.ActorValueOperator(
            trunk, head, modules.ValueOperator(nn.Linear(512, 1), ["hidden"])
        )
        actor, critic = actor_critic.get_policy_operator(), actor_critic.get_value_operator()
    else:
        mean = make_mlp(shape[0], spec.shape[0], activation=nn.Tanh)
        net = nn.Sequential(mean, AddStateIndependentNormalScale(spec.shape))
        actor = modules.ProbabilisticActor(
            TensorDictModule(net, ["observation"], ["loc", "scale"]),
            ["loc", "scale"],
            distribution_class=modules.IndependentNormal,
            return_log_prob=True,
        )
        critic = modules.ValueOperator(make_mlp(shape[0], 1, activation=nn.Tanh))
    options = {"loss_critic_type": "l2", "normalize_advantage": True, "entropy_bonus": False}
    return actor, [actor, critic], options


def make_sac_networks(shape: torch.Size, spec: TensorSpec) -> Networks:
    net = nn.Sequential(make_mlp(shape[0], 2 * spec.shape[0], 256), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        distribution_class=modules.TanhNormal,
    )
    critic = modules.ValueOperator(
        make_mlp(shape[0] + spec.shape[0], 1, 256), ["observation", "action"]
    )
    return actor, [actor, critic], {"loss_function": "l2"}


# agent: networks, loss, steps per collection
AGENTS = {
    "dqn": (make_dqn_networks, "DQNLoss", 4),
    "ppo": (make_ppo_networks, "ClipPPOLoss", 2048),
    "sac": (make_sac_networks, "SACLoss", 1),
}


@dataclass
class Loop:
    """Collects ``steps`` frames per ``collect()``, by default the number in ``AGENTS``."""

    agent: str
    env_id: str
    use_suft: bool = False
    learning_rate: float = 3e-4
    steps: int | None = None
    device: str = "cpu"
    suft_coeff: str | None = None

    def __post_init__(self) -> None:
        torch.manual_seed(0)
        self.make_env = partial(make_env, self.env_id)
        env = self.make_env()
        make_networks, loss_name, steps = AGENTS[self.agent]
        self.steps = self.steps or steps
        self.policy, networks, options = make_networks(
            env.observation_spec["observation"].shape, env.action_spec.to(self.device)
        )
        for network in (self.policy, *networks):
            network.to(self.device)
        if self.use_suft:
            loss_class = getattr(torchrl_suft, f"SUFT{loss_name}")
            self.loss = loss_class(*networks, **options, suft_coeff=self.suft_coeff)
            transform = torchrl_suft.BehaviorValueTransform.from_loss(self.loss)
            self.policy = transform.attach(self.policy)
        else:
            self.loss = getattr(objectives, loss_name)(*networks, **options)
        devices = (
            {} if self.device == "cpu" else {"policy_device": self.device, "env_device": "cpu"}
        )
        self.batches = iter(
            Collector(
                env,
                self.policy,
                frames_per_batch=self.steps,
                auto_register_policy_transforms=False,
                **devices,
            )
        )
        self.optimizer = torch.optim.Adam(self.loss.parameters(), self.learning_rate)
        self.buffer = ReplayBuffer(storage=LazyTensorStorage(4000, device=self.device))
        if self.agent == "ppo":
            self.gae = objectives.value.GAE(
                gamma=0.99, lmbda=0.95, value_network=networks[1], device=self.device
            )
        elif self.agent == "sac":
            self.target_updater = objectives.SoftUpdate(self.loss, tau=0.005)
        else:
            self.target_updater = objectives.HardUpdate(
                self.loss, value_network_update_interval=2500
            )

    def collect(self) -> None:
        self.batch = next(self.batches)
        if self.agent != "ppo":
            self.buffer.extend(self.batch)

    def update(self) -> None:
        if self.agent != "ppo":
            self.minimize_loss(self.buffer.sample(32 if self.agent == "dqn" else 256))
            self.target_updater.step()
            return
        with torch.no_grad():
            rollout = self.gae(self.batch.to(self.device)).exclude("next", "collector")
        for _ in range(10):
            for rows in torch.randperm(len(rollout)).split(64):
                self.minimize_loss(rollout[rows])

    def minimize_loss(self, batch: TensorDictBase) -> None:
        self.optimizer.zero_grad()
        losses = [value for key, value in self.loss(batch).items() if key.startswith("loss")]
        sum(losses[1:], losses[0]).backward()
        if self.agent != "sac":
            nn.utils.clip_grad_norm_(self.loss.parameters(), 10 if self.agent == "dqn" else 0.5)
        self.optimizer.step()
