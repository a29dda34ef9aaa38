"""Networks beyond the plain MLP."""

import copy

import pytest
import torch
from agents import assert_recorded, make_agent, make_mlp
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Binary, Categorical, Composite
from torchrl.envs import (
    ActionMask,
    ActionScaling,
    ExplorationType,
    GymEnv,
    InitTracker,
    TensorDictPrimer,
    exploration_type,
)
from torchrl.modules import (
    ActorValueOperator,
    BatchRenorm1d,
    EGreedyModule,
    GRUModule,
    LSTMModule,
    MultiAgentMLP,
    NoisyLinear,
    OneHotCategorical,
    PopArtValueNorm,
    ProbabilisticActor,
    QMixer,
    QValueActor,
    QValueModule,
    ValueOperator,
    set_recurrent_mode,
)

from torchrl_suft import (
    BehaviorValueTransform,
    SUFTClipPPOLoss,
    SUFTDDPGLoss,
    SUFTDQNLoss,
    SUFTQMixerLoss,
    SUFTReinforceLoss,
    SUFTSACLoss,
    SUFTTD3Loss,
)

assert_close = torch.testing.assert_close


def iter_batches(env, loss, policy, random_frames=10):
    """Yields batches, and perturbs the weights after each one has been checked."""
    policy = BehaviorValueTransform.from_loss(loss).attach(policy)
    for batch in Collector(
        env, policy, frames_per_batch=10, total_frames=40, init_random_frames=random_frames
    ):
        with torch.no_grad():
            yield batch
            for weight in loss.parameters():
                weight += 0.1 * torch.randn_like(weight)


def make_policy_head(in_key):
    return ProbabilisticActor(
        TensorDictModule(make_mlp(4, 2), [in_key], ["logits"]),
        ["logits"],
        distribution_class=OneHotCategorical,
        return_log_prob=True,
    )


@pytest.mark.parametrize("separate_losses", [False, True])
def test_shared_trunk_runs_once(separate_losses):
    trunk, head = make_mlp(4, 4), make_mlp(4, 1)
    actor_critic = ActorValueOperator(
        TensorDictModule(trunk, ["observation"], ["hidden"]),
        make_policy_head("hidden"),
        ValueOperator(head, ["hidden"]),
    )
    actor = actor_critic.get_policy_operator()
    loss = SUFTClipPPOLoss(
        actor, actor_critic.get_value_operator(), separate_losses=separate_losses
    )
    for batch in iter_batches(GymEnv("CartPole-v1"), loss, actor):
        assert "state_value" not in batch
        assert_close(batch["behavior_value"], head(trunk(batch["observation"])))
    calls = []
    trunk.register_forward_hook(lambda *_: calls.append(1))
    GymEnv("CartPole-v1").rollout(5, BehaviorValueTransform.from_loss(loss).attach(actor))
    assert len(calls) == 6  # one of them verifies that the policy's output can be reused


@pytest.mark.parametrize("cls", [SUFTClipPPOLoss, SUFTReinforceLoss])
def test_critic_that_is_only_a_head_on_the_actors_trunk(cls):
    trunk, head = make_mlp(4, 4), make_mlp(4, 1)
    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(trunk, ["observation"], ["hidden"]), *make_policy_head("hidden")
    )
    loss = cls(actor, ValueOperator(head, ["hidden"]), suft_loss_function="l2")
    for batch in iter_batches(GymEnv("CartPole-v1"), loss, actor):
        stored = batch["behavior_value"]
        assert_close(stored, head(trunk(batch["observation"])))
        trunk[0].bias += 0.5
        out = loss(batch.update({"advantage": stored, "value_target": stored}))
        assert_close(out["suft_term"], (head(trunk(batch["observation"])) - stored).square().mean())


@pytest.mark.parametrize("coeff", [1.5, "auto"])
def test_ppo_critic_with_several_heads(coeff):
    net, actor = make_mlp(4, 3), make_policy_head("observation")
    loss = SUFTClipPPOLoss(actor, ValueOperator(net), suft_coeff=coeff, loss_critic_type="l2")
    batch = next(iter_batches(GymEnv("CartPole-v1"), loss, actor, random_frames=0))
    batch.update({"advantage": torch.randn(10, 1), "value_target": torch.randn(10, 3)})
    batch["collector", "mask"] = torch.arange(10) < 8
    net[-1].bias.data += torch.tensor([0.0, 1.0, 2.0])
    td_loss = (net(batch["observation"]) - batch["value_target"])[:8].square().mean()
    with torch.enable_grad():
        out = loss(batch)
    assert_close(out["suft_term"], torch.tensor(5 / 3))
    assert_close(out["loss_critic"], td_loss + (1.8 if coeff == "auto" else coeff) * 5 / 3)


