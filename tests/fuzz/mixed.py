"""Compare programs that mix Python and arrays with CPython, on one rank and on several.

Values, what is printed and logged, exceptions, and which arrays share memory must all agree.
"""

import argparse
import ast
import contextlib
import gc
import io
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
from harness import Ranks, oracle
from mixtures import VENDOR, Mixture, MixtureWriter
from programs import Call

import hpfpy_runtime as rt
from hpfpy_runtime.calls import stretches, versions
from hpfpy_runtime.job import world


def install_vendor():
    sys.modules["vendor"] = vendor = ModuleType("vendor")
    vendor.__file__ = os.path.join("site-packages", "vendor.py")
    exec(VENDOR, vars(vendor))


def draw(seed):
    chance = random.Random(seed)
    sizes, forced = (chance.choice([5, 7, 8, 13]), chance.randrange(1000), 0), chance.random() < 0.6
    calls = tuple(Call(ranks, sizes, forced=forced) for ranks in sorted({1, rt.size()}))
    if chance.random() < 0.15:  # What was compiled must notice other sizes and other overlaps.
        calls += (Call(rt.size(), (chance.choice([5, 6, 13]), chance.randrange(1000), 0), forced=forced),)
    calls += calls[:1]  # It meets the versions of the first, by their quick tests.
    while True:
        case = Mixture(MixtureWriter(chance).program(), calls, chance.choice(["int64", "float64"]))
        with contextlib.suppress(SyntaxError):  # Such as `:=` in what a comprehension walks.
            if not any(is_left_open(case, call) for call in calls):
                return case


def arguments(case, call, box_class):
    """The kernel's arguments, some of which are the same or overlap, and the global's value."""
    n, seed, _ = call.sizes
    numbers, chance = np.random.default_rng(seed), random.Random(seed)

    def new(*shape):
        return numbers.integers(-9, 10, shape).astype(case.dtype)

    def vector():
        return new(n) if chance.random() < 0.6 else chance.choice([x, x, x[::-1], a[1], a[:, 0], w[:n]])

    x, w, a = new(n), new(2 * n), new(n, n)
    items, box = [vector(), vector()], box_class(vector())
    alias, other = chance.choice([items, [vector(), items[0]]]), chance.choice([box, box_class(vector())])
    table = {"k": vector(), "s": 4}
    return [x, vector(), w, a, numbers.integers(-n, n, n), items, alias, table, box, other, []], vector()


def observe(function, names, case, call):
    """All that a caller can see of a call. `names` are the function's globals."""
    args, names["G"] = arguments(case, call, names["Box"])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        result, error = oracle.outcome(function, args)
    state = [vars(arg) if isinstance(arg, names["Box"]) else arg for arg in args]
    seen = {"result": None if error else result, "global": names["G"], "arguments": state}
    return seen, printed.getvalue(), error


class Watched:
    """Stands for what is stored into, and notes where NumPy may read what it has just stored."""

    crossed = False

    def __init__(self, target):
        self.target = target

    def __setitem__(self, key, value):
        if isinstance(self.target, np.ndarray) and isinstance(value, np.ndarray):
            self.note(self.target[key], value)
        self.target[key] = value

    @classmethod
    def note(cls, target, value):
        cls.crossed |= (
            target.ndim == 1 and target.strides != value.strides and np.shares_memory(target, value)
        )


def is_left_open(case, call):
    """Whether it copies between crossing vectors. Compiled code reads first, which NumPy may not."""
    tree, names, copy = ast.parse(case.source), {"Watched": Watched}, np.copyto
    for assignment in (node for node in ast.walk(tree) if isinstance(node, ast.Assign)):
        for node in (node for target in assignment.targets for node in ast.walk(target)):
            if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                node.value = ast.Call(ast.Name("Watched", ast.Load()), [node.value], [])
    exec(compile(ast.fix_missing_locations(tree), "", "exec"), names)
    Watched.crossed = False
    with mock.patch.object(np, "copyto", lambda dst, src: (Watched.note(dst, src), copy(dst, src))):
        observe(names["kernel"], names, case, call)
    return Watched.crossed


def is_from_a_loop(case, error):
    line = next(frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.name == "kernel")
    loops = (node for node in ast.walk(ast.parse(case.source)) if isinstance(node, ast.For | ast.While))
    return any(loop.lineno <= line <= loop.end_lineno for loop in loops)


