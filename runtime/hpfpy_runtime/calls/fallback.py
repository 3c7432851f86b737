"""Running Python for compiled code: on gathered arrays, and once only if it may have side effects."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from hpfpy_runtime import engine
from hpfpy_runtime.calls import scopes
from hpfpy_runtime.calls.loans import Loans
from hpfpy_runtime.calls.views import HANDLES, View
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job import agreement, launch
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.job.threads import limit_blas

Site = tuple[str, int, str | None]
"""A file, a line, and why it is interpreted; None if a SERIAL directive says that it should be."""

ADVICE = (
    "write it with slices, loops and the NumPy functions that hpfpy compiles, "
    "or put `#HPF$ SERIAL` above it if that is intended"
)


class InterpretedWarning(UserWarning):
    """A statement runs in NumPy, on arrays gathered from all ranks."""


class State:
    """While `serial`, compiled functions run as the Python that they were written in."""

    serial = False
    warned: set[Site] = set()


@contextlib.contextmanager
def serially() -> Iterator[None]:
    outer, State.serial = State.serial, True
    try:
        yield
    finally:
        State.serial = outer


def contents(value: Any, depth: int = 0) -> Iterator[Any]:
    """The value and whatever its tuples, lists and dicts hold."""
    yield value
    if type(value) in (tuple, list, dict) and depth < 8:
        for item in value.values() if type(value) is dict else value:
            if type(item) not in (int, float, np.float64, str):
                yield from contents(item, depth + 1)


def _gather_limit() -> int:
    if text := os.environ.get("HPFPY_MAX_GATHER", "").strip():
        try:
            return int(float(text))
        except ValueError:
            raise ValueError(f"HPFPY_MAX_GATHER must be a number of bytes, not {text!r}") from None
    job = launch.detect()
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // ((job and job.ranks_on_node) or 1)


def _report(site: Site, buffers: set[Buffer], strict: bool) -> None:
    file, line, reason = site
    world = worlds.current()
    if reason is not None and (strict or worlds.flag("HPFPY_STRICT")):
        raise RuntimeError(
            f"{file}:{line}: error: strict mode forbids interpreting this statement: {reason}; {ADVICE}"
        )
    gathered, limit = sum(buffer.state.facts.nbytes for buffer in buffers), _gather_limit()
    if agreement.any_rank(world, f"the statement at {file}:{line}", gathered > limit):
        raise MemoryError(
            f"{file}:{line}: error: interpreting this statement ({reason or 'SERIAL'}) would gather "
            f"{gathered:,} bytes on each rank; HPFPY_MAX_GATHER or the node's memory allows {limit:,}"
        )
    world.counts.interpreted += 1
    if reason is not None and world.rank == 0 and site[:2] not in (seen[:2] for seen in State.warned):
        State.warned.add(site)
        message = f"this statement is interpreted by NumPy on gathered arrays: {reason}; {ADVICE}"
        warnings.warn_explicit(message, InterpretedWarning, file, line)


def lent(loans: Loans, value: Any, in_place: bool = True) -> Any:
    """The value with NumPy arrays for its handles. Collective."""
    kind = type(value)
    if kind in HANDLES:
        return loans.lend(value)
    if kind not in (tuple, list, dict) or not any(type(item) in HANDLES for item in contents(value)):
        return value
    if kind is tuple:
        return tuple([lent(loans, item, in_place) for item in value])
    result = value if in_place else value.copy()
    for key, item in list(value.items() if kind is dict else enumerate(value)):
        result[key] = lent(loans, item, in_place)
    return result


def interpret(
    loans: Loans, site: Site | None, strict: bool, pure: bool, action: Callable[..., Any], *operands: Any
) -> Any:
    """`action(*operands)` in plain Python, on every rank if it is `pure`, else on rank 0. Collective.

    Without a site, as for printing, arrays are gathered but nothing is reported.
    """
    inside = list(contents(operands))
    buffers = {item.buffer if type(item) is View else item for item in inside if type(item) in HANDLES}
    arrays = bool(buffers) or any(isinstance(item, np.ndarray) for item in inside)
    pure = pure and not any(
        callable(item) and not isinstance(item, type) and not scopes.is_pure(item) for item in inside
    )
    # A user's object may reach arrays, in any operation but getting or setting an attribute.
    reaches = (
        action is not getattr
        and all(item is not setattr for item in inside)
        and any(map(scopes.is_record, inside))
    )
    if pure and not arrays and not reaches:
        return loans.take(action(*operands))
    if arrays and site is not None:
        _report(site, buffers, strict)
        limit_blas()
    if buffers or any(loan.shared for loan in loans.loans) or worlds.current().comm is None:
        engine.flush()
    private = [loan for loan in loans.loans if not loan.shared and loan.buffer in buffers]
    before = sum(loan.references() for loan in private)
    result = loans.take(_run(loans, pure, action, lent(loans, operands), buffers))
    if private:
        kept = sum(loan.references() for loan in private) > before
        if agreement.any_rank(worlds.current(), "lend arrays", kept):
            for loan in private:
                loan.shared = True
    return result


def _run(
    loans: Loans, pure: bool, action: Callable[..., Any], given: tuple[Any, ...], buffers: set[Buffer]
) -> Any:
    visible = loans.visible(buffers)
    for loan in visible:
        loan.publish()
    with serially():
        result = action(*given) if pure else _once(action, given, [loan.array for loan in visible])
    for loan in visible:
        loan.refresh()
    return result


class Remote:
    """Stands for an object, such as an open file, that only rank 0 has. It is only ever used there."""

    def __getattr__(self, name: str) -> Remote:
        if name.startswith("__"):
            raise AttributeError(name)
        return self


def _generator_state(value: Any) -> Any:
    return (
        value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state(legacy=False)
    )


def _once(action: Callable[..., Any], operands: tuple[Any, ...], arrays: list[np.ndarray[Any, Any]]) -> Any:
    """Run on rank 0, which sends the result and its changes to operands and random generators."""
    world = worlds.current()
    if world.size == 1 or world.comm is None:
        return action(*operands)
    objects = [item for item in contents(operands) if _is_mutable(item)]
    code = [item for item in contents(operands) if isinstance(item, type | FunctionType)]
    pickled, unpickled = (partial(way, arrays=arrays, code=code) for way in (_pickled, _unpickled))
    result = message = None
    with agreement.shared_errors(world):
        if world.rank == 0:
            before = [array.tobytes() for array in arrays]
            states = [pickled(_state(item)) for item in (*objects, None)]
            result = action(*operands)
            written = {k: array for k, array in enumerate(arrays) if array.tobytes() != before[k]}
            after = (pickled(_state(item)) for item in (*objects, None))
            changed = {k: state for k, state in enumerate(after) if state != states[k]}
            parts = result if type(result) is tuple else (result,)
            message = (list(map(pickled, parts)), type(result) is tuple, written, changed)
    parts, is_tuple, written, changed = world.comm.bcast(message)
    if world.rank == 0:
        return result
    for k, values in written.items():
        arrays[k][...] = values
    for k, state in changed.items():
        _restore((*objects, None)[k], unpickled(state))
    received = tuple(map(unpickled, parts))
    return received if is_tuple else received[0]


def _is_generator(value: Any) -> bool:
    return "numpy.random" in sys.modules and isinstance(value, np.random.Generator | np.random.RandomState)


def _is_mutable(value: Any) -> bool:
    """Judged alike on all ranks, though the others may hold a Remote."""
    return type(value) not in (tuple, str, int, float, bool, type(None)) and not isinstance(
        value, np.ndarray | np.generic
    )


def _state(value: Any) -> Any:
    """What `_restore` needs to repeat a change. None stands for the global random generators."""
    if value is None:
        return random.getstate(), np.random.get_state()
    value = getattr(value, "__self__", value) if callable(value) else value
    if _is_generator(value):
        return _generator_state(value)
    if isinstance(value, random.Random):
        return value.getstate()
    plain = not callable(value) and not isinstance(value, type(sys))
    return value if type(value) in (list, dict, set) else getattr(value, "__dict__", None) if plain else None


def _restore(value: Any, state: Any) -> None:
    value = getattr(value, "__self__", value) if callable(value) else value
    if isinstance(state, Remote) or isinstance(value, Remote) or state is None:
        return
    if value is None:
        random.setstate(state[0])
        np.random.set_state(state[1])
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, np.random.RandomState | random.Random):
        (value.setstate if isinstance(value, random.Random) else value.set_state)(state)
    elif type(value) is list:
        value[:] = state
    else:
        target = value if type(value) in (dict, set) else value.__dict__
        target.clear()
        target.update(state)


def _pickled(value: Any, arrays: list[np.ndarray[Any, Any]], code: list[Any]) -> bytes | None:
    """Views of `arrays` stay views of them, and `code` need not be importable. None if it cannot be sent."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            for k, array in enumerate(arrays) if type(item) is np.ndarray else ():
                if np.may_share_memory(item, array):
                    return k, item.ctypes.data - array.ctypes.data, item.shape, item.strides, item.dtype.str
            return next((k for k, known in enumerate(code) if known is item), None)

    stream = io.BytesIO()
    try:
        Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
    return stream.getvalue()


def _unpickled(data: bytes | None, arrays: list[np.ndarray[Any, Any]], code: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            if isinstance(reference, int):
                return code[reference]
            k, offset, shape, strides, dtype = reference
            interface = arrays[k].__array_interface__
            address, read_only = interface["data"]
            changes = {
                "data": (address + offset, read_only),
                "shape": shape,
                "strides": strides,
                "typestr": dtype,
                "descr": [("", dtype)],
            }
            return np.asarray(
                type("Part", (), {"owner": arrays[k], "__array_interface__": interface | changes})()
            )

    return Remote() if data is None else Unpickler(io.BytesIO(data)).load()
