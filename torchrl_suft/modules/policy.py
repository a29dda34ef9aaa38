"""The policy that ``BehaviorValueTransform.attach`` returns."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from tensordict.nn.probabilistic import interaction_type
from torch import nn
from torchrl.collectors import Collector

from torchrl_suft.modules.carrier import CARRIER_NAME, CriticCarrier, add_carrier
from torchrl_suft.modules.collector_hooks import RolloutHook
from torchrl_suft.modules.recorder import Recorder
from torchrl_suft.modules.utils import iter_tensors


class RecordingPolicy(TensorDictModuleBase):
    """Runs ``policy``, then records the value of the action that it chose.

    Collectors and Trainers address weights by path, so this module has the policy's own children
    rather than the policy as a child. The critics are under the path of ``actor``, where Trainers
    send them. Attributes and indexing fall through to the policy.
    """

    def __init__(
        self, policy: TensorDictModuleBase, recorders: Sequence[Recorder], actor: nn.Module | None
    ) -> None:
        super().__init__()
        weights = [recorder.critic.get_weights_outside(policy) for recorder in recorders]
        critics, view = nn.ModuleList(weights), policy
        path = next((name for name, module in policy.named_modules() if module is actor), "")
        if any(True for _ in iter_tensors(critics)):
            view = add_carrier(policy, path.split(".") if path else [], CriticCarrier(critics))
        self.__dict__.update(
            policy=policy,
            bare_actor=actor,
            carried_critics=None if view is policy else critics,
            training=policy.training,
            _parameters=policy._parameters,
            _buffers=policy._buffers,
            _non_persistent_buffers_set=policy._non_persistent_buffers_set,
            _modules=dict(view._modules),
        )
        self.recorders = list(recorders)
        self.monitors = [recorder.monitor for recorder in recorders if recorder.monitor]
        self._deferred_call_count = self._deferring_thread = 0
        self._actor_path = path
        self._verified_modes: set[Any] = set()
        input_keys = [key for r in recorders for key in r.in_keys if key not in policy.out_keys]
        self.in_keys = list(dict.fromkeys([*policy.in_keys, *input_keys]))
        self.out_keys = [*policy.out_keys, *(key for r in recorders for key in r.out_keys)]

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if torch.compiler.is_compiling():
            return self._act_and_record(tensordict, self.recorders, verify_reuse=False)
        if self._deferred_call_count and threading.get_ident() == self._deferring_thread:
            self.__dict__["_deferred_call_count"] -= 1  # nn.Module.__setattr__ is slow
            with self.recorders[0].lock.hold():
                return self.policy(tensordict)
        verify_reuse = self.run_checks(tensordict.numel(), interaction_type())
        return self._act_and_record(tensordict, self.recorders, verify_reuse)

    def defer_recording(self, call_count: int) -> None:
        """Skips recording in this thread's next ``call_count`` calls; the caller records them."""
        self.__dict__.update(
            _deferred_call_count=call_count, _deferring_thread=threading.get_ident()
        )

    def resume_recording(self) -> int:
        """Ends :meth:`defer_recording`, and returns how many of its calls were not made."""
        remaining_count, self.__dict__["_deferred_call_count"] = self._deferred_call_count, 0
        return remaining_count

    def run_checks(self, frame_count: int, exploration_type: Any) -> bool:
        """Checks the critics for staleness; returns whether to verify the reuse of outputs."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        mode = exploration_type, self.policy.training
        verify_reuse = mode not in self._verified_modes
        self._verified_modes.add(mode)
        for monitor in self.monitors:
            verify_reuse |= monitor.count_frames(frame_count)
        return verify_reuse

    def _act_and_record(
        self, tensordict: TensorDictBase, recorders: Sequence[Recorder], verify_reuse: bool
    ) -> TensorDictBase:
        """Recurses so that the policy runs inside the lock of every recorder."""
        *earlier, recorder = recorders
        with recorder.lock.hold():
            if earlier:
                out = self._act_and_record(tensordict, earlier, verify_reuse)
            else:
                out = self.policy(tensordict)
            rows = out if out is tensordict else tensordict.copy().update(out)
            if verify_reuse:
                recorder.verify_reuse(rows)
            for key, entry in recorder.record_step(rows).items():
                out.set(key, entry)
            return out

    def register_collector(self, collector: Collector) -> None:
        """Called by each ``Collector`` that is built on this policy, in its own process."""
        collector.pre_collect_hook = RolloutHook(collector)

    def get_recording_policy(self) -> RecordingPolicy:
        """Returns this policy, also when reached through a wrapper such as ``torch.compile``."""
        return self

    def train(self, mode: bool = True) -> RecordingPolicy:
        self.policy.train(mode)
        return super().train(mode)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Migrates state dicts that hold the critics at the root instead of under the actor.
        if self._actor_path:
            for key in [key for key in state_dict if key.startswith(f"{prefix}{CARRIER_NAME}.")]:
                state_dict[f"{prefix}{self._actor_path}.{key[len(prefix) :]}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self.policy, name)

    def __getitem__(self, index: int | slice | str) -> TensorDictModuleBase:
        return self.policy[index]