@pytest.mark.parametrize("coeff", [1.8, "auto"])
def test_ppo_critic_with_one_key_per_head(coeff):
    nets, actor = (
        {name: make_mlp(4, 1) for name in ("task", "bonus")},
        make_policy_head("observation"),
    )
    critic = TensorDictSequential(
        *(TensorDictModule(nets[name], ["observation"], [("state_value", name)]) for name in nets)
    )
    loss = SUFTClipPPOLoss(actor, critic, suft_coeff=coeff, loss_critic_type="l2")
    batch = next(iter_batches(GymEnv("CartPole-v1"), loss, actor, random_frames=0))
    nets["task"][-1].bias.data += 2
    targets = {name: net(batch["observation"]) + 1 for name, net in nets.items()}
    out = loss(batch.update({"advantage": torch.randn(10, 1), "value_target": targets}))
    assert_close(out["loss_critic", "task"], torch.full([10, 1], 1 + 1.8 * 4))
    assert_close(out["loss_critic", "bonus"], torch.ones(10, 1))
    assert_close(out["suft_term"], torch.tensor(2.0))


def test_mappo_term_is_in_the_units_of_value_norm():
    agent = make_agent("mappo", value_norm=PopArtValueNorm(beta=0.5), suft_loss_function="l2")
    batch = agent.make_batch()
    drift = (agent.compute_values(batch) - batch["behavior_value"]).detach()
    expected = drift.square().mean() / batch["value_target"].var(correction=0)
    assert_close(agent.loss(batch)["suft_term"], expected, rtol=1e-4, atol=0)


class ExplorationNoise(nn.Module):
    def forward(self, inputs):
        return inputs + (exploration_type() is ExplorationType.RANDOM) * torch.randn_like(inputs)


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: NoisyLinear(4, 4),
        lambda: NoisyLinear(4, 4, use_exploration_type=False),
        ExplorationNoise,
        nn.Dropout,
    ],
    ids=["noisy", "noisy by training mode", "custom", "dropout"],
)
def test_noise_in_the_policy_is_not_recorded_as_drift(make_layer):
    env = GymEnv("CartPole-v1")
    actor = QValueActor(nn.Sequential(make_layer(), make_mlp(4, 2)), spec=env.action_spec)
    loss = SUFTDQNLoss(actor, action_space=env.action_spec, delay_value=False)
    for batch in iter_batches(env, loss, actor, random_frames=0):
        out = loss(batch.clone())
        assert out["suft_term"] < 1e-9
        assert out["suft_coverage"] == 1
    assert loss(batch)["suft_term"] > 1e-4


def test_trunk_output_that_the_actor_overwrites_is_not_reused():
    trunk, head = make_mlp(4, 4), make_mlp(4, 1)
    common = TensorDictModule(trunk, ["observation"], ["hidden"])
    activation = TensorDictModule(nn.Sigmoid(), ["hidden"], ["hidden"])
    actor = TensorDictSequential(common, activation, make_policy_head("hidden"))
    loss = SUFTClipPPOLoss(actor, TensorDictSequential(common, ValueOperator(head, ["hidden"])))
    for batch in iter_batches(GymEnv("CartPole-v1"), loss, actor):
        assert_close(batch["behavior_value"], head(trunk(batch["observation"])))


@pytest.mark.parametrize("separate_losses", [False, True])
def test_ensemble_with_the_actors_trunk(separate_losses):
    common = TensorDictModule(make_mlp(3, 3), ["observation"], ["hidden"])
    actor = TensorDictSequential(common, TensorDictModule(make_mlp(3, 1), ["hidden"], ["action"]))
    critic = TensorDictSequential(common, ValueOperator(make_mlp(4, 1), ["hidden", "action"]))
    loss = SUFTTD3Loss(actor, critic, bounds=(-2.0, 2.0), separate_losses=separate_losses)
    for batch in iter_batches(GymEnv("Pendulum-v1"), loss, actor):
        assert_close(batch["behavior_value"], loss(batch)["pred_value"].T)
    policy = BehaviorValueTransform.from_loss(loss).attach(actor)
    TensorDict.from_module(policy).data.update_(TensorDict.from_module(policy).data.clone())


def make_recurrent_module(cls):
    return cls(input_size=4, hidden_size=4, in_key="observation", out_key="hidden")


