"""How long the events of a dry run take: the execution-cache-memory model for kernels, and LogGP."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.footprints import GUESSED_WHILE_TRIPS, work
from hpfpy.ir import algebra, operations
from hpfpy.ir.nodes import Assign, Block, Const, Expr, For, Jump, Launch, Load, Op, Product, Store, Var, While
from hpfpy.ir.walk import blocks, evaluated, loads, names, operands, statements, subexpressions, trips
from hpfpy.transform.inner import prepare
from hpfpy.transform.interchange import is_innermost
from hpfpy_runtime.data import trace
from hpfpy_runtime.machine.cost import Machine, transfer_time
from hpfpy_runtime.machine.profile import Processor

# Python's part in a call, in running a chain and in an exchange, in units of the profile's `launch_overhead`.
CALL, CHAIN, EXCHANGE, MESSAGE = 12, 5, 4, 2

LOAD_COST, STORE_COST = 1.5, 3.0
"""A vector load and store, in arithmetic operations."""

SUPERSCALAR = 8
"""How many independent scalar instructions run in the time of one that waits for the last."""

WINDOW = 100
"""How many instructions may wait at once. Iterations overlap only as far as they fit."""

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
    squares = op.name == "power" and isinstance(op.args[1], Const) and op.args[1].value == 2
    library = op.name in (*operations.LIBM, "power", "logaddexp") and op.name not in ("fabs", "copysign")
    return SERIES.get(op.name) or {"transcendentals" if library and not squares else "flops": 1}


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


def bandwidth(processor: Processor, working_set: float) -> float:
    """Bytes moved per second, between the figures measured for each level of the memory."""
    inner, outer = processor.caches[:2][-1], processor.caches[-1]
    sizes = [inner / 2, processor.outer_working_set, max(4 * outer, 8 * inner)]
    rates = [processor.rate(name) for name in ("cache_bandwidth", "outer_bandwidth", "bandwidth")]
    # The triad that measures them also reads the line that it stores to, which it does not count.
    return 4 / 3 / float(np.interp(math.log(working_set + 1), np.log(sizes), [1 / rate for rate in rates]))


def chain_times(
    machine: Machine, chain: Sequence[trace.Launch], mixes: Sequence[Mix | None], resident: float
) -> list[float]:
    """Seconds for each launch of a chain, on the rank that takes longest over it.

    `resident` is the bytes that a rank goes over before it comes back to the same data.
    """
    slowest: list[float] = []
    for rank in chain[0].positions:
        processor, times = machine.processor(rank), []
        moved = [launch.touched[rank] + launch.stored[rank] for launch in chain]
        far = bandwidth(processor, resident)
        near = bandwidth(processor, processor.caches[:2][-1] / 2)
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
            times.append(inside + once * afar if launch.tiles else max(inside, data + afar))
        slowest = max(slowest, times, key=sum) if slowest else times
    python = machine.profile.launch_overhead
    combine = machine.collective_time("allgather", 64 * machine.size)
    return [
        seconds + python * (1 + CHAIN / len(chain)) + combine * launch.collectives
        for launch, seconds in zip(chain, slowest, strict=True)
    ]


def traffic_time(machine: Machine, traffic: trace.Traffic) -> float:
    """Seconds for an exchange, on the rank that has most to do. Data are packed, sent and unpacked."""
    worst = 0.0
    for rank, load in traffic.loads.items():
        messages, nbytes = max(load.sends, load.receives), max(load.sent, load.received)
        if not messages:
            continue
        if traffic.collective:
            nbytes = load.received + load.sent // max(load.sends, 1)
            travel = machine.collective_time("allgather" if load.receives > 1 else "broadcast", nbytes)
            messages = load.receives
        else:
            peers = [b for a, b in traffic.pairs if a == rank] + [a for a, b in traffic.pairs if b == rank]
            links = {machine.link(rank, peer) for peer in peers} or {machine.slowest_link}
            travel = max(transfer_time(link, nbytes, messages) for link in links)
        copying = 4 * nbytes / bandwidth(machine.processor(rank), 2 * nbytes)
        python = machine.profile.launch_overhead * (EXCHANGE + 2 * MESSAGE * messages)
        worst = max(worst, travel + copying + python)
    return worst


def call_time(machine: Machine) -> float:
    """Seconds to enter a compiled function, check that the ranks agree, and leave."""
    return CALL * machine.profile.launch_overhead + machine.collective_time("allreduce", 40)
