"""Everything that determines a run's result besides its seed, and the defaults for each env."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, get_args

from torchrl_suft.experiments.errors import UsageError

AgentName = Literal["dqn-no-target", "dqn", "double-dqn", "ppo", "sac"]
Family = Literal["atari", "mujoco", "other"]

ALL = get_args(AgentName)
DQN = ("dqn-no-target", "dqn", "double-dqn")
REPLAY = (*DQN, "sac")
PPO = ("ppo",)

Rule = tuple[str, Callable[[Any], bool]]
POSITIVE: Rule = ("above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE: Rule = ("finite and at least 0", lambda value: 0 <= value < math.inf)
COEFFICIENT: Rule = (
    "finite and at least 0, or auto",
    lambda value: value == "auto" or 0 <= value < math.inf,
)
FRACTION: Rule = ("between 0 and 1", lambda value: 0 <= value <= 1)
AT_LEAST_TWO: Rule = ("at least 2", lambda value: value >= 2)
WIDTHS: Rule = ("a list of widths above 0", lambda value: all(width > 0 for width in value))


ATARI_FIELDS = ("frames_per_step", "sticky_action_probability", "max_episode_steps")
# make_settings derives these from the env. Their defaults are the behavior of run formats 1 and 2.
ENV_DERIVED_FIELDS = ("encoder", "rescale_actions", "raw_returns", *ATARI_FIELDS)


def _define_setting(
    help_text: str, default: Any, rule: Rule | None = None, agents: tuple = ALL
) -> Any:
    return field(default=default, metadata={"help": help_text, "rule": rule, "agents": agents})


def canonicalize_env_kwargs(env_kwargs: str | Mapping[str, Any]) -> str:
    """Returns a JSON object with sorted top-level keys, so equal arguments compare equal."""
    try:
        parsed = json.loads(env_kwargs) if isinstance(env_kwargs, str) else env_kwargs
        # Nested objects keep their order, which an env may depend on.
        return json.dumps(dict(sorted(parsed.items())))
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(
            f"""--env-kwargs must be a JSON object such as '{{"size": 8}}', not {env_kwargs!r}."""
        ) from error


@dataclass(frozen=True)
class Settings:
    """Build these with ``envs.spec.make_settings``, which resolves the defaults for an env."""

    agent: AgentName
    env: str
    family: Family
    steps: int = _define_setting("Environment steps per run.", MISSING, POSITIVE)
    suft_coeff: float | Literal["auto"] = _define_setting(
        "The term's weight; 0 is the baseline.", MISSING, COEFFICIENT
    )
    suft_loss_function: Literal["l1", "l2", "smooth_l1"] = _define_setting(
        "The term's distance.", "l2"
    )
    loss_function: Literal["l1", "l2", "smooth_l1"] = _define_setting(
        "The value loss's distance.", "l2"
    )
    protocol: Literal["paper", "standard"] = _define_setting(
        "On Atari, a step is 4 steps of the registered id (paper: 16 frames on ALE/*-v5) or "
        "4 frames (standard).",
        "paper",
    )
    env_kwargs: str = _define_setting("Arguments of gymnasium.make, as a JSON object.", "{}")
    wrappers: tuple[str, ...] = _define_setting(
        "Gymnasium wrappers, innermost first: Name or module:Name, with optional literal "
        "arguments, as in 'FrameStackObservation(stack_size=4)'.",
        (),
    )
    encoder: Literal["mlp", "cnn"] = _define_setting(
        "cnn scales and convolves the observation's images; mlp flattens them unscaled.", "mlp"
    )
    channel_order: Literal["auto", "first", "last"] = _define_setting(
        "The channel axis of images; auto infers it from their shape.", "auto"
    )
    rescale_actions: bool = _define_setting(
        "Maps actions from [-1, 1] to the bounds of a Box action space.", False, agents=PPO
    )
    raw_returns: bool = _define_setting(
        "Logs returns from before the reward wrappers, such as NormalizeReward.", False
    )
    precision: Literal["float32", "bf16"] = _define_setting(
        "Of hidden layers on batches. Weights, heads and stored values stay float32.", "float32"
    )
    hidden_sizes: tuple[int, ...] = _define_setting(
        "Hidden layer widths; with images, those after the CNN.", (64, 64), WIDTHS
    )
    layer_norm: bool = _define_setting("Adds an affine-free LayerNorm to each hidden layer.", False)
    learning_rate: float = _define_setting("Adam's step size.", 3e-4, POSITIVE)
    adam_eps: float = _define_setting("Adam's epsilon.", 1e-8, POSITIVE)
    batch_size: int = _define_setting("Transitions per update.", 32, AT_LEAST_TWO)
    gamma: float = _define_setting("Discount.", 0.99, FRACTION)
    max_grad_norm: float = _define_setting(
        "Gradients are clipped to this.", 10.0, POSITIVE, DQN + PPO
    )
    buffer_size: int = _define_setting("Transitions in the replay buffer.", 4000, POSITIVE, REPLAY)
    learning_starts: int = _define_setting(
        "Random steps before any update.", 100, NON_NEGATIVE, REPLAY
    )
    train_every: int = _define_setting("Steps per update.", 4, POSITIVE, REPLAY)
    target_every: int = _define_setting("Steps between target copies.", 10_000, POSITIVE, DQN[1:])
    epsilon_start: float = _define_setting("First exploration rate.", 1.0, FRACTION, DQN)
    epsilon_end: float = _define_setting("Last exploration rate.", 0.05, FRACTION, DQN)
    exploration_steps: int = _define_setting(
        "Steps from first to last rate: a tenth of the full run, also if cut short.",
        1,
        POSITIVE,
        DQN,
    )
    tau: float = _define_setting("Step size of the target critics.", 0.005, FRACTION, ("sac",))
    initial_temperature: float = _define_setting(
        "Entropy weight at first.", 1.0, POSITIVE, ("sac",)
    )
    rollout_steps: int = _define_setting("Steps per rollout.", 2048, AT_LEAST_TWO, PPO)
    epochs: int = _define_setting("Passes over each rollout.", 10, POSITIVE, PPO)
    gae_lambda: float = _define_setting("GAE's lambda.", 0.95, FRACTION, PPO)
    clip_range: float = _define_setting("Clipping of the probability ratio.", 0.2, FRACTION, PPO)
    value_coeff: float = _define_setting("Weight of the critic's loss.", 0.5, POSITIVE, PPO)
    entropy_coeff: float = _define_setting("Weight of the entropy bonus.", 0.0, NON_NEGATIVE, PPO)
    # Atari only, and not flags. A pair is the inclusive range of a stochastic frame skip.
    frames_per_step: int | tuple[int, int] | None = None
    sticky_action_probability: float | None = None
    max_episode_steps: int | None = None

    def __post_init__(self) -> None:
        set_field = partial(object.__setattr__, self)
        set_field("env_kwargs", canonicalize_env_kwargs(self.env_kwargs))
        for name in ("hidden_sizes", "wrappers", "frames_per_step"):
            if isinstance(value := getattr(self, name), list):
                set_field(name, tuple(value))
        if self.family == "atari":
            set_field("encoder", "cnn")
            if self.frames_per_step is None:
                set_field("frames_per_step", 16 if self.protocol == "paper" else 4)
                set_field("sticky_action_probability", 0.0 if self.env.endswith("-v4") else 0.25)
        for spec in fields(self):
            value, rule = getattr(self, spec.name), spec.metadata.get("rule")
            if rule and not rule[1](value):
                raise UsageError(f"{flag(spec.name)} must be {rule[0]}, not {value}.")
        if self.agent in REPLAY and self.buffer_size < self.train_every:
            raise UsageError("--buffer-size must be at least --train-every.")

    @property
    def capacity(self) -> int:
        """The most transitions that the replay buffer will ever hold."""
        return min(self.buffer_size, self.steps + self.train_every)

    @property
    def rescales_actions(self) -> bool:
        """Whether the agent's actions in [-1, 1] are mapped to the bounds of the env's Box."""
        return self.agent == "sac" or self.rescale_actions

    @property
    def auto(self) -> bool:
        return self.suft_coeff == "auto"

    @property
    def max_coeff(self) -> float:
        """The coefficient if it is fixed, and otherwise its cap, which is the paper's."""
        coeff = self.suft_coeff
        return _get_defaults(self.agent, self.family)["suft_coeff"] if coeff == "auto" else coeff

    def as_dict(self) -> dict[str, Any]:
        """Returns the settings that this agent and env use. All values are hashable."""
        unused = ATARI_FIELDS if self.sticky_action_probability is None else ()
        return {
            spec.name: getattr(self, spec.name)
            for spec in fields(self)
            if self.agent in spec.metadata.get("agents", ALL) and spec.name not in unused
        }

    def to_config(self) -> dict[str, Any]:
        """Returns the ``settings`` of ``config.json``, in which ``env_kwargs`` is an object."""
        return self.as_dict() | {"env_kwargs": json.loads(self.env_kwargs)}


