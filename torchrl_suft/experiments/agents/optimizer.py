"""torch's Adam, as an operator that can be traced and batched over seeds."""

from collections.abc import Mapping

import torch
from tensordict.utils import expand_as_right
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim.adam import adam

BETA1, BETA2 = 0.9, 0.999


def apply_adam(
    weights: list[Tensor],
    gradients: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    gradient_scale: Tensor | None,
    update_count: Tensor,
    learning_rate: float,
    eps: float,
) -> None:
    """Takes one step, for one seed or for a stack of seeds."""
    scaled_gradients = []
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient.stride() != weight.stride():  # the kernel reads both in memory order
            gradient = torch.empty_like(weight).copy_(gradient)
        if gradient_scale is not None:
            gradient = gradient * expand_as_right(gradient_scale, gradient)
        scaled_gradients.append(gradient)
    steps = list(
        update_count.amax().repeat(len(weights)).unbind()
    )  # an idle seed has a lower count
    adam(
        *(weights, scaled_gradients, exp_avgs, exp_avg_sqs, [], steps),
        fused=True,
        amsgrad=False,
        beta1=BETA1,
        beta2=BETA2,
        lr=learning_rate,
        weight_decay=0.0,
        eps=eps,
        maximize=False,
    )


adam_operator = torch.library.custom_op(
    "torchrl_suft::adam", apply_adam, mutates_args=("weights", "exp_avgs", "exp_avg_sqs")
)
# Adam is elementwise, so one call updates the stacked weights of all seeds.
adam_operator.register_vmap(lambda _info, _in_dims, *args: (adam_operator(*args), None))


class Adam:
    """Optimizes named ``weights``, whose gradient is clipped to ``max_grad_norm`` if given."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        learning_rate: float,
        eps: float,
        max_grad_norm: float | None = None,
    ) -> None:
        self.weights = list(weights.values())
        self.learning_rate, self.eps, self.max_grad_norm = learning_rate, eps, max_grad_norm
        self.exp_avgs = {f"exp_avg.{name}": torch.zeros_like(w) for name, w in weights.items()}
        self.exp_avg_sqs = {
            f"exp_avg_sq.{name}": torch.zeros_like(w) for name, w in weights.items()
        }

    def minimize_loss(self, loss: Tensor, update_count: Tensor) -> None:
        """Takes one step. ``update_count`` is the number of earlier steps."""
        gradients, scale = list(torch.autograd.grad(loss, self.weights)), None
        if self.max_grad_norm is not None:
            norm = get_total_norm(gradients, foreach=False)
            scale = (self.max_grad_norm / (norm + 1e-6)).clamp_max(1)
        moments = list(self.exp_avgs.values()), list(self.exp_avg_sqs.values())
        with torch.no_grad():
            adam_operator(
                self.weights, gradients, *moments, scale, update_count, self.learning_rate, self.eps
            )
