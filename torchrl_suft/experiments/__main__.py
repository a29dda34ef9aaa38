"""The entry point of the ``suft`` command."""

import sys

from torchrl_suft.experiments.errors import make_missing_extra_error


def main() -> None:
    try:
        from torchrl_suft.experiments.cli import run_command
    except ModuleNotFoundError as error:
        sys.exit(f"suft: {make_missing_extra_error(str(error.name), 'experiments')}")
    sys.exit(run_command())


if __name__ == "__main__":
    main()
