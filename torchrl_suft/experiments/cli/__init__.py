"""Parses the command line, and prints usage errors as one line."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tyro

from torchrl_suft.experiments.cli.commands import Compare, Demo, Report, Reproduce, Train
from torchrl_suft.experiments.cli.evaluation import Evaluate
from torchrl_suft.experiments.errors import UsageError

INTERRUPTED_EXIT_STATUS = 130


def parse_command(arguments: Sequence[str] | None) -> Any:
    commands: list[Any] = [Demo, Compare, Train, Reproduce, Report, Evaluate]
    return tyro.extras.subcommand_cli_from_dict(
        {command.__name__.lower(): command for command in commands},
        prog="suft",
        description="Find out whether SUFT helps on a task. Start with: suft demo",
        args=arguments,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff),
    )


def run_command(arguments: Sequence[str] | None = None) -> int:
    """Runs one ``suft`` command and returns its exit status."""
    sys.path.append(str(Path.cwd()))  # for your_module:YourEnv-v0
    try:
        parse_command(arguments).execute()
    except (UsageError, OSError) as error:
        print("suft:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("suft: interrupted. Repeat the command to continue.", file=sys.stderr)
        return INTERRUPTED_EXIT_STATUS
    return 0
