"""Random programs in which Python's statements, containers and closures mingle with array statements.

Every vector has n elements and every matrix n by n, so that any name may come to stand for any view. The
numbers are whole, so all results are exact.
"""

from contextlib import contextmanager
from dataclasses import dataclass

PRELUDE = """\
import contextlib
import copy
import functools
import operator

import numpy as np
import vendor


class Box:
    def __init__(self, u):
        self.u, self.count = u, 0

    @property
    def back(self):
        return self.u[::-1]

    @property
    def tick(self):
        self.count += 1
        return self.count

    def __enter__(self):
        self.u -= 1
        return self.u

    def __exit__(self, *error):
        self.u[0] = self.u.sum() % 7
        return self.count % 2 == 0

    def step(self, v):
        self.count += 1
        self.u += v
        return self.u

    def swap(self, v):
        old, self.u = self.u, v
        return old


def smooth(v):
    v[1:] = v[:-1] + v[1:]
    return v


def noisy(log, v):
    v[0] += 1
    log.append(str(v))
    return v


def checked(v, k):
    v -= 1
    if k % 3 == 1:
        raise KeyError(k)
    return v + 1


def halves(v, *others, by=2, **named):
    for other in (*others, *named.values()):
        if other[0] > v[0]:
            return other, v // by
        v[-1] += other[1]
    return v[::-1], v


def twice(v):
    yield v
    v += 1
    yield v[::-1]


def kernel(x, y, w, a, p, items, alias, table, box, other, log):
    global G
    n, s, t = len(x), 1, 2
"""

# A package that is not the user's, so nothing is known of what it does.
VENDOR = """\
class Keeper:
    def __init__(self, held):
        self.held = held

    def array(self):
        held = self.held() if callable(self.held) else getattr(self.held, "u", self.held)
        return held[0] if isinstance(held, list) else held

    def look(self):
        return self.array().tolist()

    def poke(self):
        self.array()[-1] += 5


def bump(v):
    v[::2] += 3
    return v


def call(function, *args):
    return function(*args)
"""

