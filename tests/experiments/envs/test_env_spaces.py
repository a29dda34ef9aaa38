"""Observations and actions of every supported space, against NumPy and Gymnasium."""

from collections import Counter

import numpy as np
import pytest
from custom_envs import SpaceEnv, register_env
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from torchrl_suft.experiments.envs import EnvError, make_env
from torchrl_suft.experiments.envs.images import ImageSpec
from torchrl_suft.experiments.envs.spec import get_env_spec, make_settings
from torchrl_suft.experiments.errors import UsageError

FLOAT32_MAX = np.finfo(np.float32).max


def make_pixel_space(*shape):
    return Box(0, 255, shape, np.uint8)


def make_space_env(observation_space=None, action_space=None, agent="ppo", **overrides):
    env_id = register_env(lambda: SpaceEnv(observation_space, action_space))
    settings = make_settings(agent, env_id, **overrides)
    return make_env(settings, 0), get_env_spec(settings)


def send_action(env, action):
    env.step(action)
    assert env.env.action_space.contains(env.env.unwrapped.last_action)
    return env.env.unwrapped.last_action


@pytest.mark.parametrize(
    ("space", "axes", "shape", "scale", "dtype"),
    [
        (make_pixel_space(24, 32, 3), (2, 0, 1), (3, 24, 32), 1 / 255, np.uint8),
        (make_pixel_space(3, 24, 32), (0, 1, 2), (3, 24, 32), 1 / 255, np.uint8),
        (make_pixel_space(24, 32), (0, 1), (1, 24, 32), 1 / 255, np.uint8),
        (make_pixel_space(12, 24, 32), (0, 1, 2), (12, 24, 32), 1 / 255, np.uint8),
        (make_pixel_space(4, 24, 32, 3), (0, 3, 1, 2), (12, 24, 32), 1 / 255, np.uint8),
        (make_pixel_space(2, 3, 24, 32), (0, 1, 2, 3), (6, 24, 32), 1 / 255, np.uint8),
        (Box(0, 1, (10, 10, 7), bool), (2, 0, 1), (7, 10, 10), 1, np.uint8),
        (Box(0, 1, (12, 5, 5), bool), (0, 1, 2), (12, 5, 5), 1, np.uint8),
        (MultiBinary((5, 5, 12)), (2, 0, 1), (12, 5, 5), 1, np.uint8),
        (Box(-4, 2, (6, 7, 2)), (2, 0, 1), (2, 6, 7), 1 / 4, np.float32),
        (Box(0, 1000, (24, 32), np.uint16), (0, 1), (1, 24, 32), 1 / 1000, np.float32),
        (Box(-np.inf, np.inf, (24, 32, 1)), (2, 0, 1), (1, 24, 32), 1, np.float32),
    ],
    ids=str,
)
def test_image_is_flattened_in_chw_order(space, axes, shape, scale, dtype):
    env, spec = make_space_env(space)
    observation = env.step(0)[0]
    assert spec.images == (ImageSpec(shape, scale),)
    assert (observation.shape, observation.dtype) == (spec.observation_shape, dtype)
    assert spec.observation_dtype == dtype
    assert (observation == env.env.unwrapped.last_observation.transpose(axes).ravel()).all()


def test_nested_images_precede_vector_features():
    camera, depth = make_pixel_space(8, 9, 3), Box(0, 2, (1, 6, 6))
    env, spec = make_space_env(Dict(a=Discrete(3), b=Tuple([Box(0, 1, (2,)), camera]), c=depth))
    observation, source = env.step(0)[0], env.env.unwrapped.last_observation
    assert spec.images == (ImageSpec((3, 8, 9), 1 / 255), ImageSpec((1, 6, 6), 1 / 2))
    images = [np.moveaxis(source["b"][1], 2, 0).ravel(), source["c"].ravel()]
    assert (observation == np.concatenate([*images, np.eye(3)[source["a"]], source["b"][0]])).all()
    assert observation.dtype == np.float32


@pytest.mark.parametrize(
    ("space", "encoder"),
    [
        (Box(-1, 1, (8, 17), np.float64), None),
        (Box(-1, 1, ()), None),
        (make_pixel_space(4, 128), None),
        (make_pixel_space(3, 3, 2), None),
        (Discrete(4, start=-2), None),
        (MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-1, 2]]), None),
        (Tuple([MultiBinary(3), spaces.Text(4), spaces.OneOf([Discrete(2), Discrete(3)])]), None),
        (Dict(a=Discrete(3), b=make_pixel_space(8, 8, 3)), "mlp"),
        (make_pixel_space(8, 8, 8), "mlp"),
    ],
)
def test_mlp_input_equals_gymnasium_flatten(space, encoder):
    env, spec = make_space_env(space, encoder=encoder)
    assert (spec.images, spec.observation_dtype) == ((), np.float32)
    for _ in range(5):
        observation = env.step(0)[0]
        expected = spaces.flatten(space, env.env.unwrapped.last_observation)
        np.testing.assert_array_equal(observation, expected.astype(np.float32), strict=True)