@pytest.mark.parametrize("cls", [LSTMModule, GRUModule])
@pytest.mark.parametrize("agent", ["dqn", "ppo"])
def test_recurrent_policy(agent, cls):
    rnn, env = make_recurrent_module(cls), GymEnv("CartPole-v1").append_transform(InitTracker())
    env = env.append_transform(rnn.make_tensordict_primer())
    head = make_mlp(4, 2 if agent == "dqn" else 1)
    if agent == "dqn":
        head_module = TensorDictModule(head, ["hidden"], ["action_value"])
        actor = TensorDictSequential(rnn, head_module, QValueModule(spec=env.action_spec))
        loss = SUFTDQNLoss(actor, action_space=env.action_spec)
    else:
        actor = TensorDictSequential(rnn, make_policy_head("hidden"))
        loss = SUFTClipPPOLoss(actor, TensorDictSequential(rnn, ValueOperator(head, ["hidden"])))
    collected = iter_batches(env, loss, actor)
    random_frames = next(collected)  # they do not advance the state, and so have no value
    assert not BehaviorValueTransform.from_loss(loss).get_mask(random_frames).any()
    for batch in collected:
        if agent == "dqn":
            out = loss(batch.clone())  # unrolls the batch from its first state
            assert out["suft_term"] < 1e-9
            assert out["suft_coverage"] == 1
        steps = [head(rnn(step.exclude("next"))["hidden"]) for step in batch]
        expected = torch.stack(steps)
        if agent == "dqn":
            expected = expected[batch["action"] == 1][:, None]
        assert_close(batch["behavior_value"], expected)
        unattached = BehaviorValueTransform.from_loss(loss)(batch.exclude("behavior_value"))
        assert_close(unattached["behavior_value"], expected)
        transform = BehaviorValueTransform.from_loss(loss)
        with set_recurrent_mode(True):
            assert_close(transform(batch[[5, 2, 7]])["behavior_value"], expected[[5, 2, 7]])
    with pytest.raises(KeyError, match="recurrent critic"):
        transform(batch.select("observation", "action", "is_init"))
    assert any(batch[key].any() for key in batch.sorted_keys if "recurrent_state" in key)


def test_critic_with_its_own_hidden_state_raises():
    critic = TensorDictSequential(
        make_recurrent_module(GRUModule), ValueOperator(make_mlp(4, 1), ["hidden"])
    )
    with pytest.raises(ValueError, match="Share that module with the actor"):
        BehaviorValueTransform.from_loss(SUFTClipPPOLoss(make_policy_head("observation"), critic))


def make_masked_dqn():
    mask = Composite(action_mask=Binary(2, dtype=torch.bool))
    primer = TensorDictPrimer(mask, default_value=lambda: torch.tensor([True, False]))
    env = GymEnv("CartPole-v1").append_transform(primer)
    net = make_mlp(4, 2)
    actor = QValueActor(net, spec=env.action_spec, action_mask_key="action_mask")
    return env, net, actor, SUFTDQNLoss(actor, action_space=env.action_spec)


def test_action_masks():
    env, net, actor, loss = make_masked_dqn()
    exploration = EGreedyModule(env.action_spec.clone(), action_mask_key="action_mask")
    for batch in iter_batches(
        env.append_transform(ActionMask()), loss, TensorDictSequential(actor, exploration)
    ):
        assert_close(batch["behavior_value"], net(batch["observation"])[:, :1])
        assert loss(batch)["loss"].isfinite()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_training_on_a_masked_action_raises(dtype):
    env, _, actor, loss = make_masked_dqn()
    policy = TensorDictSequential(actor, EGreedyModule(env.action_spec))
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        batch = next(iter_batches(env, loss, policy, random_frames=0))
    with pytest.raises(RuntimeError, match="pass action_mask_key to EGreedyModule"):
        loss(batch)


def test_action_scaling_keeps_the_action_that_the_loss_sees():
    agent = make_agent("sac")
    env = agent.make_env().append_transform(ActionScaling())
    for batch in iter_batches(env, agent.loss, agent.actor):
        assert batch["action"].abs().max() <= 1
        assert_recorded(agent, batch)


def test_list_of_critics():
    agent = make_agent("sac")
    nets = [make_mlp(4, 1) for _ in range(3)]
    critics = [ValueOperator(net, ["observation", "action"]) for net in nets]
    agent.loss = SUFTSACLoss(agent.actor, critics, num_qvalue_nets=3)
    for index, batch in enumerate(iter_batches(agent.make_env(), agent.loss, agent.actor)):
        assert_recorded(agent, batch)
        if index == 0:
            expected = [net(batch["observation"], batch["action"]) for net in nets]
            assert_close(batch["behavior_value"], torch.cat(expected, -1))


