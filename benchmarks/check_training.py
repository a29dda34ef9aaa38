"""Trains our agents and SB3's from the same weights and random numbers, and compares the results.

SB3 steps its own envs and makes its own updates, with its defaults except where the paper departs
from them. Each of our arms must agree with SB3's of the same coefficient, and not with the other.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any
from unittest.mock import patch

import torch
from check_atari import reset_as_sb3
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from torchrl_suft.experiments.agents import make_agent
from torchrl_suft.experiments.config.settings import AgentName, Settings
from torchrl_suft.experiments.envs import make_env
from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.training.engine import Engine
from torchrl_suft.experiments.training.env_group import EnvGroup
from torchrl_suft.experiments.training.loops import make_loop

Weights = dict[str, Tensor]

# agent, env, steps, settings. The runs are short, because a rounding error that flips a ReLU grows
# with each update. Their buffers are small enough to wrap around.
JOBS: list[tuple[AgentName, str, int, dict[str, Any]]] = [
    ("ppo", "Hopper-v4", 3 * 2048, {}),
    ("ppo", "Pendulum-v1", 3 * 2048, {}),  # its episodes end at the time limit
    ("ppo", "ALE/NameThisGame-v5", 2 * 128, {"rollout_steps": 128, "epochs": 2}),
    ("dqn-no-target", "ALE/CrazyClimber-v5", 300, {"buffer_size": 200}),
    ("sac", "Walker2d-v4", 150, {"buffer_size": 120}),
]


def rename_layers(state: Weights, prefix: str, names: Sequence[str]) -> Weights:
    """Returns the weights and biases under ``prefix``, with SB3's ``names`` for their layers."""
    tensors = [tensor for name, tensor in state.items() if name.startswith(prefix)]
    keys = [f"{name}.{part}" for name in names for part in ("weight", "bias")]
    return dict(zip(keys, tensors, strict=True))


def get_cnn_weights(state: Weights) -> Weights:
    names = [f"features_extractor.{name}" for name in ("cnn.0", "cnn.2", "cnn.4", "linear.0")]
    return rename_layers(state, "actor.encoder", names)


def get_ppo_weights(state: Weights) -> Weights:
    hidden = (0, 2) if "actor.log_std" in state else ()
    actor, critic = ([f"mlp_extractor.{n}_net.{i}" for i in hidden] for n in ("policy", "value"))
    weights = rename_layers(state, "actor.head", [*actor, "action_net"])
    weights |= rename_layers(state, "critic.head", [*critic, "value_net"])
    return weights | ({"log_std": state["actor.log_std"]} if hidden else get_cnn_weights(state))


def get_dqn_weights(state: Weights) -> Weights:
    return rename_layers(state, "actor.head", ["q_net.0"]) | get_cnn_weights(state)


def get_sac_weights(state: Weights) -> Weights:
    weights = rename_layers(state, "actor.head", ["actor.latent_pi.0", "actor.latent_pi.2", "head"])
    for part in ("weight", "bias"):
        halves = weights.pop(f"head.{part}").chunk(2)
        weights[f"actor.mu.{part}"], weights[f"actor.log_std.{part}"] = halves
    for index in (0, 1):
        names = [f"critic.qf{index}.{layer}" for layer in (0, 2, 4)]
        weights |= {k: t[index] for k, t in rename_layers(state, "critics", names).items()}
    return weights


def get_weights(loop: Any) -> Weights:
    """Returns copies of our weights, under SB3's names."""
    return AGENTS[loop.settings.agent][0](loop.engine.get_state(0))


def get_noise(stream: Any, index: int) -> Tensor:
    return torch.from_numpy(stream[index])


