"""The components and configs meet TorchRL's requirements on imports and the Python version."""

import ast
import builtins
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import torchrl_suft

PACKAGE = Path(torchrl_suft.__file__).parent
COMPONENT_PATHS = [
    PACKAGE / "__init__.py",
    *PACKAGE.glob("modules/*.py"),
    *PACKAGE.glob("objectives/*.py"),
    *PACKAGE.glob("transforms/*.py"),
]
CONFIG_PATHS = list(PACKAGE.glob("configs/*.py"))


def get_imports(tree):
    """Returns the local name and the dotted path of each import in ``tree``."""
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports += [(alias.asname or alias.name, prefix + alias.name) for alias in node.names]
    return imports


def get_imported_paths(paths):
    return {name for path in paths for _, name in get_imports(ast.parse(path.read_text()))}


def get_third_party_packages(paths):
    packages = {name.split(".")[0] for name in get_imported_paths(paths)}
    return packages - sys.stdlib_module_names - {"torchrl_suft"}


def get_standard_library_names(source):
    """Returns the dotted paths of the built-ins and standard-library names in ``source``."""
    tree = ast.parse(source)
    paths = {name: f"builtins.{name}" for name in dir(builtins) if not name.startswith("_")}
    imports = get_imports(tree)
    paths.update(imports)
    names = {path for _, path in imports}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Name, ast.Attribute)):
            root, dot, attributes = ast.unparse(node).partition(".")
            if root in paths and attributes.replace(".", "_").isidentifier() == bool(dot):
                names.add(paths[root] + dot + attributes)
    return {name for name in names if name.split(".")[0] in sys.stdlib_module_names}


def get_module_name(dotted_path):
    """Returns the longest prefix of ``dotted_path`` that is a module."""
    try:
        import_module(dotted_path)
    except ModuleNotFoundError:
        return get_module_name(dotted_path.rpartition(".")[0])
    return dotted_path


def test_components_import_only_torch_tensordict_and_torchrl():
    assert get_third_party_packages(COMPONENT_PATHS) == {"torch", "tensordict", "torchrl"}
    extras = ("torchrl_suft.experiments", "torchrl_suft.configs")
    assert not [name for name in get_imported_paths(COMPONENT_PATHS) if name.startswith(extras)]


def test_configs_add_only_hydra_and_omegaconf():
    packages = get_third_party_packages(CONFIG_PATHS)
    assert packages - {"torch", "tensordict", "torchrl"} == {"hydra", "omegaconf"}
    assert not [name for name in get_imported_paths(CONFIG_PATHS) if "experiments" in name]


def test_source_has_python_3_10_syntax():
    for path in COMPONENT_PATHS + CONFIG_PATHS:
        assert ast.parse(path.read_text(), path, feature_version=(3, 10)).body


@pytest.mark.slow
def test_standard_library_names_exist_in_python_3_10(tmp_path):
    # mypy's stubs record the version that added each name. These four must be its only errors.
    control = "import os, tomllib\nfrom typing import Self\nos.process_cpu_count(ExceptionGroup)"
    sources = [control, *(path.read_text() for path in COMPONENT_PATHS + CONFIG_PATHS)]
    control_names, *used = map(get_standard_library_names, sources)
    used_names = set().union(*used)
    names = sorted(control_names | used_names)
    program = "\n".join(f"import {get_module_name(name)}; {name}" for name in names)
    command = [sys.executable, "-m", "mypy", "--python-version=3.10", "--no-site-packages"]
    result = subprocess.run([*command, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    errors = [line for line in result.stdout.splitlines() if ": error:" in line]
    too_new = {names[int(line.split(":")[1]) - 1] for line in errors}
    assert too_new == {"builtins.ExceptionGroup", "os.process_cpu_count", "tomllib", "typing.Self"}
    assert not too_new & used_names


def test_every_public_name_has_an_example():
    for name in torchrl_suft.__all__:
        assert ">>>" in getattr(torchrl_suft, name).__doc__, name
