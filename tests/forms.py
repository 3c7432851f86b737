"""Holds NumPy's functions and subscripts to NumPy, over the forms in signatures/forms.txt.

    python tests/forms.py [--share 1] [--most 60] [--seed 0] [--lines 10-20]

A line has too many combinations to try them all, so each of its choices is drawn at least once, and
`--share` of those forms are run. Forms are compiled many to a function, which spares the C compiler.
It also runs under `mpiexec`, where HPFPY_FORCE_PARALLEL=1 has the arrays distributed.
"""

import argparse
import ast
import os
import random
import re
import runpy
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

os.environ.setdefault("HPFPY_CFLAGS", "-O0")
os.environ.setdefault("HPFPY_DEBUG", "1")

import oracle  # noqa: E402
import tables  # noqa: E402

import hpfpy  # noqa: E402
import hpfpy_runtime as rt  # noqa: E402
from hpfpy_runtime.job import world  # noqa: E402

TABLE = Path(__file__).parent / "signatures" / "forms.txt"
BATCH = 12
CHOICE = re.compile(r"\{(.*?)\}")
ARITHMETIC_WARNINGS = re.compile("invalid value|divide by zero|overflow|underflow")


def make_arguments():
    draw = np.random.default_rng(7)
    return tables.arguments(draw) | {
        "big": draw.integers(2**62, 2**64, (7, 6), np.uint64),
        "fortran": np.asfortranarray(draw.normal(size=(7, 6))),
        "strided": draw.normal(size=(7, 9)),
    }


ARGUMENTS = make_arguments()


def argument(name):
    value = ARGUMENTS[name]
    if name == "strided":
        return value.copy()[:, :6]
    return value.copy("K") if isinstance(value, np.ndarray) else value


@dataclass(frozen=True)
class Form:
    line: int
    code: str
    optional: bool

    @property
    def parameters(self):
        return sorted(set(re.findall(r"(?<![\w.'])\w+", self.code)) & ARGUMENTS.keys())

    def statements(self, suffix):
        """Its code, on variables of its own, ending in an assignment to `result`."""
        *before, last = ast.parse(self.code).body
        before += [] if isinstance(last, ast.Expr) else [last]
        value = ast.unparse(last) if isinstance(last, ast.Expr) else "None"
        tree = ast.Module([*before, *ast.parse(f"result = {value}").body], [])
        own = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and (node.id in own or node.id in ARGUMENTS):
                node.id += suffix
        return ast.unparse(tree).splitlines()


def read_table(table, draw, most):
    macros = {}

    def expanded(choices):
        return [c for choice in choices for c in (macros[choice[1:]] if choice[:1] == "$" else [choice])]

    for number, line in enumerate(table.read_text().splitlines(), 1):
        if macro := re.match(r"([A-Z_]+) = (.*)", line):
            macros[macro[1]] = expanded(macro[2].split("|"))
        elif line and not line.startswith("#"):
            parts = CHOICE.split(line.removeprefix("? "))
            slots = []
            for k, part in enumerate(parts):
                if k % 2:
                    slots.append([c for text in part.split("|") for c in _spelled(text, macros)])
                else:
                    slots += [expanded([piece]) for piece in re.split(r"(\$[A-Z_]+)", part)]
            count = max(most, *map(len, slots))
            columns = [
                [c for _ in range(count) for c in draw.sample(slot, len(slot))][:count] for slot in slots
            ]
            for code in dict.fromkeys(map("".join, zip(*columns, strict=True))):
                yield Form(number, code, line.startswith("?"))


def _spelled(text, macros):
    found = re.search(r"\$([A-Z_]+)", text)
    return [text.replace(found[0], choice) for choice in macros[found[1]]] if found else [text]


def define(forms, folder):
    """One function that runs all the forms."""
    parameters = [f"{name}_{k}" for k, form in enumerate(forms) for name in form.parameters]
    body = [line for k, form in enumerate(forms) for line in form.statements(f"_{k}")]
    body.append(f"return {''.join(f'result_{k}, ' for k in range(len(forms)))}")
    head = "import math\nimport numpy as np\n"
    if any("scipy" in form.code for form in forms):
        head += "import scipy.fft, scipy.linalg, scipy.ndimage, scipy.signal, scipy.sparse.linalg\n"
        head += "import scipy.integrate, scipy.spatial.distance, scipy.special, scipy.stats\n"
    path = Path(tempfile.mkdtemp(dir=folder), "forms.py")
    path.write_text("\n    ".join([f"{head}def forms({', '.join(parameters)}):", *body]) + "\n")
    return runpy.run_path(str(path))["forms"]


def observe(function, forms):
    """For each form its result and its arguments, or else the exception; and the kinds of warning."""
    given = [[argument(name) for name in form.parameters] for form in forms]
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            outcome = list(zip(function(*(a for args in given for a in args)), given, strict=True))
        except Exception as error:
            outcome = error
    kinds = {
        (w.category.__name__, str(w.message))
        for w in caught
        if not ARITHMETIC_WARNINGS.search(str(w.message)) and w.category is not rt.InterpretedWarning
    }
    return outcome, kinds


