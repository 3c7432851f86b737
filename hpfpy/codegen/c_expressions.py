"""IR expressions as C, with NumPy's semantics and its order of floating-point operations."""

import math
import re
from functools import partial, reduce
from typing import Any

from hpfpy.ir import algebra
from hpfpy.ir.nodes import OVERFLOW, Buffer, Const, Expr, Load, Op, Sum, Var
from hpfpy.ir.operations import LIBM, POWERS
from hpfpy.ir.speculation import is_speculated
from hpfpy.ir.types import FLOAT, INT, Type
from hpfpy.ir.walk import subexpressions

# C's keywords, the C compiler's own macros, the names in every kernel, and those of headers.
_RESERVED = re.compile(
    r"(asm|auto|bool|break|case|char|const|continue|default|do|double|else|enum|extern|false|float|for|goto"
    r"|if|inline|int|long|register|restrict|return|short|signed|sizeof|static|struct|switch|true|typedef"
    r"|typeof|union|unsigned|void|volatile|while|alignas|alignof|constexpr|nullptr|static_assert|thread_local"
    r"|linux|unix|i386|args|box|results|done|.*_(t|MIN|MAX|C|WIDTH))$|_|hp_|HP"
)
_C_TYPES = {"bool": "uint8_t", "float32": "float", "float64": "double"}
_C_TYPES |= {"complex64": "float _Complex", "complex128": "double _Complex"}
_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_INFIX |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_RELATIONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}
_LOGICAL = {"logical_and": "&", "logical_or": "|", "logical_xor": "^"}
_BOOLEAN = {"add": "|", "maximum": "|", "fmax": "|", "multiply": "&", "minimum": "&", "fmin": "&"}
DIVISIONS = ("remainder", "floor_divide", "fmod")
_FACTORS = dict.fromkeys(("deg2rad", "radians"), (math.pi, 180.0))
_FACTORS |= dict.fromkeys(("rad2deg", "degrees"), (180.0, math.pi))

# Constant powers up to this one are multiplied out, as are those with a half up to the second.
MAX_WHOLE_POWER, MAX_HALF_POWER = 32, 2.5

OUT_OF_BOUNDS = ("IndexError", "index is out of bounds")


def c_type(of: Type) -> str:
    return _C_TYPES.get(of.name, f"{of.name}_t")


def bare(text: str) -> str:
    """Drop parentheses that enclose everything."""
    depth = 0
    for character in text[:-1]:
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text
    return text[1:-1] if len(text) > 1 else text


def _call(function: str, *args: str) -> str:
    return f"{function}({', '.join(map(bare, args))})"


def _literal(value: Any, of: Type) -> str:
    if of.kind == "c":
        return _call(f"hp_complex_{of.name}", *(_literal(x, _part(of)) for x in (value.real, value.imag)))
    if of.kind != "f":
        number = int(value)
        if of.kind == "i" and number == -(2 ** (8 * of.dtype.itemsize - 1)):
            return f"{of.name.upper()}_MIN"  # C would read the negation of a wider number.
        text = f"{number}{'U' * (of.name in ('uint64', 'uint32'))}"
        text += "LL" * (of.name.endswith("64") and not of.weak)
    elif math.isfinite(value):
        text = repr(float(value)) + "f" * (of.name == "float32")
    else:
        suffix = "f" * (of.name == "float32")
        text = f'__builtin_nan{suffix}("")' if math.isnan(value) else f"__builtin_inf{suffix}()"
        text = "-" * (math.copysign(1, value) < 0) + text
    return f"({text})" if text[0] == "-" else text


def _may_be_wide(expr: Expr, in_subscript: bool) -> bool:
    """Whether it is a sum with a product or an unsigned term in it that may leave 64 bits."""
    terms = algebra.linear(expr)[0]
    return any(map(_is_unsigned, terms)) or any(
        not (algebra.is_small(atom) or (in_subscript and _is_position(atom))) or abs(coefficient) >= 2**20
        for atom, coefficient in terms.items()
        if abs(coefficient) > 2 or isinstance(atom, Op) and atom.name == "multiply"
    )


def _is_unsigned(atom: Expr) -> bool:
    return isinstance(atom, Op) and atom.name in ("cast", "promote") and atom.args[0].type.name == "uint64"


def _adds_data(expr: Expr, spared: int) -> bool:
    """Whether it is a Python int with more than `spared` terms of unknown size, or one that may not fit."""
    terms = algebra.linear(expr)[0] if expr.type == INT else {}
    unknown = (abs(c) for atom, c in terms.items() if not algebra.is_small(atom) and not _is_position(atom))
    return sum(unknown) > spared or any(map(_is_unsigned, terms))


