"""Groups runs into arms and studies by their settings."""

from collections.abc import Collection, Iterable
from typing import Any

from torchrl_suft.experiments import paper
from torchrl_suft.experiments.config.controls import make_controls
from torchrl_suft.experiments.config.settings import ENV_DERIVED_FIELDS, Settings, resolve_settings
from torchrl_suft.experiments.report.model import BASELINE, Arm, RunResult, Study, has_human_score

_GroupKey = tuple[str, str]  # the shared settings, and the env


def _get_shared_settings(settings: Settings, ignored: Collection[str] = ()) -> dict[str, Any]:
    varying = ("env", "suft_coeff", "suft_loss_function", *ignored)
    return {name: value for name, value in settings.as_dict().items() if name not in varying}


def get_group_key(settings: Settings, **overrides: Any) -> _GroupKey:
    return repr(_get_shared_settings(settings) | overrides), settings.env


def format_arm_name(settings: Settings) -> str:
    if not settings.suft_coeff:
        return BASELINE
    name = "SUFT λ=auto" if settings.auto else f"SUFT λ={settings.suft_coeff:.15g}"
    distance = settings.suft_loss_function
    return name if distance == "l2" else f"{name} ({distance})"


def build_studies(runs: Iterable[RunResult]) -> list[Study]:
    """A study has the runs that differ only in SUFT, the env and the seed, and their controls."""
    groups: dict[_GroupKey, dict[str, list[RunResult]]] = {}
    group_settings: dict[_GroupKey, Settings] = {}
    for run in runs:
        assert run.settings
        key = get_group_key(run.settings)
        group_settings.setdefault(key, run.settings)
        groups.setdefault(key, {}).setdefault(format_arm_name(run.settings), []).append(run)
    baselines = {key: group[BASELINE] for key, group in groups.items() if BASELINE in group}
    controls = {
        key: _find_controls(group_settings[key], baselines)
        for key, group in groups.items()
        if group.keys() != {BASELINE}
    }
    control_keys = {key for by_name in controls.values() for key in by_name.values()}

    env_fields = _find_env_fields(group_settings.values())
    study_keys: dict[tuple[str, bool], list[_GroupKey]] = {}
    for key in groups:
        if key in controls or key not in control_keys:
            shared = _get_shared_settings(group_settings[key], env_fields)
            study_keys.setdefault((repr(shared), has_human_score(key[1])), []).append(key)
    studies = []
    for keys in study_keys.values():
        arms: dict[str, Arm] = {}
        for key in keys:
            for name, arm_runs in groups[key].items():
                arms.setdefault(name, Arm(name)).runs[key[1]] = arm_runs
            for name, control_key in controls.get(key, {}).items():
                control = arms.setdefault(name, Arm(name, is_control=True))
                control.runs[key[1]] = baselines[control_key]
        settings = [group_settings[key] for key in keys]
        studies.append(
            Study(
                list(arms.values()),
                _get_shared_settings(settings[0], env_fields),
                _get_changed_settings(settings[0], env_fields),
                _find_large_buffer_baseline(settings, baselines),
            )
        )
    return studies


def _find_env_fields(all_settings: Iterable[Settings]) -> set[str]:
    """Returns the env-derived fields that no run overrides. They may differ within a study."""
    names = set(ENV_DERIVED_FIELDS)
    first_settings: dict[_GroupKey, Settings] = {}
    for settings in all_settings:
        key = repr(_get_shared_settings(settings, ENV_DERIVED_FIELDS)), settings.env
        first = first_settings.setdefault(key, settings)
        names = {name for name in names if getattr(first, name) == getattr(settings, name)}
    return names


def _find_controls(
    settings: Settings, baselines: dict[_GroupKey, list[RunResult]]
) -> dict[str, _GroupKey]:
    keys = {name: get_group_key(control) for name, control in make_controls(settings).items()}
    return {name: key for name, key in keys.items() if key in baselines}


def _find_large_buffer_baseline(
    env_settings: list[Settings], baselines: dict[_GroupKey, list[RunResult]]
) -> Arm | None:
    """The paper compares SUFT with a 4K buffer against the baseline with 100K."""
    keys = [
        get_group_key(settings, buffer_size=paper.LARGE_BUFFER)
        for settings in env_settings
        if has_human_score(settings.env) and settings.buffer_size == paper.SMALL_BUFFER
    ]
    runs = {key[1]: baselines[key] for key in keys if key in baselines}
    return Arm("baseline with a 100K buffer", runs) if runs else None


def _get_changed_settings(settings: Settings, ignored: Collection[str]) -> dict[str, Any]:
    # The default of exploration_steps depends on steps, and is no change of its own.
    arguments = settings.agent, settings.env, settings.family
    defaults = resolve_settings(*arguments, steps=settings.steps).as_dict()
    defaults["steps"] = resolve_settings(*arguments).steps
    shared = _get_shared_settings(settings, ignored)
    return {name: value for name, value in shared.items() if value != defaults.get(name)}
