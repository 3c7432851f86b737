"""Dividing a function between the host and kernels: the largest nests that need no communication inside."""

from collections.abc import Iterator
from dataclasses import replace

from hpfpy.analysis import footprints, scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.analysis.parallel import Splitter, obstacle
from hpfpy.analysis.scalars import Vars
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Bind,
    Block,
    Const,
    Dim,
    For,
    Host,
    If,
    Launch,
    Place,
    Product,
    Python,
    Stmt,
    Store,
    Var,
    While,
)
from hpfpy.ir.types import BOOL
from hpfpy.ir.walk import effects, map_blocks, perfect_nest, statements
from hpfpy.scheduling.interchange import MAX_SHORT


def form_regions(body: Block, aliases: Aliases, disable: frozenset[str]) -> Block:
    return _Former(aliases, scalars.live_after(body)).block(body)


def is_numeric(statement: Stmt) -> bool:
    return not any(isinstance(s, Host | Bind | Place | Product) for s in statements((statement,)))


def _is_wide(dim: Dim) -> bool:
    count = algebra.constant(algebra.sub(dim.stop, dim.start))
    return count is None or count > MAX_SHORT


class _Former:
    def __init__(self, aliases: Aliases, live: dict[int, Vars]) -> None:
        self.aliases = aliases
        self.live = live

    def block(self, block: Block) -> Block:
        return tuple(result for statement in _zeroed(block) for result in self.statement(statement))

    def statement(self, s: Stmt) -> Iterator[Stmt]:
        if isinstance(s, Product):
            loops, _ = perfect_nest(s.nest)
            dims = tuple(
                Dim(((loop.index, algebra.ZERO),), loop.start, loop.stop, frozenset()) for loop in loops[:2]
            )
            # The inner dim has a position even if it is empty, for the zeros must still be written.
            stop = algebra.greatest(loops[2].stop, 1)
            summed = frozenset(store.target.buffer for store in statements(loops) if isinstance(store, Store))
            yield self.launch(
                s, (*dims, Dim(((loops[2].index, algebra.ZERO),), algebra.ZERO, stop, summed)), None
            )
        elif isinstance(s, Store):
            yield self.launch(s, (), None)
        elif isinstance(s, For | While) and is_numeric(s):
            yield self.loop(s)
        else:
            yield map_blocks(s, self.block)

    def loop(self, loop: For | While) -> Stmt:
        """A parallel region if it can be split; else stepped by the host if its steps can; else serial."""
        dims = Splitter(loop, self.live[id(loop)], self.aliases).dims() if isinstance(loop, For) else []
        why = obstacle(loop, self.aliases) if isinstance(loop, For) else "a `while` loop runs in order"
        whole = self.launch(loop, tuple(dims), why)
        if any(_is_wide(dim) and not dim.accumulated for dim in dims) or (
            dims and _is_flat(loop) and why is None
        ):
            return whole
        stepped = map_blocks(loop, self.block)
        inner = [s for s in statements((stepped,)) if isinstance(s, Launch)]
        if not any(_is_wide(dim) for s in inner for dim in s.dims) or (
            any(map(_is_wide, dims)) and why is None
        ):
            return whole
        return If(self._is_small(loop), (self.launch(loop, (), why),), (stepped,), loop.span)

    def _is_small(self, loop: For | While) -> Python:
        variant, local = effects(loop).writes, allocated(loop)
        step = footprints.work(loop.body, (), variant, (loop,) if isinstance(loop, For) else ())
        buffers = dict.fromkeys(a.buffer for a in accesses((loop,)) if a.buffer not in local)
        slots = ", ".join(f"__{k}" for k in range(1 + len(buffers)))
        return Python(f"rt.is_small({slots})", (step, *buffers), BOOL)

    def launch(self, s: Stmt, dims: tuple[Dim, ...], why: str | None) -> Launch:
        live, updates = self.live[id(s)], scalars.reductions(s) if dims else {}
        results = {v: updates.get(v, "last" if dims else "same") for v in _sorted(scalars.assigned(s) & live)}
        inputs = scalars.exposed((s,)) - updates.keys() | (frozenset() if dims else results.keys())
        return Launch(
            (s,), dims, tuple(range(len(dims))), _sorted(inputs), tuple(results.items()), why, s.span
        )


def _is_flat(loop: For | While) -> bool:
    return not any(isinstance(s, For | While) for s in statements(perfect_nest(loop)[1]))


def _sorted(variables: Vars) -> tuple[Var, ...]:
    return tuple(sorted(variables, key=lambda variable: variable.name))


def _zeroed(block: Block) -> Iterator[Stmt]:
    """Turn an allocation that is at once filled with zeros into one of zero pages, which every rank has."""
    skip = False
    for s, following in zip(block, (*block[1:], None), strict=False):
        if not skip:
            skip = isinstance(s, Alloc) and following is not None and _clears(following, s)
            yield replace(s, zeroed=True) if skip and isinstance(s, Alloc) else s
        else:
            skip = False


def _clears(statement: Stmt, alloc: Alloc) -> bool:
    _, body = perfect_nest(statement)
    match body:
        case (Store(target, Const(value), op=None),):
            return target.buffer == alloc.buffer and repr(complex(value)) == "0j"
    return False
