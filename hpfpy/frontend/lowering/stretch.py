"""Finding the stretch: lowering the steps of Python's frame for as long as they are on the closed list.

A statement is tried whole. If that fails, its steps are, and Python takes over at the first that does.
"""

import ast
from itertools import takewhile

from hpfpy.frontend.directives.nodes import Serial
from hpfpy.frontend.lowering import constructs, exits, expressions, forks, generators, loops, statements
from hpfpy.frontend.lowering.context import Checkpoint, Context
from hpfpy.frontend.lowering.memory import Env
from hpfpy.frontend.symbolic.values import (
    Array,
    Failure,
    Items,
    Scalar,
    Selection,
    Sequence,
    Suspend,
    Unreachable,
    Unsupported,
    Unsure,
    Value,
)
from hpfpy_runtime.rewriting.control import LOOPS, Suite, own_nodes, suites
from hpfpy_runtime.rewriting.steps import End

_TRANSFERS = (ast.Return, ast.Raise, ast.Assert)


class _Reentered(Exception):
    """Python will come back to the head of a loop, so the stretch that holds it must start there."""


def lower_from(cx: Context, position: int) -> None:
    """Raises `Unreachable`, since every path ends in an exit."""
    steps = cx.definition.steps
    places = _places(steps.body, None)
    step: ast.stmt | None = steps.nodes[position]
    assert step is not None
    cx.open(before=step.lineno)
    skip = 0
    while step is not None:  # Only the arms of an `if` can be run to their ends.
        suite, parent = places[step]
        lower_suite(cx, suite[suite.index(step) + skip :])
        step, skip = parent, 1


def _places(suite: Suite, parent: ast.stmt | None) -> dict[ast.stmt, tuple[Suite, ast.stmt | None]]:
    found = dict.fromkeys(suite, (suite, parent))
    for step in suite:
        for place in suites(step):
            found |= _places(getattr(*place), step)
    return found


def lower_suite(cx: Context, suite: Suite) -> None:
    steps, k = cx.definition.steps, 0
    while k < len(suite):
        whole, count = steps.wholes.get(suite[k], (suite[k], 1))
        if any(forks.is_wanted(cx, step) for step in suite[k : k + count]):
            whole, count = suite[k], 1
            if forks.lower(cx, suite[k:]):
                return
        if count == 1 and (loop := generators.loop_from(cx, suite[k : k + 3])):
            whole, count = loop, 3
        earlier = len(cx.exits)
        k += count if _statement(cx, whole, suite[k : k + count]) else 1
        following = next((steps.positions[step] for step in suite[k:] if step in steps.positions), None)
        # Python will come here by itself, so the rest is compiled once, as a stretch of its own.
        # Nor could it read the lists of a table that it has added to.
        is_over = not cx.loops and (bool(cx.bins and not cx.sealed) or _resumes(cx, earlier))
        if following is not None and is_over and _has_work(suite[k:]):
            raise exits.leave(cx, following)
        # Objects are let go of only at an exit.
        if (
            cx.definition.unit.finalizes
            and not (cx.loops or cx.sealed)
            and following is not None
            and suite[k] in steps.openers
        ):
            raise exits.leave(cx, following)


def _has_work(suite: Suite) -> bool:
    return not all(isinstance(step, (*_TRANSFERS, ast.Pass, ast.Continue, ast.Break)) for step in suite)


def _resumes(cx: Context, earlier: int) -> bool:
    """Whether Python, after one of the latest exits, may go on in the function."""
    nodes = cx.definition.steps.nodes
    origins = (cx.definition.steps.origins[nodes[taken.position]] for taken in cx.exits[earlier:])
    return not all(isinstance(origin, _TRANSFERS) for origin in origins)


def _statement(cx: Context, whole: ast.stmt, parts: Suite) -> bool:
    """Lower all the `parts` at once, or else the first of them. Return which."""
    first, last, steps = parts[0], parts[-1], cx.definition.steps
    if first not in steps.positions:
        statements.begin(cx, first)
        return True
    position = steps.positions[first]
    if isinstance(first, (*_TRANSFERS, End)) or (
        isinstance(first, ast.Break | ast.Continue) and not cx.loops
    ):
        if isinstance(first, End) and cx.sealed:
            return True
        raise exits.leave(cx, position)
    is_fresh = position == cx.request.position
    try:
        _try(cx, whole, parts)
        return True
    except _Reentered:
        problem: Unsupported = Suspend()
        is_split = True
    except Unsupported as raised:
        problem = raised
        if cx.sealed:
            raise
        is_split = (
            is_fresh or not isinstance(problem, Suspend) or not isinstance(whole, LOOPS) or _counts(whole)
        )
    if is_split and last is not first:
        _statement(cx, first, [first])
        return False
    if isinstance(problem, Suspend) and not is_fresh:
        raise exits.leave(cx, position)
    raise exits.leave(cx, position, str(problem), _is_intended(cx, first))


def _counts(whole: ast.stmt) -> bool:
    """Whether it is a loop over a range, which a stretch can take up from the hidden variable that holds
    it."""
    return isinstance(whole, ast.For) and getattr(getattr(whole.iter, "func", None), "id", "") == "range"


def _is_intended(cx: Context, step: ast.stmt) -> bool:
    unit, line = cx.definition.unit, step.lineno
    marked = (s for s, found in unit.source.directives.items() if any(isinstance(d, Serial) for d in found))
    return any(s.lineno <= line <= (s.end_lineno or line) for s in marked)