# In the forms below, V is a vector, P a place that holds one, E any expression of n elements,
# M a matrix, S a number, I a subscript, K a mask, L an index list and C a condition.
FORMS = {
    "P": """x; y; z; x; y; z; z; items[0]; items[1]; alias[0]; alias[-1]; table["k"]; box.u; other.u; G""",
    "V": """{P}; {P}; {P}; {P}; {P}; {P}; {P}; {P}[::-1]; {P}[:]; {M}[{I}]; {M}[:, {I}]; w[::2]; w[1:n + 1]
        w[n:]; w.reshape(2, n)[1]; {M}.ravel()[:n]; np.asarray({P}); box.back; {P}[None][0]; np.flip({P})
        ({P} if {C} else {P}); ({P}, {P})[{S} > 1]; halves({P}, {P})[0]; np.ravel({P}); {M}.T[{I}]""",
    "M": "a; a; a; b; b; a.T; b.T; a[::-1]; b[:, ::-1]",
    "E": """{V}; {V}; {V} + {V}; {V} - {S}; {V} * 2 - {V}; ({E}) % 7; {V}.copy(); np.roll({V}, 1); {V}[p]
        np.where({K}, {V}, {S}); {M}.sum(axis=0); np.maximum({V}, {V}); np.cumsum({V}); np.sort({V})
        {M}.diagonal() + 1; -{V}; np.zeros_like({V}); np.array({V}); {V} + {CALL}; {CALL}
        np.concatenate(({V}[2:], {V}[:2])); {M} @ ({V} % 3); np.array([v + {S} for v in {V}]); {V} // 2
        sum(v * k for k, v in enumerate(items[:2])); np.diff({V}, prepend={S}); copy.copy({V})""",
    "CALL": """smooth({V}); noisy(log, {V}); box.step({V}); other.swap({V}); vendor.bump({V})
        vendor.call(smooth, {V}); operator.iadd({V}, 1); np.add({V}, {V}, out={V}); near({V})
        functools.reduce(operator.add, items); sum(alias); np.array({V}.tolist())
        halves({V}, {V}, by=3, k={V})[1]; copy.deepcopy(box).step({V})""",
    "S": """1; 2; 3; s; t; s; t; {V}[{I}]; {V}[{I}]; {V}.sum() % 5; {V}.max(); box.count; len(log)
        table["s"]; {V}[{K}].sum(); {M}[{I}, {I}]; int({V}[0]) % 9; len(items); box.tick
        (s := {S}); max(s, {V}[{I}]); {V}.argmax(); ({S} if {C} else {S}); min({V}); np.count_nonzero({K})""",
    "I": "0; -1; 1; n // 2; -2",
    "K": "{V} > {S}; {V} % 2 == 0; {V} < {V}; mask",
    "L": "[0, -1]; [1, 0, 1]; p; p[:3]; [{I}, 2]",
    "C": "{S} > {S}; {S} % 2 == 0; {P} is {P}; ({K}).any(); n > 6; s > 2 and {V}[0] < 3; not log",
    "ARRAY": """{V}[:] = {E}; {V}[...] = {S}; {V}[1:] = {V}[:-1] + 1; {P} += {E}; {P} -= {S}; {P} %= 11
        {V}[{K}] = {S}; {V}[{K}] += 1; {V}[{L}] = {S}; {V}[{L}] += 2; {V}[[0, -1]] = {V}[[-1, 0]]
        {V}[{I}] = {S}; {V}[{I}] += {S}; {M}[{I}] = {E}; {M}[1:, 1:] = {M}[:-1, :-1]; {M}[{K}] = {S}
        {M}[:, {L}] = {S}; b = b + {V}; a += {M}; np.add({E}, {S}, out={V}); np.absolute({V}, {V})
        np.subtract({V}, {V}, out={V}, where={K}); np.sum({M}, axis=1, out={V}); np.cumsum({V}, out={V})
        np.copyto({V}, {E}); {V}.fill({S}); {V}.sort(); np.add.at({V}, p, 1); s = {S}; t = t + {S}
        mask = {K}; w[:n] = {E}; np.clip({V}, 0, 9, out={V}); {V}[0], {V}[1] = {S}, {S}
        np.fill_diagonal({M}, val={S}); np.copyto({V}, src={E}); {M}.flat[::n + 1] = {S}; {M}[p] += 1
        z[mask] = {V}[mask] + 1; {V}[p] = {E}; s, t = t, {S}; {V}[:{V}.argmax()] += 1; {M}[:] = {M} - {M}
        {M}[0], {M}[1] = {M}[1], {E}; np.put({V}, p[:2], {S}); {V}[int({S}) % n] -= {S}""",
    "BINDING": """{P} = {V}; {P} = {E}; {P} = {E}; {P}, {P} = {V}, {V}; {P} = {P} = {E}; x, y = y, x
        b = {M}; b = {M} + 1; a, b = b, a; b = {M}.copy(); alias = items; alias = [{V}, {E}]; other = box
        items = items[::-1]; other = Box({E}); table = dict(table, k={E}); table["s"] = {S}; box.count += 1
        x, z = items[:2]; items[:2] = {V}, {E}; items.append({E}); items.reverse(); alias = list(items)
        alias = [v + 1 for v in items]; table.update(k={V}); box, other = other, box; z = next(twice({V}))
        x, *alias = {V}, {V}, {E}; y, z = halves({V}, *items[:2]); table = {{"s": {S}, "k": {V}}}
        del b\\nb = a.T; z = items.pop()\\nitems.insert(0, z); alias = items + alias
        other = copy.copy(box)""",
    "PYTHON": """print({E}); print("at", {S}); print(f"{{s}} {{z[1]}}", {V}[:2]); log.append({S})
        log.append({V}); log.append({E}); log.append(({S}, {V}[1:])); log += [{S}]; {CALL}; {CALL}
        keeper = vendor.Keeper({HELD}); keeper.poke(); keeper.poke(); log.append(keeper.look())
        print(keeper.look()); log.append(later()); later = lambda v={V}: v.sum(); print(items, table)
        log.extend(map(lambda v: v.sum() + s, items)); items.sort(key=lambda v: v[0]); print(vars(box))
        log.append([v.sum() for v in twice({V})]); s = max(v[{I}] for v in alias); vendor.call(near, {V})""",
    "HELD": "{V}; {V}; {E}; items; alias; box; other; lambda: z; lambda: G",
    "FIRST_HELD": "z; b[0]; items; box; lambda: z",
    "RAISING": """raise KeyError({S}); z = checked({V}, len(log)); assert {C}, {S}; s = table["none"]
        {V}[:] = checked({V}, n); vendor.call(checked, {V}, 1); s = items[9]
        s = {V}[int({S}) % 2 + n]; t = len(log) // (n - n); {V}[:] = w""",
    "CLOSURE": """v += z; v[0] = s; z[1:] += v[:-1]; nonlocal z\\nz = v + z; nonlocal s\\ns += 1
        nonlocal x, y\\nx, y = y, v; log.append(v[0]); v[:] = x - t""",
}
CHOICES = {key: [f.strip() for f in text.replace("\n", ";").split(";")] for key, text in FORMS.items()}

# The variables that a program sets first, if it uses them.
FIRST = {
    "keeper": "keeper = vendor.Keeper({FIRST_HELD})",
    "later": "later = lambda: z.sum() + s",
    "mask": "mask = x > 0",
}


