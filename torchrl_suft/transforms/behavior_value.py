"""The transform that records behavior values."""

from __future__ import annotations

import os
import weakref
from copy import deepcopy
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import ReplayBuffer, TensorSpec, TensorStorage
from torchrl.envs import Transform
from torchrl.objectives import LossModule

from torchrl_suft.modules.carrier import SyncOnlyCarrier, add_carrier, remove_carrier
from torchrl_suft.modules.policy import RecordingPolicy
from torchrl_suft.modules.predictor import ValuePredictor
from torchrl_suft.modules.recorder import Recorder
from torchrl_suft.modules.staleness import StalenessMonitor
from torchrl_suft.modules.utils import check_has_keys, iter_tensors, make_view
from torchrl_suft.objectives.common import SUFTMixin
from torchrl_suft.objectives.unsupported import explain_unsupported_loss

# The attributes of a loss from which Trainers send weights to the policy.
_ACTOR_NAMES = ("actor_network", "local_value_network")

_USE_ATTACH = "Give the collector BehaviorValueTransform.from_loss(loss).attach(policy) instead."


class BehaviorValueTransform(Transform):
    """Stores the acting network's Q or V value with each transition.

    The SUFT losses (Fiskus and Shaham, 2025, https://arxiv.org/abs/2507.11269) train against this
    value. It is float32, has no gradient, and is shaped ``[*batch, n_critics]``. Beside it,
    ``"behavior_value_checksum"`` lets the loss exclude a row whose value is not its own.

    Build the transform with :meth:`from_loss`, and :meth:`attach` it to the policy. Called on a
    batch or as a collector's ``postproc``, it writes the current critic's values. In a replay
    buffer it does so for rows that are written without a value, and never when sampling.

    Args:
        value_network (TensorDictModuleBase or ValuePredictor): the Q or V network that trains, or
            a predictor, which replaces all other arguments but ``out_key``.
        value_key (NestedKey): the key of the network's output.

    Keyword Args:
        action_space (str or TensorSpec, optional): give it if the output has one value per action,
            to store that of the action taken. Defaults to ``None``.
        action_key (NestedKey, optional): the key of that action. Defaults to ``"action"``.
        params (TensorDictBase, optional): stacked weights of several critics. Defaults to the
            weights in ``value_network``.
        out_key (NestedKey, optional): the key to write. Defaults to ``"behavior_value"``.

    Examples:
        >>> from torchrl.collectors import Collector
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, QValueActor
        >>> from torchrl_suft import BehaviorValueTransform, SUFTDQNLoss
        >>> env = GymEnv("CartPole-v1")
        >>> actor = QValueActor(MLP(4, 2, num_cells=[16]), spec=env.action_spec)
        >>> loss = SUFTDQNLoss(actor, action_space=env.action_spec)
        >>> policy = BehaviorValueTransform.from_loss(loss).attach(actor)
        >>> collector = Collector(env, policy, frames_per_batch=8, init_random_frames=8)
        >>> collector.next()["behavior_value"].shape
        torch.Size([8, 1])
        >>> collector.shutdown()
    """

    def __init__(
        self,
        value_network: TensorDictModuleBase | ValuePredictor,
        value_key: NestedKey | None = None,
        *,
        action_space: str | TensorSpec | None = None,
        action_key: NestedKey = "action",
        params: TensorDictBase | None = None,
        out_key: NestedKey = "behavior_value",
    ) -> None:
        if isinstance(value_network, ValuePredictor):
            predictor = value_network
        elif value_key is None:
            raise TypeError("value_key is required: give the key of value_network's output.")
        else:
            predictor = ValuePredictor(
                value_network,
                value_key,
                action_space=action_space,
                action_key=action_key,
                params=params,
            )
        recorder = Recorder(predictor, out_key)
        super().__init__(in_keys=recorder.in_keys, out_keys=recorder.out_keys)
        # Not a submodule: collectors move their postproc to the storing device.
        self._recorder = recorder
        self._monitor: StalenessMonitor | None = None
        self._loss_reference: weakref.ref[LossModule] | None = None
        self._process_id = os.getpid()
        self._critic_tensors = TensorDict.from_module(recorder.critic.weights)

    @classmethod
    def from_loss(cls, loss: LossModule) -> BehaviorValueTransform:
        """Builds the transform that records what ``loss`` reads, with its live networks and keys.

        Args:
            loss (LossModule): a SUFT loss, after any call of its ``set_keys``.
        """
        if not isinstance(loss, SUFTMixin):
            raise TypeError(explain_unsupported_loss(loss))
        transform = cls(loss.make_value_predictor(), out_key=loss.tensor_keys.behavior_value)
        recorder = transform._recorder
        recorder.lock, recorder.interaction_type = loss._swap_lock, loss.deterministic_sampling_mode
        transform._loss_reference = weakref.ref(loss)
        if (actor := _get_actor(loss)) is not None:
            recorder.check_recurrence(actor)
            transform._monitor = StalenessMonitor(actor, recorder.critic.weights)
        return transform

    def attach(self, policy: TensorDictModuleBase) -> TensorDictModuleBase:
        """Returns a policy that acts as ``policy`` does and records the behavior value.

        The result shares its weights with ``policy``, which itself is left unchanged.

        Args:
            policy (TensorDictModuleBase): the whole policy, exploration included.
        """
        check_has_keys(policy, "policy")
        if self.out_keys[0] in policy.out_keys:
            raise ValueError(
                f"This policy already writes {self.out_keys[0]!r}. Attach once, or give a second "
                "loss its own key with loss.set_keys(behavior_value=...)."
            )
        loss: Any = self._loss_reference and self._loss_reference()
        actor = loss_actor = _get_actor(loss)
        recorders = []
        if isinstance(policy, RecordingPolicy):
            policy, recorders, actor = policy.policy, policy.recorders, policy.bare_actor or actor
        policy = remove_carrier(policy)
        recorder = self._recorder.bind_to_policy(policy, loss_actor)
        attached = RecordingPolicy(policy, [*recorders, recorder], actor)
        if (name := _get_actor_name(loss)) and attached.carried_critics is not None:
            # Trainers send this attribute's weights to their workers, which need the critic too.
            view = add_carrier(loss_actor, [], SyncOnlyCarrier(attached.carried_critics))
            (vars(loss) if name in vars(loss) else loss._modules)[name] = view
        return attached

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Writes the current critic's values for a batch, replacing any that it holds."""
        # A replay buffer puts its transforms in a Compose in eval mode, and calls this to sample.
        if not self.training and vars(self)["_container"] is not None:
            return tensordict
        return self._record_values(tensordict)

    def _inv_call(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        """Fills the rows that are written to a replay buffer without a value."""
        if tensordict is None:  # an earlier transform has withheld the rows
            return None
        keep_mask = None
        if self.out_keys[0] in tensordict.keys(True):
            keep_mask = self._recorder.checksum.get_mask(tensordict)
            if keep_mask is None:
                return tensordict
        self._check_inputs_are_final()
        return self._record_values(tensordict, keep_mask)

    def _check_inputs_are_final(self) -> None:
        container = vars(self)["_container"]
        for transform in (container and container()) or ():
            rewritten = set(transform.in_keys).intersection(transform.out_keys, self.in_keys)
            if keys := rewritten.difference(transform.in_keys_inv, transform.out_keys_inv):
                raise RuntimeError(
                    f"{type(transform).__name__} changes {keys.pop()!r} when the buffer is "
                    f"sampled, so the critic cannot evaluate rows as written. {_USE_ATTACH}"
                )

    def _record_values(
        self, batch: TensorDictBase, keep_mask: Tensor | None = None
    ) -> TensorDictBase:
        if not torch.compiler.is_compiling():
            self._check_critic_is_live(batch.numel())
        for key, entry in self._recorder.record_batch(batch, keep_mask).items():
            batch.set(key, entry, inplace=batch.is_locked)
        return batch

    def _check_critic_is_live(self, frame_count: int) -> None:
        with self._recorder.lock.hold():
            if self._monitor is not None:
                self._monitor.count_frames(frame_count)
            if os.getpid() == self._process_id:
                return
            weights = self._recorder.critic.weights
            if any(tensor.is_meta for tensor in iter_tensors(weights)):
                # Collectors start their workers while the policy's modules hold meta tensors.
                self._critic_tensors.to_module(weights, preserve_module_state=False)
            # Any other tensor is one that the collector has sent to the worker's own policy.
            copied = set(self._critic_tensors.values(True, True))
            if any(tensor in copied and not tensor.is_shared() for tensor in iter_tensors(weights)):
                raise RuntimeError(
                    "This BehaviorValueTransform is a copy in another process, where its critic "
                    f"does not follow training. {_USE_ATTACH}"
                )

    def get_mask(self, tensordict: TensorDictBase) -> Tensor:
        """Returns which rows hold a value that was computed for them, shaped ``[*batch]``.

        The SUFT losses apply this mask themselves. Pass it to :func:`suft_term` in your own code.

        Args:
            tensordict (TensorDictBase): a batch with the recorded keys.
        """
        mask = self._recorder.checksum.get_mask(tensordict)
        if mask is None:
            return tensordict.get(self.out_keys[0]).new_ones(tensordict.shape, dtype=torch.bool)
        return mask

    def label(self, buffer: ReplayBuffer, batch_size: int = 1024) -> None:
        """Adds the current critic's values to a buffer or dataset that was collected without them.

        The network sees each transition as ``buffer[index]`` returns it, after the buffer's
        transforms. Files that back the storage are left as they are.

        Args:
            buffer (ReplayBuffer): holds tensordicts in a tensor or memory-mapped storage.
            batch_size (int, optional): rows per pass through the network. Defaults to 1024.
        """
        storage = buffer.storage
        data: Any = storage._storage if isinstance(storage, TensorStorage) and len(buffer) else None
        if not is_tensor_collection(data):
            raise ValueError(
                "label() needs a buffer that holds tensordicts in a LazyTensorStorage or "
                "LazyMemmapStorage. For other data, call the transform on each batch you add."
            )
        if self.out_keys[0] in data.keys(True):
            raise ValueError(
                f"The buffer already holds {self.out_keys[0]!r}, which label() will not overwrite. "
                "To store other values beside them, use loss.set_keys(behavior_value=...)."
            )
        # A buffer with several dimensions is indexed by env, and stores time first.
        count = storage.shape[buffer.dim_extend]
        step = max(1, batch_size * count // len(buffer))
        chunks = [self._recorder.record_batch(buffer[i : i + step]) for i in range(0, count, step)]
        for key in self.out_keys:
            filled = torch.cat([chunk[key] for chunk in chunks]).transpose(0, buffer.dim_extend)
            column = filled.new_zeros(len(data), *filled.shape[1:], device=data.device)
            column[: len(filled)] = filled
            if data.is_memmap() or data.is_shared():
                column.share_memory_()
            with data.unlock_():
                data.set(key, column)
        storage._storage_keys = None  # or later writes would drop the new keys

    def share_memory_(self) -> BehaviorValueTransform:
        """Moves the critic to shared memory. A shared replay buffer calls this for its writers."""
        self._recorder.critic.weights.share_memory()
        return self

    def transform_output_spec(self, output_spec: TensorSpec) -> TensorSpec:
        raise RuntimeError(
            "BehaviorValueTransform cannot be part of an env, which does not see the weights that "
            f"act. {_USE_ATTACH}"
        )

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.transform_output_spec(None)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loss_reference": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> BehaviorValueTransform:
        # MultiAsyncCollector copies its postproc, which must still read the critic that trains.
        if not any(id(tensor) in memo for tensor in iter_tensors(self._recorder.critic.weights)):
            for shared in (self._recorder, self._monitor, self._critic_tensors):
                memo[id(shared)] = shared
        duplicate = memo[id(self)] = make_view(self)
        duplicate.__setstate__(deepcopy(self.__getstate__(), memo))
        return duplicate


def _get_actor_name(loss: LossModule | None) -> str | None:
    return next((name for name in _ACTOR_NAMES if getattr(loss, name, None) is not None), None)


def _get_actor(loss: LossModule | None) -> Any:
    name = _get_actor_name(loss)
    actor: nn.Module | None = getattr(loss, name) if name else None
    return None if actor is None else remove_carrier(actor)