def _try(cx: Context, whole: ast.stmt, parts: Suite) -> None:
    build, steps, last = cx.build, cx.definition.steps, parts[-1]
    position = steps.positions[parts[0]]
    for step in parts:
        if (site := ("blocked", steps.positions.get(step))) in build.hosted:
            raise Unsupported(build.hosted[site])
    if _is_later(cx, last) and not cx.sealed and _will_report(cx, last):
        raise _Reentered
    if isinstance(last, LOOPS) and _always_reports(cx, last):
        raise Unsupported("Python runs a part of each iteration")
    earlier = len(cx.exits)
    cx.checkpoint = Checkpoint(position, start := dict(cx.memory.env), build.effects, len(cx.loops))
    with cx.attempt(_Reentered), statements.watched(cx, last):
        cx.memory.position = steps.positions[last]
        build.is_handled = last in cx.definition.liveness.handled
        if parts[0] in steps.openers:
            statements.begin(cx, steps.origins[parts[0]])
        statements.begin(cx, whole, obeys=False)
        try:
            _lower(cx, whole, last)
        except Failure as failure:
            if not cx.loops:
                raise Unsupported(str(failure)) from None
            raise
        except Unreachable:
            if not isinstance(last, (*LOOPS, ast.If, ast.With, ast.Break, ast.Continue)):
                raise Unsupported("a helper needs Python") from None
            _require_head(cx, last, earlier)
            raise
        _require_head(cx, last, earlier)
        if not suites(last) and _switches(cx, start):
            raise Suspend


def _switches(cx: Context, start: Env) -> bool:
    """Whether a branch in a loop has given a variable another kind of value, as for `None` or a mode's name.

    That is rare, so Python does it, and the loop goes on in a stretch for the new state.
    """
    if not cx.loops or cx.sealed or cx.build.block is cx.loops[-1].block:
        return False
    changed = [(at, value) for at, value in cx.memory.env.items() if value is not start.get(at)]
    pairs = ((value, first) for at, value in changed for loop in cx.loops for first in loop.seen.get(at, ()))
    return any(first is not None and _kind(first) != _kind(value) for value, first in pairs)


def _kind(value: Value) -> object:
    if isinstance(value, Unsure):
        return _kind(value.value)
    if isinstance(value, Array | Selection):
        return Array
    return type(value) if isinstance(value, Scalar | Items | Sequence) else value


def _require_head(cx: Context, step: ast.stmt, earlier: int) -> None:
    if _is_later(cx, step) and _resumes(cx, earlier):
        raise _Reentered


def _is_later(cx: Context, step: ast.stmt) -> bool:
    """Whether it is an outermost loop, and not the start of the stretch."""
    return (
        isinstance(step, LOOPS) and cx.request.position < cx.definition.steps.positions[step] and not cx.loops
    )


def _reports(cx: Context, *steps: ast.stmt) -> bool:
    origins = cx.definition.steps.origins
    return any(constructs.reports(origins[step]) for step in own_nodes(*steps) if step in origins)


def _will_report(cx: Context, loop: ast.stmt) -> bool:
    """A declared function gains by being one stretch, which it may be if an option turns its log off."""
    if not cx.request.is_declared:
        return _reports(cx, loop)
    return any(map(constructs.reports, constructs.unswitched(cx.definition.steps.origins[loop])))


def _always_reports(cx: Context, loop: ast.For | ast.While) -> bool:
    certain = takewhile(lambda s: not any(isinstance(n, ast.Continue) for n in own_nodes(s)), loop.body)
    return not cx.sealed and _reports(cx, *(step for step in certain if not suites(step)))


def _lower(cx: Context, whole: ast.stmt, last: ast.stmt) -> None:
    start = cx.checkpoint
    try:
        if isinstance(whole, ast.If) and isinstance(last, ast.If):
            statements.branch(cx, last, expressions.test(cx, whole.test), lambda arm: _arm(cx, arm))
        elif (
            isinstance(whole, ast.For)
            and isinstance(last, ast.For)
            and isinstance(whole.iter, ast.Call)
            and generators.walks_one(cx, cx.definition.steps.origins[last])
        ):
            with cx.once(last):
                generators.lower_for(cx, last, whole.iter)
        elif isinstance(whole, ast.For) and isinstance(last, ast.For):
            iterable = expressions.iterated(cx, whole.iter)
            with cx.once(last):
                loops.lower_for(cx, last, iterable)
        elif isinstance(whole, ast.With) and isinstance(last, ast.With):
            statements.lower(cx, ast.With(whole.items, last.body))
        else:
            statements.lower(cx, whole)
    finally:
        cx.checkpoint = start


class _Rare(Exception):
    pass


def _arm(cx: Context, arm: Suite) -> None:
    """A branch in a loop that always needs Python is left to other stretches, which are compiled if it is
    taken."""
    steps, earlier = cx.definition.steps, len(cx.exits)
    first = next((steps.positions[step] for step in arm if step in steps.positions), None)
    if first is None or not cx.loops or cx.sealed:
        lower_suite(cx, arm)
        return
    jumps = any(isinstance(s, (*_TRANSFERS, ast.Break, ast.Continue)) for s in own_nodes(*arm))
    if not jumps and _reports(cx, *(step for step in arm if not suites(step))):
        raise exits.leave(cx, first)
    loop = cx.loops[-1]
    before, (loop.repeats, loop.left) = (loop.repeats, loop.left), (False, False)
    try:
        with cx.attempt(_Rare):
            try:
                lower_suite(cx, arm)
            except Unreachable:
                if (
                    _resumes(cx, earlier)
                    and not (loop.repeats or loop.left)
                    and cx.exits[-1].position != first
                ):
                    raise _Rare from None
                raise
    except _Rare:
        raise exits.leave(cx, first) from None
    finally:
        loop.repeats, loop.left = loop.repeats or before[0], loop.left or before[1]
