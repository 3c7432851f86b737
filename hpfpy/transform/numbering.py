"""Scalars that are computed twice, and checks that a loop repeats."""

from dataclasses import replace

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Check, Expr, For, Host, Op, Python, Stmt, Var
from hpfpy.ir.walk import (
    Name,
    blocks,
    effects,
    jumps,
    loads,
    map_blocks,
    names,
    replacing,
    rewrite_statement,
    statements,
    subexpressions,
)

# How many values are remembered.
WINDOW = 48

# By the text of a value, which tells 0.0 from -0.0: what stands for it, and the names that must not change.
Known = dict[str, tuple[Expr, frozenset[Name]]]


def number_values(block: Block, known: Known | None = None) -> Block:
    """Read the first variable that holds a value instead of later ones, so that kernels can share work."""
    known = dict(known or {})
    copies: dict[Var, Expr] = {}
    result: list[Stmt] = []
    for s in block:
        changed = effects(s).writes
        known = {text: entry for text, entry in list(known.items())[-WINDOW:] if not entry[1] & changed}
        copies = {v: e for v, e in list(copies.items())[-WINDOW:] if not names(v, e) & changed}
        s = rewrite_statement(s, replacing(copies)) if copies else s
        if blocks(s):
            s = map_blocks(s, lambda body, known=known: number_values(body, known))  # type: ignore[misc]
        elif isinstance(s, Check) and _is_plain(s.condition):
            if (text := f"holds {s.condition!r}") in known:
                continue
            known[text] = (algebra.TRUE, frozenset(names(s.condition)))
        elif isinstance(s, Assign) and not s.op and _is_plain(s.value) and s.target not in names(s.value):
            first, _ = known.setdefault(repr(s.value), (s.target, frozenset(names(s.target, s.value))))
            if s.target.type.kind == "f" and isinstance(s.value, Op):
                copies[s.target] = s.value if _only_renames(s.value) else first
        result.append(s)
    return tuple(result)


def _is_plain(expr: Expr) -> bool:
    return not loads(expr) and not any(isinstance(e, Python) for e in subexpressions(expr))


def _only_renames(value: Op) -> bool:
    """Whether it is a Python float becoming a NumPy one, or the reverse, which is nothing in C."""
    inner = value.args[0]
    return value.name in ("cast", "promote") and isinstance(inner, Var) and inner.type.name == value.type.name


def lift_checks(block: Block) -> Block:
    """Test once, before a loop that prints nothing, what every iteration would test alike."""
    result: list[Stmt] = []
    for statement in block:
        s = map_blocks(statement, lift_checks)
        if isinstance(s, For) and (lifted := _invariant_checks(s)):
            empty = algebra.le(s.stop, s.start)
            result += [replace(check, condition=algebra.either(empty, check.condition)) for check in lifted]
            s = replace(s, body=tuple(inner for inner in s.body if not any(inner is c for c in lifted)))
        result.append(s)
    return tuple(result)


def _invariant_checks(loop: For) -> list[Check]:
    """Those before the first that varies, which a later one may rely on."""
    if not any(isinstance(s, Check) for s in loop.body) or jumps(loop.body) or loads(loop.start, loop.stop):
        return []
    if any(isinstance(s, Host) for s in statements(loop.body)):
        return []
    variant, found = effects(loop).writes, []
    for s in loop.body:
        if isinstance(s, Check) and _is_plain(s.condition) and not names(s.condition) & variant:
            found.append(s)
        elif any(isinstance(inner, Check) for inner in statements((s,))):
            break
    return found
