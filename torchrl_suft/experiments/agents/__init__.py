"""The algorithms, each written for one seed from ordinary modules and the SUFT components."""

from torchrl_suft.experiments.agents.base import Agent
from torchrl_suft.experiments.agents.dqn import DQNAgent
from torchrl_suft.experiments.agents.ppo import PPOAgent
from torchrl_suft.experiments.agents.sac import SACAgent
from torchrl_suft.experiments.config.settings import Settings


def make_agent(settings: Settings, seed: int) -> Agent:
    agent_classes: dict[str, type[Agent]] = {"ppo": PPOAgent, "sac": SACAgent}
    return agent_classes.get(settings.agent, DQNAgent)(settings, seed)
