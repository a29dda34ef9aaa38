"""Each SUFT loss has a config with its constructor's arguments and defaults."""

import inspect
from dataclasses import fields

import hydra
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Bounded
from torchrl.modules import (
    MLP,
    DistributionalQValueActor,
    FlowMatchingPolicy,
    NormalParamExtractor,
    OneHotCategorical,
    OneStepPolicy,
    ProbabilisticActor,
    QValueActor,
    QValueModule,
    TanhNormal,
    ValueOperator,
    VDNMixer,
)
from torchrl.trainers.algorithms.configs import objectives as torchrl_configs

from torchrl_suft import configs, objectives

LOSS_NAMES = [name for name in objectives.__all__ if name.endswith("Loss")]
ACTION_SPEC = Bounded(-1, 1, (1,))


def make_actor():
    network = torch.nn.Sequential(MLP(3, 2, num_cells=[4]), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        module, ["loc", "scale"], spec=ACTION_SPEC, distribution_class=TanhNormal
    )


def make_state_critic():
    return ValueOperator(MLP(3, 1, num_cells=[4]))


def make_on_policy_arguments():
    return {"actor_network": make_actor(), "critic_network": make_state_critic()}


def make_off_policy_arguments(critic_name="qvalue_network"):
    critic = ValueOperator(MLP(4, 1, num_cells=[4]), ["observation", "action"])
    return {"actor_network": make_actor(), critic_name: critic}


def make_td3_arguments():
    return {**make_off_policy_arguments(), "bounds": [-1.0, 1.0]}


def make_fql_arguments():
    return {
        **make_off_policy_arguments(),
        "flow_policy": FlowMatchingPolicy(MLP(5, 1, num_cells=[4]), action_dim=1),
        "actor_network": OneStepPolicy(MLP(4, 1, num_cells=[4]), action_dim=1),
    }


def make_discrete_arguments(value_key="action_value"):
    logits = TensorDictModule(MLP(3, 2, num_cells=[4]), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical)
    critic = TensorDictModule(MLP(3, 2, num_cells=[4]), ["observation"], [value_key])
    return {"actor_network": actor, "qvalue_network": critic, "action_space": "one-hot"}


def make_dqn_arguments():
    network = QValueActor(MLP(3, 2, num_cells=[4]), action_space="one-hot")
    return {"value_network": network, "action_space": "one-hot"}


def make_distributional_arguments():
    network, support = MLP(3, (5, 2), num_cells=[4]), torch.linspace(0, 1, 5)
    return {"value_network": DistributionalQValueActor(network, support, action_space="one-hot")}


def make_mixer_arguments():
    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    network = TensorDictModule(MLP(3, 2, num_cells=[4]), ["observation"], [keys[1]])
    selector = QValueModule("categorical", keys[1], out_keys=keys)
    return {
        "local_value_network": TensorDictSequential(network, selector),
        "mixer_network": TensorDictModule(VDNMixer(2, "cpu"), [keys[2]], ["chosen_action_value"]),
        "action_space": "categorical",
    }


