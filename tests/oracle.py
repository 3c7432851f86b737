"""Comparing compiled functions with their source as CPython runs it. Tests run this on every rank."""

import collections
import contextlib
import importlib.util
import io
import itertools
import os
import runpy
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import partial_storage
import shortened

import hpfpy_runtime as rt

if int(os.environ.get("PMI_SIZE", 1)) > 2:
    partial_storage.install()
if os.environ.get("HPFPY_TEST_SHORTCUTS"):
    shortened.install()


def load(module_path):
    """Import a built module."""
    spec = importlib.util.spec_from_file_location(Path(module_path).stem, module_path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def in_one_piece():
    """A patch that starts the C compiler once for each library. Starting it is most of what -O0 costs."""
    from hpfpy.codegen import objects

    def leave_to_the_linking_command(source, command, identity, scratch):
        (file := scratch / "whole.c").write_text(source.text, encoding="utf-8")
        return [file]

    return mock.patch.object(objects, "compile_objects", leave_to_the_linking_command)


def assert_same(actual, expected, tolerance=0.0, what="result"):
    """Types, dtypes, shapes and memory order must be equal; floats may differ by `tolerance` of the
    largest."""
    is_distributed = isinstance(actual, rt.DistArray)
    actual = actual.gather() if is_distributed else actual
    kinds = [type(value).__qualname__ for value in (actual, expected)]
    assert len(set(kinds)) <= 1, f"{what}: {actual!r} != {expected!r}"
    if isinstance(expected, (tuple, list, dict, collections.deque)):
        keys = [list(v) if isinstance(v, dict) else range(len(v)) for v in (actual, expected)]
        assert keys[0] == keys[1], f"{what}: {actual!r} != {expected!r}"
        for key in keys[0]:
            assert_same(actual[key], expected[key], tolerance, f"{what}[{key!r}]")
    elif isinstance(expected, (np.ndarray, np.generic, bool, int, float, complex)):
        a, b = np.asarray(actual), np.asarray(expected)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{what}: {a.dtype}{a.shape} != {b.dtype}{b.shape}"
        is_comparable = not is_distributed and (b.flags.forc or not a.flags.owndata)  # `nonzero` leaves gaps.
        assert not is_comparable or _flags(a) == _flags(b), f"{what}: flags {_flags(a)} != {_flags(b)}"
        if tolerance and b.dtype.kind in "fc":
            tolerance = max(tolerance, 50 * np.finfo(b.dtype).eps)
            scale = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale, err_msg=what)
        else:
            np.testing.assert_array_equal(a, b, err_msg=what)
    elif isinstance(expected, (str, bytes, slice, range, set, frozenset, np.dtype, type(None), type(...))):
        assert actual == expected, f"{what}: {actual!r} != {expected!r}"
    elif isinstance(expected, np.random.Generator):
        assert actual.bit_generator.state == expected.bit_generator.state, f"{what}: the states differ"
    elif isinstance(expected, np.random.RandomState):
        assert_same(actual.get_state(), expected.get_state(), what=what)
    elif callable(expected) and hasattr(expected, "__name__"):
        assert actual.__name__ == expected.__name__, f"{what}: {actual!r} != {expected!r}"
    else:
        assert_same(_state(actual), _state(expected), tolerance, f"{what}'s attributes")


def _flags(array):
    with warnings.catch_warnings(action="ignore"):
        return array.flags.c_contiguous, array.flags.f_contiguous, array.flags.writeable


def _state(value):
    """Raises TypeError for what cannot be compared."""
    slots = getattr(value, "__slots__", None)
    return {name: getattr(value, name, None) for name in slots} if slots else dict(vars(value))


def _arrays(value, depth=3):
    if isinstance(value, (np.ndarray, rt.DistArray)):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ()
    return [array for part in parts for array in _arrays(part, depth - 1)] if depth else []


def sharing(*values):
    """For each pair of the arrays in the values: whether they are one object, and whether they share
    memory."""
    arrays = _arrays(values)[:24]
    return [(a is b, np.shares_memory(a, b)) for a, b in itertools.combinations(arrays, 2)]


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
    with contextlib.redirect_stdout(io.StringIO()) as wanted:
        expected, failure = outcome(reference, theirs)
    with rt.stats() as stats, contextlib.redirect_stdout(io.StringIO()) as printed:
        actual, error = outcome(compiled, ours)
    if error and not (failure and actual is expected):
        raise error
    assert bool(error) == bool(failure), f"NumPy raises {failure!r}"
    assert tolerance or rt.rank() or printed.getvalue() == wanted.getvalue(), (
        f"printed {printed.getvalue()!r}"
    )
    if not failure:
        assert_same(actual, expected, tolerance)
        assert_same(list(ours), list(theirs), tolerance, "arguments")
        assert dist or sharing(actual, ours) == sharing(expected, theirs), (
            "other arrays are views of each other"
        )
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
    if os.environ.get("HPFPY_CFLAGS") == "-O0":
        in_one_piece().start()
    for name, run in checks:
        try:
            run()
        except Exception:
            failed.append(name)
            print(
                f"FAILED {name} on rank {rt.rank()}\n{traceback.format_exc(-3)}", file=sys.stderr, flush=True
            )
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
