"""Floating-point reductions: sums go block by block, products in order, and extrema as integers."""

from dataclasses import replace

from hpfpy.analysis import scalars
from hpfpy.ir.nodes import Assign, Block, Expr, For, Op, Stmt, Var
from hpfpy.ir.operations import REDUCTIONS, identity
from hpfpy.ir.types import Type
from hpfpy.ir.walk import jumps, map_blocks, replace_statements
from hpfpy.transform.blocking import strips
from hpfpy.transform.interchange import is_innermost, is_short

# The iterations of an outer loop in a block. Vector loops have longer blocks, which the C writer forms.
OUTER_BLOCK = 256


def parts_of(variable: Var, label: str) -> dict[Var, Op | Var]:
    """Real variables for the parts of a variable, named after `label`, with what each stands for."""
    if variable.type.kind != "c":
        return {Var(f"{variable.name}.{label}", variable.type): variable}
    real = Type("float32" if variable.type.name == "complex64" else "float64")
    return {Var(f"{variable.name}.{label}.{p}", real): Op(p, (variable,), real) for p in ("real", "imag")}


def block_sums(block: Block) -> Block:
    """Block the sums of outer loops, and split complex sums into real ones, which vectorize."""
    result: list[Stmt] = []
    for s in block:
        if not isinstance(s, For) or is_short(s) or jumps(s.body):
            result.append(map_blocks(s, block_sums))
            continue
        kinds = "c" if is_innermost(s) else "fc"
        sums = [v for v, op in scalars.reductions(s).items() if op == "add" and v.type.kind in kinds]
        parts = {v: list(parts_of(v, s.index.name)) for v in sums}
        loop = replace(s, body=block_sums(_into_parts(s.body, parts)))
        before = [
            Assign(part, identity("add", part.type), s.span) for group in parts.values() for part in group
        ]
        after = [
            Assign(v, Op("complex", tuple(group), v.type) if group[1:] else group[0], s.span, "add")
            for v, group in parts.items()
        ]
        if sums and not is_innermost(s):
            outer, (low, high) = strips(f"{s.index.name}.sum", (s.start, s.stop), OUTER_BLOCK, s)
            body = (*outer.body, *before, replace(loop, start=low, stop=high), *after)
            result.append(replace(outer, body=body))
        else:
            result += (*before, loop, *after)
    return tuple(result)


def _into_parts(block: Block, parts: dict[Var, list[Var]]) -> Block:
    result: list[Stmt] = []
    for s in block:
        if not isinstance(s, Assign) or s.target not in parts:
            result.append(map_blocks(s, lambda body: _into_parts(body, parts)))
        elif len(group := parts[s.target]) == 1:
            result.append(replace(s, target=group[0]))
        else:
            result.append(Assign(term := Var(f"{s.target.name}.term", s.target.type), s.value, s.span))
            values = parts_of(term, "").values()
            result += [Assign(part, value, s.span, "add") for part, value in zip(group, values, strict=True)]
    return tuple(result)


def order_products(loop: For) -> Block:
    """Keep products out of vector lanes. Large factors in one and small ones in the next would give NaN."""
    found = scalars.reductions(loop).items()
    products = {v for v, op in found if op == "multiply" and v.type.kind in "fc"}

    def in_order(s: Stmt) -> Stmt | None:
        if isinstance(s, Assign) and s.target in products:
            return Assign(s.target, Op("multiply", (s.target, s.value), s.target.type), s.span)
        return None

    if not products:
        return (loop,)
    return (replace(loop, body=replace_statements(loop.body, in_order), independent=False),)


def rank_extrema(loop: For) -> Block:
    """Find extrema among integers that are ordered as the floats are.

    Any C compiler vectorizes that, and a NaN needs no test in the chain: it is ranked first or last.
    """
    found = scalars.reductions(loop).items()
    ops = {v: op for v, op in found if v.type.kind == "f" and REDUCTIONS[op] in ("max", "min")}
    ranks = {v: Var(f"{v.name}.rank", Type(v.type.name.replace("float", "int"))) for v in ops}

    def ranked(variable: Var, value: Expr) -> Op:
        name = "rank_nan_last" if ops[variable] in ("maximum", "least") else "rank_nan_first"
        match value:
            case Op("absolute" | "fabs", (real,)) if real.type.kind == "f" and name == "rank_nan_last":
                name = "rank_magnitude"
        return Op(name, (value,), ranks[variable].type)

    def on_ranks(s: Stmt) -> Stmt | None:
        if isinstance(s, Assign) and s.target in ops:
            return replace(s, target=ranks[s.target], value=ranked(s.target, s.value))
        return None

    return (
        *(Assign(ranks[v], ranked(v, identity(op, v.type)), loop.span) for v, op in ops.items()),
        replace(loop, body=replace_statements(loop.body, on_ranks)),
        *(Assign(v, Op("unrank", (ranks[v],), v.type), loop.span, op) for v, op in ops.items()),
    )
