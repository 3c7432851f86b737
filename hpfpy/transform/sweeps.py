"""Line sweeps that share a temporary, as the two halves of a tridiagonal solve do.

NumPy code keeps the recurrence outermost and the lines innermost. With the lines outermost instead, the
sweeps fuse and the temporary shrinks to one line; `jamming` then runs a strip of lines in vector lanes.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import accesses, carried
from hpfpy.analysis.parallel import obstacle
from hpfpy.ir.nodes import Alloc, Block, Buffer, For, Stmt, Var
from hpfpy.ir.walk import effects, enclose, jumps, map_blocks, names, perfect_nest, statements
from hpfpy.transform.fusion import fuse
from hpfpy.transform.interchange import is_short, perfected
from hpfpy.transform.temporaries import contract_temporaries

# Each round removes one axis of one temporary from every block.
MAX_ROUNDS = 24

Axis = tuple[Buffer, int]


def fuse_sweeps(body: Block, aliases: Aliases) -> Block:
    # Sweeps that cross the ranks can be pipelines only while they are apart. Fused, they need a transpose.
    if _cross_any_layout(body, aliases):
        return body
    hopeless: set[tuple[Buffer, int]] = set()
    for _ in range(MAX_ROUNDS):
        fuser = _Fuser(aliases, scalars.live_after(body), hopeless)
        body = fuser.block(body)
        if not fuser.changed:
            break
    return body


def _recurrences(statement: Stmt, aliases: Aliases) -> Iterator[For]:
    loops = (s for s in statements((statement,)) if isinstance(s, For) and not is_short(s))
    return (loop for loop in loops if not loop.independent and obstacle(loop, aliases))


def _cross_any_layout(body: Block, aliases: Aliases) -> bool:
    """Whether recurrences run along every long axis of some array, in it or in the arrays that it meets."""
    swept = {loop.index for statement in body for loop in _recurrences(statement, aliases)}
    if len(swept) < 2:
        return False
    walked = defaultdict[Var, set[Axis]](set)
    for access in accesses(body):
        long = {loop.index for loop in access.loops if not is_short(loop)}
        for axis, subscript in enumerate(access.element.indices):
            for index in long.intersection(names(subscript)):
                walked[index].add((access.buffer, axis))
    # The axes that one loop walks are split together, and so form a direction.
    directions: dict[Axis, frozenset[Axis]] = {}
    for axes in walked.values():
        joined = frozenset(axes).union(*(directions.get(axis, ()) for axis in axes))
        directions |= dict.fromkeys(joined, joined)
    crossed = {directions[axis] for index in swept for axis in walked[index]}
    by_array = defaultdict[Buffer, set[frozenset[Axis]]](set)
    for (buffer, _), direction in directions.items():
        by_array[buffer].add(direction)
    return any(len(own) > 1 and own <= crossed for own in by_array.values())


class _Fuser:
    """`hopeless` has the temporaries, each with its number of axes, that have been tried in vain."""

    def __init__(
        self, aliases: Aliases, live: dict[int, scalars.Vars], hopeless: set[tuple[Buffer, int]]
    ) -> None:
        self.aliases, self.live, self.hopeless = aliases, live, hopeless
        self.changed = False

    def block(self, block: Block) -> Block:
        if any(isinstance(s, Alloc) for s in block) and (better := next(self._contracted(block), None)):
            self.changed = True
            return better
        return tuple(map_blocks(s, self.block) for s in block)

    def _contracted(self, block: Block) -> Iterator[Block]:
        """Versions of the block in which a temporary of a sweep has moved into a loop."""
        touched = [effects(s).touched for s in block]
        sweeps = [k for k, s in enumerate(block) if any(_recurrences(s, self.aliases))]
        for born, alloc in enumerate(block):
            if not isinstance(alloc, Alloc) or alloc.buffer not in self.aliases.private:
                continue
            buffer = alloc.buffer
            if (buffer, buffer.ndim) in self.hopeless or not any(buffer in touched[k] for k in sweeps):
                continue
            users = [k for k in range(born + 1, len(block)) if buffer in touched[k]]
            for axis in range(buffer.ndim):
                hoisted = {k: loop for k in users if (loop := self._hoisted(block[k], buffer, axis))}
                if len(hoisted) == len(users):
                    stretch = tuple(hoisted.get(k, block[k]) for k in range(users[0], users[-1] + 1))
                    fused = (*block[: users[0]], *fuse(stretch, self.aliases, False), *block[users[-1] + 1 :])
                    better = contract_temporaries(fused, self.aliases)
                    if not any(isinstance(s, Alloc) and s.buffer == buffer for s in better):
                        yield better
            self.hopeless.add((buffer, buffer.ndim))

    def _hoisted(self, statement: Stmt, buffer: Buffer, axis: int) -> For | None:
        """The nest with the loop that walks an axis of the buffer outermost, if that is parallel there."""
        use = next((a for a in accesses((statement,)) if a.buffer == buffer), None)
        walked = names(use.element.indices[axis]) if use else set()
        if not isinstance(statement, For) or statement.index in walked:
            return statement if isinstance(statement, For) else None
        loops, _ = perfect_nest(perfected(statement, self.live[id(statement)], self.aliases))
        depth = next((k for k, loop in enumerate(loops) if loop.index in walked), None)
        if depth is None or is_short(line := loops[depth]) or any(jump.leaves for jump in jumps(line.body)):
            return None
        (nest,) = enclose([replace(line, independent=False), *loops[:depth]], line.body)
        assert isinstance(nest, For)
        fixed = not names(line.start, line.stop) & effects(statement).writes
        kept = (scalars.assigned(nest) - scalars.reductions(nest).keys()) & self.live[id(statement)]
        if not fixed or kept or carried(nest, self.aliases):
            return None
        nest = replace(nest, independent=True)
        return None if obstacle(nest, self.aliases) else nest
