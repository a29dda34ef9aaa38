"""Rejects options that would stop the runs later, before any file is written."""

import sys
from collections.abc import Sequence

from torchrl_suft.experiments.config.options import Options
from torchrl_suft.experiments.errors import UsageError, check_integer, require
from torchrl_suft.experiments.storage.run import Run


def require_report_packages() -> None:
    """The report imports these only after training."""
    for module in ("jinja2", "matplotlib", "pandas", "scipy", "tabulate"):
        require(module, "experiments")


def validate_options(options: Options) -> None:
    require_report_packages()
    check_integer("--workers", options.workers, 1)
    check_integer("--threads", options.threads, 1)
    if options.compile and options.no_compile:
        raise UsageError("--compile and --no-compile contradict each other. Give one of them.")
    if options.logger:
        require(options.logger, options.logger)
    if options.ray_address:
        _validate_ray_device(options.device)
    elif options.device != "cpu":
        _validate_local_device(options.device)


def warn_about_emulated_bf16(runs: Sequence[Run], options: Options) -> None:
    is_local_cpu = options.device == "cpu" and not options.ray_address
    if is_local_cpu and any(run.settings.precision == "bf16" for run in runs):
        import torch

        if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            print(
                "suft: this CPU has no bf16; float32 would be many times faster.", file=sys.stderr
            )


def _validate_ray_device(device: str) -> None:
    # Ray sets CUDA_VISIBLE_DEVICES to the GPU that it assigns, so a task has only cuda:0.
    if device not in ("cpu", "cuda", "cuda:0"):
        raise UsageError(
            f"Cannot use --device {device} with --ray-address, since Ray assigns the devices. "
            "Use cpu or cuda, and select GPUs with CUDA_VISIBLE_DEVICES when starting Ray."
        )


def _validate_local_device(device: str) -> None:
    import torch

    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"Cannot use --device {device}: {error}") from error
