"""The arrays that stand for Python's long containers: what they cost, and when they will not do.

They are made at each entry. So a stretch only reads them, and changes nothing that they were made from.
"""

from collections.abc import Hashable
from dataclasses import replace

from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.numpy import scalars
from hpfpy.frontend.symbolic.values import Array, Ref, Retry, Suspend, Unsupported
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Bind, Block, Expr, Store
from hpfpy.ir.walk import effects, statements
from hpfpy_runtime.calls import columns

_CHANGED = "a loop changes a long list that it reads, or what that holds"
_UNREACHED = "a loop over a long list needs Python"
_COPYING = {"number": 40, "scalar": 60, "either": 150, "tuple": 60, "row": 60, "record": 400, "key": 300}
_COPYING |= {"array": 700, "ragged": 700, "entry": 80, "letter": 5, "view": 20, "slice": 150, "none": 20}
"""What an item of each sort costs at an entry, in element operations."""


def require_allowed(cx: Context, ref: Ref) -> None:
    if (site := site_of(cx, ref.read or 0)) in cx.build.hosted:
        reason = cx.build.hosted[site]  # A stretch that starts at the loop may be rid of these two.
        raise (Suspend if reason in (_CHANGED, _UNREACHED) else Unsupported)(reason)


def charge(cx: Context, ref: Ref, sort: str) -> None:
    require_allowed(cx, ref)
    cx.columns[ref.read or 0, sort] = algebra.mul(length(cx, ref), _COPYING[sort])


def site_of(cx: Context, read: int) -> Hashable:
    """One for all the copies that come of a container."""
    return "columns", cx.reader.routes[columns.origin(cx.reader.log, read)]


def length(cx: Context, ref: Ref) -> Expr:
    return scalars.as_integer(cx.reader.part("size", None, replace(ref, steady=False), "length"))


def part(cx: Context, ref: Ref, step: str, key: object = None) -> Ref:
    """The list of some part of each item."""
    found = cx.reader.part(step, key, replace(ref, steady=False))
    assert isinstance(found, Ref)
    return found


def array(cx: Context, ref: Ref, step: str, key: object = None) -> Array:
    if not isinstance(found := cx.reader.part(step, key, replace(ref, steady=False), step), Array):
        raise Unsupported("a list holds numbers that are not compiled")
    cx.build.constants[found.buffer] = cx.build.copies[found.buffer] = site_of(cx, ref.read or 0)
    return found


def net_work(cx: Context, body: Block, work: Expr | None) -> Expr | None:
    """The work, less that of the copies. Lowering starts again without those that are wrong or in vain."""
    if not cx.columns:
        return work
    costs: dict[Hashable, Expr] = {}
    for (read, _), cost in cx.columns.items():
        site = site_of(cx, read)
        costs[site] = algebra.add(costs.get(site, 0), cost)
    reads = effects(*body).reads
    used = {site for buffer, site in cx.build.copies.items() if buffer in reads}
    for site, cost in costs.items():
        if site not in used:
            reasons = (taken.reason for taken in cx.exits if taken.reason)
            raise Retry(site, next(reasons, _UNREACHED))
        if work is None or cx.build.assumptions.on_entry(algebra.lt(work, algebra.mul(cost, 2))):
            raise Retry(site, "a loop does too little to make up for copying a list")
    changed = _changed(cx, body)
    for read, sort in cx.columns:
        _require_unchanged(cx, read, sort, changed)
    return work and algebra.sub(work, algebra.add(0, *costs.values()))


def _changed(cx: Context, body: Block) -> list[int]:
    """A read for each array, container and object of Python's that the stretch may change."""
    stored: set[object] = {s.target.buffer for s in statements(body) if isinstance(s, Store)}
    stored |= {source for s in statements(body) if isinstance(s, Bind) for source in s.sources}
    slots = {at.owner for at in cx.memory.written} | cx.appended
    holders = (k for k, read in enumerate(cx.reader.log) if getattr(read.found, "slot", None) in slots)
    return [*holders, *(read for read, given in cx.reader.origins.values() if given.buffer in stored)]


def _require_unchanged(cx: Context, read: int, sort: str, changed: list[int]) -> None:
    reader = cx.reader
    for other in changed:
        is_same = reader.inputs.values[other] is reader.inputs.values[read]
        is_array = reader.log[other].found.form in ("array", "transposed")
        if not is_same and sort in (("array", "ragged") if is_array else ("row", "record", "entry")):
            memories = part(cx, Ref("list", None, read), "memories")
            is_same = reader.ask("shares", memories.read or 0, other)
        if is_same:
            raise Retry(site_of(cx, read), _CHANGED)
