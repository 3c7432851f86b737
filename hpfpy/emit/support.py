"""The helpers of emitted modules, each of which gets a copy of those that it uses. It is never imported."""

import ctypes
import functools
import inspect
import struct
import warnings

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
RANKS = library = None


def accepts(**expected):
    """Check a call against the shapes and values that the messages were planned for."""

    def decorate(function):
        @functools.wraps(function)
        def call(*args, **keywords):
            if comm.size != RANKS:
                raise RuntimeError(f"{function.__name__} was emitted for {RANKS} ranks, not {comm.size}")
            given = inspect.signature(function).bind(*args, **keywords)
            given.apply_defaults()
            originals = dict(given.arguments)
            for name, check in expected.items():
                given.arguments[name] = check(name, originals[name])
            arrays = [value for value in originals.values() if isinstance(value, np.ndarray)]
            if any(np.shares_memory(a, b) for k, a in enumerate(arrays) for b in arrays[:k]):
                raise ValueError(f"the arrays passed to {function.__name__} must not overlap")
            with np.errstate(all="ignore"):
                result = function(**given.arguments)
            for name, value in originals.items():
                used = given.arguments[name]
                if isinstance(value, np.ndarray) and used is not value and used.tobytes() != value.tobytes():
                    value[...] = used
            return result

        return call

    return decorate


def array(dtype, *shape, written=False):
    def check(name, value):
        if not isinstance(value, np.ndarray) or (value.dtype, value.shape) != (dtype, shape):
            raise ValueError(f"`{name}` must be a NumPy array of {dtype} and the shape {shape}")
        if written and not value.flags.writeable:
            raise ValueError(f"`{name}` is read-only")
        return np.require(value, requirements=["C_CONTIGUOUS", "ALIGNED"])

    return check


def number(kind):
    def check(name, value):
        if not np.isscalar(value) or not np.can_cast(type(value), kind, "same_kind"):
            raise TypeError(f"`{name}` must be a number like {kind(1)!r}, not {value!r}")
        return kind(value)

    return check


def exactly(planned):
    def check(name, value):
        if value != planned:
            raise ValueError(f"`{name}` must be {planned!r}, not {value!r}")
        return planned

    return check


class Kernel:
    """A C function for any box of a loop nest. Each of its `results` is a ufunc and the value to start from.

    Without a ufunc, the result is the value that was assigned last.
    """

    def __init__(self, name, results=(), errors=()):
        self.function, self.results, self.errors = getattr(library, name), results, errors
        self.start = np.zeros((len(results) + 1, 4), np.int64)  # A value in two words, then when it was set.
        self.start[:, 2] = np.iinfo(np.int64).min
        for row, (_, value) in zip(self.start, results, strict=False):
            row.view(value.dtype)[0] = value
        self.memory, self.status = self.start.copy(), 0

    def run(self, box, *arguments, counted=True):
        words = b""
        for value in arguments:
            if isinstance(value, np.ndarray):
                strides = (
                    [-1, *(step // value.itemsize for step in value.strides[:-1])] if value.ndim > 1 else []
                )
                words += struct.pack(f"P{len(strides)}q", value.ctypes.data, *strides)
            elif isinstance(value, float | np.floating):
                words += struct.pack("d", value)
            else:
                words += struct.pack("Q" if isinstance(value, np.uint64) else "q", value)
        bounds = np.array([(axis.start, axis.stop) for axis in box], np.int64)
        memory = self.memory if counted else self.start.copy()
        if not self.status and all(axis.start < axis.stop for axis in box):
            self.status = self.function(bounds.ctypes, ctypes.c_char_p(words), memory.ctypes)

    def finish(self, shared=True):
        """The results since the last time, over all ranks if they `shared` the work. Raises their errors."""
        parts = [(self.memory, self.status)]
        self.memory, self.status = self.start.copy(), 0
        memories, statuses = zip(*(comm.allgather(parts[0]) if shared else parts), strict=True)
        if any(statuses):
            raise self.errors[next(filter(None, statuses)) - 1]
        values = []
        for rows, (combine, value) in zip(np.stack(memories, axis=1), self.results, strict=False):
            found, last = rows.view(value.dtype)[:, 0], len(rows) - 1 - rows[::-1, 2].argmax()
            if combine:
                values.append(functools.reduce(combine, found))
            else:
                values.append(found[last] if not shared or rows[last, 2] > self.start[0, 2] else None)
        return values


def shift(outgoing, destination, incoming, source):
    """Send some elements to one neighbour while receiving others from the opposite one."""
    received = np.empty(incoming.shape, incoming.dtype)
    comm.Sendrecv(np.ascontiguousarray(outgoing), destination, recvbuf=received, source=source)
    if source != MPI.PROC_NULL:
        incoming[...] = received


def broadcast(elements, owner):
    packed = np.ascontiguousarray(elements)
    comm.Bcast(packed, owner)
    elements[...] = packed


def follow(steps, run=None, **arrays):
    """Go through this rank's list of boxes to run, and of elements to send and to receive."""
    sending = []
    for verb, box, *message in steps:
        if verb == "run":
            run(box)
            continue
        name, peer, tag = message
        packed = np.array(arrays[name][box], order="C")
        if verb == "send":
            sending.append(comm.Isend(packed, peer, tag))
        else:
            comm.Recv(packed, peer, tag)
            arrays[name][box] = packed
    MPI.Request.Waitall(sending)


def position(index, extent):
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of bounds for an axis of size {extent}")
    return index % extent


def view(whole, shape, walks, new=False):
    """Each of `walks` is the view's axis along an axis of `whole`, with its start and step."""
    strides = [
        sum(
            step * stride
            for (along, _, step), stride in zip(walks, whole.strides, strict=True)
            if along == axis
        )
        for axis in range(len(shape))
    ]
    first = whole[(*(slice(start, None) for _, start, _ in walks), ...)]
    return np.lib.stride_tricks.as_strided(first, shape, strides)


def reshaped(whole, shape, origin, steps, part=None, writeable=True):
    """The view from the element at `origin`, whose next ones along each axis are at `steps`."""
    strides = [int(np.dot(np.subtract(neighbour, origin), whole.strides)) for neighbour in steps]
    first = (getattr(whole, part) if part else whole)[(*(slice(start, None) for start in origin), ...)]
    return np.lib.stride_tricks.as_strided(first, shape, strides, writeable=writeable)


def warn(message, file, line, category):
    if comm.rank == 0:
        warnings.warn_explicit(message, category, file, line)
