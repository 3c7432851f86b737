"""The bridge to isl, which no other module imports.

A `Formula` asks questions of any conditions, and may answer cautiously. A `Translator` is exact, for passes
that generate loops. Both write isl's syntax, and one reader turns isl's expressions back into the IR.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, reduce

import islpy as isl

from hpfpy.diagnostics import Span
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Block, Const, Expr, For, If, Op, Sum, Var
from hpfpy.ir.types import BOOL, INT

Set, Map, UnionSet, UnionMap = isl.Set, isl.Map, isl.UnionSet, isl.UnionMap

# Past this, a question counts as unanswered and the caller takes the cautious plan.
MAX_OPERATIONS = 30_000
LARGE = 32

_RELATIONS = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "="}
_RELATIONS |= {"not_equal": "!="}


class NotAffine(Exception):
    """An expression or a loop that the other side cannot express, or not within the budget."""


@contextmanager
def budget(operations: int = MAX_OPERATIONS) -> Iterator[None]:
    context = isl.DEFAULT_CONTEXT
    context.reset_operations()
    context.set_max_operations(operations)
    try:
        yield
    except isl.Error as error:
        raise NotAffine from error
    finally:
        context.set_max_operations(0)


def _truth(expr: Expr) -> Expr:
    return algebra.compare("not_equal", expr, 0) if expr.type == INT else expr


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("and_", "and_then"), lambda *args: algebra.both(*map(_truth, args))),
    **dict.fromkeys(("or_", "or_else"), lambda *args: algebra.either(*map(_truth, args))),
    **dict.fromkeys(("cond", "select"), lambda test, a, b: algebra.select(_truth(test), a, b)),
    **dict.fromkeys(("div", "fdiv_q", "pdiv_q"), algebra.floordiv),
    **dict.fromkeys(("pdiv_r", "zdiv_r"), algebra.mod),
    "max": lambda *args: reduce(algebra.greatest, args),
    "min": lambda *args: reduce(algebra.least, args),
    "minus": lambda a: algebra.mul(a, -1),
    "add": algebra.add,
    "sub": algebra.sub,
    "mul": algebra.mul,
    "eq": algebra.eq,
    "le": algebra.le,
    "lt": algebra.lt,
    "ge": lambda a, b: algebra.le(b, a),
    "gt": lambda a, b: algebra.lt(b, a),
}


def _whole(value: isl.Val) -> int:
    if (text := value.to_str()) is None:  # Printing counts towards the budget too, and raises nothing.
        raise NotAffine
    return int(text)


def _read(expr: isl.AstExpr, scope: Mapping[str, Expr]) -> Expr:
    if expr.get_type() == isl.ast_expr_type.id:
        return scope[expr.get_id().get_name()]
    if expr.get_type() == isl.ast_expr_type.int:
        return algebra.integer(_whole(expr.get_val()))
    args = (_read(expr.get_op_arg(k), scope) for k in range(expr.get_op_n_arg()))
    return _OPERATIONS[expr.get_op_type().name](*args)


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
        with budget():
            return not isl.Set(text).is_empty()
    except NotAffine:
        return True


def project(conditions: Iterable[Expr], kept: Callable[[Expr], bool]) -> Expr:
    """A condition on the `kept` atoms that holds whenever some values of the others satisfy `conditions`."""
    formula = Formula(conditions)
    bounds = formula.bounds()
    parameters = {name: atom for atom, name in formula.atoms.items() if atom.type == INT and kept(atom)}
    others = ", ".join(name for name in formula.atoms.values() if name not in parameters)
    head = f"[{', '.join(parameters)}] -> {{ [{others}] : "
    return _shadow(f"{head}{formula.text} and {bounds} }}", f"{head}{bounds} }}", tuple(parameters.items()))


@lru_cache(maxsize=1 << 12)
def _shadow(text: str, known: str, parameters: tuple[tuple[str, Expr], ...]) -> Expr:
    try:
        with budget():
            shadow = isl.Set(text).params().gist(isl.Set(known).params()).coalesce()
            build = isl.AstBuild.from_context(isl.Set.universe(shadow.get_space()))
            return _truth(_read(build.expr_from_set(shadow), dict(parameters)))
    except (NotAffine, KeyError):
        return algebra.TRUE


def outer_band(domain: isl.UnionSet, dependences: isl.UnionMap, most: int) -> dict[str, list[isl.Aff]]:
    """Each statement's coordinates in the outermost permutable band, with no coefficient above `most`.

    Raises NotAffine unless that has two dims or more. Statements that never run are left out.
    """
    context = isl.DEFAULT_CONTEXT
    context.set_schedule_whole_component(1)
    context.set_schedule_separate_components(0)
    context.set_schedule_max_coefficient(most)
    constraints = isl.ScheduleConstraints.on_domain(domain).set_validity(dependences)
    node = constraints.set_proximity(dependences).compute_schedule().get_root().get_child(0)
    if node.get_type() != isl.schedule_node_type.band or node.band_n_member() < 2:
        raise NotAffine
    schedule = node.band_get_partial_schedule()
    functions: dict[str, list[isl.Aff]] = {}
    for dim in range(node.band_n_member()):
        pieces = schedule.get_union_pw_aff(dim).get_pw_aff_list()
        for piece in map(pieces.get_at, range(len(pieces))):
            for _, function in piece.get_pieces()[:1]:
                name = piece.get_domain_space().get_tuple_name(isl.dim_type.set)
                functions.setdefault(name, []).append(function)
    return functions


def loops_of(schedule: isl.UnionMap, context: isl.Set, options: str) -> isl.AstNode:
    """The tree that runs instances in the order of `schedule`, for parameters in `context`."""
    build = isl.AstBuild.from_context(context).set_options(isl.UnionMap(options))
    return build.node_from_schedule_map(schedule)


class Translator:
    """Writes isl's syntax and reads its results. Integer atoms that are `invariant` become parameters.

    Loop indices are named by their depth, which keeps users' names out of isl.
    """

    def __init__(self, invariant: Callable[[Expr], bool]) -> None:
        self.invariant = invariant
        self.parameters: dict[Expr, str] = {}
        self.loops = 0

    def value(self, expr: Expr, indices: Collection[Var] = ()) -> str:
        if expr.type != INT:
            raise NotAffine
        match expr:
            case Const():
                return self._constant(expr.value)
            case Sum():
                terms = (f"{weight} * {self.value(atom, indices)}" for atom, weight in expr.terms)
                return f"({' + '.join(terms)} + {self._constant(expr.constant)})"
            case Var() if expr in indices:
                return f"i{list(indices).index(expr)}"
            case _ if self.invariant(expr):
                return self.parameters.setdefault(expr, f"p{len(self.parameters)}")
            case Op("greatest" | "least", (a, b)):
                name = "max" if expr.name == "greatest" else "min"
                return f"{name}({self.value(a, indices)}, {self.value(b, indices)})"
            case Op("floor_divide", (a, Const(divisor))) if divisor > 0:
                return f"floor({self.value(a, indices)} / {divisor})"
        raise NotAffine

    def _constant(self, value: int) -> str:
        """A large one is a parameter. As a number, it can stall isl's scheduler, whatever the budget."""
        if abs(value) < LARGE:
            return f"({value})"
        known = (int(atom.value.real) for atom in self.parameters if isinstance(atom, Const))
        base = next((c for c in known if abs(c - abs(value)) < LARGE // 2), abs(value))
        name = self.parameters.setdefault(algebra.integer(base), f"p{len(self.parameters)}")
        return f"({'-' * (value < 0)}({name} + {abs(value) - base}))"

    def condition(self, expr: Expr, indices: Collection[Var] = ()) -> str:
        match expr:
            case Const():
                return "true" if expr.value else "false"
            case Op("and" | "or", args):
                return f"({f' {expr.name} '.join(self.condition(arg, indices) for arg in args)})"
            case Op("not_equal", (a, b)) if a.type == b.type == INT:
                return self.condition(algebra.either(algebra.lt(a, b), algebra.lt(b, a)), indices)
            case Op(name, (a, b)) if name in _RELATIONS:
                return f"0 + {self.value(a, indices)} {_RELATIONS[name]} 0 + {self.value(b, indices)}"
        raise NotAffine

    def declared(self, text: str) -> str:
        """The text of a set or map, with its parameters."""
        return f"[{', '.join(self.parameters.values())}] -> {{ {text} }}"

    def affine(self, function: isl.Aff, indices: Collection[Var]) -> Expr:
        """A function with integer coefficients."""
        atoms = {name: atom for atom, name in self.parameters.items()}
        kind = isl.dim_type
        if function.dim(kind.div) or not function.get_denominator_val().is_one():
            raise NotAffine
        terms: list[tuple[Expr | int, isl.Val]] = [(1, function.get_constant_val())]
        terms += [(index, function.get_coefficient_val(kind.in_, k)) for k, index in enumerate(indices)]
        terms += [
            (atoms[function.get_dim_name(kind.param, k)], function.get_coefficient_val(kind.param, k))
            for k in range(function.dim(kind.param))
        ]
        return algebra.weighted((atom, _whole(weight)) for atom, weight in terms)

    def test(self, wanted: isl.Set, context: isl.Set) -> Expr:
        """Whether the parameters, known to be in `context`, are in `wanted`."""
        wanted = wanted.align_params(context.get_space())
        build = isl.AstBuild.from_context(context.align_params(wanted.get_space()))
        return _truth(self._expression(build.expr_from_set(wanted.coalesce()), {}))

    def hull(self, points: isl.Set) -> tuple[tuple[Expr, Expr], ...]:
        return tuple(self.extent(points, axis) for axis in range(points.dim(isl.dim_type.set)))

    def extent(self, points: isl.Set, axis: int) -> tuple[Expr, Expr]:
        """A half-open range that holds a coordinate, for parameters at which there are points.

        Rational projection gives the bounds far sooner than integer programming, and all but as tight.
        """
        kind, x = isl.dim_type.set, Var("x.", INT)
        line = points.remove_dims(kind, axis + 1, points.dim(kind) - axis - 1).remove_dims(kind, 0, axis)
        firsts, lasts = [], []
        for piece in line.remove_divs().coalesce().get_basic_sets():
            lows, highs = [], []
            for constraint in piece.remove_redundancies().get_constraints():
                terms, offset = algebra.linear(self.affine(constraint.get_aff(), [x]))
                weight, rest = terms.pop(x, 0), algebra.from_linear(terms, offset)
                for sign in (1, -1) if constraint.is_equality() else (1,):
                    if sign * weight > 0:
                        lows.append(algebra.mul(algebra.floordiv(algebra.mul(rest, sign), abs(weight)), -1))
                    elif weight:
                        highs.append(algebra.floordiv(algebra.mul(rest, sign), abs(weight)))
            firsts.append(reduce(algebra.greatest, lows))
            lasts.append(reduce(algebra.least, highs))
        return reduce(algebra.least, firsts), algebra.add(reduce(algebra.greatest, lasts), 1)

    def _expression(self, expr: isl.AstExpr, scope: Mapping[str, Expr]) -> Expr:
        return _read(expr, {name: atom for atom, name in self.parameters.items()} | dict(scope))

    def code(self, tree: isl.AstNode, instance: Callable[[str, list[Expr]], Block], span: Span) -> Block:
        """Generated loops. `instance` gives the body of a named statement at some indices."""

        def visit(node: isl.AstNode, scope: dict[str, Expr]) -> Block:
            match node.get_type():
                case isl.ast_node_type.block:
                    children = node.block_get_children()
                    return tuple(s for k in range(len(children)) for s in visit(children.get_at(k), scope))
                case isl.ast_node_type.if_:
                    condition = _truth(self._expression(node.if_get_cond(), scope))
                    orelse = visit(node.if_get_else_node(), scope) if node.if_has_else_node() else ()
                    return (If(condition, visit(node.if_get_then_node(), scope), orelse, span),)
                case isl.ast_node_type.for_:
                    return loop(node, scope)
            call = node.user_get_expr()
            at = [self._expression(call.get_op_arg(k), scope) for k in range(1, call.get_op_n_arg())]
            return instance(call.get_op_arg(0).get_id().get_name(), at)

        def loop(node: isl.AstNode, scope: dict[str, Expr]) -> Block:
            name, start = node.for_get_iterator().get_id().get_name(), node.for_get_init()
            first = self._expression(start, scope)
            if node.for_is_degenerate():
                return visit(node.for_get_body(), scope | {name: first})
            bound = node.for_get_cond()
            if self._expression(node.for_get_inc(), scope) != algebra.ONE:
                raise NotAffine
            inclusive = bound.get_op_type() == isl.ast_expr_op_type.le
            stop = algebra.add(self._expression(bound.get_op_arg(1), scope), int(inclusive))
            self.loops += 1
            index = Var(f"{name}.{self.loops}", INT, small=True)
            return (For(index, first, stop, visit(node.for_get_body(), scope | {name: index}), span),)

        return visit(tree, {})