@pytest.mark.parametrize("shape", [(8, 8, 8), (8, 12, 6)])
def test_ambiguous_layout_requires_channel_order(shape):
    with pytest.raises(EnvError, match=r"ambiguous.*--channel-order"):
        make_space_env(make_pixel_space(*shape))
    for channel_order, channel_axis in {"first": 0, "last": 2}.items():
        env, spec = make_space_env(make_pixel_space(*shape), channel_order=channel_order)
        observation = env.step(0)[0].reshape(spec.images[0].shape)
        assert (
            observation == np.moveaxis(env.env.unwrapped.last_observation, channel_axis, 0)
        ).all()


def test_cnn_encoder_requires_an_image():
    assert make_settings("dqn", "CartPole-v1").encoder == "mlp"
    with pytest.raises(UsageError, match="--encoder cnn needs images"):
        make_settings("dqn", "CartPole-v1", encoder="cnn")


def test_observation_does_not_alias_the_env_buffer():
    buffer = np.zeros(2, np.float32)
    env_id = register_env(lambda: SpaceEnv(observation=buffer))
    assert not np.shares_memory(make_env(make_settings("dqn", env_id), 0).step(0)[0], buffer)


@pytest.mark.parametrize(
    ("space", "choices", "action", "expected"),
    [
        (Discrete(300, start=-1), (300,), 299, 298),
        (MultiDiscrete([3]), (3,), [2], [2]),
        (
            MultiDiscrete([[2, 3], [4, 5]], np.int16, start=[[1, 0], [-1, 2]]),
            (2, 3, 4, 5),
            [1, 2, 0, 4],
            [[2, 2], [-1, 6]],
        ),
        (MultiBinary((2, 2)), (2, 2, 2, 2), [1, 0, 0, 0], [[1, 0], [0, 0]]),
    ],
)
def test_discrete_action_has_the_space_start_and_shape(space, choices, action, expected):
    env, spec = make_space_env(action_space=space)
    assert (spec.action_choices, spec.action_size) == (choices, sum(choices))
    assert spec.is_multi_discrete == isinstance(action, list)
    assert np.array_equal(send_action(env, action), expected)
    make_space_env(action_space=space)[0].load_state_dict(env.state_dict())


@pytest.mark.parametrize("agent", ["sac", "ppo"])
@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_integer_box_values_get_equal_intervals(agent, dtype):
    env, _ = make_space_env(action_space=Box(3, 22, (1,), dtype), agent=agent)
    midpoints = np.linspace(-0.99, 0.99, 100).tolist()
    counts = Counter(send_action(env, [value]).item() for value in midpoints)
    assert counts == dict.fromkeys(range(3, 23), 5)
    assert [send_action(env, [value]).item() for value in (-1.0, 1.0)] == [3, 22]


@pytest.mark.parametrize(
    ("agent", "space", "action", "expected"),
    [
        ("sac", Box(-2, 2, (2, 1)), [0.5, -1.0], [[1], [-2]]),
        ("sac", Box(-60_000, 60_000, (1,), np.float16), [0.5], [30_000]),
        ("sac", Box(0, 1, (2,), bool), [-0.1, 0.1], [False, True]),
        ("ppo", Box(-2, 2, (2,), np.float64), [0.5, 7.0], [0.5, 2]),
        ("ppo", Box(-3, 3, (2,), np.int64), [0.75, -0.75], [1, -1]),
        ("ppo", Box(4, 8, (2,)), [0.5, -3.0], [7, 4]),
        ("ppo", Box(-1000, 1000, (1,)), [0.5], [500]),
        ("ppo", Box(-FLOAT32_MAX, FLOAT32_MAX, (1,)), [0.5], [0.5]),
        ("ppo", Box(-np.inf, np.inf, (1,), np.int64), [-2.75], [-3]),
    ],
)
def test_box_action_is_in_env_units(agent, space, action, expected):
    env, spec = make_space_env(action_space=space, agent=agent)
    assert (spec.action_size, spec.action_choices) == (len(action), ())
    assert send_action(env, action).tolist() == expected


@pytest.mark.parametrize(
    ("agent", "space", "message"),
    [
        ("sac", Box(-FLOAT32_MAX, FLOAT32_MAX, (1,)), "range of at most"),
        ("sac", Box(-1e308, 1e308, (1,), np.float64), "range of at most"),
        ("sac", Box(0, np.inf, (1,)), "bounded continuous"),
        ("sac", MultiBinary(2), "bounded continuous"),
        ("dqn", MultiDiscrete([2, 2]), "one Discrete action"),
        ("double-dqn", Box(0, 3, (1,), np.int64), "discrete actions"),
        ("ppo", Dict(a=Discrete(2)), "Wrap it"),
    ],
)
def test_unsupported_action_space_is_rejected(agent, space, message):
    with pytest.raises(UsageError, match=message):
        make_space_env(action_space=space, agent=agent)
