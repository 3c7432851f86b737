"""Unknown names, declared types and signatures."""

from pathlib import Path

import numpy as np
import pytest

from hpfpy.diagnostics import CompileError
from hpfpy.frontend import source
from hpfpy.frontend.annotations import Declared, declared, parse_signature
from hpfpy.frontend.names import check_names


def complaints(text, **options):
    try:
        check_names(source.parse(text, "f.hpy"), **options)
    except CompileError as error:
        return [f"{item.span.line}: {item.message}; {item.help}" for item in error.diagnostics]
    return []


def test_the_cases_pass():
    cases = sorted((Path(__file__).parent / "cases").rglob("*.hpy"))
    assert cases
    for path in cases:
        check_names(source.read(path))


def test_every_way_to_bind_a_name_counts():
    text = """\
import os.path, sys as system
#HPF$ PROCESSORS p(*)
#HPF$ TEMPLATE t(LATE)
def f(a: "float64[n, m]", *rest, k=1):
    #HPF$ DISTRIBUTE a(BLOCK(n // k), *) ONTO p
    #HPF$ ALIGN b(i) WITH t(i + m)
    global made
    made = b = [last := x + y for x in rest for y in x]
    def inner(): return a, last, LATE, os, system, __name__
    try: pass
    except OSError as error: print(error)
    match k:
        case [first, *others] | {1: first, **others}: return first, others, inner
def g(a: "float64[n]"):
    a = a.reshape(2, -1)
    #HPF$ REDISTRIBUTE a(BLOCK, *)
    return made
if __name__ == "__main__":
    LATE = 3
"""
    assert complaints(text) == []
    assert complaints("from math import *\nx = anything") == []
    assert complaints("def f(): return given", outer=["given"]) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x = np.zeros(3) + np.ones(3)", "1: unknown name `np`; add `import numpy as np`"),
        ("def f(steps):\n return stpes", "2: unknown name `stpes`; did you mean `steps`?"),
        ("x = sqrt(2)", "1: unknown name `sqrt`; did you mean `np.sqrt`?"),
        ("def f(): a = 1\ndef g(): return a", "2: unknown name `a`"),
        ("y = [i for i in 'ab']\nz = i", "2: unknown name `i`"),
        ("class A:\n k = 1\n def f(self): return k", "3: unknown name `k`"),
        ("def f():\n total += 1", "2: unknown name `total`"),
        ("def f(a: 'int8[n]'): return n", "1: unknown name `n`; an annotation's extent is not a variable"),
    ],
)
def test_unknown_names(text, expected):
    [complaint] = complaints(text)
    assert complaint.startswith(expected)


@pytest.mark.parametrize(
    ("directive", "expected"),
    [
        ("DISTRIBUTE U(BLOCK, *)", "unknown array or template `U`; did you mean `u`?"),
        ("DISTRIBUTE u(BLOCK)", "`u` has 2 dimensions, but the directive gives 1 format"),
        ("DISTRIBUTE t(BLOCK, *)", "`t` has 1 dimension, but the directive gives 2 formats"),
        ("DISTRIBUTE k(BLOCK)", "`k` is a scalar"),
        ("DISTRIBUTE u(BLOCK, *) ONTO p", "grid `p` has 2 dimensions, but the directive splits 1"),
        ("DISTRIBUTE u(BLOCK, *) ONTO q", "unknown processor grid `q`; declare it: `#HPF$ PROCESSORS q(*)`"),
        ("DISTRIBUTE u(CYCLIC(width), *)", "unknown name `width` in a directive"),
        ("ALIGN u(i) WITH t(i)", "`u` has 2 dimensions, but the directive gives 1 subscript"),
        ("ALIGN u(i, j) WITH t(i, j)", "`t` has 1 dimension, but the directive gives 2 subscripts"),
        ("ALIGN u WITH t", "`u` has 2 dimensions"),
        ("ALIGN u(i, *) WITH t(z)", "unknown name `z` in a directive"),
        ("ALIGN t(i) WITH u(i, *)", "template `t` cannot be aligned"),
        ("TEMPLATE s(n), s(m)", "`s` is already declared"),
        ("TEMPLATE u(n)", "template `u` has the name of a variable"),
        ("INDEPENDENT, NEW(tmp)", "unknown variable `tmp`"),
        ("ON HOME(v(i))", "unknown name `v` in a directive"),
    ],
)
def test_directives_must_fit_the_declarations(directive, expected):
    [complaint] = complaints(
        "#HPF$ PROCESSORS p(*, 2)\n#HPF$ TEMPLATE t(9)\n"
        f"def f(u: 'float64[n, m]', k: int):\n #HPF$ {directive}\n for i in range(k): u[i] += 1\n"
    )
    assert complaint.startswith(f"4: {expected}")


def annotated(annotation):
    parsed = source.parse(f"from typing import Any\ndef f(a: {annotation}, b): pass", "f.hpy")
    return declared(parsed, parsed.tree.body[1])


@pytest.mark.parametrize(
    ("annotation", "dtype", "extents"),
    [
        ("int", int, None),
        ("'complex'", complex, None),
        ("'float32'", np.dtype("float32"), None),
        ("np.uint8", np.dtype("uint8"), None),
        ("'float64[:, :]'", np.dtype("float64"), (None, None)),
        ("' int32 [n, 3,:]'", np.dtype("int32"), ("n", 3, None)),
        ("'bool[n]'", np.dtype("bool"), ("n",)),
        ("'float[n]'", np.dtype("float64"), ("n",)),
    ],
)
def test_declared_types(annotation, dtype, extents):
    types = annotated(annotation)
    assert types == {"a": Declared(dtype, extents)}
    assert type(types["a"].dtype) is type(dtype)


@pytest.mark.parametrize(
    "annotation", ["np.ndarray", "str", "list[int]", "int | None", "'np.ndarray'", "'float | None'", "'Any'"]
)
def test_other_python_annotations_declare_nothing(annotation):
    assert annotated(annotation) == {}


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ("'flaot64[n]'", "did you mean `float64`"),
        ("'double[n]'", "did you mean `float64`"),
        ("'float16[n]'", "not supported"),
        ("'float64[n + 1]'", "invalid extent"),
        ("'float64(n)'", "cannot read"),
        ("np.float64[:, :]", "must be in quotes"),
    ],
)
def test_wrong_annotations(annotation, expected):
    with pytest.raises(CompileError, match=f"(?s)f.hpy:2:10: error: .*{expected}"):
        annotated(annotation)


def test_signatures():
    assert parse_signature(" relax(float64[4000, :], -500, float, 'a,b', (1, None))") == (
        "relax",
        (Declared(np.dtype("float64"), (4000, None)), -500, Declared(float), "a,b", (1, None)),
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("relax", "expected a call"),
        ("relax(float64[3", "expected a call"),
        ("relax(flaot64[3])", "did you mean `float64`"),
        ("relax(float64[-3])", "invalid extent"),
        ("relax(steps=3)", "without their names"),
        ("relax(f(1))", "neither a type nor a literal"),
    ],
)
def test_wrong_signatures(text, expected):
    with pytest.raises(ValueError, match=expected):
        parse_signature(text)
