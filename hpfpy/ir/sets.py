"""The bridge to isl: IR conditions as integer sets, under a budget of operations."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, reduce
from typing import Any

import islpy as isl

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr, Op, Sum
from hpfpy.ir.types import BOOL, INT

# Past this, a question counts as unanswered and the caller takes the cautious plan.
MAX_OPERATIONS = 30_000

_RELATIONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "=",
    "not_equal": "!=",
}


@contextmanager
def _budget() -> Iterator[None]:
    context = isl.DEFAULT_CONTEXT
    context.reset_operations()
    context.set_max_operations(MAX_OPERATIONS)
    try:
        yield
    finally:
        context.set_max_operations(0)


class Formula:
    """A conjunction of conditions. Whatever is not quasi-affine becomes a free dimension.

    So the set is a superset of the true one. Dimensions are numbered, which keeps users' names out of isl.
    """

    def __init__(self, conditions: Iterable[Expr]) -> None:
        self.atoms: dict[Expr, str] = {}
        self.text = " and ".join(map(self._condition, conditions)) or "true"

    def _atom(self, expr: Expr) -> str:
        return self.atoms.setdefault(expr, f"x{len(self.atoms)}")

    def _value(self, expr: Expr) -> str:
        match expr:
            case Const():
                return f"({int(expr.value)})"
            case Sum():
                terms = " + ".join(f"{c} * {self._value(atom)}" for atom, c in expr.terms)
                return f"({terms} + {expr.constant})"
            case Op("greatest" | "least", args) if expr.type == INT:
                return f"{'max' if expr.name == 'greatest' else 'min'}({', '.join(map(self._value, args))})"
            case Op("floor_divide", (a, Const(divisor))) if expr.type == INT and divisor > 0:
                return f"floor(({self._value(a)}) / {divisor})"
            case Op("remainder", (a, Const(divisor))) if expr.type == INT and divisor > 0:
                return f"(({self._value(a)}) mod {divisor})"
        return self._atom(expr)

    def _condition(self, expr: Expr, holds: bool = True) -> str:
        match expr:
            case Const():
                return "true" if bool(expr.value) == holds else "false"
            case Op("logical_not", (inner,)) if inner.type.kind == "b":
                return self._condition(inner, not holds)
            case Op("and" | "or", args):
                joint = " and " if (expr.name == "and") == holds else " or "
                return f"({joint.join(self._condition(arg, holds) for arg in args)})"
            case Op(name, (a, b)) if name in _RELATIONS and a.type == b.type == INT:
                if not holds:
                    return self._condition(algebra.negate(Op(name, (a, b), BOOL)))
                return f"0 + {self._value(a)} {_RELATIONS[name]} 0 + {self._value(b)}"
        return f"{self._atom(expr)} = {int(holds)}"

    def bounds(self) -> str:
        """What the form of each free dimension tells about it."""
        known: list[Expr] = []
        for atom in list(self.atoms):
            if atom.type == INT and algebra.is_nonnegative(atom):
                known.append(Op("less_equal", (algebra.ZERO, atom), BOOL))
            if isinstance(atom, Op) and atom.name in ("index", "remainder") and atom.type == INT:
                inside = algebra.both(algebra.le(0, atom), algebra.lt(atom, atom.args[1]))
                known.append(algebra.either(algebra.le(atom.args[1], 0), inside))
        return " and ".join(map(self._condition, known)) or "true"


def satisfiable(conditions: Iterable[Expr]) -> bool:
    """False only if the conditions certainly cannot hold together."""
    formula = Formula(conditions)
    bounds = formula.bounds()
    return _satisfiable(f"{{ [{', '.join(formula.atoms.values())}] : {formula.text} and {bounds} }}")


@lru_cache(maxsize=1 << 14)
def _satisfiable(text: str) -> bool:
    try:
        with _budget():
            return not isl.Set(text).is_empty()
    except isl.Error:
        return True


def project(conditions: Iterable[Expr], kept: Callable[[Expr], bool]) -> Expr:
    """A condition on the `kept` atoms that holds whenever some values of the others satisfy `conditions`."""
    formula = Formula(conditions)
    bounds = formula.bounds()
    parameters = {name: atom for atom, name in formula.atoms.items() if atom.type == INT and kept(atom)}
    others = ", ".join(name for name in formula.atoms.values() if name not in parameters)
    head = f"[{', '.join(parameters)}] -> {{ [{others}] : "
    try:
        with _budget():
            context = isl.Set(f"{head}{bounds} }}").params()
            shadow = isl.Set(f"{head}{formula.text} and {bounds} }}").params().gist(context).coalesce()
            build = isl.AstBuild.from_context(isl.Set.universe(shadow.get_space()))
            return _truth(_from_isl(build.expr_from_set(shadow), parameters))
    except (isl.Error, KeyError):
        return algebra.TRUE


def _truth(expr: Expr) -> Expr:
    return algebra.compare("not_equal", expr, 0) if expr.type == INT else expr


_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    **dict.fromkeys(("and_", "and_then"), lambda a, b: algebra.both(_truth(a), _truth(b))),
    **dict.fromkeys(("or_", "or_else"), lambda a, b: algebra.either(_truth(a), _truth(b))),
    "max": algebra.greatest,
    "min": algebra.least,
    "add": algebra.add,
    "sub": algebra.sub,
    "mul": algebra.mul,
    **dict.fromkeys(("div", "fdiv_q", "pdiv_q"), algebra.floordiv),
    **dict.fromkeys(("pdiv_r", "zdiv_r"), algebra.mod),
    "eq": algebra.eq,
    "le": algebra.le,
    "lt": algebra.lt,
    "ge": lambda a, b: algebra.le(b, a),
    "gt": lambda a, b: algebra.lt(b, a),
}


def _from_isl(expr: Any, parameters: dict[str, Expr]) -> Expr:
    if expr.get_type() == isl.ast_expr_type.id:
        return parameters[expr.get_id().get_name()]
    if expr.get_type() == isl.ast_expr_type.int:
        return algebra.integer(int(expr.get_val().to_python()))
    args = (_from_isl(expr.get_op_arg(k), parameters) for k in range(expr.get_op_n_arg()))
    name = expr.get_op_type().name
    return algebra.mul(next(args), -1) if name == "minus" else reduce(_BINARY[name], args)
