"""Imports run one way: down the pipeline, and up the runtime's layers."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
COMPILER = [
    "diagnostics",
    "ir",
    "frontend",
    "analysis",
    "transform",
    "decomposition",
    "codegen",
]
COMPILER += ["scheduling", "driver", "recovery", "loading", "specialize", "report", "emit", "build", "cli"]
RUNTIME = ["schedule", "job", "machine", "data", "describe", "place", "program", "plan", "execute"]
RUNTIME += ["engine", "library", "rewriting", "calls", "operations", "names"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "layers"), [(ROOT / "hpfpy", COMPILER), (ROOT / "runtime" / "hpfpy_runtime", RUNTIME)]
)
def test_no_layer_imports_a_later_one(folder, layers):
    backwards = []
    for path in folder.rglob("*.py"):
        layer = path.relative_to(folder).parts[0].removesuffix(".py")
        if not layer.startswith("__"):
            later = layers[layers.index(layer) + 1 :]
            backwards += [
                (path.name, name) for name in imports(path) if name[0] == folder.name and name[1] in later
            ]
    assert not backwards


def test_no_modules_import_one_another_in_a_circle():
    """Not even inside functions, or for the sake of types."""
    paths = {
        path.relative_to(root).with_suffix("").parts: path
        for root, package in ((ROOT, "hpfpy"), (ROOT / "runtime", "hpfpy_runtime"))
        for path in (root / package).rglob("*.py")
    }
    graph = {
        module: {tuple(name[:end]) for name in imports(path) for end in range(1, len(name) + 1)}
        & paths.keys()
        for module, path in paths.items()
    }
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_the_runtime_needs_no_compiler():
    needed = {name[0] for path in (ROOT / "runtime").rglob("*.py") for name in imports(path)}
    assert "numpy" in needed
    assert not needed & {"hpfpy", "lark", "islpy", "sympy"}


def test_the_launcher_loads_neither_numpy_nor_the_engine():
    probe = "import sys, hpfpy.cli.run, hpfpy.cli.launcher; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    assert "hpfpy_runtime.job.launch" in loaded
    assert not {"numpy", "hpfpy_runtime.engine"} & set(loaded)


def test_one_module_is_the_bridge_to_isl():
    paths = (ROOT / "hpfpy").rglob("*.py")
    assert {path.name for path in paths for name in imports(path) if name[0] == "islpy"} == {"polyhedra.py"}
