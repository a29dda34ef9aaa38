"""DQN without a target network, with one, and double DQN."""

from collections import OrderedDict

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import QValueActor
from torchrl.objectives import HardUpdate
from torchrl.objectives.value import TD0Estimator

from torchrl_suft import BehaviorValueTransform, SUFTDQNLoss
from torchrl_suft.experiments.agents.base import Agent, name_tensors
from torchrl_suft.experiments.agents.networks import make_encoder, make_mlp
from torchrl_suft.experiments.agents.random_streams import StreamSpec


class DQNAgent(Agent):
    def build(self, seed: int) -> None:
        settings = self.settings
        encoder, feature_count = make_encoder(settings, seed)
        head = make_mlp(settings, seed, "q", (feature_count, self.spec.action_size))
        self.actor = nn.Sequential(OrderedDict(encoder=encoder, head=head))
        q_network = QValueActor(self.actor, in_keys=["observation"], action_space="categorical")
        self.loss = SUFTDQNLoss(
            q_network,
            action_space="categorical",
            loss_function=settings.loss_function,
            delay_value=settings.agent != "dqn-no-target",
            double_dqn=settings.agent == "double-dqn",
            **self.suft_options,
        )
        # A transition is sampled several times between target updates, which a CNN makes costly.
        self.caches_next_values = settings.agent == "dqn" and settings.family == "atari"
        if self.caches_next_values:  # the loss then reads evaluate_target's output from "next"
            self.loss.make_value_estimator(TD0Estimator(gamma=settings.gamma, value_network=None))
        else:
            self.loss.make_value_estimator(gamma=settings.gamma)
        exploration = TensorDictModule(self._explore, ["action", "uniform", "step"], ["action"])
        transform = BehaviorValueTransform.from_loss(self.loss)
        self.policy = transform.attach(TensorDictSequential(q_network, exploration))
        self.policy_streams = {"uniform": StreamSpec("explore", "random", (2,))}
        self.optimizer = self.make_optimizer(dict(self.actor.named_parameters("actor")))
        if self.loss.delay_value:
            self.target_updater = HardUpdate(self.loss, value_network_update_interval=1)
            targets = self.loss.target_value_network_params["module", "0", "module"]
            self.state |= name_tensors("target", targets)

    def _explore(self, greedy_action: Tensor, uniform: Tensor, step: Tensor) -> Tensor:
        settings = self.settings
        progress = (step / settings.exploration_steps).clamp_max(1)
        epsilon = settings.epsilon_start + progress * (
            settings.epsilon_end - settings.epsilon_start
        )
        is_random = (uniform[:, 0] < epsilon) | (step < settings.learning_starts)
        return torch.where(is_random, (uniform[:, 1] * self.spec.action_size).long(), greedy_action)

    def update(self, batch: TensorDictBase) -> None:
        batch["next", "done"] = batch["next", "terminated"]  # a time limit is bootstrapped
        with self.autocast():
            loss = self.loss(batch)["loss"]
        self.optimizer.minimize_loss(loss, self.state["update_count"])
        self.finish_update(loss)

    @torch.no_grad()
    def evaluate_target(self, inputs: TensorDictBase) -> dict[str, Tensor]:
        network = self.loss.value_network
        with self.autocast(), self.loss.target_value_network_params.to_module(network):
            return {"state_value": network(inputs["next"])["chosen_action_value"]}

    def update_target(self, _: TensorDictBase) -> None:
        self.target_updater.step()

    def get_deterministic_action(self, observation: Tensor) -> Tensor:
        return self.actor(observation).argmax(-1)
