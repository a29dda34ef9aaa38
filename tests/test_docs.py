"""The manual's examples run, and its links, losses and error messages match the source."""

import ast
import re
from pathlib import Path

import pytest
from run_helpers import train_new_runs
from torchrl import objectives
from torchrl.objectives import deprecated, llm

import torchrl_suft

ROOT = Path(__file__).parents[1]
MANUAL_PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = sorted(
    page
    for pattern in (
        "*.md",
        "docs/*.md",
        "results/**/*.md",
        "tutorials/*.md",
        "torchrl_suft/**/*.md",
    )
    for page in ROOT.glob(pattern)
)
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def get_page_name(page):
    return str(page.relative_to(ROOT))


def read_examples(page):
    """Returns the Python blocks, padded so that a traceback has the page's line numbers."""
    text = page.read_text("utf-8")
    blocks = [block for block in CODE_BLOCK.finditer(text) if block[1] == "python"]
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def run_examples(page, namespace):
    for example in read_examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    return namespace


def run_quick_start():
    return run_examples(ROOT / "docs/quickstart.md", {"__name__": "__main__"})


def make_unattached_policy():
    namespace = run_quick_start()
    value_net = namespace["value_net"]
    return {"value_net": value_net, "spec": namespace["spec"], "policy": value_net}


def train_demo_run():
    train_new_runs(Path("runs/demo"), "dqn-no-target", "CartPole-v1", steps=8)
    return {"__name__": "__main__"}


# Each returns the names that the examples of a page assume, and creates the files that they read.
PRELUDES = {
    "README.md": make_unattached_policy,
    "api.md": lambda: {"batch": run_quick_start()["batch"]},
    "auto.md": run_quick_start,
    "pipelines.md": run_quick_start,
    "command.md": train_demo_run,
    "envs.md": train_demo_run,
}


@pytest.mark.parametrize("page", list(filter(read_examples, MANUAL_PAGES)), ids=get_page_name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run_examples(page, PRELUDES.get(page.name, dict)())


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def get_anchors(page):
    """Returns the anchors that GitHub generates for the headings of ``page``."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_page_name)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken_links.append(link)
    assert not broken_links


def read_table_rows(page_name):
    """Returns, for each table row, the code spans of its first cell and its second cell."""
    rows = re.findall(r"^\|(.*?)\|(.*?)\|", read_prose(ROOT / "docs" / page_name), re.MULTILINE)
    return [(re.findall(r"`(.+?)`", first), second.strip()) for first, second in rows]


def test_loss_table_states_the_support_of_every_torchrl_loss():
    expected = {
        name: f"SUFT{name}" in torchrl_suft.__all__
        for module in (objectives, deprecated, llm)
        for name, value in vars(module).items()
        if isinstance(value, type) and objectives.LossModule in value.__mro__[1:]
    }
    documented = {
        name.partition("(")[0]: not stored_value.startswith("unsupported")
        for names, stored_value in read_table_rows("losses.md")
        for name in names
    }
    assert documented == expected


def test_troubleshooting_quotes_messages_of_the_source():
    source_strings = "\n".join(
        node.value
        for path in ROOT.glob("torchrl_suft/**/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    fragments = [fragment for row, _ in read_table_rows("troubleshooting.md") for fragment in row]
    assert fragments
    assert not [fragment for fragment in fragments if fragment not in source_strings]
