"""The flags that are generated from the fields of ``Settings``."""

from dataclasses import Field, fields, make_dataclass
from itertools import product
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin

import tyro

from torchrl_suft.experiments.config.settings import ALL, Settings, canonicalize_env_kwargs, flag
from torchrl_suft.experiments.errors import UsageError, check_unique

FIELDS = {one.name: one for one in fields(Settings) if one.metadata and one.name != "suft_coeff"}


def _is_list(field: Field) -> bool:
    return get_origin(field.type) is tuple


def _format_metavar(value_type: Any) -> str:
    choices = (True, False) if value_type is bool else get_args(value_type)
    if get_origin(value_type) is tuple:
        return f"[{_format_metavar(choices[0])} ...]"
    return f"{{{','.join(map(str, choices))}}}" if choices else value_type.__name__.upper()


def _define_flag(field: Field, can_sweep: bool) -> tuple[str, Any, Any]:
    agents, metavar = field.metadata["agents"], _format_metavar(field.type)
    text = field.metadata["help"] + ("" if agents == ALL else f" For {', '.join(agents)}.")
    flag_type: Any = field.type
    if can_sweep or field.type is bool:
        flag_type = GenericAlias(tuple, (field.type, ...))
    if field.type is bool:
        text += " The flag alone means True."
    if can_sweep and _is_list(field):
        text += " Repeat the flag to sweep."
        flag_type, default = Annotated[flag_type, tyro.conf.UseAppendAction], ()
    else:
        metavar += " [...]" * can_sweep
        flag_type, default = flag_type | None, None
    argument = tyro.conf.arg(help=text, metavar=metavar, help_behavior_hint="")
    return field.name, Annotated[flag_type, argument], default


def _define_flags(class_name: str, description: str, can_sweep: bool) -> Any:
    flags = [_define_flag(field, can_sweep) for field in FIELDS.values()]
    text = f"{description}Defaults depend on the agent and the env: see --dry-run."
    return make_dataclass(class_name, flags, namespace={"__doc__": text}, frozen=True)


Hyperparameters: Any = _define_flags("Hyperparameters", "", can_sweep=False)
HyperparameterGrid: Any = _define_flags(
    "HyperparameterGrid", "Every combination of the values runs. ", can_sweep=True
)


def get_overrides(flags: Hyperparameters) -> dict[str, Any]:
    """Returns the value of each flag that was given."""
    overrides = {name: value for name, value in vars(flags).items() if value is not None}
    for name in [name for name in overrides if FIELDS[name].type is bool]:
        overrides[name], *extra_values = overrides[name] or (True,)
        if extra_values:
            raise UsageError(f"{flag(name)} takes one value. Use suft compare for a sweep.")
    return overrides


def expand_grid(flags: HyperparameterGrid) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the flags that have one value, and each combination of the other flags' values."""
    fixed_values, swept_values = {}, {}
    for name, values in vars(flags).items():
        if values is None or (not values and _is_list(FIELDS[name])):
            continue
        if FIELDS[name].type is bool:
            values = values or (True,)
        if name == "env_kwargs":
            values = tuple(map(canonicalize_env_kwargs, values))
        check_unique(flag(name), values)
        if len(values) == 1:
            fixed_values[name] = values[0]
        else:
            swept_values[name] = values
    combinations = product(*swept_values.values())
    return fixed_values, [dict(zip(swept_values, one, strict=True)) for one in combinations]
