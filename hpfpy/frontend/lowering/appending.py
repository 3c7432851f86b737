"""Appending to Python's lists. They get copies, so nothing else may be able to see the originals."""

import math

from hpfpy.frontend.lowering import containers
from hpfpy.frontend.lowering.boxing import display, literal, typed
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Ref,
    Retry,
    Scalar,
    Selection,
    Static,
    Unsupported,
    Value,
    leaves,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Append, Bind, Block, Buffer, Expr, Host, LibraryCall, Python, Store
from hpfpy.ir.walk import names, statements
from hpfpy_runtime.execute.notes import NOTE_WORDS

MAX_APPENDED = 1 << 17
"""A larger array is worth a return to Python, after which it can stay on the ranks."""

_KEPT = "an array is appended to a list, and then changed or handed to Python"
_REFUSED = "what is appended to a list is neither a number nor a small array of its own"


def append(cx: Context, ref: Ref, value: Value) -> Value:
    assert ref.read is not None
    if ref.identity in cx.inspected:
        raise Unsupported("a list grows while it is read")
    value, taken = cx.build.settle(value), list[Array | Ref]()
    code = Python(f"call.append({ref.read}, __0)", (_item(cx, value, taken),))
    copied = [part for part in taken if isinstance(part, Array)]
    if _KEPT in cx.build.hosted and not all(cx.is_lost(array, ()) for array in copied):
        raise Unsupported(_KEPT)
    cx.appended.add(ref.identity)
    cx.build.emit(statement := Append((), code, cx.build.span, read=ref.read))
    cx.listed.append((statement, {array.buffer for array in copied}))
    containers.move_end(cx, ref, value)
    return NONE


def _is_held(cx: Context, made: Ref, taken: list[Array | Ref]) -> bool:
    """Whether anything but the item leads to a list or dict in it."""
    own = {part.identity for part in taken if isinstance(part, Ref)}
    others = leaves(*(value for at, value in cx.memory.env.items() if at.owner not in own))
    return made.identity in own or any(isinstance(other, Ref) and other == made for other in others)


def _item(cx: Context, value: Value, taken: list[Array | Ref]) -> Expr:
    """`taken` collects the objects in it, none of which may be met twice."""
    if isinstance(value, Scalar):
        return typed(value)
    if isinstance(value, Static) and (value.value is None or type(value.value) is str):
        return literal(value.value)
    if isinstance(value, Ref) and value.read is None and not _is_held(cx, value, taken):
        taken.append(value)
        value = containers.opened(cx, value)
    elif isinstance(value, Items) and (value.kind is not tuple or value.is_listed):
        raise Unsupported(_REFUSED)
    if isinstance(value, Items):
        return display(value.kind, tuple(_item(cx, item, taken) for item in value.items), value.keys)
    if not isinstance(value, Array | Selection) or not cx.loops:
        raise Unsupported(_REFUSED)
    array = arrays.as_array(cx.build, value)
    made = (s.buffer for s in (*cx.loops[-1].block, *cx.build.block) if isinstance(s, Alloc))
    if array.buffer not in made or any(getattr(other, "buffer", None) == array.buffer for other in taken):
        raise Unsupported(_REFUSED)
    taken.append(array)
    return _copy(cx, array)


def _copy(cx: Context, array: Array) -> Expr:
    build, size = cx.build, algebra.product(array.shape)
    order = tuple(k for k, _, _ in arrays.strides(array) or () if k is not None)
    if len(order) != array.ndim or not array.transposed(order).is_whole or array.read_only or array.part:
        raise Unsupported(_REFUSED)
    is_plain = array.is_whole and array.element.kind != "c"
    if is_plain and build.assumptions.on_entry(algebra.lt(size, NOTE_WORDS)):
        shape = [int(algebra.constant(build.assumptions.pin(extent)) or 0) for extent in array.shape]
        if 0 < math.prod(shape) < NOTE_WORDS:  # C can note so few numbers down.
            return Python(f"np.array(__0, {array.element.name!r})", (_numbers(cx, array, shape, ()),))
    # Under a condition, it is cheaper to leave the loop than to keep a tape from repeating it.
    if build.block is not cx.loops[-1].block or build.assumptions.on_entry(algebra.lt(MAX_APPENDED, size)):
        raise Unsupported(_REFUSED)
    return Python(f"call.copy(__0, {tuple(map(order.index, range(array.ndim)))})", (array.buffer,))


def _numbers(cx: Context, array: Array, shape: list[int], at: tuple[Expr, ...]) -> Expr:
    if len(at) == len(shape):
        return cx.build.let(array.at(at))
    rows = (_numbers(cx, array, shape, (*at, algebra.integer(k))) for k in range(shape[len(at)]))
    return display(list, tuple(rows), ())


def require_left_alone(cx: Context, body: Block) -> None:
    """Variables may keep an array that has been appended, but it must only be read from then on."""
    listed = {id(statement): copied for statement, copied in cx.listed}
    everything = list(statements(body))
    originals = {buffer for s in everything if isinstance(s, Append) for buffer in listed[id(s)]}
    binds = [s for s in everything if isinstance(s, Bind)]
    moves = [move for bind in binds for move in zip(bind.targets, bind.sources, strict=True)]
    frozen = set[Buffer]()
    while more := {target for target, source in moves if source in originals | frozen} - frozen:
        frozen |= more
    for s in everything:
        match s:
            case Alloc():
                frozen.discard(s.buffer)
            case Append() if frozen.isdisjoint(listed[id(s)]):
                frozen |= listed[id(s)]
            case Append():
                raise Retry(_KEPT)
            case Store() if s.target.buffer in frozen:
                raise Retry(_KEPT)
            case Host() if not isinstance(s, LibraryCall) and not frozen.isdisjoint(names(s.code)):
                raise Retry(_KEPT)
