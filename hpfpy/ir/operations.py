"""The operations that kernels can perform, and their properties."""

import numpy as np

from hpfpy.ir.nodes import Const, Expr, Op, Sum
from hpfpy.ir.types import Type
from hpfpy.ir.walk import subexpressions

# Functions of the C library, by ufunc name.
LIBM = {
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "log", "sqrt")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{name: name for name in ("exp2", "expm1", "log2", "log10", "log1p", "cbrt", "hypot", "copysign")},
    **{name: name for name in ("fabs", "rint", "nextafter", "erf", "erfc", "lgamma")},
    "gamma": "tgamma",
}

POWERS = ("power", "float_power")
"""Only the first takes a square root where a single exponent is 0.5, as NumPy's ufuncs of these names do."""

_REAL, _ANY = "biuf", "biufc"

# Each compiled ufunc, with the kinds of dtype that it is compiled for.
UFUNCS = {
    **dict.fromkeys(LIBM, "f"),
    **dict.fromkeys(("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "log", "sqrt"), "fc"),
    **dict.fromkeys(("add", "subtract", "multiply", "negative", "positive", "absolute", "square"), _ANY),
    **dict.fromkeys(("power", "conjugate", "equal", "not_equal", "isnan", "isinf", "isfinite"), _ANY),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor", "logical_not"), _ANY),
    **dict.fromkeys(("divide", "reciprocal", "float_power"), "fc"),
    **dict.fromkeys(("less", "less_equal", "greater", "greater_equal", "sign"), _REAL),
    **dict.fromkeys(("floor_divide", "remainder", "fmod", "floor", "ceil", "trunc"), _REAL),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), _REAL),
    **dict.fromkeys(
        ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"), "biu"
    ),
    **dict.fromkeys(("gcd", "lcm"), "iu"),
    **dict.fromkeys(("signbit", "heaviside", "logaddexp", "deg2rad", "rad2deg", "radians", "degrees"), "f"),
}

# Operations that may be reassociated, with the runtime's name for combining their partial results.
REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "greatest": "max",
    "least": "min",
    "logical_and": "and",
    "logical_or": "or",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
}

_COSTS = {
    **dict.fromkeys((*LIBM, *POWERS, "logaddexp"), 20),
    "sqrt": 6,
    "fabs": 1,
    "copysign": 1,
}
_COSTS |= {
    "divide": 5,
    "reciprocal": 5,
    "floor_divide": 8,
    "remainder": 4,
    "cast": 0,
    "promote": 0,
    "widen": 0,
}
_COMPLEX_COSTS = _COSTS | {"absolute": 20, "multiply": 4, "square": 4, "divide": 15, "real": 0, "imag": 0}

LAZY = ("select", "and", "or")
"""Only the first operand of these is always evaluated."""


def identity(op: str, of: Type) -> Const:
    """The value from which a reduction starts."""
    value: object = int(op in ("multiply", "logical_and"))
    if REDUCTIONS[op] in ("max", "min"):
        upper = REDUCTIONS[op] == "min"
        if of.kind in "iu":
            value = np.iinfo(of.dtype).max if upper else np.iinfo(of.dtype).min
        else:
            value = upper if of.kind == "b" else np.inf if upper else -np.inf
    elif op == "bitwise_and":
        value = ~np.zeros((), of.dtype)
    return Const(of.python(value), of)


def is_square(op: Op) -> bool:
    return op.name in POWERS and isinstance(op.args[1], Const) and op.args[1].value == 2


def cost(*exprs: Expr) -> int:
    """Roughly how many additions the expressions are worth. Subscript arithmetic is free."""
    total = 0
    for expr in set(subexpressions(*exprs)):
        if isinstance(expr, Op):
            costs = _COMPLEX_COSTS if expr.args[0].type.kind == "c" else _COSTS
            total += costs.get("multiply" if is_square(expr) else expr.name, 1)
        elif isinstance(expr, Sum):
            total += len(expr.terms) > 2
    return total
