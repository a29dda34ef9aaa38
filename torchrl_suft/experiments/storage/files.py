"""File names, atomic writes and JSON files."""

import json
import re
from pathlib import Path
from typing import Any

from torchrl_suft.experiments.errors import DamagedRunError


def make_slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)


def write_file_atomically(path: Path, content: str | bytes) -> None:
    """Leaves either the old file or the new one, whenever the process dies or the disk fills."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
    temporary_path.replace(path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_file_atomically(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path, **field_types: Any) -> dict[str, Any]:
    """Reads a run's JSON object, which must have the fields in ``field_types``."""
    try:
        content = json.loads(path.read_bytes())
        for name, field_type in field_types.items():
            if not isinstance(content[name], field_type):
                raise TypeError(f"{name} is {content[name]!r}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise make_damage_error(path, f"{type(error).__name__}: {error}") from error
    return content


def make_damage_error(path: Path, cause: object) -> DamagedRunError:
    return DamagedRunError(
        f"{path} is damaged ({cause}). Restore it, or delete its directory to repeat the run."
    )
