"""Small agents for every loss, and an oracle for their values that shares no code with them."""

from dataclasses import dataclass, field
from functools import cache, partial

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import objectives
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import (
    MLP,
    AdditiveGaussianModule,
    DistributionalQValueActor,
    EGreedyModule,
    FlowMatchingPolicy,
    OneHotCategorical,
    OneStepPolicy,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives.value import GAE

import torchrl_suft
from torchrl_suft import BehaviorValueTransform

HIDDEN_SIZES = [8]  # the oracle needs one hidden layer; benchmarks/losses.py changes it
SUPPORT = torch.linspace(-3, 5, 4)


@dataclass
class Spec:
    """How to build a loss, and the documented properties of its term."""

    parent: str
    loss_key: str
    # "q": Q network as actor; "v": V critic; "qs": a Q per action; "qa": Q(s, a)
    critic_kind: str
    arguments: dict = field(default_factory=dict)
    term_scale: float = 1.0
    averages_critics: bool = False
    value_method: str | None = None


NO_SCALARS = {"scalar_output_mode": "exclude"}
ONE_HOT = {"action_space": "one-hot"}
BOUNDS = {"bounds": (-2.0, 2.0)}
make_on_policy_spec = partial(Spec, critic_kind="v", term_scale=0.5, value_method="loss_critic")
make_ensemble_spec = partial(
    Spec, loss_key="loss_qvalue", critic_kind="qa", value_method="qvalue_loss"
)
HALF_CRITIC_COEFF = {"critic_coeff": 0.5}

SPECS = {
    "dqn": Spec("DQNLoss", "loss", "q"),
    "dqn-no-target": Spec("DQNLoss", "loss", "q", {"delay_value": False}),
    "double-dqn": Spec("DQNLoss", "loss", "q", {"double_dqn": True}),
    "dqn-categorical": Spec("DQNLoss", "loss", "q"),
    "distributional-dqn": Spec("DistributionalDQNLoss", "loss", "q", {"gamma": 0.9}),
    "qmixer": Spec("QMixerLoss", "loss", "q"),
    "discrete-cql": Spec("DiscreteCQLLoss", "loss_qvalue", "q", {}, 0.5, False, "value_loss"),
    "ppo": make_on_policy_spec("ClipPPOLoss", "loss_critic", arguments=HALF_CRITIC_COEFF),
    "ppo-plain": make_on_policy_spec(
        "PPOLoss", "loss_critic", arguments={**HALF_CRITIC_COEFF, "functional": False}
    ),
    "ppo-kl": make_on_policy_spec(
        "KLPENPPOLoss", "loss_critic", arguments={**HALF_CRITIC_COEFF, "clip_value": 0.01}
    ),
    "mappo": make_on_policy_spec("MAPPOLoss", "loss_critic", arguments=HALF_CRITIC_COEFF),
    "ippo": make_on_policy_spec("IPPOLoss", "loss_critic", arguments=HALF_CRITIC_COEFF),
    "a2c": make_on_policy_spec("A2CLoss", "loss_critic", arguments=HALF_CRITIC_COEFF),
    "reinforce": make_on_policy_spec("ReinforceLoss", "loss_value", term_scale=1),
    "sac": make_ensemble_spec("SACLoss", arguments=NO_SCALARS, value_method="qvalue_v2_loss"),
    "sac-v1": make_ensemble_spec(
        "SACLoss", arguments=NO_SCALARS, averages_critics=True, value_method="qvalue_v1_loss"
    ),
    "discrete-sac": make_ensemble_spec(
        "DiscreteSACLoss", critic_kind="qs", arguments={**ONE_HOT, **NO_SCALARS, "num_actions": 2}
    ),
    "td3": make_ensemble_spec(
        "TD3Loss", arguments={**BOUNDS, "num_qvalue_nets": 3}, value_method="value_loss"
    ),
    "td3-bc": make_ensemble_spec("TD3BCLoss", arguments=BOUNDS),
    "ddpg": Spec("DDPGLoss", "loss_value", "qa", value_method="loss_value"),
    "crossq": make_ensemble_spec("CrossQLoss", arguments=NO_SCALARS),
    "redq": make_ensemble_spec(
        "REDQLoss",
        arguments={**NO_SCALARS, "num_qvalue_nets": 3},
        averages_critics=True,
        value_method=None,
    ),
    "tqc": make_ensemble_spec("TQCLoss", arguments=NO_SCALARS, value_method="qvalue_v2_loss"),
    "iql": make_ensemble_spec("IQLLoss", arguments=NO_SCALARS),
    "iql-single": make_ensemble_spec("IQLLoss", arguments={**NO_SCALARS, "num_qvalue_nets": 1}),
    "discrete-iql": make_ensemble_spec(
        "DiscreteIQLLoss", critic_kind="qs", arguments={**ONE_HOT, **NO_SCALARS}
    ),
    "cql": make_ensemble_spec("CQLLoss", arguments=NO_SCALARS, value_method="q_loss"),
    "fql": make_ensemble_spec("FQLLoss", averages_critics=True),
}
ALL = list(SPECS)
MAIN = ["dqn", "ppo", "sac"]
ON_POLICY = [name for name in ALL if SPECS[name].critic_kind == "v"]
WITH_SCALAR_TARGET = [name for name in ALL if name not in ("distributional-dqn", "tqc")]


def make_seeded_env(env_id, **options):
    env = GymEnv(env_id, **options)
    with torch.random.fork_rng(devices=[]):  # set_seed also seeds torch
        env.set_seed(0)
    return env


@cache
def get_action_spec(env_id, **options):
    return GymEnv(env_id, **options).action_spec


@cache
def collect_random_rollout(env_id, step_count):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make_seeded_env(env_id).rollout(step_count, break_when_any_done=False)


def make_mlp(input_size, output_size):
    return MLP(input_size, output_size, num_cells=HIDDEN_SIZES, activation_class=nn.Tanh)


class VersionWriter(nn.Module):
    """Writes the version of the actor's weights next to each action."""

    def __init__(self):
        super().__init__()
        self.version = nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, observation):
        return torch.zeros_like(observation[..., :1]) + self.version