@dataclass(frozen=True)
class Mixture:
    """`calls` are those of `programs`, of whose sizes the first is n and the second seeds the arguments."""

    lines: tuple[str, ...]
    calls: tuple
    dtype: str = "int64"
    strict = False
    optimize = True
    disable = ()

    @property
    def body(self):
        return "".join(f"    {line}\n" for line in self.lines)

    @property
    def source(self):
        return PRELUDE + self.body


class MixtureWriter:
    def __init__(self, random):
        self.random, self.lines, self.depth, self.indices = random, [], 0, []

    def __getitem__(self, key):
        """Text for a field of a form."""
        if key in "IS" and self.indices and self.random.random() < 0.5:
            return self.random.choice(self.indices)
        return self.random.choice(CHOICES[key]).format_map(self)

    def line(self, form):
        self.lines += ["    " * self.depth + text for text in form.format_map(self).split("\\n")]

    @contextmanager
    def block(self, header):
        self.line(header)
        self.depth += 1
        yield
        self.depth -= 1

    def suite(self, least, most):
        for _ in range(self.random.randint(least, most)):
            kinds = {"ARRAY": 9, "BINDING": 4, "PYTHON": 4}
            if self.depth < 2:
                kinds |= {self.loop: 3 - 2 * self.depth, self.branch: 1, self.guarded: 1, self.managed: 1}
            (kind,) = self.random.choices(list(kinds), list(kinds.values()))
            if callable(kind):
                kind()
            else:
                self.line(f"{{{kind}}}")

    def branch(self):
        with self.block("if {C}:"):
            self.suite(1, 2)
        if self.random.random() < 0.4:
            with self.block("else:"):
                self.suite(1, 1)

    def loop(self):
        i = "ijk"[len(self.indices)]
        headers = ["for @ in range(3):", "for @ in range(n - 1):", "for @ in range(1, n):"] * 2
        headers += ["for @, z in enumerate(items[:3]):", "for @, y in enumerate({M}):"]
        headers += ["for @, s in zip(range(n), {V}):", "for @ in reversed(range(0, n, 2)):"]
        headers += ["for @, z in enumerate(twice({V})):", "@ = -1\\nwhile (@ := @ + 1) < 4:"]
        with self.block(self.random.choice(headers).replace("@", i)):
            self.indices.append(i)
            self.suite(1, 2)
            if self.random.random() < 0.7:
                with self.block(self.random.choice([f"if {i} == 2:", f"if {i} % 3 == 1:", "if {C}:"])):
                    self.line(self.random.choice(["{PYTHON}", "{PYTHON}", "{BINDING}", "{ARRAY}"]))
                    if self.random.random() < 0.4:
                        self.line(self.random.choice(["break", "continue", "{RAISING}", "return {E}, s"]))
                if self.random.random() < 0.3:
                    self.defined_by_one_arm(i)
                self.suite(0, 1)
            self.indices.pop()
        if self.random.random() < 0.1:
            with self.block("else:"):
                self.suite(1, 1)

    def defined_by_one_arm(self, index):
        leaving = self.random.choice(["break", "continue", "{RAISING}", "log.append(str(s)); own = s"])
        arms = [leaving, self.random.choice(["own = x * 2 + s", "own = x[0] + s"])]
        self.random.shuffle(arms)
        for header, arm in zip(
            [self.random.choice([f"if {index} % 3:", "if {C}:"]), "else:"], arms, strict=True
        ):
            with self.block(header):
                self.line(arm)
        self.line("w[:n] += own")

    def guarded(self):
        with self.block("try:"):
            self.suite(1, 2)
            self.line("{RAISING}")
            self.suite(0, 1)
        handler = self.random.choice(["except (KeyError, AssertionError, IndexError):", "except Exception:"])
        for header in self.random.choice([[handler], [handler], [handler, "finally:"], ["finally:"]]):
            with self.block(header):
                self.suite(1, 1)

    def managed(self):
        with self.block(
            self.random.choice(["with box as z:", "with other:", "with contextlib.suppress(Exception):"])
        ):
            self.suite(1, 2)
            self.line(self.random.choice(["{RAISING}", "{ARRAY}"]))

    def program(self):
        self.suite(2, 5)
        results = self.random.sample(["x", "y", "z", "b", "s", "t", "items", "alias", "other.u", "{E}"], 4)
        self.line(f"return {', '.join(results)}")
        body, self.lines = self.lines, []
        self.line(self.random.choice(["z = x + y", "z = x + y", "z = np.ones_like(x)", "z = y[::-1]"]))
        self.line(self.random.choice(["b = a + 1", "b = a.T * 2", "b = a.T"]))
        for name, form in FIRST.items():
            if any(name in line for line in body):
                self.line(form)
        if any("near" in line for line in body):
            with self.block("def near(v):"):
                self.line("{CLOSURE}\\nreturn v")
        return (*self.lines, *body)
