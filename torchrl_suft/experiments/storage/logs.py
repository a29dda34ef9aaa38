"""CSV logs. Reading accepts any line ending, a byte order mark, and no final newline."""

import json
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from torchrl_suft.experiments.storage.files import make_damage_error, write_file_atomically


def append_rows(path: Path, rows: Iterable[tuple[float, ...]]) -> None:
    with path.open("a", newline="") as file:
        file.write("".join(",".join(map(repr, row)) + "\n" for row in rows))


def write_lines(path: Path, header: Sequence[str], lines: Sequence[str] = ()) -> None:
    write_file_atomically(path, "\n".join([",".join(header), *lines, ""]))


def read_lines(path: Path, header: Sequence[str]) -> list[str]:
    """Returns the lines below the header, without a last line that is partly written."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise make_damage_error(path, error.strerror) from error
    text = content.decode(json.detect_encoding(content), "replace").replace('"', "")
    lines = [line for line in text.splitlines() if line.strip()]
    if lines and lines.pop(0).split(",") != list(header):
        raise make_damage_error(path, f"the header is not {','.join(header)}")
    if lines and not text.endswith(("\n", "\r")) and not _is_complete(lines[-1], len(header)):
        lines.pop()
    return lines


def parse_lines(path: Path, lines: Sequence[str], column_count: int) -> np.ndarray:
    if not lines:
        return np.empty((0, column_count))
    try:
        rows = np.loadtxt(lines, delimiter=",", ndmin=2, comments=None)
    except ValueError as error:
        raise make_damage_error(path, error) from error
    if rows.shape[1] != column_count or not np.isfinite(rows[:, 0]).all():
        raise make_damage_error(path, f"expected {column_count} columns, and finite steps")
    return rows


def count_rows_in_bytes(path: Path, header: Sequence[str], byte_count: int) -> int:
    """Returns the row count of the log when it had ``byte_count`` bytes and LF line endings."""
    lines = [",".join(header), *read_lines(path, header)]
    line_ends = list(accumulate(len(line) + 1 for line in lines))
    if byte_count not in line_ends:
        raise make_damage_error(path, "rows before the checkpoint are missing or changed")
    return line_ends.index(byte_count)


def _is_complete(line: str, column_count: int) -> bool:
    try:
        return len([float(field) for field in line.split(",")]) == column_count
    except ValueError:
        return False
