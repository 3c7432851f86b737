"""Lowering loops, unrolled or not."""

import ast
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from hpfpy.frontend.directives.nodes import Independent, OnHome
from hpfpy.frontend.lowering import access, constructs, control, exits, growing, sequences
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.control import Flow
from hpfpy.frontend.lowering.liveness import assigned, has_jumps, used
from hpfpy.frontend.symbolic.values import (
    Array,
    Ref,
    Scalar,
    Sequence,
    Sliced,
    Suspend,
    Unreachable,
    Unsupported,
    Value,
    number,
    pack,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Expr, For, Load, Stmt, Var, While
from hpfpy.ir.operations import UFUNCS
from hpfpy.ir.walk import names, statements
from hpfpy_runtime.rewriting.control import Suite, own_nodes

# A constant range is unrolled if it is this short, and the nest around it then has this many syntax nodes.
MAX_UNROLLED_RANGE, MAX_UNROLLED_NODES = 16, 2500
MAX_COPIES = 256
"""No statement of the user's is unrolled more often than this, by all the loops around it."""

MAX_NESTS, FEW_COPIES = 240, 4
"""Past a few copies, unrolling makes no more array operations than this: they take too long to compile."""

MAX_ARRAYS = 700
"""Nor do even a few copies make more arrays than this, with the loops inside them."""

MAX_LOWERED = 2500
"""The same for statements, the prelude's included, unless the loop cannot be compiled otherwise."""

_TOO_LARGE = "the loop is too large to unroll"


def body_of(cx: Context, node: ast.For | ast.While) -> Suite:
    """Steps end each loop with a `continue`."""
    return node.body[:-1] if cx.frame is cx.root else node.body


def _flow(cx: Context, node: ast.For | ast.While) -> Flow:
    liveness, written = cx.frame.definition.liveness, assigned(node)
    live = liveness.before[node.body[0]] - assigned(getattr(node, "target", ast.Pass()))
    rebound = assigned(*(s for s in node.body if isinstance(s, ast.Assign)))
    sets = (
        written,
        written - liveness.head[node],
        written - liveness.after[node],
        written & live & used(*node.body),
        rebound,
        written - live,
    )
    return Flow(*map(cx.locations, sets))


def _yield_to_signals(cx: Context, loop: For | While) -> None:
    is_timed = isinstance(loop, While) or any(isinstance(s, Alloc) for s in statements(loop.body))
    if cx.request.stepwise and is_timed and not cx.loops and cx.frame.function is not None:
        raise Unsupported("a signal handler must get a turn in each step")


def _as_written(cx: Context, node: ast.For | ast.While) -> Suite:
    return cx.definition.steps.plain[node] if cx.frame is cx.root else node.body


def _require_pythons_lists(cx: Context, node: ast.For | ast.While) -> None:
    """Only a list that Python has can grow in a loop. To see that now spares lowering the loop in vain."""
    if cx.loops or cx.frame.function is None:
        return
    for name in set(constructs.grown(constructs.unswitched(*_as_written(cx, node)))) - assigned(node):
        if isinstance(held := cx.memory.env.get(cx.locate(name)), Ref) and held.read is None:
            raise Suspend("a list that compiled code has made grows in a loop")


def _own_lists(cx: Context, node: ast.For) -> Counter[Ref]:
    """The stretch's own lists that the loop appends to, each with how often it may in a turn.

    Python can make those of an outermost loop, and usually needs them afterwards.
    """
    if cx.frame.function is None or (cx.frame is cx.root and not cx.loops):
        return Counter()
    names = (
        name for name in constructs.grown(own_nodes(*_as_written(cx, node))) if name not in assigned(node)
    )
    held = (cx.memory.env.get(cx.locate(name)) for name in names)
    return Counter(ref for ref in held if isinstance(ref, Ref) and growing.may_grow(cx, ref))


def lower_while(cx: Context, node: ast.While) -> None:
    _require_pythons_lists(cx, node)
    span = cx.build.span
    body, state = control.loop(cx, node, _flow(cx, node), (), lambda: cx.suite(body_of(cx, node)))
    _yield_to_signals(cx, loop := While(body, span))
    exits.emit_loop(cx, loop, state)
    if not state.left:
        raise Unreachable


def lower_for(cx: Context, node: ast.For, iterable: Value) -> None:
    directives = cx.frame.definition.unit.directives_of(node) if cx.frame.function else ()
    independent = next((d for d in directives if isinstance(d, Independent)), None)
    home = next((d.reference for d in directives if isinstance(d, OnHome)), None)
    sequence, homes = walked(cx, iterable), list[Load]()

    def body(position: Expr, item: Value | None = None) -> None:
        if cx.frame is cx.root:  # If Python takes over inside the loop, it needs to know what is left.
            cx.memory.env[cursor] = sequences.rest_of(sequence, algebra.add(position, 1))
            cx.memory.written[cursor] = cx.definition.steps.positions[node]
        # In a cell, a variable that outlives the loop would hide that it follows the index.
        cx.memory.cells = {at: cell for at, cell in cx.memory.cells.items() if at not in counters}
        cx.store(node.target, item or sequence.item(position))
        if independent:
            _privatize(cx, independent)
        if isinstance(home, ast.Subscript):
            homes[:] = _home(cx, home)
        cx.suite(body_of(cx, node))

    flow, counters = _flow(cx, node), cx.locations(assigned(node.target) - assigned(*node.body))
    if cx.frame is cx.root:
        cursor = cx.locate(ast.unparse(node.iter))
        flow = Flow(
            flow.assigned | {cursor}, flow.dead_between | {cursor}, flow.dead_after | {cursor}, *flow[3:]
        )
    (form, factors), breaks = sequence.spelled, any(isinstance(s, ast.Break) for s in own_nodes(*node.body))
    if form in ("product", "combinations") and not breaks:
        _nest(cx, node, factors, flow, partial(body, algebra.ZERO), bool(independent), form != "product")
        return
    limit = 0 if independent or has_jumps(body_of(cx, node)) else _unroll_limit(cx, node, sequence)
    each: Callable[[Expr], None] = body
    if (site := ("unroll", cx.inlining, node.lineno, node.col_offset)) in cx.build.hosted:
        limit = MAX_UNROLLED_RANGE
        cx.build.assumptions.pin(sequence.length)
    elif not (independent or has_jumps(body_of(cx, node))) and _could_be_short(cx, sequence):
        each = partial(_offering, cx, site, body)
    if not unroll(cx, sequence, body, limit, _counts(sequence) and site not in cx.build.hosted):
        lists = _own_lists(cx, node)
        if each is body and not lists:  # Otherwise it may yet be unrolled.
            _require_pythons_lists(cx, node)
        name = next((n.id for n in ast.walk(node.target) if isinstance(n, ast.Name)), "k")
        can_peel = not (independent or has_jumps(body_of(cx, node)) or lists)
        with growing.reserved(cx, lists, sequence.length, ("dtype", *site[1:])):
            loop, state = (_peeling if can_peel else roll)(cx, node, sequence, flow, each, name)
        _yield_to_signals(cx, loop)
        exits.emit_loop(cx, replace(loop, asserted=bool(independent), home=next(iter(homes), None)), state)


def _peeling(
    cx: Context, site: Hashable, sequence: Sequence, flow: Flow, body: Callable[[Expr], None], name: str
) -> tuple[For, control.OpenLoop]:
    """As `roll`, but after the first iteration if that changes the kind of a variable, as from a row of a
    matrix to a new vector. Of an outermost loop, it is Python that runs that iteration, if that helps."""
    try:
        with cx.attempt():
            return roll(cx, site, sequence, flow, body, name)
    except Suspend as problem:
        is_pythons = cx.frame is cx.root and not cx.loops and not isinstance(problem, Sliced)
        if is_pythons or cx.frame.function is None or not cx.build.holds(algebra.lt(0, sequence.length)):
            raise
    with cx.seal():
        body(algebra.ZERO)
    rest = sequences.rest_of(sequence, algebra.ONE)
    if rest is sequence:
        raise Suspend
    return roll(cx, site, rest, flow, lambda position: body(algebra.add(position, 1)), name)


def _could_be_short(cx: Context, sequence: Sequence) -> bool:
    is_short = algebra.le(sequence.length, MAX_UNROLLED_RANGE)
    return cx.frame.function is not None and bool(cx.build.assumptions.on_entry(is_short))


def _offering(cx: Context, site: Hashable, body: Callable[[Expr], None], position: Expr) -> None:
    """Lower the body, which may ask for the loop to be unrolled: see `Context.unrollable`."""
    indices = {name for name in names(position) if name in cx.build.stepping} - cx.unrollable.keys()
    cx.unrollable |= dict.fromkeys(indices, site)
    try:
        body(position)
    finally:
        for index in indices:
            cx.unrollable.pop(index, None)


def _nest(
    cx: Context,
    node: ast.For,
    factors: tuple[Value, ...],
    flow: Flow,
    body: Callable[[Value], None],
    asserted: bool,
    ascends: bool,
    *outer: Value,
) -> None:
    """A loop for each factor of a product. If it `ascends`, the next starts after this one's position."""
    if not factors:
        body(pack(*outer))
        return
    walk, inner = walked(cx, factors[0]), flow._replace(dead_after=flow.dead_between)

    def rest(position: Expr) -> None:
        later = tuple(sequences.after(walk, position) if ascends else factor for factor in factors[1:])
        _nest(cx, node, later, inner, body, asserted, ascends, *outer, walk.item(position))

    loop, state = roll(cx, (node, len(outer)), walk, flow, rest, "ijklmn"[min(len(outer), 5)])
    exits.emit_loop(cx, replace(loop, asserted=asserted), state)


def walked(cx: Context, iterable: Value) -> Sequence:
    sequence = sequences.as_sequence(cx.build, access.iterable(cx, cx.build.settle(iterable)))
    if sequence is None:
        raise Unsupported("a Python object is iterated over")
    return sequence


def unroll(
    cx: Context, sequence: Sequence, body: Callable[[Expr], None], limit: int, is_optional: bool = False
) -> bool:
    """Lower the body for each position, if there are at most `limit`, and it never leaves for Python."""
    build, span, outer = cx.build, cx.build.span, cx.unrolled
    length = algebra.constant(build.assumptions.canonical(sequence.length))
    is_users = cx.frame.function is not None
    if length is None or length > limit or build.is_large or (is_users and outer * length > MAX_COPIES):
        return False
    cx.unrolled *= max(length, 1) if is_users else 1
    try:
        with cx.attempt(), cx.seal():
            mark, before = len(build.block), build.lowered
            for k in range(length):
                build.span = span
                body(algebra.integer(k))
                if is_users and k == 0:
                    copy = build.block[mark:]
                    lowered = (is_optional or _stands_alone(cx, copy)) * (build.lowered - before)
                    if _is_too_large(copy, lowered, outer * length):
                        raise Unsupported(_TOO_LARGE)
            if length > 0 and not _counts(sequence):
                _check_length(sequence)
    except Unsupported as problem:
        is_long = str(problem) == _TOO_LARGE and _walks_pythons_list(sequence)
        if not is_users or not (_counts(sequence) or _walks_array(sequence) or is_long):
            raise
        return False
    finally:
        cx.unrolled = outer
    return True


def _stands_alone(cx: Context, copy: list[Stmt]) -> bool:
    """Whether a turn of a script's loop has loops of its own, so that Python may as well run this one."""
    indices = (s.index for s in statements(copy) if isinstance(s, For))
    return not cx.request.is_declared and not cx.build.stepping.isdisjoint(indices)


def _is_too_large(copy: list[Stmt], lowered: int, copies: int) -> bool:
    nests, arrays = sum(isinstance(s, For) for s in copy), sum(isinstance(s, Alloc) for s in statements(copy))
    if copies > FEW_COPIES and (copies * nests > MAX_NESTS or copies * lowered > MAX_LOWERED):
        return True
    return copies > 1 and copies * arrays > MAX_ARRAYS


def _check_length(sequence: Sequence) -> None:
    """A list that has grown in the last iteration would have had another. Its items say so when asked."""
    sequence.item(algebra.ZERO)


def roll(
    cx: Context, site: Hashable, sequence: Sequence, flow: Flow, body: Callable[[Expr], None], name: str = "k"
) -> tuple[For, control.OpenLoop]:
    """The loop, for the caller to emit."""
    build, span = cx.build, cx.build.span
    counts = sequence.spelled[0] == "range" and sequence.spelled[1][2] == number(1)
    start = sequences.bounds(sequence)[0] if counts else algebra.ZERO
    hint = name.rpartition(".")[2].lstrip("_") or "step"
    index = build.counter(hint if counts else "k", algebra.is_nonnegative(start))
    if cx.frame.function is not None and not _is_near_zero(cx, start):
        index = replace(index, small=False)
    (build.searching if cx.frame.function is None else build.stepping).add(index)
    stop = algebra.add(start, sequence.length)
    facts = (algebra.le(start, index), algebra.lt(index, stop))
    block, state = control.loop(cx, site, flow, facts, lambda: body(algebra.sub(index, start)), index)
    return For(index, start, stop, block, span), state


def _is_near_zero(cx: Context, start: Expr) -> bool:
    terms, offset = algebra.linear(start)
    if abs(offset) < 2**20 and all(isinstance(name, Var) and name.small for name in names(*terms)):
        return True
    is_near = algebra.both(algebra.lt(-(2**31), start), algebra.lt(start, 2**31))
    return bool(cx.build.assumptions.on_entry(is_near)) and cx.build.assumptions.holds(is_near)


def _unroll_limit(cx: Context, node: ast.For, sequence: Sequence) -> int:
    """Unrolling pays where it makes subscripts or items constant, or lets a chain of arrays fuse."""
    if cx.frame.function is None or not _counts(sequence):
        return sequences.MAX_UNROLL
    body = _as_written(cx, node)
    if sequence.spelled[0] == "range" and not assigned(node.target) & used(*body) and not _is_pointwise(body):
        return 0
    size = cx.unrolled * sum(1 for statement in (node.target, *body) for _ in ast.walk(statement))
    return min(MAX_UNROLLED_RANGE, MAX_UNROLLED_NODES // size)


def _home(cx: Context, reference: ast.Subscript) -> list[Load]:
    try:
        with cx.attempt(Unreachable), cx.build.nested(), cx.seal():
            cx.eagerly = False
            value = cx.evaluate(reference)
    except (Unsupported, Unreachable):
        return []  # It is only advice.
    element = (
        value.at((algebra.ZERO,) * value.ndim) if isinstance(value, Array) else getattr(value, "expr", None)
    )
    return [element] if isinstance(element, Load) else []


def _privatize(cx: Context, directive: Independent) -> None:
    for at in cx.locations(frozenset(directive.new)):
        if isinstance(array := cx.memory.get(at), Array):
            cx.build.target = at.key
            cx.memory.env[at] = replace(
                cx.build.allocate(array.shape, array.element), fresh=False, derived=False
            )
            cx.loops[-1].private.add(at)
    cells = (cx.memory.cells.get(at) for at in cx.locations(frozenset(directive.reductions)))
    cx.build.reducible |= {
        cell.expr for cell in cells if isinstance(cell, Scalar) and isinstance(cell.expr, Var)
    }


def _is_pointwise(body: Suite) -> bool:
    """Whether the statements only rebind names, with no subscripts and no calls but of NumPy's ufuncs."""
    inside = list(own_nodes(*body))
    called = (ast.unparse(node.func) for node in inside if isinstance(node, ast.Call))
    return (
        all(isinstance(statement, ast.Assign | ast.AugAssign) for statement in body)
        and not any(isinstance(node, ast.Subscript | ast.MatMult) for node in inside)
        and all(name.removeprefix("np.") in UFUNCS for name in called)
    )


def _walks_array(iterable: Value) -> bool:
    if isinstance(iterable, Sequence):
        return any(map(_walks_array, iterable.spelled[1][:1]))
    return isinstance(iterable, Array)


def _walks_pythons_list(iterable: Value) -> bool:
    if isinstance(iterable, Sequence):
        return any(map(_walks_pythons_list, iterable.spelled[1]))
    return isinstance(iterable, Ref) and iterable.read is not None


def _counts(iterable: Value) -> bool:
    """Whether the items are those of a range, or of an array that is not constant."""
    if isinstance(iterable, Sequence):
        return iterable.spelled[0] == "range" or any(map(_counts, iterable.spelled[1][:1]))
    return isinstance(iterable, Array) and iterable.buffer.values is None
