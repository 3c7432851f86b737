"""Random NumPy expressions whose shapes agree at every size."""

from dataclasses import dataclass
from typing import NamedTuple


class Extent(NamedTuple):
    """The length of `range(0, base - cut, step)`, where the base is the name of a size or a number."""

    base: str | int
    cut: int = 0
    step: int = 1

    def __str__(self):
        length = f"max({self.base} - {self.cut}, 0)" if self.cut else str(self.base)
        return length if self.step == 1 else f"({length} + {self.step - 1}) // {self.step}"


# The parameters that a program may use, with the size along each axis. `p` and `r` hold subscripts below n,
# the first with repeats and negative ones, the second a permutation. Besides, `o` has the n + 1 offsets of
# sparse rows, and `w` room for a flattened or packed matrix.
ARRAYS = {"a": "nm", "b": "nm", "d": "nm", "c": "mn", "q": "nn", "u": "nml", "v": "nml"}
ARRAYS |= {"x": "n", "y": "n", "z": "m"}
SUBSCRIPTS = {"p": "n", "r": "n"}


@dataclass(frozen=True)
class Arithmetic:
    """What a program may compute so that it can be compared: sums only where their order hardly matters."""

    dtypes: tuple[str, ...]
    constants: tuple[str, ...]
    forms: tuple[str, ...]
    sums: bool
    tolerance: float = 0.0


_COMMON = (
    "({0} + {1})",
    "({0} - {1})",
    "({0} + {1})",
    "({k} * {0} + {1})",
    "({0} - {k})",
    "(-{0})",
    "abs({0})",
)
_COMMON += ("np.maximum({0}, {1})", "np.minimum({0}, {k})")
_INTEGER = ("({0} * {1})", "({0} // {k})", "({0} % 7)", "({0} ^ {1})", "({0} >> 1)")
_ROUNDED = ("({0} * {1})", "({0} / {k})", "({0} / (abs({1}) + 1))", "np.sqrt(abs({0}))", "np.floor({0})")
ARITHMETICS = (
    *[Arithmetic(("int64",), ("2", "3", "5"), _COMMON + _INTEGER, True)] * 2,
    Arithmetic(("int64", "uint32", "uint16", "uint8"), ("1", "2", "3"), _COMMON + _INTEGER, True),
    *[Arithmetic(("float64",), ("0.5", "2", "1.0"), _COMMON, True, 1e-9)] * 2,
    Arithmetic(("float64", "float64", "float32"), ("0.1", "3", "0.25"), _COMMON + _ROUNDED, False),
)


