"""DQN with SUFT (Fiskus and Shaham, 2025, https://arxiv.org/abs/2507.11269).

The agent has a small replay buffer and no target network. Arguments are Hydra overrides of
config.yaml, so this command trains the same agent without SUFT::

    python suft_dqn.py loss.suft_coeff=0
"""

import sys

import hydra
import torch
from omegaconf import DictConfig
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, RewardSum
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.record.loggers import generate_exp_name, get_logger

from torchrl_suft import BehaviorValueTransform, SUFTDQNLoss


def main(cfg: DictConfig) -> None:
    """Trains one agent, and logs the return and the loss's output at the end of each episode."""
    torch.manual_seed(cfg.seed)
    env = GymEnv(cfg.env.name, categorical_action_encoding=True, device=cfg.device)
    env = env.append_transform(RewardSum())
    env.set_seed(cfg.seed)

    network = MLP(
        in_features=env.observation_spec["observation"].shape[-1],
        out_features=env.action_spec.n,
        num_cells=list(cfg.network.num_cells),
        activation_class=torch.nn.ReLU,
        device=cfg.device,
    )
    actor = QValueActor(network, spec=env.action_spec)
    exploration = EGreedyModule(env.action_spec, device=cfg.device, **cfg.exploration)

    loss = SUFTDQNLoss(
        actor, action_space=env.action_spec, delay_value=False, suft_coeff=cfg.loss.suft_coeff
    )
    loss.make_value_estimator(gamma=cfg.loss.gamma)
    optimizer = torch.optim.Adam(loss.parameters(), lr=cfg.optim.lr)

    # Exploration is inside the attached policy, so the stored Q is that of the action taken.
    policy = BehaviorValueTransform.from_loss(loss).attach(TensorDictSequential(actor, exploration))
    collector = Collector(env, policy, auto_register_policy_transforms=False, **cfg.collector)
    replay_buffer = ReplayBuffer(
        storage=LazyTensorStorage(cfg.replay_buffer.size, device=cfg.device),
        batch_size=cfg.replay_buffer.batch_size,
    )
    logger = get_logger(
        cfg.logger.backend,
        logger_name=cfg.logger.log_directory,
        experiment_name=generate_exp_name("SUFT", cfg.env.name),
        wandb_kwargs={"project": cfg.logger.project_name, "group": cfg.logger.group_name},
    )

    for batch in collector:
        replay_buffer.extend(batch)
        exploration.step(batch.numel())
        if replay_buffer.write_count < cfg.collector.init_random_frames:
            continue

        loss_output = loss(replay_buffer.sample())
        optimizer.zero_grad()
        loss_output["loss"].backward()  # includes the weighted SUFT term
        torch.nn.utils.clip_grad_norm_(loss.parameters(), cfg.optim.max_grad_norm)
        optimizer.step()

        returns = batch["next", "episode_reward"][batch["next", "done"]]
        if logger is not None and returns.numel():
            metrics = loss_output.detach().set("return", returns.mean())
            logger.with_prefix("training").log_metrics(metrics, step=replay_buffer.write_count)
    collector.shutdown()


if __name__ == "__main__":
    # Hydra 1.3's @hydra.main fails on Python 3.14.
    with hydra.initialize(config_path=".", version_base="1.3"):
        main(hydra.compose("config", overrides=sys.argv[1:]))
