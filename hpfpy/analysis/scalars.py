"""Dataflow of scalar variables: liveness, and which of them a loop only reduces into."""

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Expr, For, If, Jump, Load, Op, Stmt, Store, Var, While
from hpfpy.ir.operations import REDUCTIONS
from hpfpy.ir.types import INT
from hpfpy.ir.walk import blocks, defined, evaluated, map_blocks, names, remembered, statements

Vars = frozenset[Var]


def _variables(*exprs: Expr) -> Vars:
    return frozenset(name for name in names(*exprs) if isinstance(name, Var))


@remembered
def _flow(block: Block) -> tuple[Vars, Vars]:
    """The variables read before they are assigned, and those assigned on every path to the end."""
    exposed: set[Var] = set()
    certain: set[Var] = set()
    for s in block:
        exposed |= _variables(*evaluated(s)) - certain
        inner = [_flow(body) for body in blocks(s)]
        own = {name for name in defined(s) if isinstance(name, Var)}
        exposed |= frozenset().union(*(reads for reads, _ in inner)) - certain - own
        certain |= inner[0][1] & inner[1][1] if isinstance(s, If) else set() if isinstance(s, For) else own
    return frozenset(exposed), frozenset(certain)


def exposed(block: Block) -> Vars:
    return _flow(block)[0]


def live_after(block: Block, live: Vars = frozenset()) -> dict[int, Vars]:
    """The variables that may be read after each statement, by the statement's `id`."""
    found: dict[int, Vars] = {}

    def visit(body: Block, live: Vars, jumping: Vars) -> Vars:
        for s in reversed(body):
            found[id(s)] = live
            if isinstance(s, Jump):
                live = jumping
            elif isinstance(s, If):
                live = visit(s.body, live, jumping) | visit(s.orelse, live, jumping)
            elif isinstance(s, For | While):
                live = live | exposed(s.body).difference(defined(s))
                visit(s.body, live, live)
            else:
                live = live.difference(defined(s)).union(*map(exposed, blocks(s)))
            live |= _variables(*evaluated(s))
        return live

    visit(block, live, frozenset())
    return found


def assigned(*block: Stmt) -> Vars:
    return frozenset(s.target for s in statements(block) if isinstance(s, Assign))


def reductions(*block: Stmt) -> dict[Var, str]:
    """The variables that appear only as targets of updates, all with one operation."""
    ops: dict[Var, str | None] = {}
    read: set[Var] = set()
    for s in statements(block):
        if isinstance(s, Assign):
            ops[s.target] = s.op if ops.get(s.target, s.op) == s.op else None
        read |= _variables(*((s.value,) if isinstance(s, Assign) else evaluated(s)))
    return {variable: op for variable, op in ops.items() if op and variable not in read}


def recognize_updates(block: Block, reducible: Vars) -> Block:
    """Mark `x = op(x, e)` as an update wherever reordering it keeps the promised accuracy."""
    return tuple(
        _as_update(map_blocks(s, lambda body: recognize_updates(body, reducible)), reducible) for s in block
    )


def _uncast(expr: Expr) -> Expr:
    """Look through a change of type that keeps the dtype."""
    while (
        isinstance(expr, Op) and expr.name in ("cast", "promote") and expr.args[0].type.name == expr.type.name
    ):
        expr = expr.args[0]
    return expr


def _as_update(s: Stmt, reducible: Vars) -> Stmt:
    if not isinstance(s, Assign | Store) or s.op or (found := _split(s.target, s.value, reducible)) is None:
        return s
    op, term = found
    if isinstance(s, Assign):
        ordered = s.target.type.name in ("float32", "complex64") and op in ("add", "multiply")
        if (ordered and s.target not in reducible) or (s.target.type == INT and op == "multiply"):
            return s
        return s if s.target in names(term) else Assign(s.target, term, s.span, op)
    return Store(s.target, term, s.span, op)


def _split(target: Var | Load, value: Expr, reducible: Vars) -> tuple[str, Expr] | None:
    value = _uncast(value)
    if value.type == INT and algebra.linear(value)[0].get(target) == 1:
        return ("add", algebra.sub(value, target)) if value != target else None
    if (
        isinstance(value, Op)
        and value.name == "cast"
        and target in reducible
        and value.args[0].type.kind == "f"
    ):
        narrowed = algebra.cast(target, value.args[0].type)  # A sum that starts as a Python float.
        match value.args[0]:
            case Op("add", (first, term)) if isinstance(first, Op) and first.args == getattr(
                narrowed, "args", ()
            ):
                return "add", algebra.cast(term, target.type)
    if (
        not isinstance(value, Op)
        or len(value.args) != 2
        or target.type.kind == "b"
        and value.name in ("add", "multiply")
    ):
        return None
    first, second = value.args
    if value.name == "subtract" and _uncast(first) == target and target.type.kind != "b":
        return "add", algebra.cast(Op("negative", (second,), second.type), target.type)
    if value.name in REDUCTIONS and _uncast(first) == target:
        return value.name, algebra.cast(second, target.type)
    # With a NaN about, Python's max and min are not symmetric.
    symmetric = value.name not in ("greatest", "least") or target.type.kind != "f"
    if value.name in REDUCTIONS and symmetric and _uncast(second) == target:
        return value.name, algebra.cast(first, target.type)
    return None
