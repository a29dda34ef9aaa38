"""How runs are executed. Unlike settings, these may change when a run resumes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    """The torch device, such as cuda or cuda:1. Under Ray use cuda: Ray assigns the GPU."""
    workers: int | None = None
    """Concurrent worker processes. By default, as many as the cores and the memory allow."""
    threads: int = 1
    """Threads per process. More speed up a single large run, and change its rounding."""
    compile: bool = False
    """Compile the agent even for a short run. By default, runs of 10,000 steps or more are."""
    no_compile: bool = False
    """Do not compile. That starts sooner, and trains small networks several times slower."""
    ray_address: str | None = None
    """Run on this Ray cluster, whose nodes must all see --out at the same path."""
    logger: Literal["tensorboard", "wandb"] | None = None
    """An additional logging backend."""
    checkpoint_seconds: float = 60
    """Time between checkpoints."""
