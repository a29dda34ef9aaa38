"""An invalid env raises one line that names the env, the field and the value."""

import numpy as np
import pytest
from custom_envs import SpaceEnv, register_env
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence

from torchrl_suft.experiments.envs import EnvError, make_env
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.errors import UsageError

IMAGE_SPACE = Box(0, 255, (8, 8, 3), np.uint8)
DICT_SPACE = Dict(position=Box(-1, 1, (2,)), screen=IMAGE_SPACE)
SCREEN = np.zeros((8, 8, 3), np.uint8)


def assert_env_error(function, *fragments):
    with pytest.raises(EnvError) as caught:
        function()
    message = str(caught.value)
    assert "\n" not in message
    assert all(fragment in message for fragment in fragments), message


def make_space_env(observation_space=None, **results):
    env_id = register_env(lambda: SpaceEnv(observation_space, **results))
    return make_env(make_settings("dqn", env_id), 0), env_id


@pytest.mark.parametrize(
    ("env_id", "overrides", "fragment"),
    [
        ("./my.py:E-v0", {}, "not a module name"),
        ("a:b:c", {}, "not a module name"),
        ("no_such_module:E-v0", {}, "No module named 'no_such_module'"),
        ("Cartpole-v1", {}, "Did you mean: `CartPole`"),
        ("not an id", {}, "Malformed environment ID"),
        (register_env(lambda: 1 / 0), {}, "ZeroDivisionError at test_env_errors.py"),
        (register_env(object), {}, "must inherit from"),
        (register_env(lambda: SpaceEnv([0, 1])), {}, "observation_space = [0, 1]"),
        (register_env(lambda: SpaceEnv(Sequence(Discrete(2)))), {}, "no fixed size"),
        ("CartPole-v1", {"env_kwargs": '{"size": 8}'}, "unexpected keyword argument 'size'"),
        ("CartPole-v1", {"wrappers": ["NoSuchWrapper"]}, "NoSuchWrapper"),
        ("CartPole-v1", {"wrappers": ["FrameStackObservation"]}, "stack_size"),
        ("CartPole-v1", {"wrappers": ["TimeLimit(abs(3))"]}, "Python literals"),
        ("CartPole-v1", {"wrappers": ["TimeLimit(3"]}, "Python literals"),
        ("CartPole-v1", {"wrappers": ["builtins:id"]}, "subclass of gymnasium.Wrapper"),
    ],
)
def test_env_that_cannot_be_built(env_id, overrides, fragment):
    assert_env_error(lambda: make_settings("dqn", env_id, **overrides), env_id, fragment)


@pytest.mark.parametrize("env_kwargs", ["{size: 8}", "[1]", "", {"size": object()}])
def test_env_kwargs_must_be_a_json_object(env_kwargs):
    with pytest.raises(UsageError, match="--env-kwargs must be a JSON object"):
        make_settings("dqn", "CartPole-v1", env_kwargs=env_kwargs)


@pytest.mark.parametrize(
    ("space", "results", "fragment"),
    [
        (None, {"observation": 0.5}, "observation = 0.5"),
        (None, {"observation": np.ones(3)}, "observation = [1.0, 1.0, 1.0] (float64, shape (3,))"),
        (None, {"observation": None}, "observation = None"),
        (None, {"observation": ["1", "2"]}, "observation = ['1', '2']"),
        (None, {"observation": [1, [2, 3]]}, "observation = [1, [2, 3]]"),
        (IMAGE_SPACE, {"observation": SCREEN.T}, "shape (3, 8, 8)"),
        (IMAGE_SPACE, {"observation": SCREEN + 0.5}, "integers from 0 to 255"),
        (Discrete(3), {"observation": -1}, "observation = -1"),
        (Discrete(3), {"observation": 1.5}, "observation = 1.5"),
        (MultiDiscrete([2, 3]), {"observation": [2, 0]}, "observation = [2, 0]"),
        (DICT_SPACE, {"observation": {"position": [0, 0]}}, "an entry 'screen'"),
        (DICT_SPACE, {"observation": {"position": 7, "screen": SCREEN}}, "['position'] = 7"),
        (None, {"reward": None}, "reward = None"),
        (None, {"reward": "1"}, "reward = '1'"),
        (None, {"reward": np.ones(2)}, "reward = [1.0, 1.0]"),
        (None, {"terminated": None}, "terminated = None"),
        (None, {"truncated": np.zeros(2, bool)}, "truncated = [False, False]"),
        (None, {"terminated": 0.5}, "terminated = 0.5"),
        (None, {"extra": 0}, "step raised ValueError"),
    ],
)
def test_malformed_step_result(space, results, fragment):
    env, env_id = make_space_env(space, **results)
    assert_env_error(lambda: env.step(0), env_id, fragment)


@pytest.mark.parametrize(
    ("space", "results", "fragment"),
    [
        (None, {"observation": [0, np.nan]}, "observation[1] = nan"),
        (
            DICT_SPACE,
            {"observation": {"position": [-np.inf, 0], "screen": SCREEN}},
            "observation['position'][0] = -inf",
        ),
        (None, {"reward": np.nan}, "reward = nan"),
        (None, {"reward": 1e300}, "reward = 1e+300"),
    ],
)
def test_non_finite_step_result(space, results, fragment):
    env, env_id = make_space_env(space, **results)
    env.check_step(env.observation, 0.0)
    observation, reward, *_ = env.step(0)
    assert_env_error(lambda: env.check_step(observation, reward), env_id, fragment)


@pytest.mark.parametrize(
    ("reset", "fragment"),
    [
        (lambda self, seed=None: 1 / 0, "reset(seed=7) raised ZeroDivisionError"),
        (lambda self, seed=None: np.zeros(2), "reset() = [0.0, 0.0]"),
        (lambda self, seed=None: ([np.nan, 0], {}), "observation[0] = nan"),
    ],
)
def test_invalid_reset(reset, fragment):
    env_id = register_env(type("ResetEnv", (SpaceEnv,), {"reset": reset}), order_enforce=False)
    assert_env_error(lambda: make_env(make_settings("dqn", env_id), 7), env_id, fragment)


@pytest.mark.parametrize("reward", [2, np.float32(2), np.array(2.0), np.array([[2.0]]), [2]])
def test_values_of_one_element_become_python_scalars(reward):
    env, _ = make_space_env(reward=reward, terminated=np.array([True]), truncated=0)
    assert repr((env.step(0)[1:], env.returns)) == "((2.0, True, False), [2.0])"