def compare(case, call, compiled, reference):
    expected, wanted, failure = observe(reference, reference.__globals__, case, call)
    with (
        mock.patch.object(world.current(), "force_parallel", call.forced),
        # Small arrays stand for large ones, so that Python and stretches take turns inside loops.
        mock.patch.multiple(stretches, MIN_WORK=1500, RESIDENT_BYTES=100),
        mock.patch.object(versions, "OFTEN", 1),
    ):
        actual, printed, error = observe(compiled, reference.__globals__, case, call)
    if error and not isinstance(error, type(failure)):
        raise error
    assert bool(error) == bool(failure), f"CPython raises {failure!r}"
    if isinstance(failure, IndexError | ValueError) and is_from_a_loop(case, failure):
        return  # What that loop writes is unspecified.
    assert rt.rank() or printed == wanted, f"printed\n{printed}and not\n{wanted}"
    oracle.assert_same(actual, expected, what="")
    assert oracle.sharing(*actual.values()) == oracle.sharing(*expected.values()), "other arrays share memory"


def without(lines, k):
    """Less line `k` and its block."""
    depth = [len(line) - len(line.lstrip()) for line in lines]
    end = next((j for j in range(k + 1, len(lines)) if depth[j] <= depth[k]), len(lines))
    return lines[:k] + lines[end:]


def shrink(ranks, case, problem):
    """Drop each statement that the failure does not need."""
    for k in reversed(range(len(case.lines))):
        smaller = replace(case, lines=without(case.lines, k))
        with contextlib.suppress(SyntaxError):
            compile(smaller.source, "", "exec")
            if found := ranks.check(smaller):
                case, problem = smaller, found
    return case, problem


def search(options, folder):
    install_vendor()
    gc.set_threshold(50_000)
    if rt.size() == 1:
        oracle.in_one_piece().start()
    ranks, failed = Ranks(folder, compare), []

    def lead():
        for count, seed in enumerate(range(options.seed, options.seed + options.programs), 1):
            if problem := ranks.check(case := draw(seed)):
                failed.append(seed)
                case, problem = shrink(ranks, case, problem) if options.shrink else (case, problem)
                print(f"seed {seed}, {case.dtype}:\n{problem.replace(case.source, case.body)}", flush=True)
            if count % 10 == 0 or count == options.programs:
                print(f"{count} programs, of which {len(failed)} failed", flush=True)

    ranks.lead(lead)
    return 1 if failed else 0


def launch(options):
    """Start this file again, on its ranks."""
    folder = tempfile.mkdtemp(prefix="hpfpy-mixed-")
    settings = {
        "HPFPY_CFLAGS": "-O0",
        "HPFPY_DEBUG": "1",
        "HPFPY_CACHE": os.environ.get("HPFPY_CACHE", folder),
    }
    settings["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
    if options.sanitize:
        asked = [os.environ.get("CC", "cc"), "-print-file-name=libasan.so"]
        settings["LD_PRELOAD"] = subprocess.check_output(asked, text=True).strip()
        settings |= {"HPFPY_CFLAGS": "-O0 -g -fsanitize=address", "ASAN_OPTIONS": "detect_leaks=0"}
    print(f"The programs are in {folder}, and the one in hand in latest.txt there.", flush=True)
    mpiexec = Path(sysconfig.get_path("scripts")) / "mpiexec"
    words = [f"{name}={value}" for name, value in settings.items()]
    command = ["env", *words, sys.executable, *sys.argv, "--folder", folder]
    os.execv(mpiexec, [mpiexec, "-n", str(options.ranks), *command])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first program; the others follow it")
    parser.add_argument("--ranks", type=int, default=3, help="each program runs on one, and on these")
    parser.add_argument("--sanitize", action="store_true", help="build the kernels under AddressSanitizer")
    parser.add_argument("--shrink", action="store_true", help="drop the statements that a failure can spare")
    parser.add_argument("--folder", help="put the programs here, and use the ranks of this job")
    options = parser.parse_args()
    os.environ.pop("LD_PRELOAD", None)  # The C compiler has no need of the sanitizer.
    sys.exit(search(options, options.folder) if options.folder else launch(options))
