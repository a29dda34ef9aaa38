"""Compares our Atari preprocessing with SB3's on the same random actions."""

from typing import Any

import ale_py  # noqa: F401
import numpy as np
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from torchrl_suft.experiments.envs import make_env
from torchrl_suft.experiments.envs.spec import make_settings

GAMES = ["Boxing", "Breakout", "CrazyClimber", "Enduro", "NameThisGame", "Qbert", "SpaceInvaders"]


def reset_as_sb3(env: Any) -> Any:
    """SB3's first game begins with the seeded reset itself, and ours with a reset after it."""

    def reset_with_seed() -> None:
        env.env.reset(seed=0)
        env._is_episode_over = False

    env._reset_emulator = reset_with_seed
    env._episode_return, env._is_episode_over = 0.0, True
    env.reset()
    del env._reset_emulator
    return env


def compare_preprocessing(
    env_id: str, protocol: str = "paper", step_count: int = 1500, **env_kwargs: Any
) -> None:
    env = make_env(make_settings("dqn", env_id, protocol=protocol, env_kwargs=env_kwargs), 0)
    reset_as_sb3(env)

    sb3_kwargs = env_kwargs | ({"frameskip": 1} if protocol == "standard" else {})
    sb3_env = VecFrameStack(make_atari_env(env_id, env_kwargs=sb3_kwargs), 4)
    sb3_env.seed(0)
    expected_stack = sb3_env.reset()

    done_count = truncation_count = 0
    actions = np.random.default_rng(0).integers(sb3_env.action_space.n, size=step_count)
    for action in actions.tolist():
        assert (expected_stack[0].transpose(2, 0, 1) == env.observation).all()
        expected_stack, (expected_reward,), (expected_done,), (info,) = sb3_env.step([action])
        _, reward, terminated, truncated = env.step(action)
        assert (reward, terminated or truncated) == (expected_reward, expected_done)
        assert info["TimeLimit.truncated"] == (truncated and not terminated)
        if expected_done:
            done_count, truncation_count = done_count + 1, truncation_count + truncated
            env.reset()
    returns = sb3_env.venv.env_method("get_episode_rewards")[0]
    assert returns == env.returns
    mean = f"{np.mean(returns):.1f}" if returns else "-"
    counts = f"{done_count} episode ends, {truncation_count} truncations, {len(returns)} games"
    print(f"{env_id}, {protocol}, {env_kwargs}: equal over {counts} (mean score {mean})")


if __name__ == "__main__":
    for game in GAMES:
        compare_preprocessing(f"ALE/{game}-v5")
    compare_preprocessing("ALE/Breakout-v5", "standard")
    compare_preprocessing("ALE/Boxing-v5", step_count=300, max_num_frames_per_episode=1000)
    compare_preprocessing("ALE/Breakout-v5", step_count=500, full_action_space=True)
    for env_id in ("Breakout-v4", "BreakoutNoFrameskip-v4"):
        compare_preprocessing(env_id, step_count=500)