def _is_position(atom: Expr) -> bool:
    """In a subscript, a product of two indices or extents counts positions in an array that exists."""
    return isinstance(atom, Op) and atom.name == "multiply" and all(map(_is_index, atom.args))


def _is_index(expr: Expr) -> bool:
    terms, offset = algebra.linear(expr)
    return abs(offset) < 2**20 and all(
        isinstance(v, Var) and v.small and abs(c) <= 2 for v, c in terms.items()
    )


def _under_root(expr: Expr) -> Expr | None:
    """The real number of which it is the square root, or the complex one of which it is the modulus."""
    match expr:
        case Op("cast" | "promote", (inner,)) if inner.type.name == expr.type.name:
            return _under_root(inner)
        case Op("sqrt", (inner,)) if inner.type.kind == "f":
            return inner
        case Op("power", (inner, Const(0.5))) if inner.type.kind == "f" and not inner.type.weak:
            return inner
        case Op("absolute", (inner,)) if inner.type.kind == "c":
            return inner
    return None


class CPrinter:
    """Prints for one kernel, noting the `errors` it can flag and the `vector` math functions it calls.

    `strides` has the C text of each buffer's strides but the last; `masks` that of the ring masks.
    While `branchless`, subscripts are checked and remainders found in a way that is slower, but lets a loop
    vectorize. While `in_lanes`, wide integers and floats are converted in such a way too.
    If the kernel tells which variables are `fixed`, it must define the `invariants` before its loops.
    """

    def __init__(self, vector_math: frozenset[str]) -> None:
        self.vector_math = vector_math
        self.vector: set[str] = set()
        self.errors: dict[tuple[str, str], str] = {}
        self.names: dict[str, str] = {}
        self.strides: dict[Buffer, list[str]] = {}
        self.masks: dict[Buffer, str] = {}
        self.branchless = False
        self.in_lanes = self.in_subscript = False
        self.fixed: set[Var] | None = None
        self.invariants: dict[tuple[str, str], str] = {}

    def name(self, source: str) -> str:
        """A C identifier for a name of the IR, which is the name itself wherever C allows."""
        if source not in self.names:
            stem = re.sub(
                r"[^A-Za-z0-9_]", lambda found: "_" if found[0].isascii() else f"u{ord(found[0]):x}", source
            )
            if _RESERVED.match(stem):
                stem = f"v_{stem}_"
            while stem in self.names.values():
                stem += "_"
            self.names[source] = stem
        return self.names[source]

    def flag(self, error: tuple[str, str]) -> str:
        return self.errors.setdefault(error, f"hp_failed{len(self.errors) + 1}")

    def index(self, expr: Expr) -> str:
        """Unchecked text that can stand beside a comparison."""
        text = self.value(expr, checked=False)
        return bare(text) if isinstance(expr, Sum) else text

    def value(self, expr: Expr, checked: bool = True) -> str:
        """Text that can stand as an operand. If `checked`, Python ints that overflow are flagged."""
        match expr:
            case Const() if expr.type == INT and not -(2**63) <= expr.value < 2**63:
                return f"({self.flag(OVERFLOW)} = 1)"
            case Const():
                return _literal(expr.value, expr.type)
            case Var() | Buffer():
                return self.name(expr.name)
            case Load():  # A view of bytes, as of an image, may hold other truths than 1.
                return f"({self._element(expr)} != 0)" if expr.type.kind == "b" else self._element(expr)
            case Sum():
                return self._sum(expr, checked)
            case Op():
                return self._op(expr, checked)
        raise AssertionError(f"{expr} belongs on the host")

    def place(self, expr: Expr) -> str:
        """Text for a variable or an element that is assigned, or whose address is taken."""
        return self._element(expr) if isinstance(expr, Load) else self.value(expr)

    def _element(self, element: Load) -> str:
        outer, self.in_subscript = self.in_subscript, True
        parts = [self.value(index, checked=False) for index in element.indices]
        self.in_subscript = outer
        if element.buffer in self.masks:
            parts[0] = f"({parts[0]} & {self.masks[element.buffer]})"
        scaled = [
            f"{part} * {stride}" for part, stride in zip(parts, self.strides[element.buffer], strict=False)
        ]
        return f"{self.name(element.buffer.name)}[{bare(' + '.join(scaled + parts[-1:])) or 0}]"

    def _sum(self, expr: Sum, checked: bool) -> str:
        terms = [
            (self.value(atom, checked), c) for atom, c in sorted(expr.terms, key=lambda term: term[1] < 0)
        ]
        if any(abs(c) >= 2**63 for c in (expr.constant, *(c for _, c in terms))):
            return f"({self.flag(OVERFLOW)} = 1)"
        if not checked or algebra.is_small(expr):
            signed = [f"{'-+'[c > 0]} {atom if abs(c) == 1 else f'{abs(c)}LL * {atom}'}" for atom, c in terms]
            signed += [f"{'-+'[expr.constant > 0]} {abs(expr.constant)}"] * bool(expr.constant)
            return f"({' '.join(signed).removeprefix('+ ')})"
        total = None
        for atom, c in [*terms, *[(str(expr.constant), 1)] * bool(expr.constant)]:
            subtracts = c == -1 and total is not None
            term = atom if c == 1 or subtracts else self._checked("multiply", str(c), atom)
            total = self._checked("subtract" if subtracts else "add", total, term) if total else term
        return total or "0"

    def _checked(self, name: str, *args: str, error: tuple[str, str] = OVERFLOW) -> str:
        return _call(f"hp_checked_{name}", *args, f"&{self.flag(error)}")

    def _cast(self, inner: Expr, to: Type, checked: bool) -> str:
        match inner:
            case Op("power", (base, n)) if inner.type == INT and to.kind == "f":
                return f"(({c_type(to)}){self._checked('real_power', self.value(base), self.value(n))})"
            case Op("left_shift", (Const(1), n)) if inner.type == INT and to.kind == "f":
                return self._cast(Op("power", (algebra.integer(2), n), INT), to, checked)
        text, source = self.value(inner, checked), inner.type
        if c_type(source) == c_type(to) and source.kind == to.kind:
            return text
        if to.kind == "b":
            return f"({text} != 0)"
        if source.kind == "b" and to.kind in "fc":  # GCC has no vector conversion from a comparison.
            one, zero = (_literal(x, _part(to) if to.kind == "c" else to) for x in (1, 0))
            return f"(({c_type(to)})({text} ? {one} : {zero}))"
        if to == INT and source.kind == "f":
            return self._checked("lane_truncate" if self.in_lanes else "truncate", text)
        if self.in_lanes and source.kind == "f" and to.name == "int64":
            return _call("hp_lane_int64", text)
        if to == INT and source.name == "uint64" and checked:
            return self._checked("signed", text)
        if self.in_lanes and c_type(source) == "int64_t" and c_type(to).startswith("double"):
            text = _call("hp_lane_float64", text)
        if source.name in ("float64", "complex128") and to.name in ("float32", "complex64"):
            return _call(f"hp_single_{to.name}", text)
        if source.kind in "fc" and to.name == "uint64":
            return _call("hp_unsigned", text)
        if source.kind in "fc" and to.kind in "iu" and to.dtype.itemsize < 8 and to.name != "int32":
            # NumPy wraps through a wider integer; C leaves it undefined.
            text = f"({'int64_t' if to.name == 'uint32' else 'int32_t'}){text}"
        return f"(({c_type(to)}){text})"

    def _libm(self, name: str, of: Type, args: list[str]) -> str:
        if name in ("exp", "log", "log10") and of.kind == "f":
            return _call(f"hp_{name}_{of.name}", *args)
        name = "c" * (of.kind == "c") + name + "f" * (of.name in ("float32", "complex64"))
        if name in self.vector_math:
            self.vector.add(name)
        return _call(("hp_" if name in self.vector_math else "__builtin_") + name, *args)

    def _op(self, op: Op, checked: bool) -> str:
        name, of = op.name, op.args[-1].type
        if name == "list_true":
            return _call("hp_list_true", *map(self.index, op.args))
        if name == "adjoin":
            return self._adjoin(*op.args)
        if name in ("cast", "promote", "widen"):
            return self._cast(op.args[0], op.type, checked)
        if name in POWERS and op.type != INT and (text := self._constant_power(op, checked)):
            return text
        if (
            text := self._root_test(op, checked)
            or self._reduced(op, checked)
            or self._mixed_test(op, checked)
        ):
            return text
        if (name == "reciprocal" and of.kind != "c") or name in _FACTORS:
            above, below = map(of.python, _FACTORS.get(name, (1, 1)))
            factor = Const(above / below, of)
            return self.value(Op("multiply" if name in _FACTORS else "divide", (factor, *op.args), of))
        # A subscript that wraps is out of range, unless something brings it back.
        spared = int(name != "remainder")
        checks = (checked or (self.in_subscript and _adds_data(arg, spared)) for arg in op.args)
        if name == "index":
            checks = (any(map(_is_unsigned, algebra.linear(arg)[0])) for arg in op.args)
        args = [self.value(arg, check) for arg, check in zip(op.args, checks, strict=True)]
        text = self._logic(op, args) or self._python_int(op, args, checked) or self._arithmetic(op, args)
        narrow = op.type.kind in "iu" and op.type.dtype.itemsize < 4
        return f"(({c_type(op.type)}){text})" if narrow else text

    def _adjoin(self, buffer: Any, axis: Any, extent: Expr) -> str:
        """Whether a step along the axis is as long as so many along the next."""
        outer, inner = [*self.strides[buffer], "1"][axis.value : axis.value + 2]
        test = f"{outer} == {self.value(extent, checked=False)} * {inner}"
        may_be_ring = buffer in self.masks and not axis.value
        return f"({test} && {self.masks[buffer]} == -1)" if may_be_ring else f"({test})"

    def _constant_power(self, op: Op, checked: bool) -> str | None:
        """By multiplication and a square root, where that stays within the promised 4 ulp."""
        (base, exponent), of = op.args, op.type
        if not isinstance(exponent, Const) or exponent.value == 0:
            return None
        n = exponent.value
        if n in (2, 0.5) and (n == 2 or of.kind == "f" and not of.weak and op.name == "power"):
            # NumPy's own short cuts.
            return self.value(Op("square" if n == 2 else "sqrt", (base,), of), checked)
        if of.kind != "f" or not abs(n) <= MAX_WHOLE_POWER:
            return None
        if n % 1 and (n % 1 != 0.5 or abs(n) > MAX_HALF_POWER):
            return None
        function = f"hp_{'half' if n % 1 else 'whole'}_power_{of.name}"
        text = _call(function, self.value(base, checked), str(int(abs(n))))
        return text if n > 0 else f"(1 / {text})"

    def _root_test(self, op: Op, checked: bool) -> str | None:
        """A root is monotonic, so its order with a fixed number is that of its square with some bound."""
        if op.name not in _MIRRORED:
            return None
        for name, (root, radius) in ((op.name, op.args), (_MIRRORED[op.name], op.args[::-1])):
            if (inner := _under_root(root)) is None or not self._is_fixed(radius):
                continue
            of, limit = root.type, self.value(radius)
            if inner.type.kind == "c":
                scale = self._once(_call(f"hp_scale_{inner.type.name}", limit), of)
                # With a NaN in the other part, an infinite one fails these tests anyway.
                finite = name == "less" or (name == "less_equal" and _is_finite(radius))
                function = "sum_of_squares" if finite else "squared_modulus"
                square = _call(f"hp_{function}_{inner.type.name}", self.value(inner, checked), scale)
                limit = f"{limit} * {scale}"
            else:
                square = self.value(inner, checked)
            end = "least" if name in ("less", "greater_equal") else "greatest"
            bound = self._once(_call(f"hp_{end}_square_{of.name}", limit), of)
            if inner.type.kind != "c" and name.startswith("less"):
                square = _call(f"hp_radicand_{of.name}", square)
            return f"({square} {_RELATIONS[name]} {bound})"
        return None

    def _is_fixed(self, expr: Expr) -> bool:
        """Whether it can be computed before the kernel's loops."""
        return self.fixed is not None and all(
            e in self.fixed or isinstance(e, Const | Op) and e.type.kind == "f" for e in subexpressions(expr)
        )

    def _once(self, text: str, of: Type) -> str:
        return self.invariants.setdefault((c_type(of), text), f"hp_fixed{len(self.invariants)}")

    def _mixed_test(self, op: Op, checked: bool) -> str | None:
        """Python compares an int with a float exactly, where converting the int would round it."""
        if op.name not in _RELATIONS or op.args[0].type != FLOAT:
            return None
        sides = [arg.args[0] if isinstance(arg, Op) and arg.name == "promote" else arg for arg in op.args]
        whole, real = sides if sides[0].type == INT else sides[::-1]
        if whole.type != INT or real.type != FLOAT or algebra.is_small(whole):
            return None
        if isinstance(real, Const) and not abs(real.value) >= 2**53:
            return None
        excess = _call("hp_excess", self.value(whole, checked), self.value(real, checked))
        return f"({'' if whole is sides[0] else '-'}{excess} {_RELATIONS[op.name]} 0)"

    def _reduced(self, op: Op, checked: bool) -> str | None:
        """A product of Python ints that is at once reduced is exact, however wide it is."""
        if op.type != INT or op.name not in ("remainder", "floor_divide", "right_shift", "bitwise_and"):
            return None
        is_first = op.name != "bitwise_and" or _may_be_wide(op.args[0], not checked)
        wide, other = op.args if is_first else op.args[::-1]
        if not _may_be_wide(wide, not checked):
            return None
        bound = algebra.constant(other) or 0
        if op.name == "remainder" and 0 < bound <= 2**63 and bound & (bound - 1) == 0:
            return f"((int64_t){self._wide(wide, wraps=True)} & {bound - 1})"
        if op.name == "bitwise_and" and 0 < bound < 2**63:
            return f"((int64_t){self._wide(wide, wraps=True)} & {bound})"
        operands = (self._wide(wide), self._wide(other))
        return self._checked("narrow", _call(f"hp_wide_{op.name}", *operands))

    def _wide(self, expr: Expr, wraps: bool = False) -> str:
        """Sums and products in 128 bits or, if only the low bits count, in 64 that wrap."""
        kind = "uint64_t" if wraps else "hp_wide"

        def combine(name: str, a: str, b: str) -> str:
            return f"({a} {_INFIX[name]} {b})" if wraps else self._checked(f"wide_{name}", a, b)

        match expr:
            case Const() if not -(2**63) <= expr.value < 2**63 and (wraps or abs(expr.value) < 2**127):
                low = f"{expr.value % 2**64}ULL"
                return low if wraps else f"({expr.value >> 64} * ((hp_wide)1 << 64) + {low})"
            case Sum():
                terms = [algebra.integer(expr.constant)] if expr.constant else []
                terms += [
                    a if c == 1 else Op("multiply", (algebra.integer(c), a), INT) for a, c in expr.terms
                ]
                return reduce(partial(combine, "add"), (self._wide(term, wraps) for term in terms))
            case Op("multiply", (a, b)):
                return combine("multiply", self._wide(a, wraps), self._wide(b, wraps))
            case Op(_, (inner,)) if _is_unsigned(expr):
                expr = inner
        return f"(({kind}){self.value(expr)})"

    def _logic(self, op: Op, args: list[str]) -> str | None:
        name, of = op.name, op.args[-1].type
        if name in _RELATIONS:
            wide = "(__int128)" * (op.args[0].type.kind != of.kind)
            return f"({wide}{args[0]} {_RELATIONS[name]} {wide}{args[1]})"
        if name in _LOGICAL:
            return f"(({args[0]} != 0) {_LOGICAL[name]} ({args[1]} != 0))"
        if name in ("and", "or"):
            return f"({(' && ' if name == 'and' else ' || ').join(args)})"
        if name == "select":
            if is_speculated(op):
                return _call(f"hp_select_{of.name}", *args)
            return f"({args[0]} ? {args[1]} : {args[2]})"
        if name == "logical_not" or (name == "invert" and of.kind == "b"):
            return f"({args[0]} == 0)"
        if name in _BOOLEAN and of.kind == "b":
            return f"({args[0]} {_BOOLEAN[name]} {args[1]})"
        if name in ("isnan", "isinf", "isfinite"):
            if of.kind not in "fc":  # The operand stays, since it may check a subscript.
                return f"({'1 |' if name == 'isfinite' else '0 &'} ({args[0]} != 0))"
            parts = [f"__real__ {args[0]}", f"__imag__ {args[0]}"] if of.kind == "c" else args
            tests = (f"(__builtin_{name}({part}) != 0)" for part in parts)
            return f"({(' & ' if name == 'isfinite' else ' | ').join(tests)})"
        return f"(__builtin_signbit({args[0]}) != 0)" if name == "signbit" else None

    def _python_int(self, op: Op, args: list[str], checked: bool) -> str | None:
        if op.type != INT:
            return None
        divisor = algebra.constant(op.args[-1]) or 0
        if op.name == "index":
            return self._checked("lane" if self.branchless else "index", *args, error=OUT_OF_BOUNDS)
        if op.name in ("floor_divide", "remainder") and divisor > 0 and divisor & (divisor - 1) == 0:
            return (
                f"({args[0]} & {divisor - 1})"
                if op.name == "remainder"
                else f"({args[0]} >> {divisor.bit_length() - 1})"
            )
        if op.name == "power" and algebra.constant(op.args[0]) == 2:
            return self._checked("left_shift", "1", args[1])
        if op.name in ("power", "left_shift") or op.name in ("add", "multiply") and checked:
            return self._checked(op.name, *args)
        return None

    def _arithmetic(self, op: Op, args: list[str]) -> str:
        name, of = op.name, op.args[-1].type
        if name == "multiply" and of.kind == "f":
            return f"hp_unfused({args[0]} * {args[1]})"
        if name in _INFIX and not (of.kind == "c" and name in ("multiply", "divide")):
            return f"({args[0]} {_INFIX[name]} {args[1]})"
        if name in ("negative", "invert") or (name == "conjugate" and of.kind == "c"):
            return f"({'-' if name == 'negative' else '~'}{args[0]})"
        if name in ("positive", "conjugate") or (
            name in ("floor", "ceil", "trunc", "absolute") and of.kind in "b" + "iu" * (name != "absolute")
        ):
            return args[0]
        if name in ("real", "imag"):
            return f"(__{name}__ {args[0]})"
        if self.branchless and name in DIVISIONS and (of.kind == "f" or of == INT.strong):
            if name != "fmod" and self.vector_math:
                self.vector.add(f"vector_{name}_{of.name}")
                return _call(f"hp_vector_{name}_{of.name}", *args)
            return _call(f"hp_lanewise_{name}_{of.name}", *args)
        if name == "remainder" and of.name == "int64" and not isinstance(op.args[1], Const):
            return _call("hp_wrap", *args)
        if name in ("greatest", "least"):
            return _call(f"hp_{name}", c_type(of), *args)
        if name == "exp" and of.kind == "c":
            return self._complex_exp(of, args[0])
        if name == "sqrt" and of.kind == "c":
            return _call(f"hp_root_{of.name}", *args)
        if name == "logaddexp":
            gap = self._libm("exp", of, [_call(f"-hp_absolute_{of.name}", "hp_x - hp_y")])
            total = _call(f"hp_logaddexp_{of.name}", "hp_x", "hp_y", self._libm("log1p", of, [gap]))
            return f"(({{ {c_type(of)} hp_x = {bare(args[0])}, hp_y = {bare(args[1])}; {total}; }}))"
        if name == "cbrt":
            root = _call(f"hp_cube_root_{of.name}", "hp_x", self._libm(name, of, ["hp_x"]))
            return f"(({{ {c_type(of)} hp_x = {bare(args[0])}; {root}; }}))"
        if name == "power" and of.kind == "f" and not of.weak and not isinstance(op.args[1], Const):
            return self._raised(op, *args)
        if name in LIBM or name in ("floor", "ceil", "trunc") or (name in POWERS and of.kind == "f"):
            return self._libm(LIBM.get(name, "pow" if name in POWERS else name), of, args)
        if of.kind != "f":
            name = {"float_power": "power", "fmax": "maximum", "fmin": "minimum"}.get(name, name)
        return _call(f"hp_{name}_{op.type.name if name == 'complex' else of.name}", *args)

    def _raised(self, op: Op, base: str, exponent: str) -> str:
        """An array to the power of a single number, which only the run tells."""
        of, vector = op.type, "pow" + "f" * (op.type.name == "float32")
        if vector in self.vector_math and self._is_fixed(op.args[1]):
            self.vector.add(vector)
            return _call(f"hp_raised{vector[3:]}", base, exponent)
        power = _call(f"hp_short_cut_{of.name}", "hp_x", "hp_y", self._libm("pow", of, ["hp_x", "hp_y"]))
        return f"(({{ {c_type(of)} hp_x = {bare(base)}, hp_y = {bare(exponent)}; {power}; }}))"

    def _complex_exp(self, of: Type, z: str) -> str:
        """In real functions, which vectorize. Sines and cosines made so would be more than 4 ulp off."""
        part = _part(of)
        modulus = self._libm("exp", part, ["__real__ hp_z"])
        cosine, sine = (self._libm(name, part, ["__imag__ hp_z"]) for name in ("cos", "sin"))
        polar = _call(f"hp_polar_{of.name}", modulus, "__imag__ hp_z", cosine, sine)
        return f"(({{ {c_type(of)} hp_z = {bare(z)}; {polar}; }}))"


def _is_finite(expr: Expr) -> bool:
    return isinstance(expr, Const) and math.isfinite(expr.value)


def _part(of: Type) -> Type:
    return Type("float32" if of.name == "complex64" else "float64")
