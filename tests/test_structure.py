"""Imports point one way: between layers, between files, and never from the mathematics to its execution."""

import ast
import graphlib
from pathlib import Path

import fedecomp

PACKAGE = Path(fedecomp.__file__).parent
ENGINE = "errors settings tensors data families language graph plan density inference terms execution learning"
LAYERS = f"{ENGINE} storage api loading estimators plots research".split()
MATHEMATICS = ("fedecomp.density", "fedecomp.inference", "fedecomp.terms", "fedecomp.learning.m_step")
MACHINERY = ("fedecomp.execution", "threading", "concurrent", "multiprocessing", "joblib")


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py") if PACKAGE / "models" not in path.parents}


def imports(path):
    """All modules that a file names, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


IMPORTS = {name: set(imports(path)) for name, path in MODULES.items()}


def reached_from(name):
    found, pending = set(), [name]
    while pending:
        new = IMPORTS.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def test_each_layer_imports_only_earlier_ones():
    rank = {name: LAYERS.index(name.split(".")[1]) for name in MODULES if name != "fedecomp"}
    assert [(name, other) for name in rank for other in IMPORTS[name] if rank.get(other, -1) > rank[name]] == []


def test_no_files_import_each_other_in_a_circle():
    """The sorter raises an error that lists the circle."""
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(MODULES)


def test_the_mathematics_imports_no_execution():
    mathematics = [name for name in MODULES if name.startswith(MATHEMATICS)]
    assert {name.split(".")[1] for name in mathematics} == {"density", "inference", "terms", "learning"}
    assert [(name, other) for name in mathematics for other in IMPORTS[name] if other.startswith(MACHINERY)] == []
    assert [name for name in mathematics if any(o.startswith("fedecomp.execution") for o in reached_from(name))] == []
