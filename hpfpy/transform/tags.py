"""The type of a running `max` or `min` that starts as a Python number, found once after its loop.

`m = max(m, x)` takes the type of `x` whenever `x` wins. To note that in each turn would keep the loop serial.
It has won in some turn just if `m` ends beyond its first value.
"""

from dataclasses import dataclass

from hpfpy.ir.nodes import Assign, Block, Const, Expr, For, Op, Stmt, Var
from hpfpy.ir.types import BOOL
from hpfpy.ir.walk import blocks, defined, evaluated, map_blocks, names, statements

_BEATS = {"greatest": "greater", "least": "less"}


@dataclass(frozen=True)
class _Running:
    value: Var
    tag: Var
    beats: str
    winner: Const


def sink_tags(block: Block) -> Block:
    result: list[Stmt] = []
    for s in block:
        after: list[Stmt] = []
        for running, steps in _updates(s).items() if isinstance(s, For) else ():
            if _is_alone(s, running, steps):
                s = _without(s, {id(step) for noted, _, tagged in steps for step in (noted, tagged)})
                first = Var(f"_first_{running.value.name}_{s.span.line}", running.value.type)
                has_won = Op(running.beats, (running.value, first), BOOL)
                tag = Op("select", (has_won, running.winner, running.tag), running.tag.type)
                result.append(Assign(first, running.value, s.span))
                after.append(Assign(running.tag, tag, s.span))
        result += [map_blocks(s, sink_tags), *after]
    return tuple(result)


def _updates(loop: For) -> dict[_Running, list[Block]]:
    """Each update is three statements: one notes the new tag, one assigns the value, and one the tag."""
    found: dict[_Running, list[Block]] = {}
    for body in (body for s in statements((loop,)) for body in blocks(s)):
        for steps in zip(body, body[1:], body[2:], strict=False):
            if running := _running(*steps):
                found.setdefault(running, []).append(steps)
    return found


def _running(*steps: Stmt) -> _Running | None:
    match steps:
        case (
            Assign(noted, Op("select", (Op(beats, (rival, held)), Const() as winner, old))),
            Assign(value, Op("greatest" | "least" as name, operands)),
            Assign(tag, new),
        ) if (beats, held, operands, old, new) == (_BEATS[name], value, (value, rival), tag, noted):
            return _Running(value, tag, beats, winner)
    return None


def _is_alone(loop: Stmt, running: _Running, steps: list[Block]) -> bool:
    """Whether nothing else in the loop assigns the value, or uses the tag."""
    own = {id(s) for update in steps for s in update}
    tags: set[Expr] = {running.tag, *(name for update in steps for name in defined(update[0]))}
    others = (s for s in statements((loop,)) if id(s) not in own)
    return not any(running.value in defined(s) or tags & {*defined(s), *names(*evaluated(s))} for s in others)


def _without(s: Stmt, dropped: set[int]) -> Stmt:
    return map_blocks(s, lambda body: tuple(_without(t, dropped) for t in body if id(t) not in dropped))
