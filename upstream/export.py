"""Copies SUFT into a TorchRL checkout as ``torchrl.suft``. See docs/upstreaming.md."""

import argparse
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "torchrl_suft"
COMPONENT_PACKAGES = ("modules", "objectives", "transforms")
TEST_DIRECTORIES = (*COMPONENT_PACKAGES, "configs", "integration")
CONFIGS = "torchrl.trainers.algorithms.configs"
CONFIGS_DIRECTORY = CONFIGS.replace(".", "/")
GENERATED_DIRECTORIES = (
    "torchrl/suft",
    f"{CONFIGS_DIRECTORY}/suft",
    "test/suft",
    "sota-implementations/suft",
)

SKIPIF = 'pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")'
MAIN_BLOCK = (
    '\n\nif __name__ == "__main__":\n    sys.exit(pytest.main([__file__, *sys.argv[1:]]))\n'
)
SMOKE_COMMAND = '''    "suft": """python sota-implementations/suft/suft_dqn.py \\
  collector.total_frames=48 collector.init_random_frames=16 logger.backend=
""",
'''

# Each is a pattern and its replacement, applied in order to every exported Python file.
SUBSTITUTIONS = (
    # TorchRL's config package already checks for Hydra, and its tests use skipif.
    (r"from importlib.util import find_spec\n\nif find_spec.*\n.*\n\n", ""),
    (r"\n*def (test_import_without_hydra|pytest_runtest_setup).*(\n    .*)+", ""),
    (r"@pytest.mark.gpu\n", rf"\g<0>@{SKIPIF}\n"),
    (r"marks=(pytest.mark.gpu)", rf"marks=[\1, {SKIPIF}]"),
    (
        r"(?s)(\nclass (SUFT\w+Loss)\(.*?\n)(    Examples:)",
        rf"\1    See also :class:`~{CONFIGS}.suft.\2Config`.\n\n\3",
    ),
    (r"(from torchrl_suft import) configs, ", r"\1 configs\n\1 "),
    (r"from torchrl_suft import configs\b", f"from {CONFIGS} import suft as configs"),
    (r"\btorchrl_suft\.configs\b", f"{CONFIGS}.suft"),
    (r"\btorchrl_suft\b", "torchrl.suft"),
)

# Maps a file of TorchRL to a pattern, and the text to insert after its match.
INSERTIONS = {
    f"{CONFIGS_DIRECTORY}/__init__.py": (
        r"\Z",
        "\n# Imported last, because the SUFT configs subclass those above.\n"
        f"from {CONFIGS} import suft  # noqa: F401\n",
    ),
    "docs/source/reference/index.rst": (r"^    services_workflow\n", "    suft\n"),
    "sota-check/submitit-release-check.sh": (r"^    run_sac\.sh\n", "    run_suft.sh\n"),
    ".github/unittest/linux_sota/scripts/test_sota.py": (r"^commands = \{\n", SMOKE_COMMAND),
}


def iter_files() -> Iterator[tuple[Path, str]]:
    """Yields each file to export, and its path in the checkout."""
    trees = {PACKAGE / name: f"torchrl/suft/{name}" for name in COMPONENT_PACKAGES}
    trees[PACKAGE / "configs"] = f"{CONFIGS_DIRECTORY}/suft"
    for name in ("benchmarks", "docs", "sota-check", "sota-implementations"):
        trees[ROOT / "upstream" / name] = name
    for directory, destination in trees.items():
        for path in sorted(directory.rglob("*")):
            if path.suffix in (".py", ".rst", ".sh", ".yaml"):
                yield path, f"{destination}/{path.relative_to(directory).as_posix()}"
    for name in ("agents.py", "conftest.py"):
        yield ROOT / "tests" / name, f"test/suft/{name}"
    for name in TEST_DIRECTORIES:
        for path in sorted((ROOT / "tests" / name).glob("*.*")):
            # TorchRL's test directories are not packages, so file names must be unique across them.
            yield path, "test/suft/" + re.sub("^test_(suft_)?", "test_suft_", path.name)


def make_package_init() -> str:
    """Returns an ``__init__.py`` that imports the public names eagerly, as TorchRL's do."""
    source, public_names = (PACKAGE / "__init__.py").read_text().splitlines()[0] + "\n\n", []
    for package in COMPONENT_PACKAGES:
        names = re.findall(r'"(\w+)"[,\]]', (PACKAGE / package / "__init__.py").read_text())
        source += f"from torchrl_suft.{package} import {', '.join(names)}\n"
        public_names += names
    return f"{source}\n__all__ = {sorted(public_names)}\n"


def convert_source(source: str, license_header: str, is_test: bool = False) -> str:
    """Returns ``source`` with TorchRL's import paths and required boilerplate."""
    for pattern, replacement in SUBSTITUTIONS:
        source = re.sub(pattern, replacement, source)
    imports = ["from __future__ import annotations\n"]
    if is_test:
        imports += ["import sys\n", "import pytest\n"]
        source += MAIN_BLOCK
    source = "".join(line for line in source.splitlines(keepends=True) if line not in imports)
    docstring = re.match(r'(?s)(""".*?"""\n)?', source)[0]
    return f"{license_header}{docstring}\n{''.join(imports)}{source.removeprefix(docstring)}"


def plan_export(checkout: Path) -> dict[str, bytes]:
    """Returns the content of each file to write, or raises if ``checkout`` is not TorchRL's."""
    contents = {}
    for name, (pattern, insertion) in INSERTIONS.items():
        text = (checkout / name).read_text()
        if not (match := re.search(pattern, text, re.MULTILINE)):
            raise ValueError(f"{name} has no line that matches {pattern!r}")
        if "suft" not in text:
            contents[name] = (text[: match.end()] + insertion + text[match.end() :]).encode()
    header = re.match(r"(#.*\n)*", (checkout / "torchrl" / "__init__.py").read_text())[0]
    contents["torchrl/suft/__init__.py"] = convert_source(make_package_init(), header).encode()
    for path, name in iter_files():
        contents[name] = path.read_bytes()
        if path.suffix == ".py":
            is_test = path.name.startswith("test_")
            contents[name] = convert_source(contents[name].decode(), header, is_test).encode()
    if "backup_entropy" in (checkout / "torchrl" / "objectives" / "sac.py").read_text():
        # The SUFT losses repeat their parents' signatures, and this one is newer than 0.15.1.
        name, argument = "torchrl/suft/objectives/sac.py", rb"\1backup_entropy: bool = True,\n"
        contents[name] = re.sub(
            rb"( +)scalar_output_mode: .*\n", rb"\g<0>" + argument, contents[name]
        )
    return contents


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root directory of a TorchRL checkout")
    checkout = parser.parse_args().checkout
    try:
        contents = plan_export(checkout)
    except (OSError, ValueError) as error:
        parser.exit(2, f"Cannot export to checkout {str(checkout)!r}: {error}\n")
    for name in GENERATED_DIRECTORIES:  # so that a file removed here is removed there
        shutil.rmtree(checkout / name, ignore_errors=True)
    for name, content in contents.items():
        path = checkout / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if path.suffix == ".sh":
            path.chmod(0o755)
    print(f"Wrote {len(contents)} files to {checkout}. Run pre-commit there to format them.")


if __name__ == "__main__":
    main()