@pytest.mark.parametrize("share_params", [True, False])
@pytest.mark.parametrize("agent", ["dqn", "td3"])
def test_multi_agent_keys(agent, share_params):
    def make_multi_agent_mlp(input_size, output_size):
        return MultiAgentMLP(
            input_size, output_size, 3, centralized=False, share_params=share_params
        )

    obs, action, value = (("agents", name) for name in ("observation", "action", "value"))
    if agent == "dqn":
        net = make_multi_agent_mlp(4, 2)
        actor = TensorDictSequential(
            TensorDictModule(net, [obs], [value]),
            QValueModule("categorical", value, out_keys=[action, value, ("agents", "chosen")]),
        )
        loss = SUFTDQNLoss(actor, action_space="categorical")
        loss.set_keys(action_value=value, value=("agents", "chosen"))
        spec = Composite(agents=Composite(action=Categorical(2, shape=[3]), shape=[3]))
        policy = TensorDictSequential(actor, EGreedyModule(spec, action_key=action))
    else:
        policy = TensorDictModule(make_multi_agent_mlp(4, 1), [obs], [action])
        loss = SUFTTD3Loss(
            policy,
            TensorDictModule(make_multi_agent_mlp(5, 1), [obs, action], [value]),
            bounds=(-1.0, 1.0),
        )
        loss.set_keys(state_action_value=value)
    loss.set_keys(
        action=action,
        behavior_value=("agents", "behavior_value"),
        **{name: ("agents", name) for name in ("reward", "done", "terminated")},
    )
    policy = BehaviorValueTransform.from_loss(loss).attach(policy)
    for _ in range(2):
        agents = TensorDict(observation=torch.randn(5, 3, 4), batch_size=[5, 3])
        with torch.no_grad():
            batch = policy(TensorDict(agents=agents.clone(), batch_size=[5]))
        done = torch.zeros(5, 3, 1, dtype=torch.bool)
        batch["next", "agents"] = agents.update(
            {"reward": done.float(), "done": done, "terminated": done}
        )
        stored = batch["agents", "behavior_value"]
        if agent == "dqn":
            assert_close(stored, net(batch[obs]).gather(-1, batch[action][..., None]).detach())
        else:
            assert_close(stored, loss(batch)["pred_value"].permute(1, 2, 0))
        assert loss(batch)["suft_term"] < 1e-9
        for weight in loss.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        assert loss(batch)["suft_term"] > 1e-4


def test_qmix_stores_the_mixed_value_of_the_actions_taken():
    net, mixer = make_mlp(4, 2), QMixer(torch.Size([5]), 8, n_agents=3, device="cpu")
    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    actor = TensorDictSequential(
        TensorDictModule(net, [("agents", "observation")], [keys[1]]),
        QValueModule("categorical", keys[1], out_keys=keys),
    )
    loss = SUFTQMixerLoss(
        actor,
        TensorDictModule(mixer, [keys[2], "state"], ["chosen_action_value"]),
        action_space="categorical",
    )
    worst_action = TensorDictModule(lambda values: values.argmin(-1), [keys[1]], [keys[0]])
    policy = BehaviorValueTransform.from_loss(loss).attach(
        TensorDictSequential(actor, worst_action)
    )
    agents = TensorDict(observation=torch.randn(6, 3, 4), batch_size=[6, 3])
    inputs, done = (
        TensorDict(agents=agents, state=torch.randn(6, 5), batch_size=6),
        torch.ones(6, 1),
    )
    with torch.no_grad():
        batch = policy(inputs.clone())
        expected = mixer(net(agents["observation"]).amin(-1, keepdim=True), inputs["state"])
    assert_close(batch["behavior_value"], expected)
    batch["next"] = inputs.update({"reward": done, "done": done > 0, "terminated": done > 0})
    batch[keys[0]][0, 2] ^= 1
    out = loss(batch)
    assert out["suft_term"] < 1e-9
    assert out["suft_coverage"] == pytest.approx(5 / 6)


def test_two_losses_record_into_one_policy():
    first, second = make_agent("sac"), make_agent("ddpg")
    second.loss.set_keys(behavior_value="second")
    policy = second.make_transform().attach(first.make_policy())
    batch = Collector(first.make_env, policy, frames_per_batch=10, init_random_frames=10).next()
    assert_recorded(first, batch)
    assert_close(batch["second"], second.compute_values(batch).detach())


class NoisyCritic(nn.Module):
    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), norm(8), nn.Dropout(), nn.Linear(8, 1))

    def forward(self, observation, action):
        inputs = torch.cat([observation, action], -1)
        return self.layers(inputs.reshape(-1, 4)).reshape(*inputs.shape[:-1], 1)