class Expressions:
    """`arrays`, `scalars` and loop `indices` are the names in scope. An index has a size and margins."""

    def __init__(self, random, arithmetic, names):
        self.random, self.arithmetic = random, arithmetic
        self.arrays = {name: tuple(map(Extent, ARRAYS[name])) for name in names}
        self.bases = sorted({base for name in names for base in ARRAYS[name]})
        self.scalars = ["g"]
        self.indices = {}
        self.oddness = self.pick(5, 14, 40)
        #: The sizes that the loops in scope run over, and the most trips that each nest of them may make.
        self.loops, self.budgets = (), {}

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, percent):
        return self.random.randrange(100) >= 100 - percent

    def constant(self):
        return self.pick(*self.arithmetic.constants)

    def parts(self, extent):
        """Lengths that are no constant short of a size, each with the slices that have it."""
        n = extent.base
        if extent != Extent(n) or n not in self.bases:
            return {}
        found = {f"({n} // 2)": (f":{n} // 2", f"{n} - {n} // 2:", "1::2", ":-1:2")}
        for i, (base, _, _) in self.indices.items():
            if base == n:
                found |= {i: (f":{i}", f":{i}", f"1:{i} + 1"), f"({n} - {i} - 1)": (f"{i} + 1:", f"{i}:-1")}
        return found

    def narrowed(self, extent):
        """An extent that slicing can make of this one."""
        if extent.step > 1 or isinstance(extent.base, int) or self.chance(30):
            return extent
        if (parts := self.parts(extent)) and self.chance(45 if len(parts) > 1 else 10):
            return Extent(self.pick(*parts))
        if self.chance(6):
            return Extent(self.pick(1, 2))
        step = self.pick(2, 2, 3) if self.chance(12) else 1
        return Extent(extent.base, extent.cut + self.pick(0, 1, 2, 2, 2, 3, 4), step)

    def slice(self, have, want):
        """Text that makes one extent of the other, or None."""
        if have == want:
            return "::-1" if self.chance(8) else ":"
        if have.step > 1 or isinstance(have.base, int):
            return None
        if want == Extent(want.base) and want.base in self.parts(have):
            return self.pick(*self.parts(have)[want.base])
        if isinstance(want.base, int):
            return self.pick(f":{want.base}", f"-{want.base}:", f"1:{want.base + 1}")
        if have.base != want.base or have.cut > want.cut:
            return None
        low = self.random.randint(0, want.cut - have.cut)
        high = want.cut - have.cut - low
        if self.chance(6):
            return f"{-high - 1}:{low - 1 if low else ''}:{-want.step}"
        stop = f"{have.base} - {have.cut + high}" if self.chance(10) else -high or ""
        return f"{low or ''}:{stop}" + f":{want.step}" * (want.step > 1)

    def position(self, extent):
        """One subscript, which follows a loop if there is one along that size."""
        along = [name for name, (base, _, _) in self.indices.items() if base == extent.base]
        if not along or extent.cut or extent.step > 1 or self.chance(7):
            return self.pick("0", "-1", "0", "-1", "1", "-2")
        index = along[-1] if self.chance(30) else self.pick(*along)
        base, below, above = self.indices[index]
        if self.chance(self.oddness):
            others = [f"{name}[{index}]" for name in "ppr" if base == "n"]
            return self.pick(
                f"{base} - 1 - {index}", f"({index} + 1) % {base}", f"{index} - 1", f"{index} // 2", *others
            )
        shift = self.random.randint(-below, above)
        return f"{index} {'+-'[shift < 0]} {abs(shift)}" if shift else index

    def element(self):
        if len(self.indices) == 2 and max(map(len, self.arrays.values())) > 1 and self.chance(8):
            return self.pick(f"w[i * {self.indices['j'][0]} + j]", "w[i * (i + 1) // 2 + j]")
        name = self.pick(*self.arrays)
        return f"{name}[{', '.join(map(self.position, self.arrays[name]))}]"

    def target(self):
        """A view to store into, and its shape."""
        self.budgets[self.loops] = 150  # Each trip may be an exchange.
        name = self.pick(*self.arrays)
        have = self.arrays[name]
        kept = [not self.chance(45 if self.indices else 12) for _ in have]
        kept[-1] |= not any(kept)
        wanted = [self.narrowed(extent) if keep else None for extent, keep in zip(have, kept, strict=True)]
        keys = [self.slice(h, w) if w else self.position(h) for h, w in zip(have, wanted, strict=True)]
        return f"{name}[{', '.join(keys)}]", tuple(filter(None, wanted))

    def view(self, shape, full=True):
        """A view of that shape or, unless `full`, one that broadcasts to it."""
        for _ in range(6):
            name = self.pick(*self.arrays)
            have = self.arrays[name]
            if len(have) > 1 and self.chance(20):
                name, have = f"{name}.T", have[::-1]
            keys, wanted = [], list(shape)
            for extent in have:
                fits = [(k, key) for k, want in enumerate(wanted) if (key := self.slice(extent, want))]
                if fits and not (full and fits[0][0]):
                    keys += ["None"] * fits[0][0] + [fits[0][1]]
                    del wanted[: fits[0][0] + 1]
                else:
                    keys.append(self.position(extent))
            if len(wanted) < len(shape) and not (full and wanted):
                keys += ["None"] * len(wanted)
                return name if set(keys) == {":"} else f"{name}[{', '.join(keys)}]"
        if not full:
            return self.scalar(0)
        return f"np.full({self.spelled(shape)}, {self.scalar(0)})"

    def spelled(self, shape):
        return f"({', '.join(map(str, shape))},)"

    def combined(self, first, second):
        form = self.pick(*self.arithmetic.forms)
        return form.format(first, second() if "{1}" in form else "", k=self.constant())

    def array(self, shape, depth, full=True):
        if depth <= 0 or self.chance(12):
            return self.view(shape, full)
        if self.chance(22):
            return self.rearranged(shape, depth - 1)
        first = self.array(shape, depth - 1, full)
        if self.chance(8):
            return f"np.where({self.mask(shape)}, {first}, {self.array(shape, depth - 1, False)})"
        return self.combined(
            first, lambda: self.scalar(1) if self.chance(12) else self.array(shape, depth - 1, False)
        )

    def mask(self, shape):
        return f"({self.view(shape)} {self.pick('<', '>', '>=', '!=')} {self.array(shape, 0, False)})"

    def rearranged(self, shape, depth):
        """An array whose elements come from other places: one of the functions that suit the shape."""
        axis = self.random.randrange(len(shape))
        extent, other = shape[axis], self.narrowed(Extent(self.pick(*self.bases)))

        def same():
            return self.array(shape, depth)

        def resized(new):
            return self.array((*shape[:axis], new, *shape[axis + 1 :]), depth)

        def reduced():
            wider = self.array((*shape[:axis], other, *shape[axis:]), depth)
            return f"{wider}.{self.reduction()}(axis={axis})"

        def padded():
            widths = tuple((1, 1) if k == axis else (0, 0) for k in range(len(shape)))
            mode = self.pick("constant", "edge", "wrap")
            return f"np.pad({resized(extent._replace(cut=extent.cut + 2))}, {widths}, mode={mode!r})"

        def joined():
            parts = resized(extent._replace(cut=extent.cut + 1)), resized(Extent(1))
            return f"np.concatenate(({', '.join(parts[:: self.pick(1, -1)])}), axis={axis})"

        def product():
            left, right = self.array((shape[0], other), depth), self.array((other, *shape[1:]), 0)
            spelled = f"np.einsum('ij,j{'k' * (len(shape) - 1)}', {{}}, {{}})"
            return self.pick("({} @ {})", "np.dot({}, {})", spelled).format(left, right)

        forms = [lambda: f"np.roll({same()}, {self.pick('1', '-1', '2', '-5', 'steps')}, axis={axis})"] * 3
        forms += [
            lambda: f"np.flip({same()}, {axis})",
            lambda: f"{same()}.copy()",
            lambda: f"np.clip({same()}, 1, 9)",
            lambda: f"np.stack(({same()}, {self.view(shape)}), {axis}).{self.reduction()}({axis})",
            lambda: f"{same()}.astype(np.{self.pick(*self.arithmetic.dtypes)})",
            lambda: f"({same()} - {same()}.{self.reduction()}(axis={axis}, keepdims=True))",
            lambda: f"({same()} + np.arange({shape[-1]}))",
            lambda: f"{same()}.ravel().reshape({self.spelled(shape)})",
        ]
        forms += [reduced] * 3 * (len(shape) < 3)
        if extent.step == 1 and isinstance(extent.base, str):
            forms += [padded, joined]
            if extent.cut:
                forms += [lambda: f"np.diff({resized(extent._replace(cut=extent.cut - 1))}, axis={axis})"]
        if extent == Extent("n"):
            forms += [lambda: f"{same()}[{':, ' * axis}{self.pick(*SUBSCRIPTS)}]"] * 2
            if len(shape) == 1:
                forms += [lambda: "np.bincount(p % n, minlength=n)", lambda: f"{self.view(shape * 2)}[p, r]"]
            if self.arithmetic.sums:
                forms += [lambda: f"np.add.reduceat({same()}, np.minimum(o[:-1], n - 1), axis={axis})"]
        if len(shape) == 2:
            forms += [
                lambda: f"np.{self.pick('triu', 'tril')}({same()}, {self.pick(0, 1, -1)})",
                lambda: f"np.add.outer({self.array(shape[:1], depth)}, {self.array(shape[1:], 0)})",
                lambda: f"{self.array(shape[::-1], depth)}.T",
            ]
        if self.arithmetic.sums:
            forms += [lambda: f"np.cumsum({same()}, axis={axis})"] + [product] * 3 * (len(shape) < 3)
        return self.pick(*forms)()

    def reduction(self):
        return self.pick("max", "min", *["sum"] * 3 * self.arithmetic.sums)

    def scalar(self, depth):
        if depth <= 0:
            if self.chance(80 if self.indices else 25):
                return self.element()
            return self.pick(self.constant(), *self.scalars, *self.indices)
        if self.chance((50, 15, 4, 0)[len(self.indices)]):
            shape = self.target()[1]
            if self.chance(12):
                return f"np.count_nonzero({self.mask(shape)})"
            if self.chance(10):
                return f"{self.view(shape)}.{self.pick('argmin', 'argmax')}()"
            if self.arithmetic.sums and self.chance(30):
                return self.pick(
                    f"{self.view(shape)}[{self.mask(shape)}].sum()",
                    f"np.dot({self.view(shape[:1])}, {self.view(shape[:1])})",
                )
            return f"{self.array(shape, depth - 1)}.{self.reduction()}()"
        return self.combined(self.scalar(depth - 1), lambda: self.scalar(depth - 1))

    def condition(self):
        if self.indices and self.chance(50):
            index = self.pick(*self.indices)
            return self.pick(f"{index} % 2 == 0", f"{index} > 2", f"{index} != {self.pick(*self.indices)}")
        if not self.indices and self.chance(30):
            return f"{self.mask(self.target()[1])}.{self.pick('any', 'all')}()"
        return f"{self.scalar(1)} {self.pick('<', '>')} {self.scalar(0)}"
