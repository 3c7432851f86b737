"""NumPy's operators and functions on DistArrays, outside compiled code. All are collective.

An element-wise ufunc is NumPy's own, run by each rank on its part. Anything else becomes a function of one
line, which is compiled like a user's, and strictly, so that nothing is gathered.
"""

from __future__ import annotations

import linecache
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from hashlib import blake2b
from typing import Any

import numpy as np

from hpfpy_runtime.calls.function import Function
from hpfpy_runtime.calls.versions import Options
from hpfpy_runtime.data import boxes, creation, files, layout, parts
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.protocols import ADVICE
from hpfpy_runtime.job import agreement, world

# These look only at shapes and dtypes.
_ENQUIRIES = {np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj}


def apply_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    name = f"np.{ufunc.__name__}" if method == "__call__" else f"np.{ufunc.__name__}.{method}"
    if method == "__call__" and ufunc.signature is None:
        return _elementwise(ufunc, inputs, dict(options))
    if getattr(np, ufunc.__name__, None) is not ufunc:
        raise _refusal(name.removeprefix("np."))
    if len(options.get("out", ())) == 1:
        options = {**options, "out": options["out"][0]}
    return _call(name, name, (), inputs, options)


def call_function(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if function in _ENQUIRIES:
        return function(*map(_stand_in, args), **{key: _stand_in(item) for key, item in keywords.items()})
    if function is np.save and len(args) == 2:
        return files.save(*args)
    package, *modules = function.__module__.split(".")
    if package != "numpy":
        raise _refusal(function.__name__)
    name = ".".join(["np", *modules, function.__name__])
    return _call(name, name, (), args, keywords)


def call_method(name: str, array: DistArray, /, *args: Any, **keywords: Any) -> Any:
    return _call(f"d.{name}", f"x0.{name}", (array,), args, keywords)


def read_attribute(name: str, array: DistArray) -> Any:
    return _run(f"d.{name}", f"return x0.{name}", [array])


def read_items(array: DistArray, key: tuple[Any, ...]) -> Any:
    """`array[key]`, where a DistArray is among the indices."""
    values = [array]
    return _run("this subscript", f"return x0[{_subscript(key, values)}]", values)


def store_items(array: DistArray, key: tuple[Any, ...], value: Any) -> None:
    """`array[key] = value`, where a DistArray is among the indices or is the value."""
    values = [array, value]
    _run("this store", f"x0[{_subscript(key, values)}] = x1", values)


def _stand_in(value: Any) -> Any:
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, DistArray) else value


def _refusal(name: str) -> TypeError:
    return TypeError(f"{name} is not compiled for these arguments, and would gather a DistArray: {ADVICE}")