@pytest.mark.parametrize("cls", [SUFTDDPGLoss, SUFTTD3Loss])
def test_dropout_is_off_and_batch_norm_is_not_updated(cls):
    actor = TensorDictModule(make_mlp(3, 1), ["observation"], ["action"])
    critic = ValueOperator(NoisyCritic(), ["observation", "action"])
    if cls is SUFTDDPGLoss:
        loss = cls(actor, critic)
        params = loss.value_network_params
    else:
        loss = cls(actor, critic, bounds=(-2.0, 2.0))
        params = loss.qvalue_network_params
    before, oracle = params.data.clone(), copy.deepcopy(critic).eval()
    statistics = [key for key in params.keys(True, True) if "running" in key[-1]]
    for batch in iter_batches(GymEnv("Pendulum-v1"), loss, actor):
        assert (params.data.select(*statistics) == before.select(*statistics)).all()
        assert critic.training
        for index, member in enumerate(params.data.reshape(-1).unbind(0)):
            with member.to_module(oracle, preserve_module_state=False):
                expected = oracle(batch.copy())["state_action_value"]
            assert_close(batch["behavior_value"][:, index], expected[:, 0])
        loss(batch)
        assert (params.data.select(*statistics) != before.select(*statistics)).any()
        before = params.data.clone()


@pytest.mark.parametrize("name", ["crossq", "sac"])
def test_second_pass_preserves_batch_statistics_and_the_random_stream(name):
    results = []
    for is_parent in (True, False):
        agent = make_agent(name, parent=is_parent)
        critic = ValueOperator(NoisyCritic(BatchRenorm1d), ["observation", "action"])
        loss = type(agent.loss)(agent.actor, critic)
        policy = (
            agent.actor if is_parent else BehaviorValueTransform.from_loss(loss).attach(agent.actor)
        )
        env = agent.make_env()
        env.set_seed(0)
        with torch.no_grad():
            batch = env.rollout(10, policy)
        out = loss(batch)
        out["loss_qvalue"].backward()
        results.append(
            [out["loss_qvalue"], loss.qvalue_network_params.data.to_dict(), torch.rand(1)]
        )
    assert out["suft_term"] < 1e-9
    assert_close(*results)


@pytest.mark.parametrize("functional", [True, False])
def test_gradient_of_the_term_uses_the_batch_statistics_from_before_the_update(functional):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    actor, oracle = make_policy_head("observation"), copy.deepcopy(net).eval()
    loss = SUFTClipPPOLoss(actor, ValueOperator(net), loss_critic_type="l2", functional=functional)
    batch = next(iter_batches(GymEnv("CartPole-v1"), loss, actor, random_frames=0))
    oracle.load_state_dict(net.state_dict())
    for module in (net, oracle):
        module[-1].bias.data += 1
    batch.update({"advantage": torch.randn(10, 1), "value_target": torch.randn(10, 1)})
    with torch.enable_grad():
        gradients = []
        for coeff in (1, 0):
            loss.suft_coeff = coeff
            gradients += torch.autograd.grad(loss(batch)["loss_critic"], net[0].weight)
        term = (oracle(batch["observation"]) - batch["behavior_value"]).square().mean()
        assert_close(gradients[0] - gradients[1], torch.autograd.grad(term, oracle[0].weight)[0])


class ScaledCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = make_mlp(4, 1), 1.0

    def forward(self, observation, action):
        return self.scale * self.net(observation, action)


@pytest.mark.parametrize("name", ["ddpg", "sac", "crossq"])
def test_reassigned_attribute_of_the_critic(name):
    agent, net = make_agent(name), ScaledCritic()
    loss = type(agent.loss)(agent.actor, ValueOperator(net, ["observation", "action"]))
    for batch in iter_batches(agent.make_env(), loss, agent.actor):
        out = loss(batch.clone())
        assert out["suft_term"] < 1e-9
        net.scale *= 2
        assert loss(batch)["suft_term"] > 1e-4


@pytest.mark.parametrize("acting_network", ["rescaled", "unrelated"])
def test_dqn_stores_the_trained_q_if_another_module_writes_its_key(acting_network):
    agent = make_agent("dqn")
    *networks, choose_action = agent.actor
    if acting_network == "rescaled":
        networks.append(TensorDictModule(lambda q: q / 0.1, ["action_value"], ["action_value"]))
    else:
        networks = copy.deepcopy(networks)
        agent.change_weights()
    policy = TensorDictSequential(*networks, copy.deepcopy(choose_action))
    for batch in iter_batches(agent.make_env(), agent.loss, policy):
        assert_recorded(agent, batch)
