"""Builds a Gymnasium env from its id, arguments and wrappers."""

import ast
import json
import pkgutil
import warnings
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

import gymnasium as gym

from torchrl_suft.experiments.envs.errors import EnvError, make_call_error
from torchrl_suft.experiments.errors import require

ID_EXAMPLES = "CartPole-v1, ALE/Boxing-v5 or your_module:YourEnv-v0"


def make_gym_env(
    env_id: str, env_kwargs: str = "{}", wrappers: tuple[str, ...] = (), **options: Any
) -> gym.Env:
    """``env_kwargs`` is a JSON object, and ``options`` override it."""
    module, _, name = env_id.rpartition(":")
    if module and not all(part.isidentifier() for part in module.split(".")):
        raise EnvError(f"Cannot make {env_id!r}: {module!r} is not a module name, as in my_envs.")
    if name.startswith("ALE/") or "NoFrameskip" in name:
        require("ale_py", "atari")
    arguments = {"disable_env_checker": True} | json.loads(env_kwargs) | options
    try:
        _register_env(name)
        # The paper's MuJoCo tasks are v4, which Gymnasium warns is out of date.
        with warnings.catch_warnings(record=True):
            env = gym.make(env_id, **arguments)
    except gym.error.DependencyNotInstalled as error:
        if "mujoco" in str(error).lower():
            require("mujoco", "mujoco")
        raise EnvError(f"{env_id} needs a package: {error}") from error
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv, ImportError) as error:
        raise EnvError(f"Cannot make {env_id!r}: {error} Ids look like {ID_EXAMPLES}.") from error
    except Exception as error:
        raise make_call_error(env_id, "gymnasium.make", error) from error
    for wrapper in wrappers:
        try:
            env = _apply_wrapper(env, wrapper)
        except Exception as error:
            env.close()
            raise make_call_error(env_id, f"--wrappers {wrapper!r}", error) from error
    return env


def _register_env(name: str) -> None:
    """Imports the installed package that registers ``name``, if there is one."""
    if name in gym.registry:
        return
    namespace = name.rpartition("/")[0]
    if namespace in ("", "ALE") and find_spec("ale_py"):
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    # Gymnasium 1.0 stopped loading these plugins, which packages such as MinAtar still declare.
    for plugin in entry_points(group="gymnasium.envs", name=namespace):
        if callable(register := plugin.load()):
            register()


def _apply_wrapper(env: gym.Env, wrapper: str) -> gym.Env:
    """``wrapper`` is ``Name``, ``module:Name`` or ``module.Name``, with optional arguments."""
    name, parenthesis, arguments = (part.strip() for part in wrapper.partition("("))
    try:
        call: Any = ast.parse(f"wrap({arguments if parenthesis else ')'}", mode="eval").body
        args = [ast.literal_eval(node) for node in call.args]
        kwargs = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (AttributeError, SyntaxError, ValueError) as error:
        raise ValueError("expected Python literals as arguments, as in Name(4, b='x')") from error
    constructor = pkgutil.resolve_name(
        f"gymnasium.wrappers:{name}" if name.isidentifier() else name
    )
    # config.json names the wrappers, and loading a run must not call arbitrary functions.
    if not (isinstance(constructor, type) and issubclass(constructor, gym.Wrapper)):
        raise TypeError(f"expected a subclass of gymnasium.Wrapper, not {constructor!r}")
    return constructor(env, *args, **kwargs)
