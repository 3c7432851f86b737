"""Along which dims a kernel cannot tell if the elements of all its arrays are permuted alike."""

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Assign, Const, Dim, For, Launch, Product, Store, Var
from hpfpy.ir.walk import expressions, loads, statements, subexpressions


def permutable_dims(launch: Launch) -> tuple[int, ...]:
    """Those whose loops run over the whole dim, and whose indices serve only as whole subscripts."""
    is_ordered = any(op in ("last", "same") and not _is_constant(launch, v) for v, op in launch.results)
    if is_ordered or any(isinstance(s, Alloc | Product) for s in statements(launch.body)):
        return ()
    return tuple(k for k, dim in enumerate(launch.dims) if _is_permutable(launch, dim))


def _is_constant(launch: Launch, variable: Var) -> bool:
    """Whether all assignments give it one value, as they do to the type tag of a sum."""
    values = {
        (s.value, s.op) for s in statements(launch.body) if isinstance(s, Assign) and s.target == variable
    }
    return len(values) == 1 and all(isinstance(value, Const) and not op for value, op in values)


def _is_permutable(launch: Launch, dim: Dim) -> bool:
    indices, body = dict(dim.shifts), list(statements(launch.body))
    loops = [s for s in body if isinstance(s, For) and s.index in indices]
    stores = [s for s in body if isinstance(s, Store)]
    if any(shift != algebra.ZERO for shift in indices.values()):
        return False
    if any((loop.start, loop.stop) != (dim.start, dim.stop) for loop in loops):
        return False
    if any(store.target.buffer in dim.accumulated and not store.op for store in stores):
        return False  # The last position's value would stay.
    evaluated = expressions(launch.body)
    elements = [*loads(*evaluated), *(store.target for store in stores if not store.op)]
    as_subscripts = sum(index in indices for element in elements for index in element.indices)
    return as_subscripts == sum(part in indices for part in subexpressions(*evaluated))
