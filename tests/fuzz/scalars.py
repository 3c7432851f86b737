"""Compare with CPython loops whose numbers change type from turn to turn, in kernels and on the host."""

import argparse
import os
import random
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

os.environ |= {"HPFPY_CFLAGS": "-O0", "HPFPY_DEBUG": "1", "HPFPY_FORCE_PARALLEL": "1"}

from harness import oracle  # noqa: E402

import hpfpy  # noqa: E402

VARIABLES = ["p", "q", "r"]
TYPES = ["bool", "int", "float", "np.uint8", "np.int16", "np.int32", "np.int64", "np.float32", "np.float64"]
SOURCES = ["a[k]", "f[k]", "i[k]", "y[k]", "k", "1", "-1", "0.3", "True", "f.max()", "y.max()", "y[k:].sum()"]
STARTS = ["0", "0.0", "1", "-1", "a[0]", "f[0]", "i[0]", "y[0]"]


class Writer:
    """Each program has few types and sources, so that they meet often."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.types, self.sources = self.chance.sample(TYPES, 3), self.chance.sample(SOURCES, 4)

    def fill(self, *templates, depth=0):
        """One of the templates. Its `{v}` is one variable, and `{w}` perhaps another."""
        pick, template = self.chance.choice, self.chance.choice(templates)
        parts = {"v": pick(VARIABLES), "w": pick(VARIABLES), "T": pick(self.types), "op": pick("+++-")}
        parts |= {name: self.expression(depth + 1) for name in "xy" if f"{{{name}}}" in template}
        parts["c"] = pick(["k % 2", "k % 5 == 1", "a[k] > 1", f"{pick(VARIABLES)} > {pick(['3', 'q'])}"])
        return template.format(**parts)

    def expression(self, depth):
        if depth > 2 or self.chance.random() < 0.3:
            return self.chance.choice(2 * VARIABLES + self.sources)
        forms = ["{T}({x})", "({x} if {c} else {y})", "abs({x})", "({x} % 7)", "({x} // 3)", "({x} * 0.7)"]
        forms += ["max({v}, {x})", "min({x}, {y})"]
        return self.fill(*forms, *3 * ["({x} {op} {y})"], depth=depth)

    def statement(self):
        assignments = ["{v} = {T}({v})", "{v} += {x}", "{v} = {x}", "{v} = max({v}, {x})"]
        return self.fill(*2 * assignments, "{v} = 0", "{v} = 0.0", "{v}, {w} = {x}, {y}", "i[k] = {v} % 9")

    def program(self):
        body = [self.fill("if {c}: ", "") + self.statement() for _ in range(self.chance.randint(2, 5))]
        body += [
            self.fill("pass", "big[1:] = big[:-1] / 2 + 1", "big[:] = big / 2 + {v}"),
            "seen[k] = p, q, r",
        ]
        lines = [
            f"p, q, r = {', '.join(self.chance.choices(STARTS, k=3))}",
            f"seen, big = np.zeros((70, 3)), np.ones(500, {self.fill('np.float32', 'float')})",
            "for k in range(70):",
            *(f"    {line}" for line in body),
            "return p, q, r, seen, big",
        ]
        return "\n    ".join(["import numpy as np\ndef kernel(a, f, i, y):", *lines]) + "\n"


def arguments():
    draw = np.random.default_rng(1)
    reals = [(3 * draw.random(70)).astype(dtype) for dtype in ("f8", "f4")]
    return [*reals, draw.integers(-9, 9, 70, np.int32), draw.integers(0, 200, 70, np.uint8)]


def is_tame(kernel):
    """Whether it ends, with integers that a float can hold."""
    result, error = oracle.outcome(kernel, arguments())
    return not error and bool(np.all(np.abs(result[3]) < 1e12))


def search(seed, programs, folder):
    failed = done = 0
    while done < programs:
        (path := Path(folder, f"program{seed}.py")).write_text(source := Writer(seed).program())
        if is_tame(kernel := runpy.run_path(str(path))["kernel"]):
            done += 1
            try:
                oracle.check(hpfpy.jit(kernel), kernel, arguments, interpreted=None)
            except Exception as error:
                failed += 1
                print(f"seed {seed}: {error!r}\n{source}", flush=True)
        seed += 1
    print(f"{done} programs, of which {failed} failed")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first program; the others follow it")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch, oracle.in_one_piece():
        sys.exit(bool(search(options.seed, options.programs, scratch)))
