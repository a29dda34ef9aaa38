"""Writes behavior values and their checksums."""

from __future__ import annotations

from copy import copy

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from torchrl_suft.modules.checksum import NO_VALUE
from torchrl_suft.modules.critics import ModuleCritic, StackedCritic
from torchrl_suft.modules.predictor import ValuePredictor
from torchrl_suft.modules.staleness import StalenessMonitor
from torchrl_suft.modules.swap_lock import SwapLock
from torchrl_suft.modules.utils import get_state_keys, is_within, iter_steps, iter_tensors

_MAX_ROWS_PER_PASS = 1024


class Recorder:
    """Records the values of ``predictor`` under ``out_key``, in the mode that the loss uses."""

    def __init__(self, predictor: ValuePredictor, out_key: NestedKey) -> None:
        network, value_key = predictor.value_network, predictor.value_key
        if not any(is_within(key, value_key) for key in network.out_keys):
            raise KeyError(
                f"The value network writes {network.out_keys}, not {value_key!r}. Name its output "
                "with loss.set_keys() before from_loss(loss), or with value_key."
            )
        self.critic = (
            StackedCritic(network, predictor.params, value_key)
            if predictor.is_stacked
            else ModuleCritic(list(iter_steps(network)), value_key)
        )
        self.readout = predictor.readout
        self.checksum = predictor.make_checksum(out_key)
        self.in_keys = predictor.in_keys
        self.out_keys = [self.checksum.value_key, self.checksum.key]
        self.lock = SwapLock()
        self.monitor: StalenessMonitor | None = None
        self.interaction_type = InteractionType.DETERMINISTIC
        self._reused_step_count = 0

    def check_recurrence(self, policy: TensorDictModuleBase) -> None:
        """Raises if the critic has a recurrent state that ``policy`` does not advance."""
        if any(get_state_keys(step) and step not in policy.modules() for step in self.critic.steps):
            raise ValueError(
                "The critic has a recurrent module that the policy does not run, so nothing "
                "advances its hidden state during collection. Share that module with the actor. "
                "Losses with several critics copy it, so give those critics no recurrent module."
            )

    def bind_to_policy(self, policy: TensorDictModuleBase, actor: nn.Module | None) -> Recorder:
        """Returns a recorder that runs right after ``policy``, and reuses its outputs."""
        bound = copy(self)
        if self.readout.action_space and isinstance(self.critic, ModuleCritic):
            # If the policy copies the loss's Q network, the copy's values are those that act.
            bound.critic = self.critic.find_copy(policy) or self.critic
        # Other parts of the policy may train, or stay frozen, independently of this critic.
        if actor is None or not set(actor.parameters()) <= set(policy.parameters()):
            actor = policy
        bound.monitor = StalenessMonitor(actor, bound.critic.weights)
        bound.check_recurrence(policy)
        bound._reused_step_count = bound.critic.count_reusable_steps(policy)
        return bound

    def verify_reuse(self, policy_output: TensorDictBase) -> None:
        """Stops reusing the policy's outputs if exploration or training mode has altered them."""
        if self._reused_step_count:
            reused = self._compute_in_chunks(policy_output, self._reused_step_count)
            if not torch.allclose(reused, self._compute_in_chunks(policy_output), 1e-5, 1e-7):
                self._reused_step_count = 0

    def record_step(self, policy_output: TensorDictBase) -> dict[NestedKey, Tensor]:
        """Returns the entries to store for the rows that the policy has just acted on."""
        value = self._compute_value(policy_output, self._reused_step_count)
        return self._make_entries(value, policy_output)

    def record_rollout(self, rollout: TensorDictBase) -> dict[NestedKey, Tensor]:
        """Returns the entries to store for rows that hold the current policy's outputs."""
        value = self._compute_in_chunks(rollout, self._reused_step_count)
        return self._make_entries(value, rollout)

    def record_batch(
        self, batch: TensorDictBase, keep_mask: Tensor | None = None, is_random: bool = False
    ) -> dict[NestedKey, Tensor]:
        """Returns the entries to store for any rows; those in ``keep_mask`` keep their value."""
        value, has_value = self._compute_in_chunks(batch), self._get_state_mask(batch, is_random)
        if has_value is not None:
            value = value.where(expand_as_right(has_value, value), 0.0)
        if keep_mask is not None:
            value = (
                batch.get(self.out_keys[0]).float().where(expand_as_right(keep_mask, value), value)
            )
            has_value = None if has_value is None else has_value | keep_mask
        entries = self._make_entries(value, batch)
        if has_value is not None:
            entries[self.checksum.key].masked_fill_(~has_value.unsqueeze(-1), NO_VALUE)
        return entries

    def _make_entries(self, value: Tensor, rows: TensorDictBase) -> dict[NestedKey, Tensor]:
        return {self.out_keys[0]: value, self.out_keys[1]: self.checksum.compute(value, rows)}

    def _get_state_mask(self, batch: TensorDictBase, is_random: bool) -> Tensor | None:
        """Returns the rows in which the recurrent state advanced, as random frames do not."""
        for key in (key for step in self.critic.steps for key in get_state_keys(step)):
            state, next_state = batch.get(key, None), batch.get(("next", key), None)
            if state is None:
                if is_random:
                    return torch.zeros(batch.shape, dtype=torch.bool, device=batch.device)
                raise KeyError(
                    f"No {key!r} in the batch, and a recurrent critic's value depends on it. "
                    "Record with attach(policy), and add the module's primer to the env."
                )
            if next_state is not None:
                return (state != next_state).flatten(batch.ndim).any(-1)
        return None

    def _compute_value(self, rows: TensorDictBase, first_step: int = 0) -> Tensor:
        if first_step == len(self.critic.steps):
            return self.readout([rows.get(self.critic.value_key)], rows).detach().float()
        with torch.no_grad(), set_interaction_type(self.interaction_type, thread_local=True):
            return self.readout(self.critic(rows, first_step), rows).float()

    def _compute_in_chunks(self, batch: TensorDictBase, first_step: int = 0) -> Tensor:
        """Returns the values for a batch of any size, on the device of that batch."""
        if first_step == len(self.critic.steps):
            return self._compute_value(batch, first_step)
        try:
            return self._run_critic_in_chunks(batch, first_step)
        except (KeyError, TypeError, AttributeError, RuntimeError) as error:
            # Not checked beforehand, because some modules list optional inputs.
            if missing := [key for key in self.in_keys if key not in batch.keys(True)]:
                raise KeyError(
                    f"No {missing[0]!r} in the batch, whose behavior values need {self.in_keys}. "
                    "If it has another key, call loss.set_keys() before from_loss(loss). In a "
                    "replay buffer, append BehaviorValueTransform after transforms that drop it."
                ) from error
            raise

    def _run_critic_in_chunks(self, batch: TensorDictBase, first_step: int) -> Tensor:
        # Not select(*in_keys): a recurrent module reads keys that it does not list.
        inputs = batch.exclude("next")
        input_device = next(t.device for t in inputs.values(True, True) if isinstance(t, Tensor))
        with self.lock.hold(), set_recurrent_mode(False):  # each row has its own state
            device = next((t.device for t in iter_tensors(self.critic.weights)), input_device)
            if batch.ndim < 2 and batch.numel() <= _MAX_ROWS_PER_PASS:
                return self._compute_value(inputs.to(device), first_step).to(input_device)
            chunks = inputs.reshape(-1).split(_MAX_ROWS_PER_PASS)
            values = [self._compute_value(chunk.to(device), first_step) for chunk in chunks]
        return torch.cat(values).unflatten(0, batch.shape).to(input_device)
