"""The mechanism that adds the SUFT term to any loss with a Q or V network."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl.objectives.value import TD0Estimator, ValueEstimatorBase

from torchrl_suft.modules.predictor import ValuePredictor
from torchrl_suft.modules.swap_lock import SwapLock
from torchrl_suft.modules.utils import iter_tensors
from torchrl_suft.objectives.coverage import CoverageMixin
from torchrl_suft.objectives.functional import (
    LossFunction,
    check_loss_function,
    compute_distances,
)
from torchrl_suft.objectives.keys import KeysMixin


def get_init_arguments(local_variables: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of an ``__init__``, given its ``locals()``, to pass to its parent."""
    skipped = ("self", "__class__", "kwargs")
    named = {name: value for name, value in local_variables.items() if name not in skipped}
    return {**named, **local_variables.get("kwargs", {})}


class SUFTMixin(CoverageMixin, KeysMixin):
    """Adds the SUFT term to a :class:`~torchrl.objectives.LossModule` with a Q or V network.

    The term is the distance between the critic's current value and the ``"behavior_value"`` that
    :class:`BehaviorValueTransform` stored (Fiskus and Shaham, 2025,
    https://arxiv.org/abs/2507.11269). A row whose stored value is not its own adds 0.

    List this class before the loss among the bases, set ``suft_loss_key`` to the output that gains
    the weighted term, and implement :meth:`make_value_predictor`. The output also gains
    ``"suft_term"``, unweighted and detached, and ``"suft_coverage"``, the fraction of rows in it.

    Keyword Args:
        suft_coeff (float or "auto", optional): the weight of the term; 0 gives the parent's result.
            ``"auto"`` adapts it, and adds it to the output as ``"suft_coeff"``. Defaults to the
            class's ``default_suft_coeff``.
        suft_max_coeff (float, optional): the cap of ``"auto"``, with the same default.
        suft_loss_function (str, optional): ``"l1"``, ``"l2"`` or ``"smooth_l1"``. Defaults to the
            parent's ``loss_function``, or to ``"l2"`` if it has none.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.modules import MLP, ValueOperator
        >>> from torchrl.objectives import LossModule
        >>> from torchrl_suft import BehaviorValueTransform, SUFTMixin, ValuePredictor
        >>> class ReturnLoss(LossModule):
        ...     def __init__(self, critic):
        ...         super().__init__()
        ...         self.critic = critic
        ...     def forward(self, tensordict):
        ...         error = self.critic(tensordict.copy())["state_value"] - tensordict["return"]
        ...         return TensorDict(loss=error.square().mean())
        >>> class SUFTReturnLoss(SUFTMixin, ReturnLoss):
        ...     suft_loss_key = "loss"
        ...     def make_value_predictor(self):
        ...         return ValuePredictor(self.critic, "state_value")
        >>> loss = SUFTReturnLoss(ValueOperator(MLP(4, 1, num_cells=[16])), suft_coeff=0.5)
        >>> batch = TensorDict({"observation": torch.rand(8, 4), "return": torch.rand(8, 1)}, 8)
        >>> loss(BehaviorValueTransform.from_loss(loss)(batch))["suft_coverage"]
        tensor(1.)
    """

    suft_loss_key: NestedKey = "loss"

    # Subclasses set these to mirror the parent's value loss.
    _distance_attribute = "loss_function"
    _critic_reduction: Literal["sum", "mean"] = "sum"
    _adds_term_in_forward = True  # False if an overridden method calls _call_with_term
    _captures_outputs = False  # True if the parent's own prediction reaches _suft_captured

    _suft_is_capturing = False
    _value_estimator: ValueEstimatorBase | None

    def __init__(
        self,
        *args: Any,
        suft_coeff: float | Literal["auto"] | None = None,
        suft_max_coeff: float | None = None,
        suft_loss_function: LossFunction | None = None,
        **kwargs: Any,
    ) -> None:
        # Some parents ignore unknown keywords, so a typo would train with the default.
        if unknown := [name for name in kwargs if name.lower().startswith("suft")]:
            raise TypeError(
                f"Unknown argument {unknown[0]}. "
                "Use suft_coeff, suft_max_coeff or suft_loss_function."
            )
        super().__init__(*args, **kwargs)
        self.suft_loss_function = suft_loss_function
        check_loss_function(self._get_suft_distance())
        self._swap_lock = SwapLock()
        self._suft_captured: dict[str, Any] = {}
        self._suft_metrics: dict[str, Tensor] = {}
        # Without a critic, only suft_coeff=0 is valid.
        self._has_predictor = self._has_critic_loss()
        self._update_predictor()
        network = self._suft_predictor.value_network if self._has_predictor else self
        weight = next(iter_tensors(network), torch.zeros(()))
        self._init_coefficient(suft_coeff, suft_max_coeff, reference=weight)
        self._init_coverage(weight.device)

    def make_value_predictor(self) -> ValuePredictor:
        """Returns the critic whose value is stored, with this loss's current keys."""
        raise NotImplementedError(f"{type(self).__name__} must implement make_value_predictor().")

    def set_keys(self, **kwargs: NestedKey | None) -> None:
        """Sets the parent's keys, and ``behavior_value``."""
        super().set_keys(**kwargs)
        if "_has_predictor" in vars(self):  # some parents call this from __init__
            self._update_predictor()

    def _update_predictor(self) -> None:
        if not self._has_predictor:
            self._extend_in_keys([])
            return
        self._suft_predictor = self.make_value_predictor()
        self._suft_checksum = self._suft_predictor.make_checksum(self.tensor_keys.behavior_value)
        self._extend_in_keys([self._suft_checksum.value_key, self._suft_checksum.key])

    def get_suft_metrics(self, tensordict: TensorDictBase | None = None) -> dict[str, Tensor]:
        """Returns ``"suft_term"`` and the other metrics of the last update.

        Args:
            tensordict (TensorDictBase, optional): ignored. It lets this method be a logging hook
                of a Trainer that does not log the loss's output, such as ``TD3Trainer``.
        """
        return dict(self._suft_metrics)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Returns the parent's output with the weighted term added, and the SUFT metrics."""
        self._suft_metrics.clear()
        with self._swap_lock.hold():
            if self._adds_term_in_forward:
                out, value, target_value = self._run_parent(super().forward, tensordict)
                loss = out.get(self.suft_loss_key)
                out.set(self.suft_loss_key, self._add_term(loss, value, target_value, tensordict))
            else:
                out = super().forward(tensordict)
        if not self._has_predictor:
            zero = torch.zeros_like(self._suft_weight)
            self._suft_metrics.update(suft_term=zero, suft_coverage=zero)
        elif not self._suft_metrics:
            raise self._make_override_error()
        for key, metric in self._suft_metrics.items():
            out.set(key, metric)
        return out

    def _call_with_term(
        self, parent_method: Callable[[TensorDictBase], Any], tensordict: TensorDictBase
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Adds the term to a parent's method that returns a loss and its metadata."""
        (loss, metadata), value, target_value = self._run_parent(parent_method, tensordict)
        loss = self._add_term(loss, value, target_value, tensordict)
        return loss, {**metadata, **self._suft_metrics}

    def _run_parent(
        self, parent_method: Callable[[TensorDictBase], Any], tensordict: TensorDictBase
    ) -> tuple[Any, Tensor, Tensor | None]:
        """Returns the method's result, the current values, and the target if it was captured."""
        predictor, captured = self._suft_predictor, self._suft_captured
        reuses_outputs = self._captures_outputs and not predictor.depends_on_training_mode
        with self._swap_lock.hold():
            self._swap_lock.register_learner()
            value = None if reuses_outputs else predictor(tensordict)
            self.__dict__["_suft_is_capturing"] = True  # nn.Module.__setattr__ is slow
            try:
                result = parent_method(tensordict)
            finally:
                self.__dict__["_suft_is_capturing"] = False
                outputs = captured.pop("outputs", None)
                target_value = captured.pop("target_value", None)
        if value is None:
            if outputs is None:
                raise self._make_override_error()
            value = predictor.readout(outputs, tensordict)
        return result, value, target_value

    def _make_override_error(self) -> RuntimeError:
        return RuntimeError(
            f"{type(self).__name__} did not see its parent compute the value loss. If a subclass "
            "replaces that method, combine it with SUFTMixin instead of a SUFT loss."
        )

    @property
    def value_estimator(self) -> ValueEstimatorBase | _CapturingEstimator:
        """The parent's value estimator."""
        if self._value_estimator is None:  # torch.compile cannot call the parent's property
            self._default_value_estimator()
        estimator = self._value_estimator
        return _CapturingEstimator(self, estimator) if self._suft_is_capturing else estimator

    @value_estimator.setter
    def value_estimator(self, value: ValueEstimatorBase) -> None:
        self._value_estimator = value

    def _capture_estimator_input(self, tensordict: TensorDictBase) -> None:
        """Receives the tensordict that the parent passes to its value estimator."""

    def _add_term(
        self, loss: Tensor, value: Tensor, target_value: Tensor | None, tensordict: TensorDictBase
    ) -> Tensor:
        """Returns ``loss`` plus the weighted term, and sets the metrics."""
        stored, mask, coverage = self._read_behavior_value(value, tensordict)
        weight = self._suft_weight
        if self._suft_is_auto:
            if target_value is None:
                raise RuntimeError(
                    f'suft_coeff="auto" needs the target of {type(self).__name__}, which did not '
                    "call its value_estimator.value_estimate(). Give a number."
                )
            reward = self._get_one_step_reward(tensordict)
            scale = self.suft_scale(value, stored, target_value, reward, mask)
            weight = weight * scale.to(weight.dtype)
        distances = self._compute_distances(value, stored, mask)
        term = self._reduce_distances(distances, tensordict)
        self._suft_metrics.clear()
        self._suft_metrics.update(
            suft_term=term.detach(), suft_coverage=_expand_metric(coverage, term)
        )
        if self._suft_is_auto:
            self._suft_metrics["suft_coeff"] = _expand_metric(weight, term)
        # Even a term of zeros would change the last bit of some gradients.
        return loss if self._suft_is_off else self._add_weighted(loss, weight, term, distances)

    def _compute_distances(self, value: Tensor, stored: Tensor, mask: Tensor | None) -> Tensor:
        return compute_distances(value, stored, self._get_suft_distance(), mask)

    def _reduce_distances(self, distances: Tensor, tensordict: TensorDictBase) -> Tensor:
        """Reduces over critics and rows as the parent reduces its value loss."""
        reduction = self.__dict__.get("reduction", "mean")
        if distances.shape[-1] == 1:
            rows = distances.squeeze(-1) if reduction == "none" else distances
        else:
            rows = distances.sum(-1) if self._critic_reduction == "sum" else distances.mean(-1)
        has_priorities = hasattr(self.tensor_keys, "priority_weight")
        weights = self._maybe_get_priority_weight(tensordict) if has_priorities else None
        return self._reduce_loss(rows, tensordict, reduction=reduction, weights=weights)

    def _add_weighted(
        self, loss: Tensor, weight: Tensor, term: Tensor, distances: Tensor
    ) -> Tensor:
        # Reductions are linear, so this equals adding the term row by row.
        return loss.addcmul(weight, term.to(loss.dtype))

    def _get_suft_distance(self) -> LossFunction:
        return self.suft_loss_function or getattr(self, self._distance_attribute, "l2")

    def _get_one_step_reward(self, tensordict: TensorDictBase) -> Tensor | None:
        """Returns the target's reward, unless the target holds later or rescaled rewards."""
        estimator = self._value_estimator
        if not isinstance(estimator, TD0Estimator) or estimator.average_rewards:
            return None
        return tensordict.get(("next", estimator.tensor_keys.reward))


class _CapturingEstimator:
    """Proxies a loss's value estimator during its value loss, and reports each target to it."""

    def __init__(self, loss: SUFTMixin, estimator: ValueEstimatorBase) -> None:
        self._loss = loss
        self._estimator = estimator

    def value_estimate(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Tensor:
        self._loss._capture_estimator_input(tensordict)
        target_value = self._estimator.value_estimate(tensordict, *args, **kwargs)
        self._loss._suft_captured["target_value"] = target_value
        return target_value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._estimator(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._estimator, name)


def _expand_metric(metric: Tensor, term: Tensor) -> Tensor:
    """Gives a metric the shape of the term, which an unreduced output requires."""
    return metric.expand_as(term) if term.ndim else metric
