"""torch's private names, and the compiled core, are each used in one place."""

import ast
from pathlib import Path

from support import each

import stagegrad

PACKAGE = Path(stagegrad.__file__).parent
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
}
BEHIND_THE_WALL = ("_torch/", "_compile/", "pipelining/_adapters/")
OUTSIDE = [name for name in TREES if not name.startswith(BEHIND_THE_WALL)]
NAMED_TUPLE = {"_replace", "_make", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def defined(tree):
    """Yield the names that a module gives to its own methods, fields and attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def private_uses(tree, ours):
    for name in imports(tree):
        if name.startswith("torch.") and any(map(is_private, name.split("."))):
            yield name
    for node in ast.walk(tree):
        name = node.attr if isinstance(node, ast.Attribute) else ""
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = str(getattr(node.args[1], "value", ""))
        if is_private(name) and name not in ours:
            yield name


@each("name", OUTSIDE)
def test_no_private_name_of_torchs_is_used_outside_the_wall(name):
    folder = name.rpartition("/")[0]
    siblings = (TREES[other] for other in OUTSIDE if other.rpartition("/")[0] == folder)
    ours = NAMED_TUPLE.union(*map(defined, siblings))
    assert list(private_uses(TREES[name], ours)) == []


def test_a_private_name_would_be_found():
    tree = ast.parse("from torch.utils._pytree import f\nx._version\ngetattr(x, '_base')")
    assert set(private_uses(tree, set())) == {"torch.utils._pytree.f", "_version", "_base"}


def test_only_the_adapters_know_torchs_pipelining():
    def knows(tree):
        return any(name.startswith("torch.distributed.pipelining") for name in imports(tree))

    assert [name for name in OUTSIDE if knows(TREES[name])] == []


def test_no_other_package_imports_a_private_module_of_schedules():
    others = (tree for name, tree in TREES.items() if not name.startswith(("schedules/", "__main")))
    found = [name for tree in others for name in imports(tree)]
    assert [name for name in found if name.startswith("stagegrad.schedules._")] == []


def test_one_module_imports_the_core():
    def imports_core(tree):
        return any(name.startswith("stagegrad._core") for name in imports(tree))

    assert [name for name, tree in TREES.items() if imports_core(tree)] == ["_engine/core.py"]
