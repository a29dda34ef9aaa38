"""The base of the losses with a state-value critic and a precomputed target."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor

from torchrl_suft.modules.predictor import ValuePredictor, get_heads
from torchrl_suft.modules.utils import iter_steps, truncate_steps
from torchrl_suft.objectives.common import SUFTMixin


class SUFTOnPolicyMixin(SUFTMixin):
    """Adds the term to the unreduced ``loss_critic``, inside ``critic_coeff``."""

    default_suft_coeff = 1.8
    suft_loss_key = "loss_critic"
    _distance_attribute = "loss_critic_type"
    _adds_term_in_forward = False
    _critic_reads_actor_outputs = True

    def _has_critic_loss(self) -> bool:
        return self.critic_network is not None and bool(getattr(self, "critic_coeff", 1))

    def make_value_predictor(self) -> ValuePredictor:
        """Returns the state-value critic, after any trunk that only the actor contains."""
        self._check_has_critic()
        actor, critic, key = self.actor_network, self.critic_network, self.tensor_keys.value
        features = set(critic.in_keys).intersection(actor.out_keys).difference(actor.in_keys)
        features.difference_update(getattr(actor, "dist_sample_keys", ()))
        if features and self._critic_reads_actor_outputs:
            trunk = truncate_steps(list(iter_steps(actor)), features)
            return ValuePredictor(TensorDictSequential(*trunk, critic), key)
        return ValuePredictor(
            critic, key, params=self.critic_network_params if self.functional else None
        )

    def loss_critic(self, tensordict: TensorDictBase) -> tuple[Any, ...]:
        """Returns the parent's unreduced critic loss with the term added, and its statistics."""
        if not self._has_predictor:
            return super().loss_critic(tensordict)
        (loss, *statistics), value, _ = self._run_parent(super().loss_critic, tensordict)
        target_value = tensordict.get(self.tensor_keys.value_target)
        if self._suft_is_auto:
            target_value = self._suft_predictor.readout([target_value], tensordict)
        return self._add_term(loss, value, target_value, tensordict), *statistics

    def _reduce_distances(self, distances: Tensor, tensordict: TensorDictBase) -> Tensor:
        # There is one critic, whose outputs the parent averages as if each were a row.
        return self._reduce_loss(distances.detach(), tensordict).squeeze(-1)

    def _add_weighted(self, loss: Any, weight: Tensor, term: Tensor, distances: Tensor) -> Any:
        weight = weight * getattr(self, "critic_coeff", 1)
        if isinstance(loss, Tensor):
            if distances.ndim > loss.ndim:  # the critic's output has no trailing dimension
                return loss.unsqueeze(-1).addcmul(weight, distances.to(loss.dtype)).squeeze(-1)
            return loss.addcmul(weight, distances.to(loss.dtype))
        heads = get_heads(loss)
        parts = (weight * distances).split([head.shape[-1] for head in heads.values()], -1)
        for (key, head), part in zip(heads.items(), parts, strict=True):
            loss.set(key, head + part.to(head.dtype))
        return loss

    def _get_one_step_reward(self, tensordict: TensorDictBase) -> None:
        """Returns ``None``: the target may have come from any estimator, outside the loss."""