OPTIONS = {
    "SUFTA2CLoss": ("suft_a2c", make_on_policy_arguments),
    "SUFTCQLLoss": ("suft_cql", make_off_policy_arguments),
    "SUFTClipPPOLoss": ("suft_clip_ppo", make_on_policy_arguments),
    "SUFTCrossQLoss": ("suft_crossq", make_off_policy_arguments),
    "SUFTDDPGLoss": ("suft_ddpg", lambda: make_off_policy_arguments("value_network")),
    "SUFTDQNLoss": ("suft_dqn", make_dqn_arguments),
    "SUFTDiscreteCQLLoss": ("suft_discrete_cql", make_dqn_arguments),
    "SUFTDiscreteIQLLoss": (
        "suft_discrete_iql",
        lambda: {
            **make_discrete_arguments("state_action_value"),
            "value_network": make_state_critic(),
        },
    ),
    "SUFTDiscreteSACLoss": (
        "suft_discrete_sac",
        lambda: {**make_discrete_arguments(), "num_actions": 2},
    ),
    "SUFTDistributionalDQNLoss": ("suft_distributional_dqn", make_distributional_arguments),
    "SUFTFQLLoss": ("suft_fql", make_fql_arguments),
    "SUFTIPPOLoss": ("suft_ippo", make_on_policy_arguments),
    "SUFTIQLLoss": (
        "suft_iql",
        lambda: {**make_off_policy_arguments(), "value_network": make_state_critic()},
    ),
    "SUFTKLPENPPOLoss": ("suft_klpen_ppo", make_on_policy_arguments),
    "SUFTMAPPOLoss": ("suft_mappo", make_on_policy_arguments),
    "SUFTPPOLoss": ("suft_ppo", lambda: {**make_on_policy_arguments(), "loss_type": "ppo"}),
    "SUFTQMixerLoss": ("suft_mixer", make_mixer_arguments),
    "SUFTREDQLoss": ("suft_redq", make_off_policy_arguments),
    "SUFTReinforceLoss": ("suft_reinforce", make_on_policy_arguments),
    "SUFTSACLoss": ("suft_sac", make_off_policy_arguments),
    "SUFTTD3BCLoss": ("suft_td3_bc", make_td3_arguments),
    "SUFTTD3Loss": ("suft_td3", make_td3_arguments),
    "SUFTTQCLoss": ("suft_tqc", make_off_policy_arguments),
}


@pytest.fixture(scope="module", autouse=True)
def initialize_hydra():
    with hydra.initialize(config_path=None, version_base="1.3"):
        yield


def make_loss(option, arguments, *overrides):
    config = hydra.compose(overrides=[f"+loss={option}", *overrides])
    return hydra.utils.instantiate(config.loss, **arguments)


@pytest.mark.parametrize("name", LOSS_NAMES)
def test_config_has_every_argument_with_its_default(name):
    config_class = getattr(configs, f"{name}Config")
    defaults = {field.name: field.default for field in fields(config_class)}
    for parameter in inspect.signature(getattr(objectives, name)).parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            assert parameter.name in defaults
        if parameter.default is not parameter.empty:
            assert defaults[parameter.name] == parameter.default, parameter.name
    parent_name = f"{name.removeprefix('SUFT')}Config"
    assert issubclass(
        config_class, getattr(torchrl_configs, parent_name, torchrl_configs.LossConfig)
    )


@pytest.mark.parametrize("name", LOSS_NAMES)
def test_option_builds_its_loss_with_the_overrides(name):
    option, make_arguments = OPTIONS[name]
    loss = make_loss(
        option,
        make_arguments(),
        "loss.suft_coeff=3",
        "loss.suft_loss_function=l1",
        "loss.behavior_value_key=[agents,stored]",
        "loss.gamma=0.5",
    )
    assert type(loss) is getattr(objectives, name)
    assert (loss.suft_coeff, loss.suft_loss_function) == (3, "l1")
    assert loss.tensor_keys.behavior_value == ("agents", "stored")
    assert (loss if "Distributional" in name else loss.value_estimator).gamma == 0.5


def test_ppo_defaults_to_clipping_and_takes_a_pair_of_bounds():
    loss = make_loss("suft_ppo", make_on_policy_arguments(), "loss.clip_epsilon=[0.25,0.5]")
    assert type(loss) is objectives.SUFTClipPPOLoss
    assert (loss.clip_epsilon_low, loss.clip_epsilon_high) == (0.25, 0.5)


def test_mappo_forwards_the_arguments_of_its_parent():
    overrides = ["loss.clip_epsilon=0.5", "loss.loss_critic_type=l1"]
    loss = make_loss("suft_mappo", make_on_policy_arguments(), *overrides)
    assert (loss.clip_epsilon, loss.loss_critic_type) == (0.5, "l1")


@pytest.mark.parametrize(
    ("override", "message"),
    [("loss.loss_type=klpen", "got 'klpen'"), ("+loss.suft_coef=1", "Unknown argument suft_coef")],
)
def test_invalid_field_raises(override, message):
    with pytest.raises(hydra.errors.InstantiationException, match=message):
        make_loss("suft_ppo", make_on_policy_arguments(), override)
