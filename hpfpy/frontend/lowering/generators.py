"""Loops over the user's generators. The generator is inlined, with the loop's body in place of each `yield`.

Python could not take up a generator halfway, so all of the loop must compile.
"""

import ast

from hpfpy.frontend.lowering import calls, loops, operators
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.liveness import assigned, has_jumps
from hpfpy.frontend.lowering.memory import Location, Owner
from hpfpy.frontend.numpy import scalars
from hpfpy.frontend.symbolic.values import Static, Unsupported, Value, number, pack
from hpfpy_runtime.rewriting.control import Suite, changed


def loop_from(cx: Context, steps: Suite) -> ast.For | None:
    """The loop that the first steps make up, if Python has evaluated the arguments of its generator."""
    match steps:
        case [
            ast.Assign([ast.Name(made)], ast.Call() as call),
            ast.Assign(_, ast.Name(walked)),
            ast.For() as loop,
            *_,
        ]:
            origins = cx.definition.steps.origins
            if (
                made == walked
                and not _enumerated(getattr(origins[loop], "iter", call))
                and origins[steps[0]] is origins[loop]
                and walks_one(cx, origins[loop])
            ):
                return changed(loop, iter=call)
    return None


def walks_one(cx: Context, loop: ast.stmt) -> bool:
    """Whether it looks like a loop over a generator of the same file, which may be enumerated."""
    call = (_enumerated(loop.iter) or loop.iter) if isinstance(loop, ast.For) else None
    if not isinstance(call, ast.Call) or cx.frame.function is None:
        return False
    return getattr(call.func, "id", getattr(call.func, "attr", None)) in cx.frame.definition.unit.generators


def _enumerated(source: ast.expr) -> ast.expr | None:
    match source:
        case ast.Call(ast.Name("enumerate"), [inner, *_]):
            return inner
    return None


def lower_for(cx: Context, node: ast.For, source: ast.expr) -> None:
    call, frame, inlining = _enumerated(source) or source, cx.frame, cx.inlining
    assert isinstance(call, ast.Call) and isinstance(source, ast.Call)
    if has_jumps(body := loops.body_of(cx, node)):
        raise Unsupported("a loop over a generator is left early")
    if call is not source and cx.evaluate(source.func) != Static(enumerate):
        raise Unsupported("a Python object is iterated over")
    generator, (args, keywords) = cx.evaluate(call.func), calls.arguments(cx, call)
    counter = Location(Owner(), "count")
    if call is not source:
        cx.memory.bind(counter, _start(cx, source))
    dead = cx.locations(assigned(node) - frame.definition.liveness.head[node])

    def forget() -> None:
        cx.memory.env = {at: value for at, value in cx.memory.env.items() if at not in dead}

    def consume(item: Value) -> None:
        inner, cx.inlining = cx.inlining, inlining
        try:
            with cx.inside(frame):
                if call is not source:
                    item = pack(count := cx.build.settle(cx.memory.env[counter]), item)
                    cx.memory.bind(counter, operators.operate(cx, ast.Add, count, number(1)))
                cx.store(node.target, item)
                cx.suite(body)
                forget()
        finally:
            cx.inlining = inner

    forget()
    with cx.seal():
        calls.apply(cx, generator, args, keywords, consume)
    cx.memory.env.pop(counter, None)


def _start(cx: Context, call: ast.Call) -> Value:
    given = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    if given[1:] or any(keyword.arg != "start" for keyword in call.keywords):
        raise Unsupported("`enumerate` is not compiled with these arguments")
    return number(scalars.as_integer(cx.evaluate(given[0])) if given else 0)
