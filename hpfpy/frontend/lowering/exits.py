"""Giving control back to Python, with all that the stretch has assigned and Python may still read.

From inside loops, control leaves by a flag and `break`, so that the loops hold no Python and can be C.
"""

import ast
from dataclasses import dataclass

from hpfpy.frontend.lowering import columns, sequences, work
from hpfpy.frontend.lowering.boxing import Boxer, literal
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.control import OpenLoop, made_before
from hpfpy.frontend.lowering.liveness import Names
from hpfpy.frontend.lowering.memory import Env, Location
from hpfpy.frontend.symbolic.values import Array, Retry, Sequence, Suspend, Unreachable, Unsupported, Value
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Bind, Block, Buffer, Expr, For, If, Jump, Python, Return, Var, While, slots
from hpfpy.ir.types import INT
from hpfpy.ir.walk import Name, effects, rewrite_block
from hpfpy_runtime.calls.versions import Exit, Output
from hpfpy_runtime.rewriting.control import is_hidden
from hpfpy_runtime.rewriting.steps import CURSOR

SPENT = Var("_spent", INT)
"""Stands for the work that the loops had done, until that can be estimated."""


@dataclass(frozen=True)
class Side:
    """An exit from inside loops: `code` follows them, and reads the `copies` that were made before
    leaving."""

    number: int
    flag: Var
    copies: tuple[Var, ...]
    code: Block


def leave(
    cx: Context, position: int, reason: str = "", intended: bool = False, repeats: bool = False
) -> Unreachable:
    """Python goes on at step `position`."""
    if cx.sealed:
        raise Unsupported(reason or "control leaves the function")
    step, boxer = cx.definition.steps.nodes[position], Boxer(cx)
    live = cx.definition.liveness.before[step]
    cursors = (cx.memory.env.get(Location(cx.root, name)) for name in live if name.startswith(CURSOR))
    if cx.loops and any(
        cursor and (columns.is_row(cursor) or columns.is_walked_by(cx, cursor)) for cursor in cursors
    ):
        raise Unsupported(reason) if reason else Suspend("Python cannot take up a loop over a long list")
    outputs = _outputs(cx, live, boxer)
    number, values = len(cx.exits), (SPENT, *outputs.values()) if cx.loops else tuple(outputs.values())
    extra = max(boxer.arrays - len(outputs), 0)
    cx.exits.append(Exit(position, tuple(outputs), reason, intended, repeats, bool(cx.loops), extra))
    result = Python(f"[{', '.join(slots(len(values)))}]", values)
    code = (*boxer.prologue, Return((), result, cx.build.span, number=number))
    if cx.loops:
        _leave_loops(cx, number, code)
    else:
        cx.build.block += code
    return Unreachable()


def _outputs(cx: Context, live: Names, boxer: Boxer) -> dict[Output, Expr]:
    memory, outputs = cx.memory, dict[Output, Expr]()
    for at, (how, key, of, _) in list(memory.sources.items()):  # Asking whose they are adds to them.
        output = Output("item" if how == "global" else how, key, of)
        if _is_own(cx, at) and key not in live:
            if _may_linger(cx, at):
                outputs[output] = literal(None)  # Nothing reads it, but its old value must be let go.
        elif _is_changed(cx, at, memory.env):
            try:
                outputs[output] = boxer.box(_as_cursor(cx, key, memory.env[at]))
            except Unsupported as problem:
                if (site := ("blocked", memory.written.get(at))) in cx.build.hosted or site[1] is None:
                    raise
                raise Retry(site, str(problem)) from None
    order = {memory.sources[at][1:3]: k for k, at in enumerate(memory.added)}
    return dict(sorted(outputs.items(), key=lambda pair: order.get(pair[0][1:], -1)))


def _is_changed(cx: Context, at: Location, env: Env) -> bool:
    return at in env and env[at] is not cx.memory.initial.get(at) and cx.memory.sources[at].is_assigned


def _as_cursor(cx: Context, name: object, value: Value) -> Value:
    """What a loop is about to walk, in the form in which Python or a stretch takes it up."""
    is_cursor = isinstance(name, str) and name.startswith(CURSOR) and isinstance(value, Array | Sequence)
    sequence = sequences.as_sequence(cx.build, value) if is_cursor else None
    return sequences.rest_of(sequence, algebra.ZERO) if sequence else value


