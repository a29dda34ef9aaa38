"""docs/upstreaming.md lists exactly the private names of other packages that the source uses."""

import ast
import inspect
import pkgutil
import re
import textwrap
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

import torchrl_suft

PACKAGE = Path(torchrl_suft.__file__).parent
PAGE = Path(__file__).parents[1] / "docs" / "upstreaming.md"
SUBPACKAGES = ("modules", "objectives", "transforms", "configs")
OWNER_NAMESPACES = (
    *("torchrl.objectives", "torchrl.collectors", "torchrl.data", "torchrl.envs"),
    *("tensordict", "tensordict.nn", "torch.nn"),
)
AFFIX_METHODS = ("startswith", "endswith", "removeprefix", "removesuffix")
DEFINITION_NODES = (ast.FunctionDef, ast.ClassDef)


def is_private(name):
    is_exempt = name.startswith("_suft_") or name in ("_target_", "_partial_")  # Hydra's keywords
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and not is_exempt


def is_on_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()")


def iter_referenced_names(node):
    """Yields the attributes, imports, keywords and strings in ``node`` itself."""
    match node:
        case ast.Attribute(attr=name) | ast.Constant(value=str(name)) | ast.keyword(arg=str(name)):
            yield name
        case ast.alias(name=path) | ast.ImportFrom(module=str(path)):
            yield from path.split(".")


def iter_nodes(node):
    """Walks ``node`` like ``ast.walk``, but skips strings that are only a part of a name."""
    yield node
    is_affix_call = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in AFFIX_METHODS
    has_affixes = is_affix_call or isinstance(node, ast.JoinedStr)
    for child in ast.iter_child_nodes(node):
        if not (has_affixes and isinstance(child, ast.Constant)):
            yield from iter_nodes(child)


def get_defined_names(tree):
    """Returns the names that ``tree`` binds in a class body, or on ``self``."""
    names = set()
    for node in ast.walk(tree):
        if is_on_self(node) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
        elif isinstance(node, ast.keyword) and node.arg:  # as in make_view(module, _name=...)
            names.add(node.arg)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "self.register_buffer":
            names.add(getattr(node.args[0], "value", ""))
        elif isinstance(node, ast.ClassDef):
            for statement in node.body:
                if isinstance(statement, DEFINITION_NODES):
                    names.add(statement.name)
                elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
                    targets = getattr(statement, "targets", None) or [statement.target]
                    names.update(map(ast.unparse, targets))
    return set(filter(is_private, names))


@cache
def get_own_members(cls):
    """Returns the private class and instance attributes of ``cls``, without inherited ones."""
    names = set(vars(cls))
    try:
        source = textwrap.dedent(inspect.getsource(cls))
    except OSError, TypeError:  # a built-in or generated class
        source = ""
    names.update(re.findall(r"""(?:\bself\.|__dict__\["|__setattr__\(")(_[A-Za-z]\w*)""", source))
    return set(filter(is_private, names))


def get_external_members(classes):
    """Returns the private attributes that ``classes`` have from other packages."""
    bases = {base for cls in classes for base in cls.__mro__}
    external = (base for base in bases if not base.__module__.startswith("torchrl_suft"))
    return set().union(*map(get_own_members, external))


def get_subclasses(cls):
    return {cls}.union(*map(get_subclasses, cls.__subclasses__()))


def find_external_names(sources):
    """Maps each private name of another package to a module that uses it.

    A name is external if ``sources`` never defines it, if it overrides a parent's, or if it is
    read from another object and a class that ``sources`` imports has it.
    """
    trees = {import_module(name): ast.parse(source) for name, source in sources.items()}
    defined = set().union(*map(get_defined_names, trees.values()))
    imported = {item for module in trees for item in vars(module).values() if inspect.isclass(item)}
    imported_members = get_external_members(imported)
    uses = {}
    for module, tree in trees.items():
        names = set()
        for node in iter_nodes(tree):
            for name in filter(is_private, iter_referenced_names(node)):
                if name not in defined or (name in imported_members and not is_on_self(node)):
                    names.add(name)
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                # A mixin's parents are the other bases of its subclasses.
                inherited = get_external_members(get_subclasses(getattr(module, node.name)))
                on_self = {child.attr for child in ast.walk(node) if is_on_self(child)}
                names |= inherited & (get_defined_names(node) | on_self)
        uses.update(dict.fromkeys(names, module.__name__))
    return uses


def has_private_name(owner_name, name):
    for namespace in OWNER_NAMESPACES:
        if owner := getattr(import_module(namespace), owner_name, None):
            break
    else:
        owner = pkgutil.resolve_name(owner_name)
    return hasattr(owner, name) or (
        inspect.isclass(owner) and name in get_external_members([owner])
    )


@pytest.fixture(scope="module")
def sources():
    return {
        f"torchrl_suft.{package}.{path.stem}".removesuffix(".__init__"): path.read_text()
        for package in SUBPACKAGES
        for path in (PACKAGE / package).glob("*.py")
    }


@pytest.fixture(scope="module")
def used_names(sources):
    return find_external_names(sources)


@pytest.fixture(scope="module")
def listed_names():
    """The ``(owner, name)`` pairs of the page's table."""
    section = PAGE.read_text().partition("\n## Private names\n")[2]
    first_column = " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))
    return re.findall(r"`([\w.]+)\.(_\w+)`", first_column)


def test_every_used_name_is_listed(used_names, listed_names):
    listed = {name for _, name in listed_names}
    unlisted = {name: module for name, module in used_names.items() if name not in listed}
    assert not unlisted, f"Use a public name, or add these to {PAGE.name}: {unlisted}"


def test_every_listed_name_is_used(used_names, listed_names):
    unused = [f"{owner}.{name}" for owner, name in listed_names if name not in used_names]
    assert not unused, f"Remove these from {PAGE.name}: {unused}"


def test_every_listed_name_exists(listed_names):
    missing = [".".join(pair) for pair in listed_names if not has_private_name(*pair)]
    assert not missing, f"The installed packages lack {missing}; {PAGE.name} says what they do."


@pytest.mark.parametrize(
    ("addition", "name"),
    [
        ("collector._frames", "_frames"),
        ("from torchrl.objectives.utils import _vmap_func", "_vmap_func"),
        ("import torchrl._utils", "_utils"),
        ("getattr(loss, '_alpha')", "_alpha"),
        ("vars(loss)['_cache']", "_cache"),
        ("class SUFTSACLoss:\n def _alpha_loss(self): ...", "_alpha_loss"),
        ("class SUFTEnsembleMixin:\n _alpha = None", "_alpha"),
        ("class SUFTSACLoss:\n def reset(self): self._cache = {}", "_cache"),
    ],
)
def test_scan_finds_an_added_name(sources, used_names, addition, name):
    module_name = "torchrl_suft.objectives.sac"
    changed = {**sources, module_name: f"{sources[module_name]}\n{addition}\n"}
    assert find_external_names(changed).keys() - used_names.keys() == {name}
