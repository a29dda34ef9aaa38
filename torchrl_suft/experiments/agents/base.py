"""What the agents share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from torchrl_suft.experiments.agents.optimizer import Adam
from torchrl_suft.experiments.agents.random_streams import StreamSpec
from torchrl_suft.experiments.config.settings import Settings
from torchrl_suft.experiments.envs.spec import get_env_spec


def name_tensors(prefix: str, params: TensorDictBase) -> dict[str, Tensor]:
    return {".".join([prefix, *key]): tensor for key, tensor in params.items(True, True)}


class Agent(ABC):
    """An algorithm for one seed. Its methods are traced, so they must not branch on tensor values.

    Random numbers are inputs: each key of ``policy_streams`` is an input of :meth:`act`, and each
    key of ``update_streams`` one of :meth:`update`.
    """

    actor: nn.Module  # the weights of policy.pt
    policy: TensorDictModuleBase  # explores, and records the behavior value
    loss: LossModule
    policy_streams: dict[str, StreamSpec]
    policy_out_keys: tuple[str, ...] = ("action", "behavior_value", "behavior_value_checksum")

    def __init__(self, settings: Settings, seed: int) -> None:
        self.settings, self.spec = settings, get_env_spec(settings)
        self.update_streams: dict[str, StreamSpec] = {}
        self.suft_options: dict[str, Any] = {
            "suft_coeff": settings.suft_coeff,
            "suft_max_coeff": settings.max_coeff if settings.auto else None,
            "suft_loss_function": settings.suft_loss_function,
        }
        # Everything that training changes, under the names that checkpoints use.
        self.state = {"update_count": torch.zeros(()), "metric_sums": torch.zeros(5)}
        self.build(seed)
        if settings.auto:
            self.state["suft_scale"] = next(self.loss.suft_scale.buffers())

    @abstractmethod
    def build(self, seed: int) -> None:
        """Creates the networks, the loss and the policy."""

    @abstractmethod
    def update(self, batch: TensorDictBase) -> None:
        """Takes one optimizer step on a batch of transitions."""

    @abstractmethod
    def get_deterministic_action(self, observation: Tensor) -> Tensor:
        """Returns the actions without exploration for a batch of observations."""

    @torch.no_grad()
    def act(self, inputs: TensorDictBase) -> dict[str, Tensor]:
        """Returns the action for a batch of one ``"observation"``, and what to store with it."""
        outputs = self.policy(inputs)
        return {key: outputs[key][0] for key in self.policy_out_keys}

    def make_optimizer(self, weights: Mapping[str, Tensor], clip_gradient: bool = True) -> Adam:
        max_grad_norm = self.settings.max_grad_norm if clip_gradient else None
        adam = Adam(weights, self.settings.learning_rate, self.settings.adam_eps, max_grad_norm)
        self.state |= {**weights, **adam.exp_avgs, **adam.exp_avg_sqs}
        return adam

    def autocast(self) -> torch.autocast:
        enabled = self.settings.precision == "bf16"
        return torch.autocast("cpu", torch.bfloat16, enabled, cache_enabled=False)

    @torch.no_grad()
    def finish_update(self, value_loss: Tensor) -> None:
        """Counts the update, given a ``value_loss`` that includes the weighted term.

        ``"metric_sums"`` gains the value loss alone, the term, its coefficient, its coverage and 1.
        """
        metrics = self.loss.get_suft_metrics()
        term = metrics["suft_term"]
        coeff = metrics.get("suft_coeff", torch.full_like(term, self.settings.max_coeff))
        if self.settings.suft_coeff:
            value_loss = value_loss - coeff * term
        row = [value_loss, term, coeff, metrics["suft_coverage"], term.new_ones(())]
        self.state["metric_sums"].add_(torch.stack(row))
        self.state["update_count"].add_(1)
