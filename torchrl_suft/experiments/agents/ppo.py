"""PPO with clipping, for discrete and continuous actions."""

from collections import OrderedDict
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    set_skip_existing,
)
from torch import Tensor, nn
from torchrl.modules import ValueOperator

from torchrl_suft import BehaviorValueTransform, SUFTClipPPOLoss
from torchrl_suft.experiments.agents.base import Agent
from torchrl_suft.experiments.agents.distributions import (
    Categorical,
    DiagonalNormal,
    MultiCategorical,
)
from torchrl_suft.experiments.agents.networks import make_encoder, make_mlp
from torchrl_suft.experiments.agents.random_streams import StreamSpec


class PPOAgent(Agent):
    policy_out_keys = (*Agent.policy_out_keys, "action_log_prob")

    def build(self, seed: int) -> None:
        settings, spec = self.settings, self.spec
        encoder, feature_count = make_encoder(settings, seed)
        head = make_mlp(settings, seed, "actor", (feature_count, spec.action_size), 0.01)
        critic = make_mlp(settings, seed, "critic", (feature_count, 1))
        self.actor = nn.Sequential(OrderedDict(encoder=encoder, head=head))
        self.log_std = nn.Parameter(torch.zeros(spec.action_size))
        if not spec.is_discrete:
            self.actor.register_parameter("log_std", self.log_std)
        steps = [
            TensorDictModule(encoder, ["observation"], ["features"]),
            TensorDictModule(head, ["features"], ["parameters"]),
        ]
        distribution = ProbabilisticTensorDictModule(
            ["parameters"], ["action"], distribution_class=self._make_distribution
        )
        self.loss = SUFTClipPPOLoss(
            ProbabilisticTensorDictSequential(*steps, distribution),
            ValueOperator(critic, in_keys=["features"]),
            clip_epsilon=settings.clip_range,
            critic_coeff=settings.value_coeff,
            entropy_bonus=False,  # TorchRL's branches on a tensor's value, so update() adds it
            loss_critic_type=settings.loss_function,
            log_explained_variance=False,
            functional=False,
            **self.suft_options,
        )
        sampler = TensorDictModule(
            self._sample_action, ["parameters", "noise"], ["action", "action_log_prob"]
        )
        transform = BehaviorValueTransform.from_loss(self.loss)
        self.policy = transform.attach(TensorDictSequential(*steps, sampler))
        noise_kind: Any = "random" if spec.is_discrete else "standard_normal"
        self.policy_streams = {"noise": StreamSpec("explore", noise_kind, (spec.action_size,))}
        weights = [*self.actor.named_parameters("actor"), *critic.named_parameters("critic.head")]
        self.optimizer = self.make_optimizer(dict(weights))

    def _make_distribution(self, parameters: Tensor) -> Any:
        if self.spec.is_multi_discrete:
            return MultiCategorical(parameters, self.spec.action_choices)
        if self.spec.is_discrete:
            return Categorical(parameters)
        return DiagonalNormal(parameters, self.log_std)

    def _sample_action(self, parameters: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        distribution = self._make_distribution(parameters)
        action = distribution.transform_noise(noise)
        return action, distribution.log_prob(action)

    def update(self, batch: TensorDictBase) -> None:
        settings, advantage = self.settings, batch["advantage"]
        if len(advantage) > 1:
            batch["advantage"] = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        with self.autocast():
            distribution = self.loss.actor_network.get_dist(batch)
            with set_skip_existing(True):  # reuses the actor's outputs
                losses = self.loss(batch)
        loss = losses["loss_objective"] + losses["loss_critic"]
        if settings.entropy_coeff:
            loss = loss - settings.entropy_coeff * distribution.entropy().mean()
        self.optimizer.minimize_loss(loss, self.state["update_count"])
        self.finish_update(losses["loss_critic"] / settings.value_coeff)

    def get_deterministic_action(self, observation: Tensor) -> Tensor:
        return self._make_distribution(self.actor(observation)).mode
