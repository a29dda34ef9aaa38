"""Each agent's update against the textbook algorithm, written for one seed in plain PyTorch."""

import math

import numpy as np
import pytest
import torch
from run_helpers import make_trainer
from torch.distributions import Categorical, Normal
from torch.nn.functional import conv2d, layer_norm, linear, mse_loss

from torchrl_suft.experiments.config.options import Options

EAGER, COMPILED = Options(), Options(compile=True)
CUDA_OPTIONS = [Options(device="cuda", compile=compile) for compile in (False, True)]


def list_cuda_cases(*arguments):
    return [pytest.param(*arguments, options, marks=pytest.mark.gpu) for options in CUDA_OPTIONS]


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class Reference:
    """A copy of the last seed's state after ``batch_count`` batches, and of its next batch."""

    def __init__(self, trainer, batch_count):
        self.trainer, self.settings = trainer, trainer.settings
        for _ in range(batch_count):
            trainer.loop.run_batch()
        assert trainer.engine.compile == trainer.options.compile  # no fallback
        self.state = trainer.engine.get_state(-1)
        trainer.loop.run_batch()

    def get_column(self, name):
        return torch.tensor(self.trainer.loop.buffer.columns[name][:, -1])

    def get_sample(self):
        return {name: torch.tensor(a[-1]) for name, a in self.trainer.loop.update.inputs.items()}

    def get_weights(self, *prefixes):
        return {n: t.requires_grad_() for n, t in self.state.items() if n.startswith(prefixes)}

    def run_mlp(self, prefix, x, activation=torch.relu, member=...):
        tensors = [t[member] for name, t in self.state.items() if name.startswith(f"{prefix}.head")]
        for index, (weight, bias) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            if index:
                x = activation(layer_norm(x, x.shape[1:]) if self.settings.layer_norm else x)
            x = linear(x, weight, bias)
        return x

    def make_adam(self, weights):
        adam = torch.optim.Adam(
            weights.values(), self.settings.learning_rate, eps=self.settings.adam_eps
        )
        for name, weight in weights.items():
            moments = {key: self.state[f"{key}.{name}"] for key in ("exp_avg", "exp_avg_sq")}
            adam.state[weight] = {"step": self.state["update_count"].clone(), **moments}
        return adam

    def minimize_loss(self, adam, loss, max_norm=math.inf):
        weights = adam.param_groups[0]["params"]
        adam.zero_grad()
        loss.backward(inputs=weights)
        norm = torch.nn.utils.clip_grad_norm_(weights, max_norm)
        adam.step()
        return norm

    def assert_equals_trainer(self, atol=2e-5):
        """Includes the moments, because a step of Adam hardly depends on the gradient scale."""
        for name, actual in self.trainer.engine.get_state(-1).items():
            expected = self.state[name].detach()
            if name.startswith("exp_avg"):
                assert (actual - expected).norm() <= 2e-3 * expected.norm(), name
            elif name not in ("update_count", "metric_sums"):
                torch.testing.assert_close(actual, expected, rtol=0, atol=atol, msg=name)


def check_dqn_update(reference, compute_q, next_observation, coeff):
    sample, name = reference.get_sample(), reference.settings.agent
    adam = reference.make_adam(reference.get_weights("actor"))
    value = compute_q("actor", sample["observation"])[range(32), sample["action"]]
    with torch.no_grad():
        online = compute_q("actor", next_observation)
        delayed = online if name == "dqn-no-target" else compute_q("target", next_observation)
        best = delayed[range(32), (online if name == "double-dqn" else delayed).argmax(1)]
        target = sample["next.reward"][:, 0] + 0.99 * ~sample["next.terminated"][:, 0] * best
    td_loss, term = mse_loss(value, target), mse_loss(value, sample["behavior_value"][:, 0])
    max_norm = reference.settings.max_grad_norm
    assert reference.minimize_loss(adam, td_loss + coeff * term, max_norm) > max_norm
    reference.assert_equals_trainer()
    sums = reference.trainer.engine.get_state(-1)["metric_sums"] - reference.state["metric_sums"]
    assert sums.tolist() == pytest.approx([td_loss.item(), term.item(), coeff, 1, 1], 1e-3, 1e-6)


