"""upstream/export.py turns a copy of the installed torchrl into one that contains SUFT."""

import ast
import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torchrl

import torchrl_suft
from torchrl_suft import configs

UPSTREAM = Path(__file__).parents[1] / "upstream"
SMOKE_LIST = ".github/unittest/linux_sota/scripts/test_sota.py"
REPOSITORY_FILES = {
    "docs/source/reference/index.rst": "    services_workflow\n    trainers\n",
    "sota-check/submitit-release-check.sh": "scripts=(\n    run_sac.sh\n)\n",
    SMOKE_LIST: "commands = {\n}\n",
}
MINIMAL_PACKAGE = {
    "torchrl/__init__.py": "# License\nimport torch\n",
    "torchrl/objectives/sac.py": "backup_entropy = True\n",
    "torchrl/trainers/algorithms/configs/__init__.py": "import hydra\n",
}


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def export_to(checkout):
    result = run_python(UPSTREAM / "export.py", checkout)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def checkout(tmp_path):
    write_files(tmp_path, REPOSITORY_FILES | MINIMAL_PACKAGE)
    return tmp_path


@pytest.mark.slow
def test_exported_package_imports_and_registers_its_configs(tmp_path):
    shutil.copytree(Path(torchrl.__file__).parent, tmp_path / "torchrl")
    write_files(tmp_path, REPOSITORY_FILES)
    export_to(tmp_path)
    code = """
import sys
sys.modules["torchrl_suft"] = None
import hydra, torchrl.trainers.algorithms.configs
from torchrl import modules, suft
with hydra.initialize(version_base="1.3"):
    config = hydra.compose(overrides=["+loss=suft_dqn", "loss.action_space=one-hot"])
actor = modules.QValueActor(modules.MLP(4, 2), action_space="one-hot")
loss = hydra.utils.instantiate(config.loss, value_network=actor)
print(type(loss) is suft.SUFTDQNLoss, *sorted(set(suft.__all__) & set(dir(suft))))
"""
    result = run_python("-c", code, cwd=tmp_path)
    assert result.stdout.split() == ["True", *sorted(torchrl_suft.__all__)], result.stderr


def test_exported_files_have_the_required_boilerplate(checkout):
    original = read_files(checkout)
    export_to(checkout)
    paths = set(checkout.rglob("*.py")) - original.keys()
    for name in ("recording", "losses", "term", "buffers", "devices", "loss_configs"):
        assert checkout / f"test/suft/test_suft_{name}.py" in paths
    assert (checkout / "test/suft/components-format-2.pt").is_file()
    for path in paths:
        source = path.read_text()
        compile(source, path, "exec")  # raises if the __future__ import is not the first
        assert source.startswith("# License\n"), path
        assert source.count("\nfrom __future__ import annotations\n") == 1, path
        assert "torchrl_suft" not in source, path
        assert source.count("mark.gpu") == source.count('reason="needs CUDA"'), path
        if path.name.startswith("test_"):
            assert "pytest.main(" in ast.unparse(ast.parse(source).body[-1]), path
    assert (checkout / "torchrl/suft/objectives/sac.py").read_text().count("backup_entropy") == 2
    assert "    suft\n" in (checkout / "docs/source/reference/index.rst").read_text()
    assert "    run_suft.sh\n" in (checkout / "sota-check/submitit-release-check.sh").read_text()


def test_second_export_gives_the_same_files(checkout):
    export_to(checkout)
    expected = read_files(checkout)
    write_files(checkout, {"torchrl/suft/removed_module.py": ""})
    export_to(checkout)
    assert read_files(checkout) == expected


@pytest.mark.parametrize("problem", ["missing directory", "missing file", "changed file"])
def test_invalid_checkout_exits_before_writing(checkout, problem):
    if problem == "missing file":
        (checkout / "torchrl/__init__.py").unlink()
    elif problem == "changed file":
        write_files(checkout, {SMOKE_LIST: ""})
    expected = read_files(checkout)
    path = checkout / "missing" if problem == "missing directory" else checkout
    result = run_python(UPSTREAM / "export.py", path)
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert str(path) in message
    assert read_files(checkout) == expected


def test_reference_page_lists_every_public_name():
    page = (UPSTREAM / "docs/source/reference/suft.rst").read_text()
    entries = re.findall(r"^    (\w+)$", page, re.MULTILINE)
    assert sorted(entries) == sorted([*torchrl_suft.__all__, *configs.__all__])


@pytest.mark.slow
def test_example_trains_with_the_smoke_test_overrides(checkout):
    export_to(checkout)
    commands = ast.literal_eval((checkout / SMOKE_LIST).read_text().removeprefix("commands = "))
    _, script, *overrides = commands["suft"].split()
    overrides += ["collector.total_frames=200", "logger.backend=csv"]
    result = run_python(UPSTREAM / script, *overrides, cwd=checkout)
    assert result.returncode == 0, result.stderr

    def read_metric(name):
        (path,) = checkout.rglob(f"{name}.csv")
        return [float(value) for _, value in csv.reader(path.read_text().splitlines())]

    assert set(read_metric("suft_coverage")) == {1}
    assert read_metric("suft_term")[-1] > 0
    assert 0 < sum(read_metric("return")) <= 200  # CartPole's reward is 1 per step
