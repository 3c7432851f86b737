"""Arranging Fourier transforms: in the place of their operands, and side by side to share an exchange."""

from dataclasses import replace

from hpfpy.analysis.aliases import Aliases
from hpfpy.ir.nodes import Alloc, Assign, Block, Buffer, Check, Expr, For, Host, Load, Stmt, Store, Transform
from hpfpy.ir.walk import blocks, effects, evaluated, map_blocks, names, rewrite_statement, statements

MAX_WAITING = 12
"""A transform that waits keeps its operand alive."""


def transform_in_place(body: Block, aliases: Aliases) -> Block:
    """Where a transform is the last to use its operand, make that operand in the result's buffer."""

    def visit(block: Block) -> Block:
        result: list[Stmt] = []
        for k, s in enumerate(block):
            result.append(map_blocks(s, visit))
            if not isinstance(s, Transform) or s.axes[0] != s.axes[1]:
                continue
            if s.code.args[1] in aliases.private and not _is_used_outside(
                s.code.args[1], block[: k + 1], body
            ):
                result = _reusing(result, s)
        return tuple(result)

    return visit(body) if any(isinstance(s, Transform) for s in statements(body)) else body


def _is_used_outside(buffer: Expr, part: Block, block: Block) -> bool:
    inside = set(map(id, part))
    return any(
        not blocks(s)
        or buffer in names(*evaluated(s))
        or any(_is_used_outside(buffer, part, b) for b in blocks(s))
        for s in block
        if id(s) not in inside and buffer in effects(s).touched
    )


def _reusing(earlier: list[Stmt], transform: Transform) -> list[Stmt]:
    """The statements, which end with the transform, with one buffer for its two if they are alike."""
    new, old = transform.code.args[:2]
    allocs = {s.buffer: (k, s) for k, s in enumerate(earlier) if isinstance(s, Alloc)}
    assert isinstance(new, Buffer) and isinstance(old, Buffer)
    if new not in allocs or old not in allocs:
        return earlier
    (first, made), (last, spared) = allocs[old], allocs[new]
    between = earlier[first + 1 : last] + earlier[last + 1 : -1]
    if first >= last or (made.shape, old.element) != (spared.shape, new.element):
        return earlier
    plain = Alloc | Assign | Store | Check | For | Transform
    if not all(isinstance(s, plain) for s in statements(between)):
        return earlier
    if new in effects(*between).touched or effects(*between).writes & names(*made.shape):
        return earlier
    return [
        *earlier[:first],
        replace(made, buffer=new),
        *(_renamed(s, old, new) for s in (*between, transform)),
    ]


def _renamed(statement: Stmt, old: Buffer, new: Buffer) -> Stmt:
    def rule(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and expr.buffer == old:
            return Load(new, expr.indices)
        return new if expr == old else None

    s = rewrite_statement(statement, rule)
    return replace(s, targets=(new,)) if isinstance(s, Transform) and s.targets == (old,) else s


def batch_transforms(block: Block, aliases: Aliases) -> Block:
    """Each transform waits until its result is needed. Then the first stages of all go before the second.

    The loops that make their operands become neighbours too, and may fuse.
    """
    result: list[Stmt] = []
    waiting: list[tuple[int, Transform]] = []

    def stages_before(s: Stmt) -> list[int]:
        return [stage for stage, earlier in waiting if _conflict(earlier, s, aliases)]

    def release() -> None:
        result.extend(s for _, s in sorted(waiting, key=lambda pair: pair[0]))
        waiting.clear()

    for statement in block:
        s = map_blocks(statement, lambda body: batch_transforms(body, aliases))
        if isinstance(s, Transform):
            waiting.append((max(stages_before(s), default=-1) + 1, s))
            if len(waiting) >= MAX_WAITING:
                release()
            continue
        if waiting and (not _may_overtake(s, aliases) or stages_before(s)):
            release()
        result.append(s)
    release()
    return tuple(result)


def _conflict(first: Stmt, second: Stmt, aliases: Aliases) -> bool:
    a, b = effects(first), effects(second)
    return bool(aliases.close(a.writes) & b.touched or aliases.close(b.writes) & a.touched)


def _may_overtake(s: Stmt, aliases: Aliases) -> bool:
    """Should the transform fail, Python must not see that this has already run."""
    if not isinstance(s, Alloc | Assign | Check | For) or any(isinstance(x, Host) for x in statements((s,))):
        return False
    return all(name in aliases.private for name in effects(s).writes if isinstance(name, Buffer))
