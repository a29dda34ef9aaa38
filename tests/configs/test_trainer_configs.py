"""Overrides alone make a trainer config record behavior values and train against them."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import hydra
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, RenameTransform
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor
from torchrl.trainers.algorithms.configs import instantiate_trainer

from torchrl_suft import SUFTDiscreteSACLoss
from torchrl_suft.configs.__main__ import main

CONFIG_PATH = Path(__file__).with_name("trainer_config.yaml")

TARGET = ["trainer.target_net_updater=${target_net_updater}"]
ON_POLICY = ["loss.actor_network=${actor}", "loss.critic_network=${state_critic}"]
OFF_POLICY = [
    *TARGET,
    "loss.actor_network=${actor}",
    "loss.qvalue_network=${action_critic}",
    "collector.init_random_frames=20",
]
ACTION_SPEC = ["loss.target_entropy=-1.0"]
OVERRIDES = {
    "dqn": [
        *TARGET,
        "env.base_env.env_name=CartPole-v1",
        "loss.value_network=${q_network}",
        "loss.action_space=one-hot",
        "trainer.value_network=${q_network}",
        "collector.init_random_frames=20",
    ],
    "ppo": ON_POLICY,
    "a2c": ON_POLICY,
    "reinforce": ON_POLICY,
    "sac": [*OFF_POLICY, *ACTION_SPEC],
    "cql": [*OFF_POLICY, *ACTION_SPEC],
    "iql": [*OFF_POLICY, "loss.value_network=${state_critic}"],
    "ddpg": [*TARGET, "loss.actor_network=${actor}", "loss.value_network=${action_critic}"],
    "td3": [
        *TARGET,
        "loss._partial_=true",
        "trainer.actor_network=${actor}",
        "trainer.qvalue_network=${action_critic}",
    ],
}
WORKERS = [
    "collector=multi_sync",
    "collector.num_workers=2",
    # The default scheme shares memory, so a critic that is never sent would still be current.
    "+weight_sync_scheme@scheme=multiprocess",
    "collector.weight_sync_schemes={policy:${scheme}}",
]

pytestmark = pytest.mark.filterwarnings("ignore:Sampler is not a SamplerWithoutReplacement")


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def get_overrides(name, *extra):
    return [f"loss=suft_{name}", f"trainer=suft_{name}", *OVERRIDES[name], *extra]


def compose_config(overrides):
    with hydra.initialize_config_dir(str(CONFIG_PATH.parent), version_base="1.3"):
        return hydra.compose(CONFIG_PATH.stem, overrides)


def make_trainer(overrides):
    return instantiate_trainer(compose_config(overrides), overrides=overrides)


def read_log(name):
    (path,) = Path().rglob(f"{name}.csv")
    return [float(line.split(",")[1]) for line in path.read_text().split()]


def run_mlp(params, inputs):
    """Evaluates a tanh MLP with one hidden layer, or a stack of them, from its raw weights."""
    weights = {key[-2:]: tensor.detach() for key, tensor in params.items(True, True)}
    hidden = (inputs @ weights["0", "weight"].mT + weights["0", "bias"].unsqueeze(-2)).tanh()
    return hidden @ weights["2", "weight"].mT + weights["2", "bias"].unsqueeze(-2)


def compute_expected_value(name, loss, batch):
    observation, action = batch["observation"], batch["action"]
    if name == "dqn":
        return (run_mlp(loss.value_network_params, observation) * action).sum(-1, keepdim=True)
    if OVERRIDES[name] is ON_POLICY:
        return run_mlp(loss.critic_network_params, observation)
    inputs = torch.cat([observation, action], -1)
    if name == "ddpg":
        return run_mlp(loss.value_network_params, inputs)
    return run_mlp(loss.qvalue_network_params, inputs).squeeze(-1).T


def train_and_check(name, *extra):
    trainer = make_trainer(get_overrides(name, *extra))
    stored, expected = [], []

    def record_values(batch):
        rows = batch.reshape(-1)
        stored.append(rows["behavior_value"].clone())
        expected.append(compute_expected_value(name, trainer.loss_module, rows))

    trainer.register_op("batch_process", record_values)
    trainer.train()
    assert len(stored) == 4
    torch.testing.assert_close(stored, expected)
    assert min(read_log("suft_term")[1:]) > 0
    assert set(read_log("suft_coverage")) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("name", OVERRIDES)
def test_stored_values_are_those_of_the_training_critic(name):
    train_and_check(name)


@pytest.mark.slow
def test_workers_receive_the_training_critic(preloaded_workers):
    train_and_check("sac", *WORKERS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "field", "loss_field"),
    [("ddpg", "critic_network", "value_network"), ("ppo", "critic_network", "critic_network")],
)
def test_partial_loss_gets_the_networks_of_the_trainer(name, field, loss_field):
    critic = "${state_critic}" if name == "ppo" else "${action_critic}"
    train_and_check(
        name,
        "loss._partial_=true",
        "loss.actor_network=null",
        f"loss.{loss_field}=null",
        "trainer.actor_network=${actor}",
        f"trainer.{field}={critic}",
    )


def test_td3_gets_the_action_bounds_of_the_env():
    trainer = make_trainer(get_overrides("td3"))
    trainer.collector.shutdown()
    assert trainer.loss_module.min_action.tolist() == [-2]
    assert trainer.loss_module.max_action.tolist() == [2]


def test_discrete_sac_records_the_action_key_of_the_trainer():
    env = GymEnv("CartPole-v1").append_transform(RenameTransform([], [], ["action"], ["move"]))
    logits = TensorDictModule(MLP(4, 2, num_cells=[8]), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], ["move"], distribution_class=OneHotCategorical)
    critic = TensorDictModule(MLP(4, 2, num_cells=[8]), ["observation"], ["action_value"])
    loss = SUFTDiscreteSACLoss(actor, critic, action_space="one-hot", num_actions=2)
    trainer = hydra.utils.instantiate(
        compose_config(get_overrides("sac", "trainer.action_key=move")).trainer,
        loss_module=loss,
        collector=partial(Collector, env, policy=actor, frames_per_batch=20),
    )
    batch = trainer.collector.next()
    trainer.collector.shutdown()
    expected = (run_mlp(loss.qvalue_network_params, batch["observation"]) * batch["move"]).sum(-1)
    torch.testing.assert_close(batch["behavior_value"], expected.T)


def test_suft_loss_without_recording_raises():
    trainer = make_trainer(["loss=suft_sac", "trainer=sac", *OVERRIDES["sac"]])
    with pytest.raises(KeyError, match="found no 'behavior_value'"):
        trainer.train()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss=sac", "SACLoss does not read behavior values"),
        ("collector._partial_=false", r"collector\._partial_=true"),
        ("collector.policy_factory=${actor}", "Set collector.policy instead"),
        ("trainer.learner_backend=ray", "learner_backend='local'; got 'ray'"),
    ],
)
def test_config_that_cannot_record_raises(override, message):
    with pytest.raises(hydra.errors.InstantiationException, match=message):
        make_trainer(get_overrides("sac", override))


@pytest.mark.slow
def test_command_trains():
    main([str(CONFIG_PATH), *get_overrides("dqn", "loss.suft_coeff=auto")])
    assert min(read_log("suft_term")[1:]) > 0
    assert 0 < max(read_log("suft_coeff")) <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.yaml"], "'missing.yaml' is not a file"),
        ([str(CONFIG_PATH), *get_overrides("dqn", "loss.suft_coef=1")], "loss.suft_coef"),
        ([str(CONFIG_PATH), *get_overrides("dqn", "+resume=run")], "remove 'loss=suft_dqn'"),
    ],
)
def test_command_reports_usage_errors(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_import_without_hydra_names_the_extra():
    code = "import sys; sys.modules['hydra'] = None; import torchrl_suft.configs"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1] == (
        "ImportError: torchrl_suft.configs needs Hydra: pip install 'torchrl-suft[hydra]'"
    )
