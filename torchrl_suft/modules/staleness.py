"""Detects a recorded critic that no longer follows training."""

from __future__ import annotations

import torch
from torch import nn

_FIRST_CHECK_INTERVAL = 16
_MAX_CHECK_INTERVAL = 256


def _compute_fingerprint(parameters: list[nn.Parameter]) -> list[int]:
    # Sums the bits as integers: a sum of floats could round a small update away.
    sums = [
        parameter.detach().float().view(torch.int32).sum().cpu()
        for parameter in parameters
        if not nn.parameter.is_lazy(parameter) and not parameter.is_meta
    ]
    return torch.stack(sums).tolist() if sums else []


class StalenessMonitor:
    """Raises if the parameters of ``actor`` keep changing while those of ``critic`` do not."""

    def __init__(self, actor: nn.Module, critic: nn.Module) -> None:
        self._actor, self._critic = actor, critic
        self._fingerprints: tuple[list[int], list[int]] = ([], [])
        self._missed_update_count = 0
        self._interval = self._frames_until_check = _FIRST_CHECK_INTERVAL

    def count_frames(self, frame_count: int) -> bool:
        """Calls :meth:`check` every few hundred frames, sooner at first; returns whether it did."""
        self._frames_until_check -= frame_count
        if self._frames_until_check > 0:
            return False
        self._interval = self._frames_until_check = min(2 * self._interval, _MAX_CHECK_INTERVAL)
        self.check()
        return True

    def check(self) -> None:
        shared = set(self._actor.parameters())
        critic = _compute_fingerprint([p for p in self._critic.parameters() if p not in shared])
        if not critic:
            return
        actor = _compute_fingerprint(list(self._actor.parameters()))
        previous_actor, previous_critic = self._fingerprints
        self._fingerprints = actor, critic
        if critic != previous_critic:
            self._missed_update_count = 0
        elif actor != previous_actor:
            self._missed_update_count += 1
        # One is tolerated: through shared memory, a worker can read a partial optimizer step.
        if self._missed_update_count > 1:
            raise RuntimeError(
                "Weight updates reach the actor but not the recorded critic, so the behavior "
                "values are stale. Build the transform with BehaviorValueTransform.from_loss(loss) "
                "from the loss that trains, and again after you rebuild that loss. Push the policy "
                "that attach() returned, or loss.actor_network, and not the bare actor: "
                "collector.update_policy_weights_(policy)."
            )
