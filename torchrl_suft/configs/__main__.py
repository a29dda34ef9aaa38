"""Trains from a TorchRL YAML config, without ``@hydra.main``, which fails on Python 3.14."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from torchrl.trainers.algorithms.configs import instantiate_trainer


def main(argv: Sequence[str] | None = None) -> None:
    """Composes the config that ``argv`` names, applies its overrides, and trains."""
    parser = argparse.ArgumentParser("python -m torchrl_suft.configs", description=__doc__)
    parser.add_argument("config", type=Path, help="the primary YAML config")
    parser.add_argument("overrides", nargs="*", help="Hydra overrides, such as loss=suft_dqn")
    args = parser.parse_args(argv)
    if not args.config.is_file():
        parser.error(f"config {str(args.config)!r} is not a file.")
    with initialize_config_dir(str(args.config.absolute().parent), version_base="1.3"):
        try:
            config = compose(args.config.name, args.overrides)
        except HydraException as error:
            parser.error(str(error))
    if config.get("resume"):
        # TorchRL would replace the saved node with the name of the option.
        for override in args.overrides:
            if override.partition("=")[0] in ("loss", "trainer"):
                parser.error(f"resume uses the checkpoint's config, so remove {override!r}.")
    trainer = instantiate_trainer(config, overrides=args.overrides)
    with trainer.stop_on_signal():
        trainer.train()


if __name__ == "__main__":
    main()
