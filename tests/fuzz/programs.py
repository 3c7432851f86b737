"""Random programs with random directives, and the circumstances in which to call them."""

import itertools
import math
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from textwrap import dedent

from expressions import ARITHMETICS, ARRAYS, SUBSCRIPTS, Expressions, Extent

from hpfpy_runtime.calls.versions import OPTIMIZATIONS

FAMILIES = ("xy", "xy", "ab", "abd", "abxz", "abc", "qxy", "acq", "axyz", "uv", "uva", "a", "q", "x")


@dataclass(frozen=True)
class Call:
    """`dists` names the arguments that are DistArrays. A `cache` of few bytes brings on tiling.

    If `stray`, one subscript in `p` is out of range.
    """

    ranks: int
    sizes: tuple[int, int, int]
    steps: int = 3
    dists: dict[str, str] = field(default_factory=dict)
    cache: int | None = None
    forced: bool = True
    twice: bool = False
    stray: bool = False


@dataclass(frozen=True)
class Case:
    """`body` is that of a function, whose parameters are the names of `expressions` that it reads."""

    body: str
    calls: tuple[Call, ...]
    dtypes: dict[str, str] = field(default_factory=dict)
    tolerance: float = 0.0
    disable: tuple[str, ...] = ()
    optimize: bool = True
    order: str = "C"
    strict: bool = False

    @property
    def parameters(self):
        used = set(re.findall(r"(?<![\w.])\w+", self.body))
        return [name for name in (*ARRAYS, *SUBSCRIPTS, "o", "w", "g", "steps") if name in used]

    @property
    def source(self):
        """Sizes are read from the first array that has them, or else are parameters too."""
        arrays = {name: axes for name in self.parameters if (axes := (ARRAYS | SUBSCRIPTS).get(name))}
        sizes = [size for size in "nml" if re.search(rf"\b{size}\b", self.body)]
        found = {size: (name, axes) for name, axes in reversed(arrays.items()) for size in axes}
        lines = [f"{s} = {found[s][0]}.shape[{found[s][1].index(s)}]" for s in sizes if s in found]
        header = f"def kernel({', '.join(self.parameters + [s for s in sizes if s not in found])}):"
        return (
            "\n    ".join([f"import numpy as np\n\n{header}", *lines, *dedent(self.body).splitlines()]) + "\n"
        )