def load_initial_weights(network: nn.Module, initial_weights: Weights) -> None:
    """Loads our initial weights, after asserting that SB3's have the same scale."""
    sb3_weights = dict(network.named_parameters())
    for name, weight in initial_weights.items():
        norms = weight.norm(), sb3_weights[name].norm()
        max_ratio = 1 + 3 / weight.numel() ** 0.5  # over four standard errors
        is_random_scalar = weight.numel() == 1 and min(norms) > 0
        assert is_random_scalar or max(norms) <= max_ratio * min(norms), name
        sb3_weights.pop(name).data.copy_(weight)
    assert all("target" in name for name in sb3_weights)


def make_sb3_env(settings: Settings) -> tuple[str, Any]:
    if settings.family == "atari":
        return "CnnPolicy", VecFrameStack(make_atari_env(settings.env), 4)
    return "MlpPolicy", settings.env


def patch_sampler(loop: Any, model: Any) -> Callable[[], Tensor]:
    """Makes SB3's buffer sample our rows, and returns a function that gets their indices."""
    buffer = model.replay_buffer

    def get_indices() -> Tensor:
        sample_index = model.num_timesteps // loop.steps_per_batch
        return (get_noise(loop.sampling_stream, sample_index)[0].double() * buffer.size()).long()

    buffer.sample = lambda *_, **__: buffer._get_samples(get_indices().numpy())
    return get_indices


def train_our_agent(settings: Settings, steps: int) -> tuple[Any, Weights]:
    env = make_env(settings, 0)
    env = reset_as_sb3(env) if settings.family == "atari" else env
    engine = Engine([make_agent(settings, 0)], "cpu", compile="--no-compile" not in sys.argv)
    loop = make_loop(engine, EnvGroup({0: env}, 1, engine.agent.spec, 0), [0])
    initial_weights = get_weights(loop)
    while loop.envs.step_count < steps:
        loop.run_batch()
    return loop, initial_weights


def train_sb3_ppo(loop: Any, initial_weights: Weights, coeff: float, steps: int) -> Weights:
    """With L2, the term is a target moved towards the stored value, and a larger loss weight."""
    settings = loop.settings
    short = {"n_steps": settings.rollout_steps, "n_epochs": settings.epochs}
    options = short if loop.agent.spec.is_atari else {}  # elsewhere, SB3's defaults check ours
    model = PPO(*make_sb3_env(settings), **options, seed=0, device="cpu")
    model.vf_coef *= 1 + coeff
    load_initial_weights(model.policy, initial_weights)
    policy, buffer, train = model.policy.action_dist, model.rollout_buffer, model.train
    if not loop.agent.spec.is_atari:
        model.env.reset()  # our first episode begins with a reset after the seeded one

    def sample_action() -> Tensor:
        noise = get_noise(loop.policy_streams["noise"], model.num_timesteps)
        if loop.agent.spec.is_discrete:
            return (policy.distribution.probs / -noise.log()).argmax(1)
        return policy.mode().addcmul(policy.distribution.scale, noise)

    def train_with_term() -> None:
        buffer.returns = (buffer.returns + coeff * buffer.values) / (1 + coeff)
        orders = get_noise(loop.shuffle_stream, model.num_timesteps // model.n_steps)[0].argsort(
            stable=True
        )
        with patch("numpy.random.permutation", side_effect=list(orders.numpy())):
            train()

    model.train, policy.sample = train_with_term, sample_action
    return model.learn(steps).policy.state_dict()


def train_sb3_dqn(loop: Any, initial_weights: Weights, coeff: float, steps: int) -> Weights:
    """A target network that is copied at every step equals no target network."""
    size = loop.settings.buffer_size
    options = {"buffer_size": size, "target_update_interval": 1}
    model = DQN(*make_sb3_env(loop.settings), **options, seed=0, device="cpu")
    load_initial_weights(model.q_net, initial_weights)
    get_indices, stored = patch_sampler(loop, model), torch.zeros(size, 1)

    def store_value(variables: dict[str, Any], _: object) -> bool:
        with torch.no_grad():
            values = model.q_net(torch.tensor(model._last_obs))
        stored[model.replay_buffer.pos] = values[0, variables["actions"]]
        return model.num_timesteps <= steps

    def get_uniform() -> Tensor:
        return get_noise(loop.policy_streams["uniform"], model.num_timesteps)[0]

    def compute_loss(value: Tensor, target: Tensor) -> Tensor:
        return mse_loss(value, target) + coeff * mse_loss(value, stored[get_indices()])

    model.action_space.sample = lambda: int(get_uniform()[1] * model.action_space.n)
    with (
        patch("numpy.random.rand", lambda: get_uniform()[0].item()),
        patch("torch.nn.functional.smooth_l1_loss", compute_loss),
    ):
        return model.learn(loop.settings.steps, store_value).q_net.state_dict()


