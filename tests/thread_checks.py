"""Every form of work on the threads of one rank, and strided arguments in place. Prints what fails.

With `--sanitize`, the kernels and the executor are built and run under ThreadSanitizer.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from unittest import mock

if "--sanitize" in sys.argv:
    asked = [os.environ.get("CC", "cc"), "-print-file-name=libtsan.so"]
    os.environ["LD_PRELOAD"] = subprocess.check_output(asked, text=True).strip()
    os.environ["TSAN_OPTIONS"] = "halt_on_error=1"
    os.environ |= {
        "HPFPY_CFLAGS": "-O1 -g -fsanitize=thread",
        "HPFPY_THREADS": "3",
        "OPENBLAS_NUM_THREADS": "1",
    }
    os.execv(sys.executable, [sys.executable, __file__])
os.environ.setdefault("HPFPY_FORCE_PARALLEL", "1")
os.environ.pop("LD_PRELOAD", None)  # The C compiler has no need of the sanitizer.

import numpy as np

import hpfpy
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.execute.encoding import Encoded
from hpfpy_runtime.program.operations import Run


@hpfpy.jit
def time_tiles(a, b):
    for _ in range(6):
        b[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
        a[1:-1, 1:-1] = 0.25 * (b[:-2, 1:-1] + b[2:, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:])


@hpfpy.jit
def sums(a):
    return a.sum(axis=0), (a * a).max()


@hpfpy.jit
def scan(x):
    return np.cumsum(x)


@hpfpy.jit
def histogram(counts, places, x):
    np.add.at(counts, places, x)


@hpfpy.jit
def scatter(a, b, places, x):
    for i in range(len(places)):
        if x[i] > 1:
            a[places[i]] = x[i]
            b[-1 - places[i]] = i


@hpfpy.jit
def scatter_of_rows(a, places, rows):
    a[places] = rows


@hpfpy.jit
def sparse_rows(starts, places, x, y):
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += x[places[k]]


@hpfpy.jit
def tile_graph(a):
    for i in range(1, len(a)):
        for j in range(1, a.shape[1]):
            a[i, j] = max(a[i - 1, j], a[i, j - 1]) + a[i, j]


@hpfpy.jit
def strided(a, b):
    a[1:] += 2 * b[:-1]
    return a[1:]


@hpfpy.jit
def with_its_sum(a):
    b = a + 1
    return b, b.sum()


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(9, size=shape).astype(float)


def forms():
    n = 200_000
    places, x = np.random.default_rng(0).integers(n, size=n), whole_numbers(n)
    yield time_tiles, whole_numbers(700, 700), whole_numbers(700, 700)
    yield sums, whole_numbers(5000, 40)
    yield scan, x
    yield histogram, np.zeros(99), places % 99, x
    yield scatter, np.zeros(n), np.zeros(n, int), places, x
    yield scatter_of_rows, np.zeros(n), places - n // 2, x
    yield scatter_of_rows, np.zeros((n, 3)), places, whole_numbers(n, 3)
    yield sparse_rows, np.arange(0, n + 1, 5), places, x, np.zeros(n // 5)
    yield tile_graph, whole_numbers(300, 4200)


def is_same(ours, theirs):
    return all(map(np.array_equal, ours, theirs)) if type(ours) is tuple else np.array_equal(ours, theirs)


def check_form(function, *arguments):
    ours, theirs = (tuple(map(np.copy, arguments)) for _ in range(2))
    with mock.patch.object(Encoded, "__init__", autospec=True, side_effect=Encoded.__init__) as encoded:
        result = function(*ours)
    if not (is_same(result, function.__wrapped__(*theirs)) and is_same(ours, theirs)):
        print(function.__name__, "is wrong")
    runs = [op for call in encoded.call_args_list for op in call.args[1].operations if isinstance(op, Run)]
    if not any(run.tasks and len(set(run.tasks.homes)) > 1 for run in runs):
        print(function.__name__, "has one thread")


def on_disk(values):
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, float, "w+", shape=values.shape)
    mapped[:] = values
    return mapped


def views():
    """Pairs of views of memory that NumPy cannot slice them from, and the array that has all of it."""
    flat = whole_numbers(6000)
    yield flat.reshape(60, 100)[::-1, :-1:2], flat.reshape(60, 100)[:, 1::2], flat
    numbers = whole_numbers(50, 40).view(complex).copy()
    yield numbers.real, numbers.imag, numbers
    records = np.ones(900, [("mass", float), ("kind", np.int64)])
    yield records["mass"], records["kind"][::-1], records
    mapped = on_disk(whole_numbers(30, 30))
    yield mapped[:, ::-3].T, mapped[:, ::3].T, mapped


def check_in_place():
    with mock.patch.object(Buffer, "replicate", autospec=True, side_effect=Buffer.replicate) as fetch:
        if not with_its_sum(whole_numbers(900, 900))[0].flags.owndata or fetch.called:
            print("a result is copied")
    for number, ((a, b, whole), (*theirs, expected)) in enumerate(zip(views(), views(), strict=True)):
        with mock.patch.object(Buffer, "wrap", side_effect=Buffer.wrap) as wrap:
            result = strided(a, b)
        if not (is_same((result, whole), (strided.__wrapped__(*theirs), expected))):
            print("views", number, "are wrong")
        used = [call.args[0] for call in wrap.call_args_list]
        if not used or not all(np.shares_memory(array, whole) for array in (*used, result)):
            print("views", number, "are copied")


if __name__ == "__main__":
    for form in forms():
        check_form(*form)
    check_in_place()
    for place in (-200_001, 200_000, -(2**63)):
        with contextlib.suppress(IndexError):
            scatter_of_rows(np.zeros(200_000), np.append(np.arange(200_000), place), np.ones(200_001))
            print("a store at", place, "does not raise")