@pytest.mark.parametrize(
    ("agent", "has_layer_norm", "options"),
    [
        ("dqn-no-target", True, EAGER),
        ("double-dqn", False, EAGER),
        ("dqn", False, EAGER),
        ("dqn", False, COMPILED),
        *list_cuda_cases("dqn", False),
    ],
)
def test_dqn(tmp_path, agent, has_layer_norm, options):
    settings = {"suft_coeff": 0.7, "max_grad_norm": 0.2, "learning_rate": 0.01}
    settings |= {"layer_norm": has_layer_norm, "seeds": [0, 1, 2], "options": options}
    reference = Reference(make_trainer(tmp_path, agent, "CartPole-v1", **settings), 45)
    rows = slice(60, 64)  # steps 180 to 183, in a buffer of 120
    values = reference.run_mlp("actor", reference.get_column("observation")[rows])
    taken = values[range(4), reference.get_column("action")[rows]]
    torch.testing.assert_close(reference.get_column("behavior_value")[rows, 0], taken)
    check_dqn_update(reference, reference.run_mlp, reference.get_sample()["next.observation"], 0.7)


@pytest.mark.parametrize("options", [EAGER, *list_cuda_cases()])
def test_dqn_on_atari_with_cached_next_values(tmp_path, options):
    seeds = [0] if options is EAGER else [0, 1]
    settings = {"max_grad_norm": 0.001, "learning_starts": 30, "learning_rate": 1e-3}
    trainer = make_trainer(tmp_path, "dqn", "ALE/Boxing-v5", seeds, options=options, **settings)
    reference = Reference(trainer, 14)  # the target was updated two batches earlier

    def compute_q(prefix, frames):
        weights, x = list(reference.get_weights(f"{prefix}.encoder").values()), frames / 255
        for index, stride in enumerate((4, 2, 1)):
            x = conv2d(x, *weights[2 * index : 2 * index + 2], stride).relu()
        return reference.run_mlp(prefix, linear(x.flatten(1), *weights[6:]).relu())

    indices = (trainer.loop.sampling_stream[15][-1].astype(float) * 60).astype(int)
    frames = trainer.loop.buffer.columns["next.observation"][indices, -1]
    next_observation = torch.frombuffer(bytearray().join(frames.flat), dtype=torch.uint8)
    check_dqn_update(reference, compute_q, next_observation.view(-1, 4, 84, 84), 1.0)


def test_target_update_schedule(tmp_path):
    trainer = make_trainer(tmp_path, "dqn", "CartPole-v1", learning_starts=0)
    state, update_steps = trainer.engine.state, []
    for _ in range(50):
        weight = state["actor.head.0.weight"].clone()
        trainer.loop.run_batch()
        if torch.equal(weight, state["target.head.0.weight"]):
            update_steps.append(trainer.step)
    assert update_steps == [4, 52, 100, 152, 200]


def test_exploration_schedule(tmp_path):
    settings = {"exploration_steps": 1000, "epsilon_start": 0.8, "seeds": range(20)}
    trainer = make_trainer(tmp_path, "dqn", "CartPole-v1", **settings)
    loop, observation = trainer.loop, trainer.envs.observation
    trainer.engine.state["actor.head.4.bias"][:, 0] = 100  # action 1 is never the greedy one
    for first_step, epsilon in [(0, 1), (450, 0.425), (2000, 0.05)]:
        actions = []
        for trainer.envs.step_count in range(first_step, first_step + 100):
            actions.append(loop.run_policy(observation)["action"].copy())
        assert 2 * np.mean(actions) == pytest.approx(epsilon, rel=0.05, abs=0.025)


def test_each_seed_samples_its_own_rows_uniformly(tmp_path):
    loop = make_trainer(tmp_path, "dqn", "CartPole-v1", seeds=[0, 1, 2]).loop
    counts = np.zeros((3, 120), int)
    for batch_index in range(430):
        loop.run_batch()
        if batch_index >= 30:
            stored = loop.buffer.columns["observation"].swapaxes(0, 1)
            counts += (
                (loop.update.inputs["observation"][:, :, None] == stored[:, None]).all(-1).sum(1)
            )
    assert counts.sum(1).tolist() == [400 * 32] * 3
    assert 65 < counts.min() <= counts.max() < 150  # 107 on average


