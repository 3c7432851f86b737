"""Checks emitted modules against CPython, with hpfpy out of reach: `python emitted_checks.py FOLDER`."""

import importlib
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).parent / "kernels" / "emitted.hpy"


def uniform(*shape):
    return np.random.default_rng(shape).random(shape)


CASES = {
    "stencil": lambda: [uniform(41, 30), 7],
    "converging": lambda: [uniform(18, 23), uniform(18, 23)],
    "transposition": lambda: [uniform(13, 22), np.asfortranarray(uniform(22, 13)), 2],
    "periodic": lambda: [uniform(50), 0.9, 5],
    "reduction": lambda: [uniform(19, 6), 1.5],
    "product": lambda: [uniform(31, 9), uniform(9, 12), uniform(31)],
    "wavefront": lambda: [uniform(30, 34), 3],
    "factorization": lambda: [uniform(40, 40) + 40 * np.eye(40)],
    "paths": lambda: [uniform(9, 9)],
}


def signature(name):
    spelled = (f"{a.dtype}{list(a.shape)}" if isinstance(a, np.ndarray) else repr(a) for a in CASES[name]())
    return f"{name}({', '.join(spelled)})"


def outcome(function, arguments):
    result = function(*arguments)
    return [*(result if isinstance(result, tuple) else [0 if result is None else result]), *arguments]


def refuses(error, function, *arguments):
    try:
        function(*arguments)
    except error:
        return True
    return False


def main(folder):
    sys.modules.update(hpfpy=None, hpfpy_runtime=None)
    sys.path.insert(0, folder)
    source = runpy.run_path(str(SOURCE))
    emitted = {name: getattr(importlib.import_module(name), name) for name in CASES}
    # Numbers that no message depends on may differ from those of the signature.
    others = {"periodic": lambda: [uniform(50), 2, 0], "stencil": lambda: [uniform(41, 30), 2]}
    for name, make in [*CASES.items(), *others.items()]:
        for ours, theirs in zip(outcome(emitted[name], make()), outcome(source[name], make()), strict=True):
            exact = name not in ("reduction", "product", "factorization")
            np.testing.assert_allclose(ours, theirs, rtol=0 if exact else 1e-11, err_msg=name, strict=True)
    with warnings.catch_warnings(action="error"):  # A store into a broadcast array would warn.
        stretched = np.broadcast_arrays(uniform(12), uniform(9, 12))[0]
        emitted["product"](uniform(31, 9), stretched, uniform(31))
    assert refuses(ValueError, emitted["stencil"], uniform(40, 30), 7)
    assert refuses(ValueError, emitted["wavefront"], uniform(30, 34), 4)
    assert refuses(ValueError, emitted["product"], -uniform(31, 9), uniform(9, 12), uniform(31))
    assert refuses(TypeError, emitted["stencil"], uniform(41, 30), 2.5)


if __name__ == "__main__":
    main(sys.argv[1])
