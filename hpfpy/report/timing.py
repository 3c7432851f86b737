"""How long the events of a dry run take: a model of their kernels, and the cost of their rank programs."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.footprints import GUESSED_WHILE_TRIPS, work
from hpfpy.ir import algebra, operations
from hpfpy.ir.nodes import Assign, Block, Expr, For, Jump, Launch, Load, Op, Product, Store, Var, While
from hpfpy.ir.walk import blocks, evaluated, loads, names, operands, statements, subexpressions, trips
from hpfpy.transform.inner import prepare
from hpfpy.transform.interchange import is_innermost
from hpfpy_runtime.data import trace
from hpfpy_runtime.machine.cost import Machine
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.program import cost
from hpfpy_runtime.program.operations import Program, Reduce

# Python's part in a call and in running a chain, in units of the profile's `launch_overhead`.
CALL, CHAIN = 12, 5

LOAD_COST, STORE_COST = 1.5, 3.0
"""A vector load and store, in arithmetic operations."""

SUPERSCALAR = 8
"""How many independent scalar instructions run in the time of one that waits for the last."""

WINDOW = 100
"""How many instructions may wait at once. Iterations overlap only as far as they fit."""

_TRANSCENDENTAL = {*operations.LIBM, *operations.POWERS, "logaddexp"} - {"fabs", "copysign"}
SERIES = {"exp": {"flops": 24}, "log": {"flops": 32, "divisions": 1}, "log10": {"flops": 34, "divisions": 1}}
"""The functions that kernels compute inline, and what they take."""

TYPICAL_TRIPS = 1000

Mix = dict[str, float]
"""The operations in one unit of a region's `work`: by the rates of a `Processor`, and by `ACCESSES`."""

ACCESSES = {"adjacent": "flops", "strided": "serial_flops"}
"""The kinds of load and store in a vector loop, and the rates in which they are counted."""

_PLAIN = {"flops": 1.0}


def instruction_mix(launch: Launch, aliases: Aliases) -> Mix:
    if isinstance(launch.body[0], Product):
        (store,) = (s for s in statements((launch.body[0].nest,)) if isinstance(s, Store))
        return {"matrix_flops": 2 / (operations.cost(*evaluated(store)) + 1)}
    mix: Mix = defaultdict(float)
    body = prepare(launch, aliases)
    _count(body, None, 1.0, mix, {s.index for s in statements(body) if isinstance(s, For) and s.independent})
    units = mix.pop("work", 0) or TYPICAL_TRIPS ** len(launch.dims)
    return {rate: amount / units for rate, amount in mix.items()}


def _count(block: Block, loop: For | While | None, times: float, mix: Mix, vectors: set[Var]) -> None:
    """Add up the statements of a block, whose innermost loop is `loop`.

    A scalar copy of one of the loops over `vectors` only handles edges and rare cases.
    """
    known: set[Expr] = set()
    depths: dict[Expr, int] = {}
    arithmetic = 0.0
    vector = loop.index if isinstance(loop, For) and _vectorizes(loop) else None
    for s in block:
        exprs = set(subexpressions(*evaluated(s))) - known
        known |= exprs | {s.target} if isinstance(s, Store) else exprs
        known -= {e for e in known if isinstance(s, Assign) and s.target in names(e)}
        if not blocks(s):
            mix["work"] += times * (algebra.constant(work((s,), (), frozenset())) or 0)
        kinds: Counter[str] = Counter()
        for expr in exprs:
            kinds.update(_demand(expr) if isinstance(expr, Op) and operations.cost(expr) else {})
        # What a loop does not move stays in a register.
        moving = [e for e in exprs if isinstance(e, Load) and (not vector or vector in names(e))]
        stores = isinstance(s, Store)
        if vector:
            width = max([e.type.dtype.itemsize for e in moving], default=8) / 8
            arithmetic += kinds.pop("flops", 0) * width
            mix["adjacent"] += times * (LOAD_COST * len(moving) + STORE_COST * stores) * width
            for rate, amount in kinds.items():
                mix[rate] += times * amount * width
            if isinstance(s, Store | Assign):
                depths[s.target] = _depth(s.value, depths)
                # Elements that are not neighbours in memory come and go one by one.
                for e in [*moving, s.target] if stores else moving:
                    mix["strided"] += times * _strides(e, vector)
        else:
            instructions = kinds["flops"] + len(moving) + stores + 1
            waits = not getattr(loop, "independent", False)
            chain = _depth(s.value, {}) / 2 if waits and isinstance(s, Store | Assign) else 0
            slow = 2 * kinds["divisions"] + 6 * kinds["transcendentals"]
            mix["serial_flops"] += times * (max(instructions / SUPERSCALAR, chain) + slow)
        for inner in blocks(s):
            if isinstance(s, For):
                rare = s.index in vectors and not s.independent and is_innermost(s)
                count = 0 if rare else algebra.constant(trips(s)) or TYPICAL_TRIPS
                _count(inner, s, times * count, mix, vectors)
            else:
                again = isinstance(s, While)
                _count(
                    inner,
                    s if isinstance(s, While) else loop,
                    times * GUESSED_WHILE_TRIPS**again,
                    mix,
                    vectors,
                )
    if vector:
        latency = SUPERSCALAR * max(depths.values(), default=0) * min(arithmetic / WINDOW, 1)
        mix["flops"] += times * max(arithmetic, latency)


