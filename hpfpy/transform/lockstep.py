"""Running several iterations of a loop in lockstep through its inner loops, whose bounds they share."""

from collections.abc import Callable, Iterator
from itertools import groupby

from hpfpy.analysis import scalars
from hpfpy.ir.nodes import Alloc, Assign, Block, Check, For, If, Stmt, Store
from hpfpy.ir.walk import Name, blocks, evaluated, map_blocks, names, statements
from hpfpy.transform.interchange import is_short


def is_long(s: Stmt) -> bool:
    return isinstance(s, For) and not is_short(s)


def has_long_loop(*block: Stmt) -> bool:
    return any(map(is_long, statements(block)))


class Lockstep:
    """A loop's body as a skeleton that all iterations share, around stretches that each runs for itself.

    `varying` are the names whose values differ between iterations, and `private` the scalars among them
    of which each iteration needs its own.
    """

    def __init__(self, loop: For, written: frozenset[Name]) -> None:
        self.loop = loop
        reductions = scalars.reductions(loop).keys()
        self.varying: set[Name] = {loop.index, *reductions, *written}
        known = 0
        while known < (known := len(self.varying)):
            self._spread(loop.body, False)
        self.private = (scalars.assigned(loop) & self.varying) - reductions

    def _spread(self, block: Block, diverged: bool) -> None:
        for s in block:
            varies = diverged or bool(names(*evaluated(s)) & self.varying)
            if isinstance(s, Assign) and varies:
                self.varying.add(s.target)
            # What has no long loop inside is repeated whole by each iteration.
            for inner in blocks(s):
                self._spread(inner, varies or not has_long_loop(*inner))

    def is_possible(self, live: scalars.Vars) -> bool:
        """Whether control and scalars allow it, given those `live` afterwards. Arrays are not asked."""
        for s in statements(self.loop.body):
            if not (isinstance(s, Assign | Store | For | If | Alloc) or (isinstance(s, Check) and s.soft)):
                return False
            if (has_long_loop(s) or isinstance(s, Alloc)) and names(*evaluated(s)) & self.varying:
                return False
        assigned = scalars.assigned(self.loop) - scalars.reductions(self.loop).keys()
        return not assigned & (live | scalars.exposed(self.loop.body))

    def _is_shared(self, s: Stmt) -> bool:
        return has_long_loop(s) or (isinstance(s, Assign) and s.target not in self.varying)

    def stretches(self, block: Block) -> Iterator[Block]:
        for shared, group in groupby(block, self._is_shared):
            if shared:
                yield from (found for s in group for inner in blocks(s) for found in self.stretches(inner))
            else:
                yield tuple(group)

    def expand(self, block: Block, repeat: Callable[[Block], Block]) -> Block:
        """The skeleton, with each stretch replaced by what `repeat` makes of it."""
        result: list[Stmt] = []
        for shared, group in groupby(block, self._is_shared):
            if shared:
                result += [map_blocks(s, lambda inner: self.expand(inner, repeat)) for s in group]
            else:
                result += repeat(tuple(group))
        return tuple(result)


class Distribution(Lockstep):
    """Loop distribution: the inner loops are stretches too, apart from the statements between them."""

    def __init__(self, loop: For, written: frozenset[Name]) -> None:
        super().__init__(loop, written)
        indices = {s.index for s in statements(loop.body) if isinstance(s, For)}
        self.private = scalars.assigned(loop) - scalars.reductions(loop).keys() - indices

    def stretches(self, block: Block) -> Iterator[Block]:
        return (tuple(group) for _, group in groupby(block, has_long_loop))

    def expand(self, block: Block, repeat: Callable[[Block], Block]) -> Block:
        return tuple(s for stretch in self.stretches(block) for s in repeat(stretch))
