"""The Python in built modules is for people to read too."""

import ast
import random

import pytest

from hpfpy.build import build
from hpfpy.codegen import toolchain
from hpfpy.codegen.listing import WIDTH, Expression
from hpfpy_runtime.calls import records

WORDY = """
import numpy as np


def every_kind_of_launch(a_matrix_with_a_long_name: "float64[n, m]", the_order_of_the_rows: "int64[n]", number_of_steps: int, the_tolerance: float):
    a, generator = a_matrix_with_a_long_name, np.random.default_rng(1)
    the_first_intermediate = a @ a[::-1].T @ a + generator.random(a.shape)  # A remark that is too long for a line, é, and goes on.
    for i in range(1, len(a)):
        for j in range(1, a.shape[1]):
            a[i, j] = 0.5 * (a[i - 1, j] + a[i, j - 1])
    b = the_first_intermediate
    for step in range(number_of_steps):
        b[1:-1] = 0.25 * (b[:-2] + b[2:]) + a[the_order_of_the_rows][1:-1]
        the_largest_magnitude, the_sum_of_squares, the_smallest_element = np.abs(b).max(), (b * b).sum(), b.min()
        if the_largest_magnitude < the_tolerance or the_sum_of_squares * the_smallest_element < the_tolerance * the_largest_magnitude:
            break
    return np.sort(np.fft.fft(b).real, axis=0), b[::-1, 1:].T
"""  # noqa: E501


def positional_numbers(tree):
    """The runtime's records that get a number, or a tuple of constants, without a name for it."""
    subscripts = ("Read", "Write", "MayWrite", "Overwrite", "Accumulate", "Found")
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        home, _, name = ast.unparse(call.func).rpartition(".")
        if home in ("rt", "rt.engine") and name.istitle() and name not in subscripts:
            unnamed = (arg for arg in call.args if isinstance(arg, ast.Tuple | ast.Constant))
            if any(type(getattr(arg, "value", 0)) is int for arg in unnamed):
                yield ast.unparse(call)


def test_built_modules_have_short_lines_and_named_fields(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "compile_library", lambda source, output, *_: output.write_bytes(b""))
    (tmp_path / "wordy.hpy").write_text(WORDY, encoding="utf-8")
    text = (module := build(tmp_path / "wordy.hpy")).read_text(encoding="utf-8")
    for record in (
        "Product",
        "TaskGraph",
        "Draw",
        "Transform",
        "call_library",
        "Loop",
        "Inspector",
        "Result",
    ):
        assert f".{record}(" in text
    assert [line for line in text.splitlines() if len(line) > 120] == []
    assert list(positional_numbers(ast.parse(text))) == []
    assert records.users_text(module) == WORDY and records.prevails(module, tmp_path / "wordy.hpy")


def expression(draw, depth):
    if not depth:
        return draw.choice(["a_name", "3", "-1", "x.real", "'some \"words\" é ' * 2"])
    operators = ("+", "-", "*", "/", "//", "%", "**", "<<", "&", "|", "<", "==", "and", "or")
    forms = [f"({{}}) {operator} ({{}})" for operator in operators]
    forms += ["({}) if ({}) else ({})", "not ({})", "-({})", "f({}, key={})", "({},)", "[{}]", "{{'k': {}}}"]
    return draw.choice(forms).format(*(expression(draw, depth - 1) for _ in range(3)))


@pytest.mark.parametrize("margin", [0, 60])
def test_breaking_an_expression_keeps_its_meaning(margin):
    draw = random.Random(margin)
    for _ in range(40):
        tree = ast.parse(expression(draw, 5), mode="eval").body
        lines = Expression(tree, "x = ").lines(margin)
        assert ast.dump(ast.parse("\n".join(lines)).body[0].value) == ast.dump(tree)
        assert margin + max(map(len, lines)) <= WIDTH