def _demand(op: Op) -> dict[str, int]:
    """What one operation takes, in operations at the rates of a `Processor`."""
    if op.name in ("divide", "reciprocal", "sqrt", "floor_divide", "remainder"):
        return {"divisions": 2 if op.name == "sqrt" else 1}
    is_dear = op.name in _TRANSCENDENTAL and not operations.is_square(op)
    return SERIES.get(op.name) or {"transcendentals" if is_dear else "flops": 1}


def _depth(expr: Expr, assigned: dict[Expr, int]) -> int:
    """The longest chain of operations that leads to a value."""
    if not isinstance(expr, Op):
        return assigned.get(expr, 0)
    return _demand(expr).get("flops", 1) + max((_depth(e, assigned) for e in operands(expr)), default=0)


def _strides(element: Expr, index: Var) -> bool:
    return isinstance(element, Load) and index in names(*element.indices[:-1])


def _vectorizes(loop: For) -> bool:
    inside = list(statements(loop.body))
    elements = [e for s in inside for e in loads(*evaluated(s))]
    irregular = any(isinstance(s, While | Jump) for s in inside) or any(loads(*e.indices) for e in elements)
    return loop.independent and not irregular


def chain_times(
    machine: Machine, chain: Sequence[trace.Launch], mixes: Sequence[Mix | None], resident: float, rank: int
) -> list[float]:
    """Seconds for a rank's kernels in each launch of a chain, by the execution-cache-memory model.

    `resident` is the bytes that a rank goes over before it comes back to the same data.
    """
    processor, times = machine.processor(rank), []
    moved = [launch.touched[rank] + launch.stored[rank] for launch in chain]
    far = processor.streaming(resident)
    near = processor.streaming(processor.caches[:2][-1] / 2)
    # Tiles bring each array from afar once for the whole chain.
    once = min((chain[0].memory[rank] + max(c.stored[rank] for c in chain)) / (sum(moved) or 1), 1)
    for launch, mix, nbytes in zip(chain, mixes, moved, strict=True):
        amount = launch.positions[rank] * (launch.work or 1)
        parts = {k: amount * n / processor.rate(ACCESSES.get(k, k)) for k, n in (mix or _PLAIN).items()}
        # Each level of the memory waits for the next, while arithmetic and the divider run beside them.
        data = sum(parts.pop(kind, 0) for kind in ACCESSES) + nbytes / near
        inside = max(parts.pop("divisions", 0), sum(parts.values()), data)
        afar = nbytes * (1 / far - 1 / near)
        # Only one sweep of a tile waits for memory, so the others hide nothing of it.
        times.append(inside + once * afar if launch.tiles and once < 0.5 else max(inside, data + afar))
    return times


def launch_time(machine: Machine, launch: trace.Launch) -> float:
    """Seconds that Python spends on a launch, unless a steady loop makes it."""
    return machine.profile.launch_overhead * (1 + CHAIN / launch.chain)


def combining_time(machine: Machine) -> float:
    """Seconds to combine the results of a launch."""
    return _replayed(machine, Program(0, machine.size, (), (), (), (), (), (Reduce(),)))


def exchange_program(traffic: trace.Traffic, rank: int, size: int) -> Program:
    """A rank's operations in an exchange of a dry run."""
    builder = Builder(rank, size, (), ())
    if traffic.part is not None:
        builder.exchange(traffic.part(rank))
    return builder.program()


def traffic_time(machine: Machine, traffic: trace.Traffic) -> float:
    """Seconds for an exchange: the program of the rank that has most to do, among those of each kind."""
    if traffic.part is None:  # Only its length is known.
        return max(machine.exchange_time(load.sends, load.sent) for load in traffic.loads.values())
    by_load = sorted(traffic.loads, key=lambda rank: traffic.loads[rank].sent + traffic.loads[rank].received)
    busiest = {machine.group(rank).first_rank: rank for rank in by_load}
    return max(_replayed(machine, exchange_program(traffic, rank, machine.size)) for rank in busiest.values())


def _replayed(machine: Machine, program: Program) -> float:
    return cost.replay([program], machine, lambda program, run: 0.0)[0].seconds


def call_time(machine: Machine) -> float:
    """Seconds to enter a compiled function, check that the ranks agree, and leave."""
    return CALL * machine.profile.launch_overhead + machine.collective_time("allreduce", 40)
