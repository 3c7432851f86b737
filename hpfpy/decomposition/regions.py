"""Dividing a function between the host and kernels: the largest nests that need no communication inside."""

from collections.abc import Iterator, Set
from dataclasses import replace

from hpfpy.analysis import footprints, scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.bounds import extremes
from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.analysis.integers import grows
from hpfpy.analysis.parallel import Splitter, obstacle
from hpfpy.analysis.scalars import Vars
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Bind,
    Block,
    Buffer,
    Const,
    Dim,
    Expr,
    For,
    Host,
    If,
    IsSmall,
    Launch,
    Place,
    Product,
    Stmt,
    Store,
    Tasks,
    Var,
    While,
    slots,
)
from hpfpy.ir.types import BOOL
from hpfpy.ir.walk import Name, effects, evaluated, loads, map_blocks, names, perfect_nest, statements, trips
from hpfpy.transform.expansion import has_loop
from hpfpy.transform.interchange import MAX_SHORT, is_short
from hpfpy.transform.tiles import tile

# Operations in a step that repay a call of a task graph from the host, and in a graph that repay its plan.
MIN_TILED_STEP, MIN_GRAPH = 50_000, 2_000_000
# A loop of more regions than this gets no serial copy for small sizes, which would be slow to compile.
MAX_DUPLICATED = 48


def form_regions(body: Block, aliases: Aliases, disable: frozenset[str]) -> Block:
    return _Former(aliases, scalars.live_after(body), "tasks" not in disable).block(body)


def is_numeric(statement: Stmt) -> bool:
    return not any(isinstance(s, Host | Bind | Place | Product) for s in statements((statement,)))


def _wide_dims(launch: Launch) -> list[Dim]:
    rolled = {s.index for s in statements(launch.body) if isinstance(s, For) and s.rolled}
    counts = ((dim, algebra.constant(algebra.sub(dim.stop, dim.start))) for dim in launch.dims)
    return [dim for dim, n in counts if n is None or n > MAX_SHORT or rolled & dict(dim.shifts).keys()]


class _Former:
    def __init__(self, aliases: Aliases, live: dict[int, Vars], tiles: bool) -> None:
        self.aliases = aliases
        self.live = live
        self.tiles = tiles
        self.depth = 0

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
            yield self.stepped(s) if isinstance(s, For | While) else map_blocks(s, self.block)

    def stepped(self, loop: For | While) -> Stmt:
        self.depth += 1
        loop_of_regions = map_blocks(loop, self.block)
        self.depth -= 1
        return loop_of_regions

    def loop(self, loop: For | While) -> Stmt:
        """A parallel region if it can be split; else tasks; else stepped by the host; else serial."""
        if any(map(has_loop, loop.body)) and grows(loop.body):
            return self.stepped(loop)
        dims = Splitter(loop, self.live[id(loop)], self.aliases).dims() if isinstance(loop, For) else []
        why = obstacle(loop, self.aliases) if isinstance(loop, For) else "a `while` loop runs in order"
        whole = self.launch(loop, tuple(dims), why)
        if any(not dim.accumulated for dim in _wide_dims(whole)) or (dims and _is_flat(loop) and why is None):
            return self._instead_of_region(loop, whole) or whole
        stepped = self.stepped(loop)
        inner = [s for s in statements((stepped,)) if isinstance(s, Launch)]
        if _wide_dims(whole) and why is None:
            return whole
        serial = not any(map(_wide_dims, inner))
        nested = any(isinstance(s, Tasks) and not s.graph.optional for s in statements((stepped,)))
        if (serial or nested or _advances(loop)) and (tasks := self._tasks(loop, whole, why)):
            return self._unless_small(tasks, loop, why) if self.depth else tasks
        if serial and not nested:
            return whole
        if len(inner) > MAX_DUPLICATED:
            return stepped
        return If(self._is_small(loop, stepped, nested), (self.launch(loop, (), why),), (stepped,), loop.span)

    def _tasks(
        self, loop: For | While, whole: Launch, why: str | None, optional: bool = False
    ) -> Tasks | None:
        if not self.tiles or not isinstance(loop, For) or not any(map(has_loop, loop.body)):
            return None
        tiling = tile(
            loop, self.live[id(loop)], self.aliases, why or "inner loops carry dependences", optional
        )
        return Tasks(tiling, (whole,), loop.span) if tiling else None

    def _unless_small(self, tasks: Tasks, loop: For | While, why: str | None) -> Stmt:
        """In a loop, a graph may have to be planned anew in every round."""
        buffers = dict.fromkeys(a.buffer for a in accesses((loop,)) if a.buffer not in allocated(loop))
        slots = "".join(f", __{k}" for k in range(len(buffers)))
        work = footprints.work((loop,), (), effects(loop).writes)
        small = algebra.both(
            algebra.lt(work, MIN_GRAPH), IsSmall(f"rt.is_small(0{slots})", (*buffers,), BOOL)
        )
        return If(small, (self.launch(loop, (), why),), (tasks,), loop.span)

    def _instead_of_region(self, loop: For | While, whole: Launch) -> Tasks | None:
        """A sweep can be pipelined, and a triangular matrix product is best cut into square tiles."""
        split = {index for dim in whole.dims for index, _ in dim.shifts}
        loops = [s for s in statements((loop,)) if isinstance(s, For) and has_loop(s)]
        indices = {s.index for s in loops}
        if len(loops) > 2 and any(names(trips(s)) & indices for s in loops):
            tasks = self._tasks(loop, whole, whole.obstacle or "the rows of a triangle differ in length")
            if tasks and tasks.graph.products:
                return tasks
        if any(s.index not in split and not s.independent and _advances(s) for s in loops):
            why = whole.obstacle or "a recurrence runs along one axis"
            tasks = self._tasks(loop, whole, why, optional=True)
            return tasks if tasks and not tasks.graph.temporaries else None
        return None

    def _is_small(self, loop: For | While, stepped: Stmt, tiled: bool) -> Expr:
        """Whether one serial call beats stepping, which is dear where each step must be planned anew."""
        variant, local = effects(loop).writes, allocated(loop)
        step = footprints.work(loop.body, (), variant, (loop,) if isinstance(loop, For) else ())
        buffers = dict.fromkeys(a.buffer for a in accesses((loop,)) if a.buffer not in local)
        sweeps = sum(isinstance(s, Tasks) and s.graph.optional for s in statements((stepped,)))
        operands, options = slots(1 + len(buffers)), [f"sweeps={sweeps}"] * bool(sweeps)
        small = IsSmall(f"rt.is_small({', '.join(operands + options)})", (step, *buffers), BOOL)
        if tiled:  # Tiles are faster than plain loops, even on one rank.
            return algebra.both(algebra.lt(step, MIN_TILED_STEP), small)
        own = {loop.index} if isinstance(loop, For) else set()
        inner = [s for s in statements((stepped,)) if isinstance(s, Launch)]
        varying = own | scalars.assigned(loop)
        changing = [launch for launch in inner if _sizes(launch) & varying]
        if not changing or not _is_counted(loop):
            return small
        if planned := _planned(stepped, changing, varying):
            operands.append(f"planned={planned}")
        brief = IsSmall(f"rt.is_brief({len(changing)}, {', '.join(operands)})", (step, *buffers), BOOL)
        return algebra.either(small, brief)

    def launch(self, s: Stmt, dims: tuple[Dim, ...], why: str | None) -> Launch:
        live, updates = self.live[id(s)], scalars.reductions(s) if dims else {}
        results = {v: updates.get(v, "last" if dims else "same") for v in _sorted(scalars.assigned(s) & live)}
        inputs = scalars.exposed((s,)) - updates.keys() | (frozenset() if dims else results.keys())
        return Launch(
            (s,), dims, tuple(range(len(dims))), _sorted(inputs), tuple(results.items()), why, s.span
        )


