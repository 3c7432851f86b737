"""`table[i].append(x)`, where only the run tells which of Python's lists that is."""

import ast
from collections import defaultdict

from hpfpy.frontend.lowering import appending, columns, containers, copies
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.numpy import scalars
from hpfpy.frontend.symbolic.values import (
    Ref,
    Retry,
    Scalar,
    Unsupported,
    Value,
    is_static,
    leaves,
    number,
    pack,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr

SURVEY = 150
"""What each list costs at an entry, in element operations."""

_SHARED = "a loop appends to the lists in a table, and uses them in another way too"


def append(cx: Context, node: ast.Call) -> Value | None:
    """None if the call is of another kind."""
    if not isinstance(node.func, ast.Attribute) or node.func.attr != "append" or node.keywords:
        return None
    base, keys = node.func.value, list[ast.expr]()
    while isinstance(base, ast.Subscript):
        keys.insert(0, base.slice)
        base = base.value
    if not (keys and cx.loops and len(node.args) == 1) or _SHARED in cx.build.hosted:
        return None
    try:
        with cx.attempt():
            table, subscripts = cx.evaluate(base), [cx.build.settle(cx.evaluate(key)) for key in keys]
            while isinstance(table, Ref) and table.form in ("list", "dict") and is_static(subscripts[0]):
                table = containers.item(cx, table, containers.key_of(cx, subscripts.pop(0)))
                if not subscripts:
                    raise Unsupported("the list is known")
            return _append(cx, table, subscripts, node.args[0])
    except Unsupported:
        return None


def _append(cx: Context, table: Value, subscripts: list[Value], item: ast.expr) -> Value:
    if not isinstance(table, Ref) or table.read is None or all(map(is_static, subscripts)):
        raise Unsupported("the list is known, or is the stretch's own")
    if type(cx.reader.object(table)) not in (list, defaultdict):
        raise Unsupported("it is no table of Python's")
    if not all(isinstance(key, Scalar) for key in leaves(*subscripts)):
        raise Unsupported("a subscript is no number")
    if table.form == "list" and len(cx.reader.object(table)) <= columns.MAX_CHOICES:
        cx.want_known(subscripts[0])
    bins = copies.part(cx, table, "bins", len(subscripts))
    if not (shape := cx.reader.pin("shape", bins.read or 0, "the size of a table")):
        raise Unsupported("the table is ragged, or holds more than lists")
    keys = [key if n is None else _checked(cx, key, n) for key, n in zip(subscripts, shape, strict=True)]
    cx.bins[bins] = table, algebra.mul(copies.length(cx, bins), SURVEY)
    return appending.append(cx, bins, pack(*keys, cx.evaluate(item)))


def _checked(cx: Context, key: Value, length: int) -> Value:
    if not isinstance(key, Scalar) or any(kind.name == "uint64" for kind in key.types):
        raise Unsupported("a subscript is no integer")
    index = cx.build.let(scalars.as_integer(key))
    is_inside = algebra.both(algebra.le(-length, index), algebra.lt(index, length))
    cx.build.require(is_inside, "IndexError", "list index out of range")
    return number(index)


def net_work(cx: Context, work: Expr | None) -> Expr | None:
    """The work, less that of finding the lists. Lowering starts again if the stretch could see them grow."""
    if not cx.bins:
        return work
    changed = {at.owner for at in cx.memory.written} | cx.appended
    rows = (Ref("list", None, read) for read, sort in cx.columns if sort == "row")
    others = [k for k, read in enumerate(cx.reader.log) if getattr(read.found, "form", "") == "list"]
    others += [ref.read or 0 for ref in (*cx.bins, *(copies.part(cx, row, "memories") for row in rows))]
    for bins, (table, cost) in cx.bins.items():
        own = bins.read or 0
        if table.identity in changed or any(cx.reader.ask("shares", own, k) for k in others if k != own):
            raise Retry(_SHARED)
        work = work and algebra.sub(work, cost)
    return work
