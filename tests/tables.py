"""Checks a table of tests/language against CPython, on any ranks: `tables.py SCRATCH TABLE [NAME...]`.

A function's parameters say by their names which of `arguments()` it gets.
"""

import ast
import inspect
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import oracle

import hpfpy
import hpfpy_runtime as rt


def arguments(random=None):
    random = random or np.random.default_rng(7)
    shapes = {"a": (7, 6), "b": (7, 6), "s": (6, 6), "c": (4, 5, 6), "u": 7, "v": 6, "w": 6, "e": (0, 6)}
    named = {name: random.normal(size=shape) for name, shape in shapes.items()}
    a, b = named["a"], named["b"]
    return named | {
        "f": random.normal(size=a.shape).astype(np.float32),
        "g": np.where(a > 1, np.inf, np.where(np.eye(7, 6), np.nan, a)),
        "z": a + 1j * b,
        "i": random.integers(-9, 9, a.shape, np.int32),
        "y": random.integers(0, 256, a.shape, np.uint8),
        "m": b > 0,
        "k": np.array([3, 1, 0, 5, 1, 2]),
        "n": 3,
        "x": 0.75,
    }


def as_module(table):
    """A function for each line of a .txt table, whose docstring has the line's marks."""
    known, functions = arguments(), ["import math\nimport numpy as np"]
    for number, line in enumerate(table.splitlines(), 1):
        if line and not line.startswith("#"):
            code = line.lstrip("!~ ")
            *statements, last = (tree := ast.parse(code)).body
            names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & known.keys())
            last = ast.Return(last.value) if isinstance(last, ast.Expr) else last
            body = [repr(line.removesuffix(code)), *map(ast.unparse, [*statements, last])]
            functions.append("\n    ".join([f"def line_{number}({', '.join(names)}):", *body]))
    return "\n\n".join(functions) + "\n"


def check(function, dist):
    """The docstring starts with ~ if rounding may differ, and with ! if something must be interpreted."""
    marks, names = function.__doc__[:3], inspect.signature(function).parameters

    def make():
        return [arguments()[name] for name in names]

    oracle.check(hpfpy.jit(function), function, make, 1e-12 * ("~" in marks), "!" in marks, dist)


def checks(folder, table, *only):
    path = Path(table)
    if path.suffix == ".txt":
        path = Path(folder, f"{path.stem}_{rt.rank()}", "table.py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(as_module(Path(table).read_text()))
    helpers = {node.id for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Name)}
    for name, function in runpy.run_path(str(path)).items():
        if not inspect.isfunction(function) or function.__code__.co_filename != str(path):
            continue
        assert function.__doc__ is not None or name in helpers, f"`{name}` needs a docstring to be checked"
        if function.__doc__ is not None and (name in only or not only):
            yield name, partial(check, function, None)
            if rt.size() > 1:
                yield (
                    f"{name}, distributed",
                    partial(check, function, lambda ndim: "BLOCK" + ", *" * (ndim - 1)),
                )


if __name__ == "__main__":
    oracle.run_all(checks(*sys.argv[1:]))
