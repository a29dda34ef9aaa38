"""SAC with two critics and a learned temperature. Actions lie in [-1, 1]."""

from collections import OrderedDict

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import SoftUpdate

from torchrl_suft import BehaviorValueTransform, SUFTSACLoss
from torchrl_suft.experiments.agents.base import Agent, name_tensors
from torchrl_suft.experiments.agents.distributions import TanhNormal
from torchrl_suft.experiments.agents.networks import make_encoder, make_mlp
from torchrl_suft.experiments.agents.random_streams import StreamSpec


class Critic(nn.Module):
    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.head(torch.cat([self.encoder(observation), action], -1))


class SACAgent(Agent):
    def build(self, seed: int) -> None:
        settings, action_size = self.settings, self.spec.action_size
        encoder, feature_count = make_encoder(settings, seed)
        head = make_mlp(settings, seed, "actor", (feature_count, 2 * action_size))
        self.actor = nn.Sequential(OrderedDict(encoder=encoder, head=head))
        network = TensorDictModule(self.actor, ["observation"], ["parameters"])
        critics = [
            Critic(
                make_encoder(settings, seed, f"{purpose}-cnn")[0],
                make_mlp(settings, seed, purpose, (feature_count + action_size, 1)),
            )
            for purpose in ("q1", "q2")
        ]
        self.loss = loss = SUFTSACLoss(
            ProbabilisticActor(network, ["parameters", "noise"], distribution_class=TanhNormal),
            [ValueOperator(critic, in_keys=["observation", "action"]) for critic in critics],
            loss_function=settings.loss_function,
            alpha_init=settings.initial_temperature,
            target_entropy=-float(action_size),
            **self.suft_options,
        )
        loss.make_value_estimator(gamma=settings.gamma)
        in_keys = ["parameters", "noise", "uniform", "step"]
        exploration = TensorDictModule(self._explore, in_keys, ["action"])
        transform = BehaviorValueTransform.from_loss(loss)
        self.policy = transform.attach(TensorDictSequential(network, exploration))
        self.policy_streams = {
            "noise": StreamSpec("explore", "standard_normal", (action_size,)),
            "uniform": StreamSpec("warm-up", "random", (action_size,)),
        }
        noise_shape = (2, settings.batch_size, action_size)
        self.update_streams = {"noises": StreamSpec("update", "standard_normal", noise_shape)}
        self.target_updater = SoftUpdate(loss, tau=settings.tau)
        self.state |= name_tensors("target", loss.target_qvalue_network_params["module"])
        critic_weights = name_tensors("critics", loss.qvalue_network_params["module"])
        actor_weights = {**dict(self.actor.named_parameters("actor")), "log_alpha": loss.log_alpha}
        self.critic_optimizer = self.make_optimizer(critic_weights, clip_gradient=False)
        self.actor_optimizer = self.make_optimizer(actor_weights, clip_gradient=False)

    def _explore(self, parameters: Tensor, noise: Tensor, uniform: Tensor, step: Tensor) -> Tensor:
        action = TanhNormal(parameters, noise).rsample_and_log_prob(torch.Size())[0]
        return torch.where(step[:, None] < self.settings.learning_starts, 2 * uniform - 1, action)

    def update(self, batch: TensorDictBase) -> None:
        batch["next", "done"] = batch["next", "terminated"]  # a time limit is bootstrapped
        batch["noise"], batch["next", "noise"] = batch["noises"].unbind(1)
        with self.autocast():
            critic_loss = self.loss.qvalue_v2_loss(batch)[0]
        self.critic_optimizer.minimize_loss(critic_loss, self.state["update_count"])
        # The actor's loss uses the updated critics, as in the paper's code.
        with self.autocast():
            actor_loss, metadata = self.loss.actor_loss(batch)
        alpha_loss = self.loss.alpha_loss(metadata["log_prob"]).mean()
        self.actor_optimizer.minimize_loss(actor_loss + alpha_loss, self.state["update_count"])
        self.target_updater.step()
        self.finish_update(critic_loss)

    def get_deterministic_action(self, observation: Tensor) -> Tensor:
        return self.actor(observation).chunk(2, -1)[0].tanh()
