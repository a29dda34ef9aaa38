"""Validates an env's observation, and converts it to the one flat array that agents read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from torchrl_suft.experiments.envs.errors import EnvError, make_value_error
from torchrl_suft.experiments.envs.images import ImageLayout, detect_image

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class _Field:
    """A leaf of a nested observation space."""

    path: KeyPath
    space: Space
    image: ImageLayout | None


def _iter_leaves(space: Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Space]]:
    """Yields the leaves in the order of ``gymnasium.spaces.flatten``."""
    if not isinstance(space, Dict | Tuple):
        yield path, space
        return
    for key, subspace in space.items() if isinstance(space, Dict) else enumerate(space):
        yield from _iter_leaves(subspace, (*path, key))


def _format_path(path: KeyPath) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


class ObservationFlattener:
    """``flatten`` returns a new array: the images in CHW order, then the other fields.

    With ``channel_order=None`` no field is an image, and the order is that of
    ``gymnasium.spaces.flatten``.
    """

    def __init__(self, env_id: str, space: Space, channel_order: str | None) -> None:
        self._env_id = env_id
        fields = [self._make_field(*leaf, channel_order) for leaf in _iter_leaves(space)]
        self._fields = sorted(fields, key=lambda field: field.image is None)
        self.size = gym.spaces.flatdim(space)
        self.images = tuple(field.image.spec for field in fields if field.image)
        is_uint8 = all(field.image and field.image.is_uint8 for field in fields)
        self.dtype = np.dtype(np.uint8 if is_uint8 else np.float32)
        self._converters = [self._make_converter(field) for field in self._fields]
        self.flatten = self._flatten_nested if fields[0].path else self._converters[0]

    def check_finite(self, flat_observation: np.ndarray) -> None:
        """Raises an :class:`EnvError` that names the first field with a non-finite value."""
        if np.isfinite(flat_observation).all():
            return
        boundaries = np.cumsum([gym.spaces.flatdim(field.space) for field in self._fields])
        segments = np.split(np.ravel(flat_observation), boundaries[:-1])
        for field, values in zip(self._fields, segments, strict=True):
            for index in np.flatnonzero(~np.isfinite(values))[:1].tolist():
                is_vector = len(field.space.shape) == 1
                name = _format_path((*field.path, index) if is_vector else field.path)
                raise make_value_error(self._env_id, name, values[index], "a finite float32")

    def _make_field(self, path: KeyPath, space: Space, channel_order: str | None) -> _Field:
        description = f"{self._env_id} has {_format_path(path)} in {space}"
        try:
            gym.spaces.flatdim(space)
        except (NotImplementedError, ValueError) as error:
            raise EnvError(f"{description}, of no fixed size. Wrap it to give a Box.") from error
        try:
            return _Field(
                path, space, detect_image(space, channel_order) if channel_order else None
            )
        except ValueError as error:
            raise EnvError(
                f"{description}: {error}. Pass --channel-order first or last, or --encoder mlp."
            ) from error

    def _flatten_nested(self, observation: Any) -> np.ndarray:
        segments = []
        for field, convert in zip(self._fields, self._converters, strict=True):
            value = observation
            for depth, key in enumerate(field.path):
                try:
                    value = value[key]
                except (LookupError, TypeError) as error:
                    name, expected = _format_path(field.path[:depth]), f"an entry {key!r}"
                    raise make_value_error(self._env_id, name, value, expected) from error
            segments.append(convert(value))
        return np.concatenate(segments)

    def _make_converter(self, field: _Field) -> Callable[[Any], np.ndarray]:
        space, image, dtype, shape = field.space, field.image, self.dtype, field.space.shape

        def make_error(value: Any, expected: str = f"a value in {space}") -> EnvError:
            return make_value_error(self._env_id, _format_path(field.path), value, expected)

        def convert_array(value: Any) -> np.ndarray:
            try:
                array = np.asarray(value)
            except (TypeError, ValueError) as error:
                raise make_error(value) from error
            if array.shape != shape or array.dtype.kind not in "fiub":
                # Extra or missing axes of size 1 do not change the order of the elements.
                squeezed_shape = tuple(size for size in shape if size != 1)
                if array.squeeze().shape != squeezed_shape or array.dtype.kind not in "fiub":
                    raise make_error(value, f"numbers of shape {shape}")
                return array.reshape(shape)
            return array

        def convert_vector(value: Any) -> np.ndarray:
            return convert_array(value).astype(dtype).ravel()

        def convert_image(value: Any) -> np.ndarray:
            assert image
            array = convert_array(value)
            if image.is_uint8 and array.dtype not in (np.uint8, np.bool_):
                with np.errstate(invalid="ignore"):
                    if (array.astype(np.uint8) != array).any():
                        raise make_error(value, "integers from 0 to 255")
            if image.is_channels_last:
                array = array.swapaxes(-1, -2).swapaxes(-2, -3)
            return array.astype(dtype, order="C").ravel()

        def convert_categories(value: Any) -> np.ndarray:
            indices = convert_array(value).ravel().tolist()
            one_hot = np.zeros(size, dtype)
            for index, (offset, choices) in zip(indices, components, strict=True):
                if index not in choices:
                    raise make_error(value)
                one_hot[offset + int(index) - choices.start] = 1
            return one_hot

        def convert_other(value: Any) -> np.ndarray:
            if value not in space:
                raise make_error(value)
            return np.array(gym.spaces.flatten(space, value), dtype)

        if isinstance(space, Box | MultiBinary):
            return convert_image if image else convert_vector
        if not isinstance(space, Discrete | MultiDiscrete):
            return convert_other
        size, components = 0, []
        counts = space.n if isinstance(space, Discrete) else space.nvec
        for start, count in zip(np.ravel(space.start), np.ravel(counts), strict=True):
            components.append((size, range(int(start), int(start) + int(count))))
            size += int(count)
        return convert_categories
