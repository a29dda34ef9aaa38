"""Describes a training function, so that the results of different functions are not pooled."""

import argparse
import dis
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

MAX_DEPTH = 6  # also ends the recursion on reference cycles
MAX_TEXT_LENGTH = 200
PLAIN_TYPES = (type(None), bool, int, float, str, bytes, range, Enum, PurePath)


def describe_function(function: Callable) -> dict[str, Any]:
    """Returns the function's ``name``, ``arguments``, ``variables`` and ``code_hash``.

    The arguments are those of ``functools.partial``, the defaults and ``self``. The variables are
    the globals and closure variables that it reads. The variables and the code include those of
    the functions and classes that it uses from its own module.
    """
    arguments: dict[str, Any] = {}
    while isinstance(function, partial):
        positional = {f"argument {index}": value for index, value in enumerate(function.args)}
        arguments, function = positional | function.keywords | arguments, function.func
    if not inspect.isroutine(function):
        function = function.__call__  # type: ignore[operator]
    if inspect.ismethod(function):
        arguments["self"], function = function.__self__, function.__func__
    functions: list[FunctionType] = []
    if isinstance(function := inspect.unwrap(function), FunctionType):
        _collect_functions(function, functions)
        parameters = inspect.signature(function).parameters.values()
        defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
        arguments = defaults | arguments
    # A lambda has no name, and usually only passes arguments to another function.
    is_lambda = function.__name__ == "<lambda>"
    return {
        "name": function.__qualname__ + (f" {_hash_code(functions[:1])}" if is_lambda else ""),
        "arguments": {name: _format_value(value) for name, value in arguments.items()},
        "variables": _format_variables(functions),
        "code_hash": _hash_code(functions),
    }


def find_difference(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Returns the first changed name or value of two descriptions, or ``None``."""
    if stored["name"] != current["name"]:
        return f"the function {stored['name']}, not {current['name']}"
    compared_names = {
        "arguments": stored["arguments"].keys() | current["arguments"].keys(),
        # An added or removed variable is a change of the code.
        "variables": stored["variables"].keys() & current["variables"].keys(),
    }
    for kind, names in compared_names.items():
        for name in sorted(names):
            old, new = (one[kind].get(name, "unset") for one in (stored, current))
            if old != new:
                return f"{name} = {old}, not {new}"
    return None


def _collect_functions(function: FunctionType, functions: list[FunctionType]) -> None:
    functions.append(function)
    for value in _get_variables(function).values():
        for member in vars(value).values() if isinstance(value, type) else [value]:
            is_local = isinstance(member, FunctionType) and member.__module__ == function.__module__
            if is_local and member not in functions:
                _collect_functions(member, functions)


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _get_variables(function: FunctionType) -> dict[str, Any]:
    variables = {
        instruction.argval: function.__globals__[instruction.argval]
        for code in _iter_code_objects(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            variables[name] = cell.cell_contents
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _format_variables(functions: list[FunctionType]) -> dict[str, str]:
    codes = [code for one in functions for code in _iter_code_objects(one.__code__)]
    used_names = {name for code in codes for name in code.co_names}
    variables = {}
    for function in functions:
        for name, value in _get_variables(function).items():
            if isinstance(value, argparse.Namespace):  # it may also hold the seeds or the workers
                for key in sorted(vars(value).keys() & used_names):
                    variables[f"{name}.{key}"] = _format_value(getattr(value, key))
            elif not isinstance(value, ModuleType):
                variables[name] = _format_value(value)
    return variables


def _hash_code(functions: list[FunctionType]) -> str:
    """Hashes the bytecode, since a notebook has no source file and a file may have been edited."""
    codes = [code for one in functions for code in _iter_code_objects(one.__code__)]
    parts = [(code.co_code, code.co_names, _format_value(code.co_consts)) for code in codes]
    return _hash_text(repr(parts))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _format_value(value: Any) -> str:
    text = _format_nested(value, MAX_DEPTH)
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:60]}... ({_hash_text(text)})"


def _format_nested(value: Any, depth: int) -> str:
    """Returns text that is equal in every process; ``repr`` may contain a memory address."""
    if isinstance(value, PLAIN_TYPES):
        return repr(value)
    if isinstance(value, type | ModuleType) or inspect.isroutine(value):
        return getattr(value, "__qualname__", value.__name__)
    format_item = partial(_format_nested, depth=depth - 1)
    match value:
        case _ if not depth:
            items = []
        case Mapping():
            items = sorted(f"{format_item(k)}: {format_item(v)}" for k, v in value.items())
        case list() | tuple():
            items = list(map(format_item, value))
        case set() | frozenset():
            items = sorted(map(format_item, value))
        case partial():
            items = list(map(format_item, (value.func, value.args, value.keywords)))
        case _ if type(value).__name__ in ("device", "dtype"):
            items = [str(value)]
        case _ if hasattr(type(value), "tolist"):  # arrays and tensors
            items = [str(value.tolist())]
        case _:
            items = [f"{k}={format_item(v)}" for k, v in sorted(_get_attributes(value).items())]
    return f"{type(value).__name__}({', '.join(items)})"


def _get_attributes(value: Any) -> dict[str, Any]:
    """Private attributes are left out, since they may be caches or process state."""
    names = {*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())}
    return {name: getattr(value, name, None) for name in names if not name.startswith("_")}