class Writer(Expressions):
    def __init__(self, random):
        super().__init__(random, random.choice(ARITHMETICS), random.choice(FAMILIES))
        self.lines, self.numbers = [], itertools.count()
        self.aligned, self.depth = set(), 0

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, header, size=None):
        """Names that a block binds are forgotten after it, since it may not run."""
        saved = dict(self.arrays), list(self.scalars), dict(self.indices), self.loops
        self.line(header)
        self.depth += 1
        self.loops += (size,) * bool(size)
        self.budgets.setdefault(self.loops, 25_000)
        yield
        self.depth -= 1
        self.arrays, self.scalars, self.indices, self.loops = saved

    def formats(self, shape):
        def one(extent):
            base = extent.base
            uneven = f"GEN_BLOCK(({self.pick(0, 1, 3)}, {base} // 2, {self.pick(0, 2)}, {base}))"
            rare = ("CYCLIC", "CYCLIC(2)", "CYCLIC(3)", f"BLOCK({base} // 2 + 1)", uneven)
            return self.pick(*rare) if self.chance(35) else self.pick("BLOCK", "BLOCK", "*")

        return [one(extent) for extent in shape]

    def distribute(self, name, shape, verb="DISTRIBUTE"):
        formats, onto = self.formats(shape), ""
        if (dealt := len(formats) - formats.count("*")) and self.chance(30):
            onto = f" ONTO grid{next(self.numbers)}"
            extents = ["*"] + [self.pick("*", "1", "2") for _ in range(dealt - 1)]
            self.line(f"#HPF$ PROCESSORS {onto.split()[1]}({', '.join(extents[:: self.pick(1, -1)])})")
        self.line(f"#HPF$ {verb} {name}({', '.join(formats)}){onto}")

    def map(self, name):
        shape = self.arrays[name]
        if self.chance(70):
            return self.distribute(name, shape)
        template, dummies = f"template{next(self.numbers)}", "ijk"[: len(shape)]
        axes = []
        for dummy, extent in zip(dummies, shape, strict=True):
            forms = (dummy, f"{dummy} + 2", f"2 * {dummy} + 1", f"{extent.base} - {dummy}")
            axes += [(self.pick(*forms), Extent(f"2 * {extent.base} + 2"))] * (not self.chance(15))
        axes += [(self.pick("*", "1"), Extent(3))] * (not axes or self.chance(25))
        subscripts, extents = zip(*axes[:: self.pick(1, -1)], strict=True)
        self.line(f"#HPF$ TEMPLATE {template}({', '.join(map(str, extents))})")
        self.line(f"#HPF$ ALIGN {name}({', '.join(dummies)}) WITH {template}({', '.join(subscripts)})")
        self.distribute(template, extents)
        self.aligned.add(name)

    def assignment(self):
        return self.pick("=", "=", "=", "+=", "-=")

    def store(self):
        target, shape = self.target()
        value = self.array(shape, self.pick(0, 1, 2, 2), self.chance(80))
        if self.chance(6):
            where = f", where={self.mask(shape)}" * self.chance(50)
            self.line(f"np.maximum({value}, {self.view(shape)}, out={target}{where})")
        else:
            # NumPy itself garbles `q[i, :] = q[:, j]`; see docs/language.md.
            copied = len(shape) == 1 and value.startswith(target[0]) and value.endswith("]")
            self.line(f"{target} {self.assignment()} {value}{'.copy()' * copied}")

    def stencil(self):
        """Neighbours from arrays of one shape, which lets time loops run deep."""
        name = self.pick(*self.arrays)
        have = self.arrays[name]
        if any(extent.step > 1 or isinstance(extent.base, int) for extent in have):
            return self.store()
        peers = [other for other, shape in self.arrays.items() if shape == have]
        cuts = [self.pick(2, 2, 2, 1, 0, 4) for _ in have]

        def shifted(array, lows):
            keys = (f"{low or ''}:{low - cut or ''}" for low, cut in zip(lows, cuts, strict=True))
            return f"{array}[{', '.join(keys)}]"

        def term():
            if not any(cuts) or self.chance(4):
                whole = (
                    f"np.roll({self.pick(*peers)}, {self.pick(1, -1)}, {self.random.randrange(len(have))})"
                )
                return shifted(whole, [0] * len(have))
            return shifted(self.pick(*peers), [self.random.randint(0, cut) for cut in cuts])

        value = term()
        for _ in range(self.pick(1, 2, 3)):
            value = (
                self.combined(value, term) if self.chance(30) else f"({value} {self.pick(*'+-')} {term()})"
            )
        if self.chance(25):
            temporary = f"t{next(self.numbers)}"
            self.line(f"{temporary} = {value}")
            self.arrays[temporary] = tuple(e._replace(cut=e.cut + c) for e, c in zip(have, cuts, strict=True))
        else:
            self.line(f"{shifted(name, [cut // 2 for cut in cuts])} {self.assignment()} {value}")

    def boundary(self):
        name = self.pick(*self.arrays)
        axes = ":, " * self.random.randrange(len(self.arrays[name]))
        edge, inner = self.pick((0, 1), (-1, -2), (0, -2), (-1, 1))
        self.line(f"{name}[{axes}{edge}] = {self.pick(f'{name}[{axes}{inner}]', *self.scalars)}")

    def masked(self):
        name = self.pick(*self.arrays)
        mask = f"t{next(self.numbers)}"
        self.line(f"{mask} = {self.mask(self.arrays[name])}")
        value = self.combined(f"{self.view(self.arrays[name])}[{mask}]", self.constant)
        self.line(f"{name}[{mask}] {self.assignment()} {self.pick(value, self.scalar(0))}")

    def scatter(self):
        name = self.pick(*self.arrays)
        if self.arrays[name][0] != Extent("n"):
            return self.store()
        value = self.array(self.arrays[name], 1)
        forms = ["{}[r] = {}", "{}[p] = {}", "{}[p] += {}"] + [
            "np.add.at({}, p, {})"
        ] * 2 * self.arithmetic.sums
        self.line(self.pick(*forms).format(name, value))
        if self.chance(40):
            self.line(
                self.pick("p[:] = p[r]", "p = (p + 1) % n", "r[:] = r[r]", "p[0] = 2", "p = r[::-1].copy()")
            )

    def bind(self):
        """A new name, for a view or for a new array."""
        name, (value, shape) = f"t{next(self.numbers)}", self.target()
        if self.chance(30):
            like = self.pick(*self.arrays)
            value, shape = self.pick("np.zeros_like({})", "{}.copy()").format(like), self.arrays[like]
        elif self.chance(65):
            value = self.array(shape, 2)
        self.line(f"{name} = {value}")
        self.arrays[name] = shape
        if not self.indices and self.chance(15):
            self.map(name)

    def rebind(self):
        name = self.pick(*self.arrays)
        other = self.pick(*(other for other, shape in self.arrays.items() if shape == self.arrays[name]))
        if other != name:
            self.line(
                self.pick("{0}, {1} = {1}, {0}", "{0}, {1} = {1}, {0}", "{0} = {1}").format(name, other)
            )
        else:
            self.line(f"{name} = {self.array(self.arrays[name], 2)}")

    def reduce(self):
        value, name = self.scalar(2), self.pick(*self.scalars, f"s{next(self.numbers)}")
        forms = ["{0} = {1}"]
        if name in self.scalars:
            forms += ["{0} = max({0}, {1})", "{0} = min({1}, {0})"] + [
                "{0} += {1}"
            ] * 3 * self.arithmetic.sums
        else:
            self.scalars.append(name)
        self.line(self.pick(*forms).format(name, value))

    def poke(self):
        operator = self.assignment() if self.arithmetic.sums else "="
        self.line(f"{self.element()} {operator} {self.scalar(self.pick(1, 2))}")

    def redistribute(self):
        name = self.pick(*self.arrays)
        if name not in self.aligned:
            self.distribute(name, self.arrays[name], "REDISTRIBUTE")
        self.store()

    def nest(self):
        index, base = "ijk"[len(self.indices)], self.pick(*self.bases)
        if self.chance(70):
            base = self.bases[-1 - len(self.indices) % len(self.bases)]
        below, above = self.pick(0, 0, 1, 1, 2), self.pick(0, 0, 1, 1, 2)
        start, stop = str(below), f"{base} - {above}" if above else base
        outer = [name for name, (size, _, _) in self.indices.items() if size == base]
        if outer and self.chance(60):
            _, low, high = self.indices[outer[0]]
            if self.chance(50):
                start, below = self.pick(outer[0], f"{outer[0]} + 1"), low
            else:
                stop, above = self.pick(outer[0], f"{outer[0]} + 1"), high
        forms = ["{0}, {1}"] * 5 + ["{1} - 1, {0} - 1, -1", "{0}, {1}, 2"]
        bounds = self.pick(*forms).format(f"({start})" if "+" in start else start, stop)
        if base == "n" and outer and self.chance(self.oddness):
            bounds, below, above = f"o[{outer[0]}], o[{outer[0]} + 1]", 0, 0
        if self.chance(8):
            name = self.pick(*(name for name in self.arrays if name in ARRAYS))
            self.line(
                f"#HPF$ ON HOME({name}({', '.join(index if b == base else ':' for b in ARRAYS[name])}))"
            )
        with self.block(f"for {index} in range({bounds}):", base):
            self.indices[index] = base, below, above
            deepest = max(map(len, self.arrays.values()))
            if len(self.indices) < deepest + (len(self.bases) == 1 == len(self.indices)) and self.chance(60):
                self.statements(self.chance(25))
                self.nest()
                self.statements(self.chance(25))
            else:
                if self.chance(6):
                    self.leave()
                self.statements(self.pick(1, 1, 2, 3))

    def contraction(self):
        """A nest as in a textbook, with plain subscripts: a product, a triangular solve, a wavefront."""
        sizes = ARRAYS[self.pick(*(name for name in self.arrays if name in ARRAYS))]
        sizes = [*sizes, *self.random.sample(self.bases, self.chance(70))][:3]
        self.random.shuffle(sizes)
        margin = self.pick(0, 0, 1)

        def element():
            known = [base for base, _, _ in self.indices.values()]
            names = [
                name for name, shape in self.arrays.items() if all(e in map(Extent, known) for e in shape)
            ]
            if not names:
                return self.element()
            name, keys, free = self.pick(*names), [], list(self.indices)
            for extent in self.arrays[name]:
                along = [i for i in self.indices if self.indices[i][0] == extent.base]
                keys.append(self.pick(*[i for i in along if i in free] or along))
                free = [i for i in free if i != keys[-1]]
            return f"{name}[{', '.join(key + self.pick('', *['', ' - 1', ' + 1'] * margin) for key in keys)}]"

        def update(target):
            times = "*" if self.arithmetic.tolerance == 0 else "-"
            operator = self.pick("+=", "+=", "-=", "=") if self.arithmetic.sums else "="
            ordered = " + 1" * (not self.arithmetic.sums)  # A running product might be reordered.
            self.line(f"{target} {operator} {element()} {times} {element()}{ordered}")

        def nest(depth):
            index, base = "ijk"[depth], sizes[depth]
            outer = [name for name in self.indices if self.indices[name][0] == base]
            start = self.pick(margin, margin, *outer, *(f"{name} + 1" for name in outer))
            stop = self.pick(*[f"{base} - {margin}"] * 2, *outer * (start == margin))
            total = f"s{next(self.numbers)}" if depth == len(sizes) - 1 and self.chance(35) else None
            if total:
                self.line(f"{total} = {element()}")
            with self.block(f"for {index} in range({start}, {stop}):", base):
                self.indices[index] = base, margin, margin
                if depth + 1 < len(sizes):
                    nest(depth + 1)
                for _ in range(self.pick(1, 1, 2) if depth + 1 == len(sizes) else self.chance(25)):
                    update(total or element())
            if total:
                self.line(f"{element()} = {total}")

        nest(0)

    def sweeps(self):
        """Forwards into a temporary and back out of it, as in a tridiagonal solve."""
        name = self.pick(*(name for name in self.arrays if name in ARRAYS))
        shape, temporary = self.arrays[name], f"t{next(self.numbers)}"
        axis = self.random.randrange(len(shape))
        size, others = shape[axis].base, self.pick(":", "1:-1")
        peers = [other for other in self.arrays if self.arrays[other] == shape]

        def line(array, at):
            return f"{array}[{', '.join(at if k == axis else others for k in range(len(shape)))}]"

        self.line(f"{temporary} = np.zeros_like({name})")
        self.line(f"{line(temporary, '0')} = {line(self.pick(*peers), '0')}")
        for bounds, target, source, behind in (
            (f"1, {size}", temporary, self.pick(*peers), "i - 1"),
            (f"{size} - 2, -1, -1", name, temporary, "i + 1"),
        ):
            with self.block(f"for i in range({bounds}):", size):
                self.budgets[self.loops] = 300
                value = self.combined(line(source, self.pick("i", "i", behind)), self.constant)
                self.line(f"{line(target, 'i')} = {value} - {line(target, behind)}")

    def recurrence(self):
        """Arrays of its own that a loop carries from one line of another array to the next."""
        name = self.pick(*(name for name in self.arrays if name in ARRAYS))
        axis, shape = self.random.randrange(len(self.arrays[name])), self.arrays[name]
        if not (across := shape[:axis] + shape[axis + 1 :]):
            return self.repeat()
        states = [f"t{next(self.numbers)}" for _ in range(self.pick(1, 1, 2))]
        line, size = f"{name}[{':, ' * axis}k]", shape[axis].base
        for state in states:
            self.line(f"{state} = {name}.max({axis}) + 1")
        with self.block(f"for k in {self.pick('range({})', 'reversed(range({}))').format(size)}:", size):
            lines = [f"{line} = {self.pick(*states)}"] * self.chance(80)
            for state in states:
                other = self.pick(line, "k", "1", *states, f"{state}[::-1]", f"np.roll({state}, 1)")
                form = self.pick(
                    "({0} + {1}) % 17", "np.where({0} > {1}, {0} - 3, {0} + 2)", "{1} - {0} // 2"
                )
                lines.append(f"{state} = ({form.format(state, other)}).astype({state}.dtype)")
            for text in self.random.sample(lines, len(lines)):
                self.line(text)
        self.arrays |= dict.fromkeys(states, across)

    def repeat(self):
        index = f"step{self.depth}"
        counted = self.chance(85)
        if not counted:
            self.line(f"{index} = 0")
        with self.block(f"for {index} in range(steps):" if counted else f"while {index} < steps:", "steps"):
            if not counted:
                self.line(f"{index} += 1")
            self.scalars += [index] * (self.chance(30) and counted)  # A `while` loop must end.
            if self.chance(65):
                for _ in range(self.pick(1, 2, 3, 4)):
                    self.pick(
                        *[self.stencil] * 7,
                        *[self.boundary] * 3,
                        self.rebind,
                        self.bind,
                        self.store,
                        self.scatter,
                    )()
            else:
                self.statements(self.pick(1, 2, 3))
            if self.chance(15):
                self.leave()

    def leave(self):
        with self.block(f"if {self.condition()}:"):
            self.line(self.pick("break", "continue"))

    def branch(self):
        with self.block(f"if {self.condition()}:"):
            self.statements(1)
        if self.chance(40):
            with self.block("else:"):
                self.statements(1)

    def statements(self, count):
        if self.indices:
            kinds = [self.poke] * 6 + [self.reduce] * 3 + [self.store, self.store, self.bind]
        else:
            kinds = [self.store] * 4 + [self.bind, self.reduce, self.stencil] * 2 + [self.poke]
            kinds += [self.masked, self.scatter, self.rebind, self.boundary, self.redistribute]
            kinds += [self.contraction] * 4 + [self.sweeps] + [self.recurrence] * 2 * (self.depth == 0)
            kinds += [self.repeat] * (7 if self.depth == 0 else 0)
        if self.depth < 3 and len(self.indices) < 2:
            kinds += [self.branch] + [self.nest] * (2 if self.indices else 5)
        for _ in range(count):
            self.pick(*kinds)()

    def call(self, ranks, sizes):
        def dist(name):
            formats = ("BLOCK", "BLOCK", "BLOCK", "*", "*", "CYCLIC", "CYCLIC(2)")
            return ", ".join(self.pick(*formats) for _ in ARRAYS.get(name, "n"))

        names = [name for name in ARRAYS if name in self.arrays] + list("prow")
        dists = {name: dist(name) for name in names if self.chance(80)} if self.chance(55) else {}
        size = {"n": self.random.randint(*sizes), "m": self.random.randint(*sizes)}
        size |= {"l": self.random.randint(5, 7), "steps": self.pick(1, 2, 3, 5, 8, 11)}
        if all(len(ARRAYS[name]) == 1 for name in self.arrays if name in ARRAYS) and size["n"] > 20:
            size["n"] *= self.pick(5, 5, 20)
        for loops, trips in (self.budgets | {tuple("nml" * ("u" in self.arrays)): 50_000}).items():
            while math.prod(map(size.get, loops)) > trips and (large := [s for s in loops if size[s] > 7]):
                shrunk = self.pick(*large)
                size[shrunk] = size[shrunk] * 2 // 3
        n, m, last, steps = size.values()
        cache = self.pick(0, 64, 256, 1024) * (1 + n * m // 1000) or None
        forced = not self.chance(10 if n < 99 else 50)
        return Call(ranks, (n, m, last), steps, dists, cache, forced, self.chance(30), self.chance(5))


def draw_case(random):
    """Every choice comes from `random`, and the first option is the plainest, so that cases shrink."""
    writer = Writer(random)
    dtypes = {name: writer.pick(*writer.arithmetic.dtypes) for name in [*writer.arrays, "w"]}
    if writer.chance(55):
        for name in list(writer.arrays):
            if writer.chance(70):
                writer.map(name)
    writer.statements(writer.pick(1, 2, 3, 3, 4))
    # What is not returned can be fused away.
    returned = [
        name for name in writer.arrays if writer.chance(40) or name not in ARRAYS and writer.chance(25)
    ]
    writer.line(f"return {', '.join(writer.scalars + returned)},")
    calls = [(1, (7, 24)), (2, (24, 48)), (3, (7, 24)), (4, (7, 30)), (writer.pick(4, 3), (5, 7))]
    calls += [(writer.pick(2, 3, 4), (100, 260))] * writer.chance(40) + [(4, (1, 4))] * writer.chance(25)
    return Case(
        "\n".join(writer.lines),
        tuple(writer.call(*call) for call in calls),
        dtypes,
        writer.arithmetic.tolerance,
        tuple(name for name in OPTIMIZATIONS if writer.chance(5)),
        optimize=writer.chance(10),
        order=writer.pick("F", "strided") if writer.chance(10) else "C",
    )
