"""The paper's experiments and published scores."""

import csv
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple

from torchrl_suft.experiments.config.settings import (
    ATARI_FIELDS,
    AgentName,
    Family,
    Settings,
    resolve_settings,
)

MUJOCO = ("Ant-v4", "HalfCheetah-v4", "Hopper-v4", "Humanoid-v4", "Walker2d-v4")
SMALL_BUFFER, LARGE_BUFFER = 4000, 100_000

Name = Literal[
    "dqn-no-target", "dqn", "double-dqn", "ppo-atari", "ppo-mujoco", "sac", "buffer", "table-1"
]


class Arm(NamedTuple):
    agent: AgentName
    suft: bool
    large_buffer: bool = False


def _make_arm_pair(agent: AgentName) -> list[Arm]:
    return [Arm(agent, suft=False), Arm(agent, suft=True)]


_LARGE_BASELINE = Arm("dqn-no-target", suft=False, large_buffer=True)
EXPERIMENTS: dict[Name, tuple[Family, list[Arm]]] = {
    "dqn-no-target": ("atari", _make_arm_pair("dqn-no-target")),
    "dqn": ("atari", _make_arm_pair("dqn")),
    "double-dqn": ("atari", _make_arm_pair("double-dqn")),
    "ppo-atari": ("atari", _make_arm_pair("ppo")),
    "ppo-mujoco": ("mujoco", _make_arm_pair("ppo")),
    "sac": ("mujoco", _make_arm_pair("sac")),
    "buffer": ("atari", [_LARGE_BASELINE, Arm("dqn-no-target", suft=True)]),
    "table-1": (
        "atari",
        [
            *_make_arm_pair("dqn-no-target"),
            _LARGE_BASELINE,
            Arm("dqn", False),
            Arm("double-dqn", False),
        ],
    ),
}


def _read_rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((files(__package__) / "data" / name).read_text().splitlines()))


@cache
def load_reference_scores() -> dict[str, tuple[float, float]]:
    """The random and the human score of each of the 57 games."""
    rows = _read_rows("atari_reference_scores.csv")
    return {row["env_id"]: (float(row["random"]), float(row["human"])) for row in rows}


def envs_of(family: Family) -> tuple[str, ...]:
    return tuple(load_reference_scores()) if family == "atari" else MUJOCO


@cache
def _load_published_scores() -> dict[tuple[str, str, int, bool], float]:
    return {
        (
            row["env_id"],
            row["agent"],
            int(row["buffer_size"] or SMALL_BUFFER),
            row["variant"] == "suft",
        ): float(row["score"])
        for row in _read_rows("paper_scores.csv")
    }


def get_published_score(settings: Settings) -> float | None:
    """The paper's score, if it has one for exactly these settings; precision may differ."""
    paper_values = resolve_settings(settings.agent, settings.env, settings.family).as_dict()
    values, ignored = settings.as_dict(), {"buffer_size", "precision", *ATARI_FIELDS}
    if not settings.suft_coeff:
        ignored |= {"suft_coeff", "suft_loss_function"}
    if any(values[name] != paper_values[name] for name in values.keys() - ignored):
        return None
    return _load_published_scores().get(
        (settings.env, settings.agent, settings.buffer_size, bool(settings.suft_coeff))
    )
