"""Compare with CPython loops that do the same in neighbouring elements, as optimized C.

That is where GCC's vectorizer goes wrong (see codegen/hazards.py).
Arrays end at an unreadable page, so a read past one crashes.
"""

import argparse
import ctypes
import mmap
import os
import random
import runpy
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np

os.environ |= {"HPFPY_DEBUG": "1", "HPFPY_FORCE_PARALLEL": "1"}

import hpfpy  # noqa: E402

PROGRAM = """
import numpy as np

def f(n, q, r, w):
    s = t = zero = w.dtype.type(0)
    total = np.float64(0)
    for i in range(n):
{body}
    return s, t, total
"""

# The dtype, the width of a row, and the loop's body.
ONCE_WRONG = [
    ("float64", 2, "x = y = zero\nif i > 1: x, y = q[2 * i + 1], q[2 * i]\nw[i, 0], w[i, 1] = x, y"),
    ("float64", 2, "if q[2 * i] > 0: w[i, 0] = q[2 * i + 3]; w[i, 1] = q[2 * i + 2]"),
    ("int32", 2, "k = 2 * i + int(n > 10)\ns += q[k] * 5 if i else zero\nt += q[k + 1] * 5 if i else zero"),
    (
        "int32",
        2,
        "k = 0\nwhile k < 2: k += 1\ns += q[2 * i] if i else zero\nt += q[2 * i + 1] if i else zero",
    ),
    ("float64", 2, "w[i, 0] = 0.6 * r[i, 0] - 0.8 * r[i, 1]\nw[i, 1] = 0.6 * r[i, 1] + 0.8 * r[i, 0]"),
    ("float64", 2, "w[i, 0] = np.float32(r[i, 0])\nw[i, 1] = np.float32(r[i, 1])"),
    ("complex128", 1, "w[i, 0] = np.complex64(q[i])"),
    ("float32", 4, "w[i, 0] = r[i, 2]\nw[i, 1] = r[i, 3]\nw[i, 2] = r[i, 3]\nw[i, 3] = r[i, 3]"),
    ("int32", 2, "total += r[i, 1]\ntotal += r[i, 0]"),
    ("int32", 4, "if i == 0: total += np.repeat(r, 2, -1).reshape(n, 2, 4).sum(dtype=float)"),
    ("int64", 4, "k = 4 * (n - i) + 1\nw[i, 0] = q[k]; w[i, 1] = q[k - 1]"),
]
SOURCES = ["q[{K} * i + {j}]", "r[i, {j}]", "r[n - 1 - i, {j}]", "q[{K} * i + {j} + (n > 10)]", "q[i + {j}]"]
SOURCES += ["q[{j}]", "r[i, {j} // 2]", "q[{K} * i + {j} // 2]", "r[i, -1 - {j} % 2]", "w[i, {j}]"]
SOURCES += ["q[{K} * n + 1 - {K} * i - {j}]"]
CONDITIONS = ["i > 1", "i < n - 2", "q[i] > 0", "r[i, 0] > r[i, 1]", "n > 10"]


def generated(seed):
    chance = random.Random(seed)
    pick = chance.choice
    dtype, width = pick(["float64", "float32", "int64", "int32", "int16"]), pick([2, 2, 3, 4, 4, 6, 8])
    is_real, condition = dtype.startswith("float"), pick(CONDITIONS)

    def values(depth):
        if not depth:
            order = pick([range(width), range(width)[::-1], chance.choices(range(width), k=width)])
            source = pick(SOURCES)
            return [source.format(K=width, j=j) for j in order]
        forms = [["({} + {})"], ["({} * {})"], ["({} - {})", "({} + {})"], ["max({}, {})"]]
        forms += [[f"({{}} if {condition} else {{}})"]] + is_real * [["(zero + np.float32({}) - {})"]]
        form, pairs = pick(forms), zip(values(depth - 1), values(pick([0, depth - 1])), strict=True)
        return [form[j % len(form)].format(*pair) for j, pair in enumerate(pairs)]

    lines = [f"v{j} = {value}" for j, value in enumerate(values(pick([0, 1, 1, 2])))]
    if is_chosen := chance.random() < 0.3:
        lines = [*(f"v{j} = zero" for j in range(width)), f"if {condition}: {'; '.join(lines)}"]
    is_summed = not is_real and chance.random() < 0.4  # Real sums may be reordered.
    totals = pick([["s", "t"], ["s"], ["total"]])
    lines += [
        f"{totals[j % len(totals)]} += v{j}" if is_summed else f"w[i, {j}] = v{j}" for j in range(width)
    ]
    is_guarded = not is_chosen and chance.random() < 0.3
    return dtype, width, f"if {condition}: {'; '.join(lines)}" if is_guarded else "\n".join(lines)


def fenced(array):
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    copy = np.ndarray(array.shape, array.dtype, memory, size - array.nbytes)
    fence = ctypes.c_void_p(copy.ctypes.data + array.nbytes)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy[...] = array
    return copy


def differs(path, dtype, width):
    function, draw = runpy.run_path(str(path))["f"], np.random.default_rng(0).normal
    compiled = hpfpy.jit(function, strict=True)
    for n in (100, 64, 33, 20, 7, 3):
        shapes = width * n + 2, (n, width), (n, width)
        unit = 1 + 1j if dtype.startswith("complex") else 1
        theirs = [(draw(0, 9, shape) * unit).astype(dtype) for shape in shapes]
        ours = list(map(fenced, theirs))
        if compiled(n, *ours) != function(n, *theirs) or not np.array_equal(ours[-1], theirs[-1]):
            return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options, failures = parser.parse_args(), 0
    cases = ONCE_WRONG + list(map(generated, range(options.seed, options.seed + options.programs)))
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        for number, (dtype, width, body) in enumerate(cases):
            print(number, dtype, width, repr(body), file=sys.stderr, flush=True)  # The last, after a crash.
            (path := Path(folder) / f"lanes{number}.py").write_text(
                PROGRAM.format(body=textwrap.indent(body, 8 * " "))
            )
            if differs(path, dtype, width):
                print(f"FAILED for {dtype} in rows of {width}:\n{body}\n")
                failures += 1
    print(f"{len(cases)} programs, of which {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
