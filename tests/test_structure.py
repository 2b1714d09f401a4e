"""Imports point one way."""

import ast
from pathlib import Path

import fedecomp

PACKAGE = Path(fedecomp.__file__).parent
ENGINE = "errors settings tensors data families language graph plan density inference terms execution learning"
LAYERS = ENGINE + " storage api loading estimators plots research"


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "fedecomp")


def test_each_layer_imports_only_earlier_ones():
    order, faults = LAYERS.split(), []
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if layer not in ("__init__", "models"):
            faults += [
                (path.name, other) for other in imported_layers(path) if other not in order[: order.index(layer) + 1]
            ]
    assert faults == []