def make_ppo_distribution(reference, parameters):
    if "actor.log_std" in reference.state:
        return Normal(parameters, reference.state["actor.log_std"].exp())
    return Categorical(logits=parameters.unflatten(1, (-1, 2)))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("Levers-v0", EAGER),
        ("TroubledPendulum-v0", EAGER),
        ("TroubledPendulum-v0", COMPILED),
        *list_cuda_cases("TroubledPendulum-v0"),
    ],
)
def test_ppo(tmp_path, env, options):
    settings = {"rollout_steps": 44, "batch_size": 44, "epochs": 3, "entropy_coeff": 0.1}
    trainer = make_trainer(
        tmp_path, "ppo", f"custom_envs:{env}", [3, 0], options=options, **settings
    )
    env, results = trainer.envs.running[1], []
    step = env.step
    env.step = lambda action: results.append(step(action)) or results[-1]
    reference = Reference(trainer, 2)
    columns = zip(*results[88:], strict=True)
    next_observation, reward, _, is_truncated = (torch.tensor(np.array(c)) for c in columns)
    assert is_truncated.any()  # a time limit, which must be bootstrapped
    observation, action = reference.get_column("observation"), reference.get_column("action")
    adam = reference.make_adam(reference.get_weights("actor", "critic"))

    def get_policy():
        return make_ppo_distribution(reference, reference.run_mlp("actor", observation, torch.tanh))

    def compute_value(observation):
        return reference.run_mlp("critic", observation, torch.tanh)[:, 0]

    with torch.no_grad():
        old_value, old_log_prob = compute_value(observation), get_policy().log_prob(action).sum(1)
        td_errors = reward + 0.99 * compute_value(next_observation) - old_value
    advantage, total = torch.zeros(44), 0
    for time in reversed(range(44)):
        advantage[time] = total = td_errors[time] + 0.99 * 0.95 * total * ~is_truncated[time]
    normalized = (advantage - advantage.mean()) / advantage.std()
    for _ in range(3):
        ratio = (get_policy().log_prob(action).sum(1) - old_log_prob).exp()
        gain = torch.min(ratio * normalized, ratio.clamp(0.8, 1.2) * normalized).mean()
        value = compute_value(observation)
        value_loss = mse_loss(value, old_value + advantage) + 1.8 * mse_loss(value, old_value)
        entropy = get_policy().entropy().sum(1).mean()
        reference.minimize_loss(adam, 0.5 * value_loss - gain - 0.1 * entropy, 0.5)
    reference.assert_equals_trainer()


@pytest.mark.parametrize("options", [EAGER, COMPILED, *list_cuda_cases()])
def test_sac(tmp_path, options):
    settings = {"options": options}
    reference = Reference(make_trainer(tmp_path, "sac", "Hopper-v4", [0, 1], **settings), 110)
    state, sample = reference.state, reference.get_sample()
    critic_adam = reference.make_adam(reference.get_weights("critics"))
    actor_adam = reference.make_adam(reference.get_weights("actor", "log_alpha"))

    def compute_q(prefix, observation, action):
        inputs = torch.cat([observation, action], 1)
        return torch.cat([reference.run_mlp(prefix, inputs, member=index) for index in (0, 1)], 1)

    def sample_action(observation, noise):
        mean, log_std = reference.run_mlp("actor", observation).chunk(2, 1)
        raw = mean + log_std.exp() * noise
        log_prob = Normal(mean, log_std.exp()).log_prob(raw) - (1 - raw.tanh() ** 2 + 1e-6).log()
        return raw.tanh(), log_prob.sum(1, keepdim=True)

    last_row = [reference.get_column(key)[[110]] for key in ("observation", "action")]
    stored = reference.get_column("behavior_value")[[110]]
    torch.testing.assert_close(stored, compute_q("critics", *last_row).detach())

    observation, alpha = sample["observation"], state["log_alpha"].exp().detach()
    with torch.no_grad():
        action, log_prob = sample_action(sample["next.observation"], sample["noises"][:, 1])
        next_value = compute_q("target", sample["next.observation"], action).amin(1, True)
        discount = 0.99 * ~sample["next.terminated"]
        target = sample["next.reward"] + discount * (next_value - alpha * log_prob)
    value = compute_q("critics", observation, sample["action"])
    errors = (value - target) ** 2 + 0.6 * (value - sample["behavior_value"]) ** 2
    reference.minimize_loss(critic_adam, errors.sum(1).mean())
    action, log_prob = sample_action(observation, sample["noises"][:, 0])
    actor_loss = alpha * log_prob - compute_q("critics", observation, action).amin(1, True)
    alpha_loss = -state["log_alpha"] * (log_prob.detach() - 3)
    reference.minimize_loss(actor_adam, (actor_loss + alpha_loss).mean())
    for name, weight in reference.get_weights("critics").items():
        state[name.replace("critics", "target")].lerp_(weight.detach(), 0.005)
    reference.assert_equals_trainer()
    *_, coverage_sum, update_count = reference.trainer.engine.get_state(-1)["metric_sums"]
    assert coverage_sum == update_count == 11

    # Uncompiled code treats -0.0 as 0.0, and may resume a compiled run's checkpoint.
    run_policy = reference.trainer.loop.run_policy
    positive, negative = (
        run_policy(np.full((2, 11), zero))["behavior_value_checksum"].tolist()
        for zero in (0.0, -0.0)
    )
    assert positive == negative