def _may_linger(cx: Context, at: Location) -> bool:
    """Whether Python's frame may hold a value there that the stretch has replaced, or used up."""
    if is_hidden(at.key):
        return cx.memory.initial.get(at) is not None
    code = cx.request.inputs.function.__code__
    is_new = (
        cx.request.position == 0
        and at.owner is cx.root
        and at.key not in code.co_varnames[: code.co_argcount]
    )
    return at in cx.memory.written and not is_new


def would_be_missed(cx: Context) -> bool:
    """Whether code that handles an error raised now could see something that the stretch has assigned.

    What a loop that fails has assigned itself is unspecified.
    """
    memory, steps = cx.memory, cx.definition.steps
    env = cx.loops[0].before if cx.loops else memory.env
    step = steps.nodes[cx.checkpoint.position]
    handled = cx.definition.liveness.handled.get(step, frozenset())
    is_module = isinstance(cx.definition.node, ast.Module)
    if cx.request.position and not is_module:  # A closure may have left the frame by now.
        handled |= cx.definition.shared
    changed = (at for at in env if at in memory.sources and _is_changed(cx, at, env))
    is_last = is_module and step not in cx.definition.liveness.handled
    return any(at.key in handled if _is_own(cx, at) else not is_last for at in changed)


def _is_own(cx: Context, at: Location) -> bool:
    """Whether it is a variable of Python's frame, of which liveness can tell."""
    if at.owner is cx.root:
        return True
    is_global = isinstance(cx.definition.node, ast.Module) and cx.memory.sources[at].how == "global"
    with cx.inside(cx.root):
        return is_global and at.key not in cx.definition.shared and cx.locate(at.key) == at


def _leave_loops(cx: Context, number: int, code: Block) -> None:
    build, outermost = cx.build, cx.loops[0]
    is_outside, done = made_before(build, outermost.mark), effects(*code)
    inner = sorted((n for n in done.reads - done.writes - {SPENT} if not is_outside(n)), key=lambda n: n.name)
    copies: dict[Name, Name] = {}
    for name in inner:
        if isinstance(name, Var):
            build.assign(copy := build.variable(name.name, name.type), name)
            copies[name] = copy
        elif name not in outermost.targets:
            copies[name] = Buffer(build.name(name.name), name.element, name.ndim)
    if buffers := {
        new: old for old, new in copies.items() if isinstance(new, Buffer) and isinstance(old, Buffer)
    }:
        build.emit(Bind(tuple(buffers), tuple(buffers.values()), build.span))
    flag = Var(f"_exit{outermost.mark}", INT)
    build.assign(flag, algebra.integer(number + 1))
    build.emit(Jump(True, build.span))
    scalars = tuple(copy for copy in copies.values() if isinstance(copy, Var))
    renamed = rewrite_block(code, lambda e: copies.get(e) if isinstance(e, Var | Buffer) else None)
    cx.loops[-1].sides.append(Side(number, flag, scalars, renamed))


def emit_loop(cx: Context, loop: For | While, state: OpenLoop) -> None:
    """Emit a loop, and what takes control on from the exits inside it."""
    build, span = cx.build, loop.span
    sides: list[Side] = state.sides
    if sides and not state.repeats:
        raise Unsupported(cx.exits[sides[0].number].reason or "Python runs a part of each iteration")
    if not sides or cx.loops:
        build.emit(loop)
        if sides:
            build.emit(If(algebra.lt(0, sides[0].flag), (Jump(True, span),), (), span))
            cx.loops[-1].sides += sides
        return
    turns = build.variable("turns", INT)
    for variable in (turns, sides[0].flag, *(copy for side in sides for copy in side.copies)):
        build.assign(variable, algebra.cast(algebra.ZERO, variable.type))
    counted = (Assign(turns, algebra.add(turns, 1), span), *loop.body)
    build.emit(
        While(counted, span)
        if isinstance(loop, While)
        else For(loop.index, loop.start, loop.stop, counted, span)
    )
    spent = algebra.mul(turns, work.of_iteration(build, cx.reader.parameters, loop))
    for side in sides:
        code = rewrite_block(side.code, lambda e: spent if e == SPENT else None)
        build.emit(If(algebra.eq(side.flag, side.number + 1), code, (), span))