def add_version(net, out_keys):
    return TensorDictSequential(
        TensorDictModule(VersionWriter(), ["observation"], ["version"]),
        TensorDictModule(net, ["observation"], out_keys),
    )


@dataclass
class Agent:
    name: str
    make_env: partial
    actor: nn.Module
    explorer: nn.Module
    critic: nn.Module
    loss: nn.Module

    @property
    def spec(self):
        return SPECS[self.name]

    @property
    def loss_key(self):
        return self.spec.loss_key

    @property
    def critic_mlp(self):
        (net,) = (module for module in self.critic.modules() if isinstance(module, MLP))
        return net

    def make_transform(self):
        return BehaviorValueTransform.from_loss(self.loss)

    def make_policy(self):
        return self.make_transform().attach(self.explorer)

    def get_critic_weights(self):
        """Returns the live weights and biases of both layers, with a leading critic dimension."""
        params = getattr(self.loss, "qvalue_network_params", None)
        if params is not None and params.ndim:
            return [params["module", layer, name] for layer in "02" for name in ("weight", "bias")]
        weights = [weight[None] for weight in self.critic_mlp.parameters()]
        if self.name == "qmixer":
            weights += [weight[None] for weight in self.loss.mixer_network.parameters()]
        return weights

    def copy_critic_weights(self):
        return [weight.detach().cpu().clone() for weight in self.get_critic_weights()]

    def compute_values(self, batch, weights=None):
        """Returns the expected ``behavior_value`` under ``weights``, by default the live ones."""
        inputs, action, kind = batch["observation"], batch["action"], self.spec.critic_kind
        if kind == "qa":
            inputs = torch.cat([inputs, action], -1)
        values = []
        for w0, b0, w1, b1, *mixer in zip(*(weights or self.get_critic_weights()), strict=True):
            out = torch.tanh(inputs.to(w0) @ w0.T + b0) @ w1.T + b1
            if self.name == "distributional-dqn":
                out = SUPPORT.to(out) @ out.unflatten(-1, (len(SUPPORT), 2)).softmax(-2)
            if kind in ("q", "qs"):
                is_second = action == 1 if self.name == "dqn-categorical" else action[..., 1] == 1
                out = torch.where(is_second.to(out.device), out[..., 1], out[..., 0])[..., None]
            if mixer:
                out = out @ mixer[0].T + mixer[1]
            values.append(out.mean(-1, keepdim=True))  # TQC has several quantiles
        return torch.cat(values, -1)

    @torch.no_grad()
    def change_weights(self):
        """Simulates training: perturbs every weight, and increments the actor's version."""
        for name, weight in self.loss.named_parameters():
            if not name.startswith("target"):
                weight += 1 if name.endswith("version") else 0.1 * torch.randn_like(weight)

    def add_targets(self, batch):
        if self.spec.critic_kind == "v":
            with torch.no_grad():
                GAE(gamma=0.9, lmbda=0.9, value_network=self.critic)(batch)
        return batch

    def make_batch(self, step_count=12):
        """Returns data for the loss, collected under earlier weights than the current ones."""
        # One call on cached states is several times faster than a rollout, and as valid for a loss.
        batch = collect_random_rollout(*self.make_env.args, step_count).exclude("action").clone()
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            batch = self.make_policy()(batch)
        self.add_targets(batch)
        self.change_weights()
        return batch


