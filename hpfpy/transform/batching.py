"""Putting independent Fourier transforms side by side, so that their transpositions share one exchange."""

from hpfpy.analysis.aliases import Aliases
from hpfpy.ir.nodes import Alloc, Assign, Block, Buffer, Check, For, Host, Stmt, Transform
from hpfpy.ir.walk import effects, map_blocks, statements

MAX_WAITING = 12
"""A transform that waits keeps its operand alive."""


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