def _advances(loop: For | While) -> bool:
    """Whether the loop moves through an array that its innermost statements write, unlike a time loop."""
    local = allocated(loop)
    found = [a for a in accesses((loop,)) if a.buffer not in local]
    depths = [(sum(not is_short(around) for around in a.loops), a.buffer) for a in found if a.writes]
    deepest = {buffer for depth, buffer in depths if depth == max(d for d, _ in depths)}
    subscripts = (index for a in found if a.buffer in deepest for index in a.element.indices)
    return isinstance(loop, For) and loop.index in names(*subscripts)


def _sizes(launch: Launch) -> set[Name]:
    """The variables from outside on which the launch's footprint depends."""
    subscripts = (index for access in accesses(launch.body) for index in access.element.indices)
    bounds = (bound for s in statements(launch.body) if isinstance(s, For) for bound in (s.start, s.stop))
    return names(*subscripts, *bounds) & set(launch.inputs)


def _planned(stepped: Stmt, changing: list[Launch], varying: Set[Name]) -> int:
    """How much of a step several ranks must plan each time, since one plan cannot serve all its sizes."""
    kernels = {
        id(inner) for s in statements((stepped,)) if isinstance(s, Launch) for inner in statements(s.body)
    }
    host = [s for s in statements((stepped,)) if id(s) not in kernels and not isinstance(s, Launch)]
    if any(isinstance(s, Alloc) and len(s.shape) > 1 and names(*s.shape) & varying for s in host):
        return len(changing)
    sums = (isinstance(s.body[0], Product) or any(dim.accumulated for dim in s.dims) for s in changing)
    return sum(sums) + sum(len(loads(*evaluated(s))) for s in host)


def _is_counted(loop: For | While) -> bool:
    """Whether the work of a step is known beforehand, rather than guessed."""
    variant = effects(loop).writes
    return all(
        extremes(trips(s), a.loops, variant) for a in accesses((loop,)) for s in a.loops if s is not loop
    )


def _is_flat(loop: For | While) -> bool:
    return not any(isinstance(s, For | While) for s in statements(perfect_nest(loop)[1]))


def _sorted(variables: Vars) -> tuple[Var, ...]:
    return tuple(sorted(variables, key=lambda variable: variable.name))


def _zeroed(block: Block) -> Iterator[Stmt]:
    """Turn an allocation that is at once filled with zeros into one of zero pages, which every rank has."""
    skip = False
    for k, s in enumerate(block):
        if skip:
            skip = False
        elif isinstance(s, Alloc) and any(_clears(following, s) for following in block[k + 1 : k + 2]):
            skip = not _is_swept(s.buffer, block[k + 2 :])
            yield replace(s, zeroed=True) if skip else s
        else:
            yield s


def _is_swept(buffer: Buffer, block: Block) -> bool:
    """Whether its next use stores along all its axes. A loop that clears it can then do so in cache."""
    nest = next((s for s in block if buffer in effects(s).touched), None)
    if buffer.ndim < 2 or not isinstance(nest, For) or not nest.independent:
        return False
    first = next((access for access in accesses((nest,)) if access.buffer == buffer), None)
    if first is None or not first.writes or first.op or loads(*first.element.indices):
        return False
    return all(names(index) & {loop.index for loop in first.loops} for index in first.element.indices)


def _clears(statement: Stmt, alloc: Alloc) -> bool:
    _, body = perfect_nest(statement)
    match body:
        case (Store(target, Const(value), op=None),):
            return target.buffer == alloc.buffer and repr(complex(value)) == "0j"
    return False