def _call(
    name: str, callee: str, first: Sequence[Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    values = list(first)
    if wrong := [key for key in keywords if not key.isidentifier()]:
        raise TypeError(f"{name}() got an unexpected keyword argument {wrong[0]!r}")
    listed = [_spelled(item, values) for item in args]
    listed += [f"{key}={_spelled(item, values)}" for key, item in keywords.items()]
    return _run(name, f"return {callee}({', '.join(listed)})", values)


def _spelled(value: Any, values: list[Any]) -> str:
    """Source for `value`, in terms of parameters whose arguments are appended to `values`."""
    if type(value) in (list, tuple) and any(isinstance(item, DistArray | list | tuple) for item in value):
        items = "".join(f"{_spelled(item, values)}, " for item in value)
        return f"[{items}]" if type(value) is list else f"({items})"
    if value is None or value is ...:
        return "None" if value is None else "..."
    values.append(value)
    return f"x{len(values) - 1}"


def _subscript(key: tuple[Any, ...], values: list[Any]) -> str:
    def spelled(item: Any) -> str:
        if isinstance(item, slice):
            return ":".join(
                "" if end is None else _spelled(end, values) for end in (item.start, item.stop, item.step)
            )
        return _spelled(item, values)

    return ", ".join(map(spelled, key)) or "()"


def _run(name: str, statement: str, values: Sequence[Any]) -> Any:
    try:
        return _compiled(statement, len(values))(*values)
    except RuntimeError as error:  # That of strict mode. NumPy has more specific ones.
        raise _refusal(name) from error


@cache
def _compiled(statement: str, parameters: int) -> Function:
    text = f"def operation({', '.join(f'x{k}' for k in range(parameters))}):\n    {statement}\n"
    file = f"<DistArray operation {blake2b(text.encode(), digest_size=8).hexdigest()}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    names: dict[str, Any] = {"np": np, "__name__": "__main__"}
    exec(compile(text, file, "exec", dont_inherit=True), names)
    return Function(names["operation"], Options(strict=True))


def _elementwise(ufunc: np.ufunc, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """The result lies where `out` does, or else the first operand that is not broadcast."""
    ranks, given = world.current(), options.pop("out", (None,) * ufunc.nout)
    operands = [_operand(item) for item in (*inputs, options.pop("where", True))]
    described = [_describe(item) for item in (*operands, *given)]
    agreement.require_same(ranks, f"np.{ufunc.__name__}({', '.join(described)}, {options})")
    if not all(out is None or isinstance(out, DistArray) for out in given):
        raise TypeError(f"storing in a NumPy array would gather a DistArray: {ADVICE}")

    targets = [out for out in given if out is not None]
    shape = np.broadcast_shapes(*(getattr(item, "shape", ()) for item in (*operands, *targets)))
    if wrong := [out.shape for out in targets if out.shape != shape]:
        raise ValueError(f"an output of shape {wrong[0]} does not match the broadcast shape {shape}")
    full = (item for item in (*targets, *operands) if isinstance(item, DistArray) and item.shape == shape)
    where = next((item.layout for item in full), None) or parts.layout_for(None, shape, ranks.size)
    *shares, mask = [_share(item, where) for item in operands]
    homes = [out if out is None else _aligned(out, where) for out in given]

    with agreement.shared_errors(ranks):
        # NumPy finds the dtypes, and its own objections, on no elements.
        empty = [np.empty(0, item.dtype) if isinstance(item, np.ndarray) else item for item in shares]
        blanks = tuple(home and np.empty(0, home.dtype) for home in homes)
        found = _tupled(ufunc(*empty, out=blanks, **options))
        buffers = [
            home or parts.owned_buffer(where, like.dtype, ranks.rank)
            for home, like in zip(homes, found, strict=True)
        ]
        places = [parts.own_part(buffer, where) for buffer in buffers]
        if boxes.volume(places[0][1]):
            views = tuple(holder.view(box) for holder, box in places)
            ufunc(*shares, out=views, where=mask, **options)
            for (holder, box), view in zip(places, views, strict=True):
                if not boxes.is_even(box):
                    parts.store(holder, box, view)

    results = [_deliver(buffer, out) for buffer, out in zip(buffers, given, strict=True)]
    return results[0] if ufunc.nout == 1 else tuple(results)


def _tupled(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _operand(value: Any) -> Any:
    """Python's numbers stay what they are, since they yield to the dtypes of arrays."""
    return value if type(value) in (bool, int, float, complex, DistArray) else np.asarray(value)


def _describe(value: Any) -> str:
    if isinstance(value, DistArray):
        return f"a DistArray {value.dtype}{list(value.shape)} ({value.dist})"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)} with checksum {creation.checksum(value)}"
    return repr(value)


def _share(operand: Any, where: Layout) -> Any:
    """What this rank's part of the result needs of an operand, ready to be broadcast."""
    rank = world.current().rank
    if isinstance(operand, DistArray):
        buffer = _aligned(operand, where)
        assert buffer.layout is not None
        return parts.own_view(buffer, buffer.layout)
    if not isinstance(operand, np.ndarray) or not operand.ndim:
        return operand
    owned = where.owned(rank)[-operand.ndim :]
    box = tuple(range(1) if n == 1 else axis for n, axis in zip(operand.shape, owned, strict=True))
    return operand[parts.index(box)]


def _aligned(array: DistArray, where: Layout) -> Buffer:
    """The array's buffer, or a copy, with each element on all ranks that own a place it is broadcast to."""
    buffer, missing = array.commit(), len(where.shape) - array.ndim
    subscripts = [
        (k - missing, 1, 0) if k >= missing and array.shape[k - missing] == extent else None
        for k, extent in enumerate(where.shape)
    ]
    wanted = layout.align(where, array.shape, subscripts)
    if wanted.mapping != array.layout.mapping:
        buffer = array.copy().buffer
        buffer.place(wanted)
    return buffer


def _deliver(buffer: Buffer, out: DistArray | None) -> Any:
    if out is None:
        return DistArray(buffer) if buffer.shape else buffer.view(())[()]
    out.take_values(buffer)
    return out
