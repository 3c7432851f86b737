"""A stretch that has often been entered still notices all that may change between two entries."""

import runpy

import numpy as np
import pytest
from oracle import assert_same, sharing

import hpfpy
import hpfpy_runtime as rt
from hpfpy_runtime.calls.versions import OFTEN

SOURCE = """
import numpy as np
SHIFT = 1.0

class Model:
    def __init__(self):
        self.rate = 2.0

def wave(u):
    return np.floor(u)

def kernel(model, u, v):
    u[1:] = model.rate * wave(v[:-1]) + SHIFT
    return u + v, u[::2]
"""

ARGUMENTS = {
    "apart": lambda a: (a.copy(), a.copy()),
    "the same": lambda a: (a, a),
    "halves": lambda a: (a[:6], a[6:]),
    "overlapping": lambda a: (a[2:], a[:-2]),
    "strided": lambda a: (a[:6], np.arange(12.0)[::2]),
    "read-only": lambda a: (a, np.broadcast_to(a * 3, a.shape)),
    "integers": lambda a: (a, a.astype(int)),
}


def test_changed_arguments_and_surroundings(tmp_path, monkeypatch):
    monkeypatch.setenv("HPFPY_CFLAGS", "-O0")
    monkeypatch.setenv("HPFPY_DEBUG", "1")
    (path := tmp_path / "defined.py").write_text(SOURCE)
    names = runpy.run_path(str(path))
    kernel, model = names["kernel"], names["Model"]()
    compiled = hpfpy.jit(kernel)

    def compare(kind):
        ours, theirs = (ARGUMENTS[kind](np.arange(12.0) / 3) for _ in range(2))
        with rt.stats() as stats:
            actual, expected = compiled(model, *ours), kernel(model, *theirs)
        assert_same((actual, ours), (expected, theirs))
        assert sharing(actual, ours) == sharing(expected, theirs)
        assert not stats.interpreted

    for kind in ["apart"] * OFTEN + [*ARGUMENTS] + ["overlapping"] * OFTEN + [*ARGUMENTS]:
        compare(kind)
    for change in (
        lambda: setattr(model, "rate", 5.0),
        lambda: kernel.__globals__.update(SHIFT=3),
        lambda: kernel.__globals__.update(SHIFT=0.5),
        lambda: monkeypatch.setattr(np, "floor", np.ceil),
        lambda: monkeypatch.undo(),
        lambda: setattr(type(model), "rate", property(lambda _: 7.0)),
    ):
        change()
        ours, theirs = ARGUMENTS["apart"](np.arange(12.0) / 3), ARGUMENTS["apart"](np.arange(12.0) / 3)
        assert_same(compiled(model, *ours), kernel(model, *theirs))
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        compiled(model, np.zeros(12), np.full(12, 1e308))