def arrays_in(value):
    if isinstance(value, (tuple, list)):
        return [array for item in value for array in arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def memory_order(array):
    moving = [k for k in range(array.ndim) if array.shape[k] > 1 and array.strides[k]]
    return sorted(moving, key=lambda k: -abs(array.strides[k])) if array.size else []


def compare(ours, theirs):
    assert type(ours) is type(theirs), f"{type(ours).__name__} instead of {type(theirs).__name__}"
    if isinstance(theirs, (tuple, list)):
        assert len(ours) == len(theirs), "another length"
        for pair in zip(ours, theirs, strict=True):
            compare(*pair)
    elif isinstance(theirs, (np.ndarray, np.generic, float, complex)):
        a, b = np.asarray(ours), np.asarray(theirs)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{a.dtype}{a.shape} instead of {b.dtype}{b.shape}"
        assert memory_order(a) == memory_order(b), f"strides {a.strides} instead of {b.strides}"
        assert a.flags.writeable == b.flags.writeable, f"writeable is {a.flags.writeable}"
        if b.dtype.kind in "fc":
            error = 200 * np.finfo(b.dtype).eps
            scale = np.abs(b[np.isfinite(b)]).max(initial=0)
            same = np.allclose(a, b, error, error * min(scale, 1e3), equal_nan=True)
        else:
            same = np.array_equal(a, b)
        assert same, f"{a.ravel()[:8]} instead of {b.ravel()[:8]}"
    elif hasattr(theirs, "toarray"):
        compare(ours.toarray(), theirs.toarray())
    else:
        assert ours == theirs, f"{ours!r} instead of {theirs!r}"


def sharing(observed):
    found = arrays_in(observed)
    return [np.shares_memory(a, b) for k, a in enumerate(found) for b in found[:k]]


def check(forms, folder):
    """Raises AssertionError unless the forms, compiled together, do what NumPy does."""
    function = define(forms, folder)
    expected, expected_warnings = observe(function, forms)
    with rt.stats() as stats:
        actual, actual_warnings = observe(hpfpy.jit(function), forms)
    if isinstance(expected, Exception):
        assert isinstance(actual, type(expected)), f"{actual!r:.200} instead of {expected!r}"
        return
    assert not isinstance(actual, Exception), f"raises {actual!r}"
    with warnings.catch_warnings(action="ignore"):
        for ours, theirs in zip(actual, expected, strict=True):
            compare(ours, theirs)
            assert sharing(ours) == sharing(theirs), "other memory is shared"
    if rt.rank() == 0:  # It runs the Python.
        assert actual_warnings == expected_warnings, f"warns {actual_warnings} instead of {expected_warnings}"
    assert not stats.interpreted or any(form.optional for form in forms), "is interpreted"


def verdict(forms, folder):
    """What is wrong on any rank, or None."""
    problem = None
    try:
        check(forms, folder)
    except AssertionError as error:
        problem = str(error) or "differs"
    return next(filter(None, world.current().comm.allgather(problem)), None) if rt.size() > 1 else problem


def failures(forms, folder):
    if error := verdict(forms, folder):
        if len(forms) == 1:
            return [f"line {forms[0].line}: {forms[0].code}    # {error}"]
        parts = [forms[k : k + len(forms) // 3 + 1] for k in range(0, len(forms), len(forms) // 3 + 1)]
        parts = parts if len(forms) > 4 else [[form] for form in forms]
        return [line for part in parts for line in failures(part, folder)] or [f"{forms}: {error}"]
    return []


def batches(forms, folder):
    """Forms that raise or warn run alone, since they would hide what the others do."""
    waiting = {True: [], False: []}
    for form in forms:
        outcome, warned = observe(define([form], folder), [form])
        if isinstance(outcome, Exception) or warned:
            yield [Form(form.line, form.code, form.optional or any(k != "RuntimeWarning" for k, _ in warned))]
        else:
            waiting[form.optional].append(form)
            if len(waiting[form.optional]) == BATCH:
                yield waiting.pop(form.optional)
                waiting[form.optional] = []
    yield from filter(None, waiting.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--table", type=Path, default=TABLE)
    parser.add_argument("--share", type=float, default=1.0, help="of the forms drawn, to be run")
    parser.add_argument("--most", type=int, default=60, help="forms drawn from a line of few choices")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lines", default="1-9999", help="of the table, as in 10-20,31")
    options = parser.parse_args()
    spans = [[int(end) for end in span.split("-")] for span in options.lines.split(",")]
    draw = random.Random(options.seed)
    forms = [
        form
        for form in list(read_table(options.table, draw, options.most))
        if draw.random() < options.share and any(span[0] <= form.line <= span[-1] for span in spans)
    ]
    failed, say = 0, print if rt.rank() == 0 else lambda *args, **options: None
    oracle.in_one_piece().start()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HPFPY_CACHE"] = folder
        for batch in batches(forms, folder):
            for line in failures(batch, folder):
                say(line, flush=True)
                failed += 1
    say(f"{failed} of {len(forms)} forms differ")
    sys.exit(bool(failed) or not forms)


if __name__ == "__main__":
    main()
