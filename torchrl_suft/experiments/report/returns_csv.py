"""Reads a CSV file of returns as spreadsheets save it, or raises a ``UsageError``."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.report.model import BASELINE
from torchrl_suft.experiments.report.returns_table import COLUMNS, RUN_COLUMNS

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20


def read_returns_csv(path: Path) -> pd.DataFrame:
    """Returns the five columns, indexed by line number."""
    content = path.read_bytes()
    try:
        lines = io.StringIO(content.decode(json.detect_encoding(content)), newline="").readlines()
        header_index, delimiter = _find_header(lines)
        cells = _read_cells(lines, header_index, delimiter)
        return _parse_labels(cells).join(_parse_numbers(cells[["step", "return"]], delimiter))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text. Save it as CSV UTF-8.") from error
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _split_header(line: str, delimiter: str) -> list[str]:
    return [name.strip().strip('"').strip().lower() for name in line.split(delimiter)]


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Returns the index and the delimiter of the line that has all column names."""
    missing_columns = COLUMNS
    for index, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
        for delimiter in DELIMITERS:
            names = _split_header(line, delimiter)
            missing = [column for column in COLUMNS if column not in names]
            if not missing:
                return index, delimiter
            missing_columns = min(missing_columns, missing, key=len)
    raise UsageError(
        f"the header has no column {', '.join(missing_columns)}. "
        f"Start the file with a line that names the columns {','.join(COLUMNS)}."
    )


def _iter_rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = start + 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line_number, row
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {line_number} is not CSV ({error}). Check its quotes.") from error


def _read_cells(lines: list[str], header_index: int, delimiter: str) -> pd.DataFrame:
    rows = _iter_rows(lines, header_index, delimiter)
    header = [name.strip().lower() for name in next(rows)[1]]
    for column in COLUMNS:
        if (count := header.count(column)) != 1:
            raise UsageError(f"the header has {count} columns named {column}. Keep exactly one.")
    indices = [header.index(column) for column in COLUMNS]
    cells = {}
    for line_number, row in rows:
        if len(row) <= max(indices) or "".join(row[len(header) :]).strip():
            raise UsageError(
                f"line {line_number} has {len(row)} fields, and the header has {len(header)}. "
                f"Complete or delete the line, and quote values that contain {delimiter!r}."
            )
        cells[line_number] = [" ".join(row[index].split()) for index in indices]
    if not cells:
        raise UsageError("there are no rows below the header. Add one row per episode.")
    table = pd.DataFrame(list(cells.values()), list(cells), COLUMNS)
    _reject_cells(table, table == "", "is empty. Fill it in, or delete the line.")
    return table


def _reject_cells(cells: pd.DataFrame, is_invalid: pd.DataFrame, message: str) -> None:
    """Raises for the first invalid cell, if there is one."""
    if is_invalid.any(axis=None):
        line_number = is_invalid.any(axis=1).idxmax()
        column = is_invalid.loc[line_number].idxmax()
        value = cells.loc[line_number, column]
        cell = f"{column} {value!r}" if value else column
        raise UsageError(f"on line {line_number}, {cell} {message}")


def _parse_labels(cells: pd.DataFrame) -> pd.DataFrame:
    labels = cells[RUN_COLUMNS].apply(lambda column: column.str.normalize("NFC"))
    is_rounded = labels["seed"].str.fullmatch(r"\d(?:[.,]\d{1,5})?E\+\d+").to_frame()
    _reject_cells(labels, is_rounded, "may have lost digits. Format the column as text.")
    labels["seed"] = labels["seed"].str.replace(r"^0*(\d+)(?:[.,]00?)?$", r"\1", regex=True)
    labels["arm"] = labels["arm"].mask(labels["arm"].str.lower() == BASELINE, BASELINE)
    message = "differs from an earlier name only in case or punctuation. Rename one of them."
    _reject_cells(labels, labels.apply(_find_respellings), message)
    if BASELINE not in (arms := list(labels["arm"].unique())):
        raise UsageError(
            f"no arm is named {BASELINE}. Rename the reference arm; the first arms are {arms[:5]}."
        )
    return labels


def _find_respellings(names: pd.Series) -> pd.Series:
    """A second spelling would silently split one arm or env in two."""
    keys = names.str.normalize("NFKC").str.lower().str.strip(".,;\0")
    return names != names.groupby(keys).transform("first")


def _parse_numbers(cells: pd.DataFrame, delimiter: str) -> pd.DataFrame:
    """One decimal mark applies to the whole file, so any value can disambiguate the others."""
    with_point, with_comma = (cells.apply(_parse_column, args=marks) for marks in (".,", ",."))
    valid = [numbers for numbers in (with_point, with_comma) if numbers.notna().all(axis=None)]
    if not valid:
        is_invalid = with_point.isna() & with_comma.isna()
        _reject_cells(cells, is_invalid, "is not a finite number. Correct it, or delete the line.")
        is_minority = min(with_point.isna(), with_comma.isna(), key=np.count_nonzero)
        _reject_cells(cells, is_minority, "has another decimal mark than other values. Use one.")
    has_comma = cells.apply(lambda column: column.str.contains(",")).any(axis=None)
    if len(valid) == 1 or (delimiter == "," and not has_comma):
        return valid[0]
    _reject_cells(
        cells,
        (with_point != with_comma)[["return"]],
        "is ambiguous: the mark may separate decimals or thousands. "
        "Save the column without thousands separators, and with four decimals.",
    )
    return max(valid, key=lambda numbers: numbers["step"].sum())  # step 1,000 is not step 1


def _parse_column(column: pd.Series, decimal_mark: str, group_mark: str) -> pd.Series:
    """Returns NaN for the values that are not finite numbers in this notation."""
    text = column.str.replace("\N{MINUS SIGN}", "-")
    separator = f"[{group_mark} '\N{RIGHT SINGLE QUOTATION MARK}]"
    integer = f"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+)"
    pattern = f"[-+]?{integer}(?:[{decimal_mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?"
    is_number = text.str.fullmatch(pattern) & text.str.match("[-+]?[.,]?[0-9]")
    plain = text.str.replace(separator, "", regex=True).str.replace(decimal_mark, ".")
    numbers = plain.where(is_number).astype(float)
    return numbers.where(np.isfinite(numbers))
