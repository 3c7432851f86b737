"""Comparing compiled functions with their source as CPython runs it. Tests run this on every rank."""

import importlib.util
import runpy
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

import hpfpy_runtime as rt


def load(module_path):
    """Import a built module."""
    spec = importlib.util.spec_from_file_location(Path(module_path).stem, module_path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_same(actual, expected, tolerance=0.0, what="result"):
    """Types, dtypes and shapes must be equal; floats may differ by `tolerance` of the largest."""
    if isinstance(actual, rt.DistArray):
        actual = actual.gather()
    if isinstance(expected, (tuple, list, dict)):
        assert type(actual) is type(expected) and len(actual) == len(expected), (
            f"{what}: {actual!r} != {expected!r}"
        )
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(actual[key], expected[key], tolerance, f"{what}[{key!r}]")
    elif isinstance(expected, (np.ndarray, np.generic, bool, int, float, complex)):
        a, b = np.asarray(actual), np.asarray(expected)
        assert isinstance(actual, np.ndarray) == isinstance(expected, np.ndarray), (
            f"{what}: {actual!r} != {expected!r}"
        )
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{what}: {a.dtype}{a.shape} != {b.dtype}{b.shape}"
        if tolerance and b.dtype.kind in "fc":
            tolerance = max(tolerance, 50 * np.finfo(b.dtype).eps)
            scale = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale, err_msg=what)
        else:
            np.testing.assert_array_equal(a, b, err_msg=what)
    elif expected is None or isinstance(expected, str):
        assert actual == expected, f"{what}: {actual!r} != {expected!r}"


def outcome(function, args):
    """What a call returns, or the built-in class of what it raises."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return function(*args), None
        except Exception as error:
            return next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins"), error


def check(compiled, reference, make, tolerance=0.0, interpreted=False, dist=None):
    """Call both on fresh arguments from `make()`. With `dist(ndim)`, arrays go as DistArrays."""
    theirs, ours = make(), make()
    if dist:
        ours = [rt.distribute(a, dist(a.ndim)) if isinstance(a, np.ndarray) and a.ndim else a for a in ours]
    expected, failure = outcome(reference, theirs)
    with rt.stats() as stats:
        actual, error = outcome(compiled, ours)
    if error and not (failure and isinstance(error, expected)):
        raise error
    assert bool(error) == bool(failure), f"NumPy raises {failure!r}"
    if not failure:
        assert_same(actual, expected, tolerance)
        assert_same(list(ours), list(theirs), tolerance, "arguments")
        assert interpreted is None or bool(stats.interpreted) == interpreted, (
            f"{stats.interpreted} statements were interpreted"
        )
    return stats


def check_case(source, module_path, tolerance, interpreted=False, dist=None):
    """A file with a `kernel`, beside its `.inputs.py`."""
    inputs = runpy.run_path(str(Path(source).with_suffix(".inputs.py")))["inputs"]
    compiled, reference = load(module_path).kernel, runpy.run_path(str(source))["kernel"]
    for k in range(len(inputs())):
        check(compiled, reference, lambda k=k: inputs()[k], tolerance, interpreted, dist)


def run_all(checks):
    """Run named checks, report each that fails, and exit with 1 if any did."""
    failed = []
    for name, run in checks:
        try:
            run()
        except Exception:
            failed.append(name)
            print(
                f"FAILED {name} on rank {rt.rank()}\n{traceback.format_exc(-4)}", file=sys.stderr, flush=True
            )
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
