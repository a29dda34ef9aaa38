"""The agents' networks."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from torchrl_suft.experiments.agents.random_streams import seed_torch
from torchrl_suft.experiments.config.settings import Settings
from torchrl_suft.experiments.envs.images import ImageSpec
from torchrl_suft.experiments.envs.spec import EnvSpec, get_env_spec

HIDDEN_GAIN = math.sqrt(2)
NATURE_CONVOLUTIONS = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # channels, kernel size, stride
MIN_NATURE_SIDE = 36


class Float32Linear(nn.Linear):
    """An output layer, which stays in float32 under autocast."""

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.float())


def _make_activation(shape: list[int], activation_class: type[nn.Module], layer_norm: bool) -> list:
    normalization = [nn.LayerNorm(shape, elementwise_affine=False)] if layer_norm else []
    return [*normalization, activation_class()]


class CNN(nn.Sequential):
    """The Nature CNN, or one convolution for a small grid. It takes unscaled, flattened pixels."""

    def __init__(self, image: ImageSpec, layer_norm: bool) -> None:
        super().__init__()
        self.image, (channels, *sides) = image, image.shape
        convolutions, self.feature_count = NATURE_CONVOLUTIONS, 512
        if min(sides) < MIN_NATURE_SIDE:
            stride = math.ceil(min(sides) / 12)
            convolutions, self.feature_count = [(16, stride + 2, stride)], 128
        elif (factor := min(sides) // 84) > 1:  # limits the size of the linear layer
            self.append(nn.AvgPool2d(factor))
            sides = [side // factor for side in sides]
        for out_channels, kernel_size, stride in convolutions:
            self.append(nn.Conv2d(channels, out_channels, kernel_size, stride))
            channels, sides = out_channels, [(side - kernel_size) // stride + 1 for side in sides]
            self.extend(_make_activation([channels, *sides], nn.ReLU, layer_norm))
        self.extend([nn.Flatten(), nn.Linear(channels * math.prod(sides), self.feature_count)])
        self.extend(_make_activation([self.feature_count], nn.ReLU, layer_norm))
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        planes = pixels.reshape(-1, *self.image.shape).unbind(1)
        channels_last = torch.stack(planes, -1).permute(0, 3, 1, 2)  # faster than contiguous()
        return super().forward(channels_last * self.image.scale)


class MixedEncoder(nn.ModuleList):
    """Runs a CNN on each image of a flat observation, and appends the vector features."""

    def __init__(self, spec: EnvSpec, layer_norm: bool) -> None:
        super().__init__(cnns := [CNN(image, layer_norm) for image in spec.images])
        sizes = [math.prod(image.shape) for image in spec.images]
        self.sizes = [*sizes, spec.observation_shape[0] - sum(sizes)]
        self.feature_count = sum(cnn.feature_count for cnn in cnns) + self.sizes[-1]

    def forward(self, observation: Tensor) -> Tensor:
        *images, vector = observation.split(self.sizes, -1)
        features = [cnn(image) for cnn, image in zip(self, images, strict=True)]
        return torch.cat([*features, vector.to(features[0].dtype)], -1)


def _initialize_orthogonally(network: nn.Module, output_gain: float) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            gain = output_gain if isinstance(layer, Float32Linear) else HIDDEN_GAIN
            layer.weight.data.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
            nn.init.zeros_(layer.get_parameter("bias"))


def make_encoder(settings: Settings, seed: int, purpose: str = "cnn") -> tuple[nn.Module, int]:
    """Returns the module that maps observations to features, and the feature count."""
    spec = get_env_spec(settings)
    if not spec.images:
        return nn.Identity(), spec.observation_shape[0]
    is_one_image = math.prod(spec.images[0].shape) == math.prod(spec.observation_shape)
    with seed_torch(seed, purpose):
        layer_norm = settings.layer_norm
        encoder = (
            CNN(spec.images[0], layer_norm) if is_one_image else MixedEncoder(spec, layer_norm)
        )
        if settings.agent == "ppo":
            _initialize_orthogonally(encoder, HIDDEN_GAIN)
    return encoder, encoder.feature_count


def make_mlp(
    settings: Settings, seed: int, purpose: str, sizes: Sequence[int], output_gain: float = 1.0
) -> nn.Sequential:
    """``sizes`` are those of the input and the output. PPO's MLPs are orthogonal, with tanh."""
    is_ppo, (input_size, output_size) = settings.agent == "ppo", sizes
    sizes, activation_class = [input_size, *settings.hidden_sizes], nn.Tanh if is_ppo else nn.ReLU
    with seed_torch(seed, purpose):
        mlp = nn.Sequential()
        for in_features, out_features in pairwise(sizes):
            mlp.append(nn.Linear(in_features, out_features))
            mlp.extend(_make_activation([out_features], activation_class, settings.layer_norm))
        mlp.append(Float32Linear(sizes[-1], output_size))
        if is_ppo:
            _initialize_orthogonally(mlp, output_gain)
    return mlp
