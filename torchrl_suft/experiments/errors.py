"""Errors that the user can fix, and the checks that several modules share."""

import textwrap
import traceback
from collections import Counter
from collections.abc import Hashable, Iterable
from importlib.util import find_spec


class UsageError(Exception):
    """The command prints this as one line, without a traceback."""


class DamagedRunError(UsageError):
    """A file in one run directory is unreadable. Other runs are not affected."""


def make_missing_extra_error(module: str, extra: str) -> UsageError:
    return UsageError(
        f"{module} is not installed. In the torchrl-suft checkout, run: pip install '.[{extra}]'"
    )


def require(module: str, extra: str) -> None:
    """Raises unless ``module``, which ``extra`` installs, can be imported."""
    if find_spec(module) is None:
        raise make_missing_extra_error(module, extra)


def check_unique(name: str, values: Iterable[Hashable]) -> None:
    """Raises unless the parameter ``name`` has at least one value, and no duplicates."""
    if not (counts := Counter(values)):
        raise UsageError(f"{name} needs at least one value.")
    value, count = counts.most_common(1)[0]
    if count > 1:
        raise UsageError(f"{name} contains the duplicate value {value!r}.")


def check_integer(name: str, value: object, minimum: int) -> None:
    """Raises unless the parameter ``name`` is ``None`` or an integer of at least ``minimum``."""
    if value is not None and not (type(value) is int and value >= minimum):
        raise UsageError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def format_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def format_error(error: BaseException) -> str:
    """Returns the content of ``error.txt``, whose last line is a summary."""
    message = " ".join(str(error).split())
    text = "".join(traceback.format_exception(error))
    if isinstance(error, UsageError):
        return text + message if error.__cause__ else message
    summary = f"{type(error).__name__}: {textwrap.shorten(message, 300)}\n"
    return text if text.endswith(summary) else text + summary
