"""Action distributions that take their random numbers as an argument."""

import math

import torch
from torch import Tensor, distributions
from torch.nn.functional import pad


class Categorical(distributions.Categorical):
    def __init__(self, logits: Tensor) -> None:
        super().__init__(logits=logits, validate_args=False)

    def transform_noise(self, uniform: Tensor) -> Tensor:
        """Samples with the Gumbel-max trick, from one uniform number per action."""
        return (self.logits - (-uniform.log()).log()).argmax(-1)


class MultiCategorical(distributions.Distribution):
    """Independent categorical components. ``logits`` is split into the sizes in ``choices``."""

    def __init__(self, logits: Tensor, choices: tuple[int, ...]) -> None:
        self._choices = choices
        self._components = Categorical(self._pad(logits, -1e9))

    def _pad(self, values: Tensor, fill_value: float) -> Tensor:
        """Returns ``[*batch, components, max(choices)]``, so that one operation serves them all."""
        width = max(self._choices)
        parts = values.split(list(self._choices), -1)
        return torch.stack([pad(p, (0, width - p.shape[-1]), value=fill_value) for p in parts], -2)

    @property
    def mode(self) -> Tensor:
        return self._components.mode

    def transform_noise(self, uniform: Tensor) -> Tensor:
        return self._components.transform_noise(self._pad(uniform, 0.0))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._components.log_prob(value).sum(-1)

    def entropy(self) -> Tensor:
        return self._components.entropy().sum(-1)


class DiagonalNormal(distributions.Distribution):
    def __init__(self, loc: Tensor, log_std: Tensor) -> None:
        self.loc, self.log_std = loc, log_std

    @property
    def mode(self) -> Tensor:
        return self.loc

    def transform_noise(self, normal: Tensor) -> Tensor:
        return self.loc + self.log_std.exp() * normal

    def get_noise_log_prob(self, normal: Tensor) -> Tensor:
        """Returns the log-probability of ``transform_noise(normal)``."""
        return -(self.log_std + 0.5 * normal.square() + math.log(math.tau) / 2).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.get_noise_log_prob((value - self.loc) / self.log_std.exp())

    def entropy(self) -> Tensor:
        return (self.log_std + (1 + math.log(math.tau)) / 2).sum(-1)


class TanhNormal(distributions.Distribution):
    """The tanh of a normal distribution. ``parameters`` holds its mean and its log std."""

    def __init__(self, parameters: Tensor, noise: Tensor) -> None:
        loc, log_std = parameters.chunk(2, -1)
        self.normal, self.noise = DiagonalNormal(loc, log_std.clamp(-20, 2)), noise

    def rsample_and_log_prob(self, sample_shape: torch.Size) -> tuple[Tensor, Tensor]:
        action = self.normal.transform_noise(self.noise).tanh()
        log_jacobian = (1 + 1e-6 - action.square()).log().sum(-1)
        return action, self.normal.get_noise_log_prob(self.noise) - log_jacobian
