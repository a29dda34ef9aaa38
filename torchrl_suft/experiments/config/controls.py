"""The cheaper stabilizers that SUFT is compared with."""

from dataclasses import replace

from torchrl_suft.experiments.config.settings import Settings, resolve_settings


def make_controls(settings: Settings) -> dict[str, Settings]:
    """Returns the settings of each control that applies, by name. No control uses SUFT."""
    baseline = replace(settings, suft_coeff=0.0)
    controls = {}
    if settings.agent == "dqn-no-target":
        target_every = resolve_settings("dqn", settings.env, settings.family).target_every
        controls["target network"] = replace(baseline, agent="dqn", target_every=target_every)
    if not settings.layer_norm:
        controls["LayerNorm"] = replace(baseline, layer_norm=True)
    controls["half learning rate"] = replace(baseline, learning_rate=settings.learning_rate / 2)
    return controls
