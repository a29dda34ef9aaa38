"""A run of a user's training function."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torchrl_suft.experiments.storage.files import make_slug, read_json, write_json
from torchrl_suft.experiments.storage.run_directory import RunDirectory, get_arm_directory_name

CONFIG_NAME = "function.json"


@dataclass(frozen=True)
class FunctionRun(RunDirectory):
    env: str
    suft_coeff: float | str
    seed: int
    function: dict[str, Any] = field(compare=False)
    """The result of ``describe_function``."""

    @classmethod
    def from_root(
        cls, root: Path, env: str, suft_coeff: float | str, seed: int, function: dict[str, Any]
    ) -> Self:
        directory = root.absolute() / make_slug(env) / get_arm_directory_name(suft_coeff)
        return cls(directory / f"seed-{seed}", env, suft_coeff, seed, function)

    @classmethod
    def read(cls, directory: Path) -> Self:
        run_fields = {"env": str, "suft_coeff": float | str, "seed": int}
        function_fields = {"name": str, "arguments": dict, "variables": dict, "code_hash": str}
        config = read_json(directory / CONFIG_NAME, **run_fields, **function_fields)
        function = {name: config[name] for name in function_fields}
        return cls(directory, config["env"], config["suft_coeff"], config["seed"], function)

    @property
    def arm(self) -> str:
        if self.suft_coeff == "auto":
            return "SUFT λ=auto"
        return f"SUFT λ={self.suft_coeff:.15g}" if self.suft_coeff else "baseline"

    def create(self) -> None:
        """An unfinished run restarts from step 0, so its earlier config is replaced."""
        self.directory.mkdir(parents=True, exist_ok=True)
        config = {"env": self.env, "suft_coeff": self.suft_coeff, "seed": self.seed}
        write_json(self.directory / CONFIG_NAME, config | self.function)
        self.clear_error()


def find_function_run_directories(root: Path) -> list[Path]:
    paths = [*root.glob(f"*/*/seed-*/{CONFIG_NAME}"), *root.glob("*/*/seed-*/summary.json")]
    return sorted({path.parent for path in paths})
