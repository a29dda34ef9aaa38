"""Fair comparisons of SUFT with its baseline: the ``suft`` command, and ``run_comparison``."""

from typing import TYPE_CHECKING

__all__ = ["run_comparison"]

if TYPE_CHECKING:
    from torchrl_suft.experiments.execution.comparison import run_comparison
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, since the command and every worker process import this package.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torchrl_suft.experiments.execution.comparison import run_comparison

        return run_comparison