def inherit_legacy_settings(settings: Settings, stored_config: Mapping[str, Any]) -> Settings:
    """Returns ``settings`` as a run of format 1 or 2 resolved them, so that the run can resume.

    ``stored_config`` is the ``settings`` of its ``config.json``. Later formats change nothing.
    """
    if "encoder" in stored_config:
        return settings
    stored = Settings(**stored_config)
    return replace(settings, **{name: getattr(stored, name) for name in ENV_DERIVED_FIELDS})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _get_defaults(agent: AgentName, family: Family) -> dict[str, Any]:
    """The paper's protocol where it has one, and elsewhere values that learn small tasks."""
    values: dict[str, Any]
    small_task_values: dict[str, Any]
    if agent == "ppo":
        values = {"suft_coeff": 1.8, "batch_size": 64, "adam_eps": 1e-5, "max_grad_norm": 0.5}
        small_task_values = {"steps": 100_000}
    elif agent == "sac":
        values = {"suft_coeff": 0.6, "batch_size": 256, "train_every": 1}
        small_task_values = {"steps": 20_000, "learning_rate": 1e-3, "tau": 0.02}
    else:
        values = {"suft_coeff": 1.0, "learning_rate": 1e-4}
        small_task_values = {"steps": 40_000, "learning_rate": 1e-3, "target_every": 250}
    by_family: dict[str, dict[str, Any]] = {
        "atari": {"steps": 400_000, "hidden_sizes": ()}
        | ({"suft_coeff": 5.0} if agent == "ppo" else {}),
        "mujoco": {"steps": 1_000_000},
        "other": small_task_values,
    }
    return values | by_family[family] | ({"hidden_sizes": (256, 256)} if agent == "sac" else {})


def resolve_settings(agent: AgentName, env: str, family: Family, **overrides: Any) -> Settings:
    """Returns the defaults with the overrides that are not ``None``, without building the env."""
    overrides = {name: value for name, value in overrides.items() if value is not None}
    values = _get_defaults(agent, family)
    values["exploration_steps"] = max(values["steps"], overrides.get("steps", 0)) // 10
    used = Settings(agent, env, family, **values | overrides).as_dict()
    if unused := overrides.keys() - used.keys():
        raise UsageError(f"{agent} does not use {flag(min(unused))}. Leave it out.")
    if used["protocol"] == "standard" and family != "atari":
        raise UsageError(f"--protocol standard is for Atari games, not {env}. Leave it out.")
    if family == "atari" and overrides.get("encoder") == "mlp":
        raise UsageError(f"--encoder mlp is not supported for the Atari frames of {env}.")
    return Settings(**used)
