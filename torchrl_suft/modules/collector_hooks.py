"""Records a collector's rollout in one pass: for random frames, and where that is faster.

Correctness does not depend on this hook. A row that it misses has no valid checksum.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer


class RolloutHook:
    """A ``pre_collect_hook`` that calls the user's own, then prepares to record the rollout.

    The values must exist before the user's ``postproc`` selects or alters keys, which is earlier
    than ``post_collect_hook``. So for one rollout at a time, this object runs ahead of it.
    """

    def __init__(self, collector: Collector) -> None:
        # A strong reference would keep the collector, and its env, from closing when dropped.
        self._get_collector: Callable[[], Any] = weakref.ref(collector)
        self._user_hook = collector.pre_collect_hook
        self._user_postproc: Callable[[TensorDictBase], TensorDictBase] | None = None
        self._last_iteration = -1

    def __call__(self) -> None:
        if self._user_hook is not None:
            self._user_hook()
        collector = self._get_collector()
        policy = collector.policy.get_recording_policy()
        is_eager = collector.policy is policy and not (
            collector.compiled_policy or collector.cudagraphed_policy
        )
        for monitor in policy.monitors:
            if collector.worker_idx is not None:
                monitor.check()
            elif not is_eager:  # the policy's own Python code does not run
                monitor.count_frames(collector.requested_frames_per_batch)

        has_random_frames = collector._should_use_random_frames()
        if collector.replay_buffer is not None and not collector.extend_buffer:
            if has_random_frames and not isinstance(collector.replay_buffer, _StepWriter):
                collector.replay_buffer = _StepWriter(collector, policy)
            return
        if collector._iter == self._last_iteration:
            return  # Collector.rollout() was called directly, and so no postproc follows
        self._last_iteration = collector._iter

        # Only in the training thread are the weights constant throughout the rollout.
        is_synchronous = (
            collector.worker_idx is None and policy.recorders[0].lock.is_learner_thread()
        )
        can_batch_steps = collector.frames_per_batch > 1 and len(policy.recorders) == 1
        if has_random_frames:
            self._run_before_postproc(collector, self._record_random_frames)
        elif is_eager and is_synchronous and can_batch_steps:
            policy.defer_recording(collector.frames_per_batch)
            self._run_before_postproc(collector, self._record_deferred_steps)

    def _run_before_postproc(self, collector: Collector, method: Callable[..., Any]) -> None:
        if getattr(collector.postproc, "__self__", None) is not self:  # unless a rollout raised
            self._user_postproc = collector.postproc
        collector.postproc = method

    def _record_random_frames(self, rollout: TensorDictBase) -> TensorDictBase:
        recorders = self._get_collector().policy.get_recording_policy().recorders
        return self._write_records(
            rollout, [recorder.record_batch(rollout, is_random=True) for recorder in recorders]
        )

    def _record_deferred_steps(self, rollout: TensorDictBase) -> TensorDictBase:
        collector = self._get_collector()
        policy = collector.policy
        if policy.resume_recording():  # some rows lack the policy's outputs
            return self._record_random_frames(rollout)
        (recorder,) = policy.recorders
        if policy.run_checks(collector.requested_frames_per_batch, collector.exploration_type):
            recorder.verify_reuse(rollout[..., -1])
        return self._write_records(rollout, [recorder.record_rollout(rollout)])

    def _write_records(
        self, rollout: TensorDictBase, records: list[dict[Any, Any]]
    ) -> TensorDictBase:
        collector = self._get_collector()
        collector.postproc = self._user_postproc
        for entries in records:
            for key, entry in entries.items():
                # A worker's parent process reads the same tensors after every rollout.
                rollout.set(key, entry, inplace=collector.return_same_td)
        return rollout if collector.postproc is None else collector.postproc(rollout)


class _StepWriter:
    """Records random frames that a collector adds to its buffer one by one, for one rollout."""

    def __init__(self, collector: Collector, policy: Any) -> None:
        self._get_collector: Callable[[], Any] = weakref.ref(collector)
        self._buffer: ReplayBuffer = collector.replay_buffer
        self._recorders = policy.recorders
        self._remaining_step_count = collector.frames_per_batch

    def add(self, step: TensorDictBase) -> Any:
        self._remaining_step_count -= 1
        if not self._remaining_step_count:
            self._get_collector().replay_buffer = self._buffer
        step = step.copy()
        for recorder in self._recorders:
            for key, entry in recorder.record_batch(step, is_random=True).items():
                step.set(key, entry)
        return self._buffer.add(step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)