def train_sb3_sac(loop: Any, initial_weights: Weights, coeff: float, steps: int) -> Weights:
    size = loop.settings.buffer_size
    model = SAC(*make_sb3_env(loop.settings), buffer_size=size, seed=0, device="cpu")
    load_initial_weights(model.policy, initial_weights)
    model.critic_target.load_state_dict(model.critic.state_dict())
    model.env.reset()
    get_indices, stored = patch_sampler(loop, model), torch.zeros(2, size, 1)
    policy, critics, noise_indices = model.actor.action_dist, cycle(stored), cycle((0, 1))

    def sample_action() -> Tensor:
        if len(policy.distribution.loc) == 1:
            noise = get_noise(loop.policy_streams["noise"], model.num_timesteps)
        else:  # for the sampled states, and then for those after them
            noise = get_noise(loop.update_streams["noises"], model.num_timesteps)[
                0, next(noise_indices)
            ]
        policy.gaussian_actions = policy.distribution.loc.addcmul(policy.distribution.scale, noise)
        return policy.gaussian_actions.tanh()

    def store_values(variables: dict[str, Any], _: object) -> bool:
        with torch.no_grad():
            values = model.critic(
                *map(torch.tensor, (model._last_obs, variables["buffer_actions"]))
            )
        stored[:, model.replay_buffer.pos] = torch.cat(values)
        return True

    def compute_loss(value: Tensor, target: Tensor) -> Tensor:
        """Doubled, since SB3 halves it and TorchRL does not. That affects only Adam's epsilon."""
        return 2 * (mse_loss(value, target) + coeff * mse_loss(value, next(critics)[get_indices()]))

    policy.sample = sample_action
    model.action_space.sample = lambda: (
        2 * loop.policy_streams["uniform"][model.num_timesteps][0] - 1
    )
    with patch("torch.nn.functional.mse_loss", compute_loss):
        return model.learn(steps, store_values).policy.state_dict()


AGENTS = {
    "ppo": (get_ppo_weights, train_sb3_ppo),
    "dqn-no-target": (get_dqn_weights, train_sb3_dqn),
    "sac": (get_sac_weights, train_sb3_sac),
}


def compute_distance(weights: Weights, others: Weights) -> Tensor:
    return torch.cat([(weights[name] - others[name]).flatten() for name in weights]).norm()


def compare_training(name: AgentName, env: str, steps: int, overrides: dict[str, Any]) -> None:
    settings = make_settings(name, env, **overrides)
    coeffs = (0.0, float(settings.suft_coeff))
    our_arms = [train_our_agent(replace(settings, suft_coeff=coeff), steps) for coeff in coeffs]
    sb3_arms = [AGENTS[name][1](*our_arms[0], coeff, steps) for coeff in coeffs]
    orders = sb3_arms, sb3_arms[::-1]
    for coeff, (loop, initial_weights), arms in zip(coeffs, our_arms, orders, strict=True):
        final_weights = get_weights(loop)
        same, other = (
            compute_distance(final_weights, arm) / compute_distance(final_weights, initial_weights)
            for arm in arms
        )
        print(
            f"{name} on {env}, λ={coeff}: {same:.0e} from the same arm, {other:.0e} from the other"
        )
        assert same < other / 10


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("Distance of our final weights from SB3's, divided by that from our initial weights")
    for job in JOBS:
        compare_training(*job)