def make_actor(name, spec):
    """Returns the actor and its exploration module, if any."""
    if SPECS[name].critic_kind == "q":
        if name == "distributional-dqn":
            net = add_version(make_mlp(4, (len(SUPPORT), 2)), ["action_value"])
            actor = DistributionalQValueActor(net, SUPPORT.to(spec.device), spec=spec)
        else:
            actor = QValueActor(add_version(make_mlp(4, 2), ["action_value"]), spec=spec)
        return actor, EGreedyModule(spec, eps_init=0.5, eps_end=0.5)
    if SPECS[name].critic_kind != "qa":
        net = add_version(make_mlp(4, 2), ["logits"])
        options = {"distribution_class": OneHotCategorical, "return_log_prob": True}
        return ProbabilisticActor(net, ["logits"], **options), None
    if name == "fql":
        return OneStepPolicy(make_mlp(4, 1), action_dim=1), None
    if name in ("td3", "td3-bc", "ddpg"):
        return add_version(make_mlp(3, 1), ["action"]), AdditiveGaussianModule(spec)
    net = add_version(nn.Sequential(make_mlp(3, 2), NormalParamExtractor()), ["loc", "scale"])
    return ProbabilisticActor(net, ["loc", "scale"], spec=spec, distribution_class=TanhNormal), None


def make_critic(name):
    kind = SPECS[name].critic_kind
    if kind == "v":
        return ValueOperator(make_mlp(4, 1))
    if kind == "qa":
        return ValueOperator(make_mlp(4, 5 if name == "tqc" else 1), ["observation", "action"])
    key = "action_value" if name == "discrete-sac" else "state_action_value"
    return TensorDictModule(make_mlp(4, 2), ["observation"], [key])


def make_agent(name, *, parent=False, device="cpu", **loss_kwargs):
    """The same name always gives the same weights, with the SUFT loss or its parent."""
    spec, arguments = SPECS[name], dict(SPECS[name].arguments)
    make_env = partial(
        make_seeded_env,
        "Pendulum-v1" if spec.critic_kind == "qa" else "CartPole-v1",
        categorical_action_encoding=name == "dqn-categorical",
    )
    action_spec = get_action_spec(*make_env.args, **make_env.keywords).clone().to(device)
    torch.manual_seed(0)
    actor, exploration = make_actor(name, action_spec)
    critic = actor if spec.critic_kind == "q" else make_critic(name)
    networks = [actor] if critic is actor else [actor, critic]
    if spec.critic_kind == "q" and name != "distributional-dqn":
        arguments["action_space"] = action_spec
    if "iql" in name or name == "sac-v1":
        networks.append(ValueOperator(make_mlp(3 if spec.critic_kind == "qa" else 4, 1)))
    elif name == "fql":
        networks.insert(0, FlowMatchingPolicy(make_mlp(5, 1), action_dim=1))
    elif name == "qmixer":  # a team of one
        networks.append(TensorDictModule(nn.Linear(1, 1), ["chosen_action_value"], ["team_value"]))
    elif name in ("mappo", "ippo"):
        arguments["normalize_advantage"] = False
    explorer = actor if exploration is None else TensorDictSequential(actor, exploration)
    for network in (explorer, *networks):
        network.to(device)
    cls = (
        getattr(objectives, spec.parent) if parent else getattr(torchrl_suft, f"SUFT{spec.parent}")
    )
    loss = cls(*networks, **{**arguments, **loss_kwargs})
    if name == "qmixer":
        loss.set_keys(
            local_value="chosen_action_value",
            global_value="team_value",
            action_value="action_value",
            action="action",
        )
    return Agent(name, make_env, actor, explorer, critic, loss)


def assert_recorded(agent, batch, weights=None):
    """Asserts that each row holds the expected value, and that the loss would use it."""
    stored = batch["behavior_value"]
    assert stored.dtype == torch.float32
    assert not stored.requires_grad
    torch.testing.assert_close(stored, agent.compute_values(batch, weights).detach().to(stored))
    assert agent.make_transform().get_mask(batch).all()


def sum_losses(out):
    """Returns the sum that a Trainer minimizes."""
    return sum(value.sum() for key, value in out.items() if key.startswith("loss"))


def compute_gradients(loss, scalar):
    params = [param for param in loss.parameters() if param.requires_grad]
    return torch.autograd.grad(scalar, params, materialize_grads=True)
