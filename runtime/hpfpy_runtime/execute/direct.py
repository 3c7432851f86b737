"""Direct code: host code as C, for launches so short that planning and queueing them would outweigh them.

It calls each kernel at once, on whole arrays, with threads where they pay. Sizes may change as they like. On
several ranks, each runs all of it. For a statement that only Python can run, it returns, and is then resumed.
Its own arrays are C's memory, and are copied out if they outlive it. For large ones it asks NumPy's instead.
"""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, memory, trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.storage import Storage
from hpfpy_runtime.describe.kernel import RegionKernel, address_of
from hpfpy_runtime.execute import executor, notes, queue
from hpfpy_runtime.execute.encoding import LINE, combiner, words_of
from hpfpy_runtime.execute.results import RESULT_BYTES, Results
from hpfpy_runtime.execute.steady import Watch
from hpfpy_runtime.place.policy import THREAD_WORK
from hpfpy_runtime.plan.threads import MAX_TASKS_PER_THREAD, TASK_OPERATIONS

TAPED_WORK, STRAIGHT_WORK, LOOP_WORK = 500_000, 1_500_000, 4_000_000
"""Plans bring tiles and private sums. They pay from this many operations per launch: in a loop that a tape
would repeat, outside loops, and in any other loop."""

RESIZED_WORK, MAX_SIZES = 8_000_000, 12
"""The same for a plan that serves only once, as a new one is taken to do after so many sizes."""

TAPE_WORK = 100_000_000
"""A loop with less work in all its rounds would not repay the making of a tape."""

LAUNCH_SECONDS, RESIZED_SECONDS = 15e-6, 2e-3
"""What a launch takes from Python, and on several ranks if new sizes need new plans and inspections."""

MAX_RESIZED = 128 << 20
"""Up to so many bytes, each rank would rather work on all of them than make those."""

MAX_UNSHARED = 1 << 15
"""So many elements in all give a library too little work for threads."""

MAX_GATHERED, MAX_INTEGER, MAX_SEEN = 256 << 20, 1 << 56, 1024
MAX_AXES, ARRAY_WORDS, SITE_WORDS = 8, 20, 40
_COUNT, GIVEN, _BLOCK, _SHAPE = range(1 + MAX_AXES, 5 + MAX_AXES)
_READY, _REQUEST = 6 + MAX_AXES, 7 + MAX_AXES
_PAUSE = -1
"""The site at which C only lets signals be handled. Those below stand for the arrays that need memory."""

_CODE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)

Wrapped = dict[int, tuple[Buffer, NDArray[Any]]]


class Step(NamedTuple):
    """A statement for Python: a `function` of the variables that its parameters name.

    If it launches a `region`, C does that itself wherever the region allows. If it `takes_arrays`,
    small ones need no buffers.
    """

    function: Callable[..., object]
    region: RegionKernel | None = None
    takes_arrays: bool = False


class Ending(NamedTuple):
    """Ends the run, with the value of a `function` of the variables that its parameters name."""

    function: Callable[..., Any]


def _region_of(step: RegionKernel | Step | Ending | notes.Note) -> RegionKernel | None:
    return step if isinstance(step, RegionKernel) else getattr(step, "region", None)


class Holder(NamedTuple):
    """A variable for arrays."""

    dtype: str
    ndim: int


@dataclass(eq=False, repr=False)
class Direct:
    """`function` has the `scalars` and `arrays` for its variables, and numbers its `steps`.

    It takes the variables in `inputs`, stores into the arrays in `stores`, and gives those in `outputs`. Its
    loop, or one inside, `repeats` if a tape could follow it. Unless `counted`, its work is partly guessed.
    If it `resizes`, the data decide the sizes of arrays in each round.
    """

    function: Any
    _: KW_ONLY
    library: Any
    cites: Sequence[trace.Citations]
    steps: Sequence[RegionKernel | Step | Ending | notes.Note]
    scalars: Mapping[str, type[Any]]
    arrays: Mapping[str, Holder]
    inputs: Sequence[str]
    outputs: Sequence[str] = ()
    stores: Sequence[str] = ()
    errors: Sequence[BaseException] = ()
    is_loop: bool = False
    repeats: bool = False
    counted: bool = True
    resizes: bool = False
    _local: threading.local = field(default_factory=threading.local)

    def pays(self, work: float, watch: Watch | None = None, rounds: int = 1) -> bool:
        """Whether to `run` it, given the operations of one of the `rounds` left. All ranks answer alike."""
        pending = queue.current()
        world, repeats, launches = pending.world, self.repeats, len(self.steps)
        if world.force_parallel or pending.executor.dry or trace.recordings:
            return False
        if watch is not None:
            if watch.has_begun and (watch.watching or world.size > 1):  # Other ranks may be following a tape.
                return False
            repeats &= watch.watching and (world.size > 1 or work * watch.left > TAPE_WORK)
        local, seen = self._local, self._local.__dict__.setdefault("seen", set())
        is_novel = work not in seen and len(seen) >= MAX_SIZES
        if not is_novel:
            seen.add(work)
        local.rounds, local.resizes = rounds, self.resizes or (is_novel and not self.is_loop)
        if world.size == 1:
            most = TAPED_WORK if repeats else LOOP_WORK if self.is_loop else STRAIGHT_WORK
            return work <= launches * max(most, is_novel * RESIZED_WORK / max(rounds, 1))
        saved = pending.machine.compute_time(work) * (1 - 1 / world.size)
        if local.resizes:
            return saved <= launches * RESIZED_SECONDS
        return saved <= pending.machine.exchange_time(2, 0) + (0 if repeats else launches * LAUNCH_SECONDS)

    def run(self, variables: dict[str, Any]) -> bool:
        """Run it on the host's variables, unless they do not suit it after all. Collective."""
        pending, local = queue.current(), self._local
        run: Run | None = getattr(local, "run", None)
        if run is None or run.pending is not pending or run.state.threads != pending.threads:
            run = local.run = Run(self, pending)
        given = {name: variables[name] for name in run.taken if variables.get(name) is not None}
        suits = self._may_take(pending, {*given.values()}, local.rounds) and run.set_scalars(variables)
        call = variables["call"]
        variables.clear()  # This snapshot would keep arrays alive.
        if suits:
            pending.flush()
            local.outputs = run.run(given, call)
        return suits

    def results(self) -> list[Any]:
        found: list[Any] = self._local.__dict__.pop("outputs")
        return found

    def _may_take(self, pending: queue.Queue, buffers: set[Buffer], rounds: int) -> bool:
        is_alone = pending.world.size == 1
        if is_alone and (self.counted or self.is_loop):
            return True
        facts = list(map(pending.facts, buffers))
        nbytes = sum([each.nbytes for each in facts])
        if self._local.resizes and not is_alone:
            return nbytes <= MAX_RESIZED
        if nbytes <= 2 * pending.cache or is_alone or not self.counted:
            return nbytes <= 2 * pending.cache
        apart = sum([each.nbytes for each in facts if not each.replicated])
        gathering = pending.machine.exchange_time(1, 2 * apart) if apart else 0
        return nbytes <= MAX_GATHERED and gathering <= rounds * len(self.steps) * LAUNCH_SECONDS


class _State(ctypes.Structure):
    """`hp_direct` of direct.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("job", "arrays", "sites", "workspace", "results", "notes")),
        ("noted", ctypes.c_int64),
        *((name, ctypes.c_int64) for name in ("arrays_count", "threads", "least", "each", "grain", "site")),
        *((name, ctypes.c_int64) for name in ("place", "served", "rounds", "spares", "made", "asked")),
        *((name, ctypes.c_void_p) for name in ("offered", "spare")),
        ("since", ctypes.c_double),
    )


class Run:
    """The memory in which one Python thread runs direct code. `taken` numbers the arrays among its inputs."""

    def __init__(self, code: Direct, pending: queue.Queue) -> None:
        self.code, self.pending, self._kept = code, pending, list[Any]()
        self._offered: dict[int, NDArray[Any]] = {}
        self._given: Sequence[NDArray[Any]] = ()
        self._seen: dict[tuple[int, bytes], NDArray[Any]] = {}
        self._numbers = {name: k for k, name in enumerate(code.arrays)}
        self.taken = {name: self._numbers[name] for name in code.inputs if name in code.arrays}
        self._scalar_inputs = [name for name in code.inputs if name in code.scalars]
        self._record = record = np.zeros(1, np.dtype([*code.scalars.items()], align=True))
        self._scalars = record[0]
        self._requested: set[int] = set()
        self._arrays = np.zeros((len(code.arrays) + 1, ARRAY_WORDS), np.int64)
        self._arrays[:-1, _COUNT] = [words_of(array.ndim) for array in code.arrays.values()]
        self._arrays[:, GIVEN] = -1
        self._bytes, self._words = self._arrays.data.cast("B"), self._arrays.data.cast("B").cast("q")
        regions = list(map(_region_of, code.steps))
        self._sites = np.array(list(map(self._site, regions)), np.int64)
        results = RESULT_BYTES * max(len(region.results) if region else 0 for region in regions)
        pending.executor.job.pool = executor.pool(code.library)
        executor.share_products(code.library)
        self._notes = np.empty((notes.MAX_NOTES, notes.NOTE_WORDS), np.int64)
        self.state = _State(
            job=pending.executor.address,
            arrays=self._arrays.ctypes.data,
            sites=self._sites.ctypes.data,
            workspace=self._room(pending.threads * MAX_TASKS_PER_THREAD * (LINE + results)),
            results=self._room(results),
            notes=self._notes.ctypes.data,
            arrays_count=len(code.arrays),
            threads=pending.threads,
            least=THREAD_WORK,
            each=MAX_TASKS_PER_THREAD,
            grain=TASK_OPERATIONS,
        )
        self._address = ctypes.addressof(self.state)
        self._kept.append(arguments := np.array([self._address, record.ctypes.data, self.state.arrays]))
        self._arguments = self._address + _State.place.offset, arguments.ctypes.data, None
        self._function = _CODE(address_of(code.function))
        self._end = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of(code.library.hp_end_direct))

    def _room(self, nbytes: int) -> int:
        self._kept.append(arena := executor.Arena.of(nbytes))
        return arena.address

    def _site(self, region: RegionKernel | None) -> list[int]:
        words: list[int] = []
        if region is not None and (not region.interpreted or region.native):
            results = Results(region.results)
            combiners = np.array([combiner(*kind) for kind in results.kinds], np.int64)
            self._kept += results, combiners
            cuts = [dim for dim in region.order if not (region.shared and region.shared[dim])][:MAX_AXES]
            words = [region.address, len(results.kinds), combiners.ctypes.data, results.initial.ctypes.data]
            words += [region.dims, len(cuts), *cuts]
        return words + [0] * (SITE_WORDS - len(words))

    def set_scalars(self, variables: Mapping[str, Any]) -> bool:
        """False if C cannot hold one, or its sums with others."""
        record = self._scalars
        for name in self._scalar_inputs:
            value = variables.get(name, 0)
            if type(value) is int and abs(value) > MAX_INTEGER:
                return False
            record[name] = value
        return True

    def run(self, given: dict[str, Buffer], call: object) -> list[Any]:
        buffers, stores = list(given.values()), [given[name] for name in self.code.stores if name in given]
        try:
            held = [_whole(buffer, self.pending.world.size) for buffer in buffers]
            for k, (name, storage) in enumerate(zip(given, held, strict=True)):
                start, words = ARRAY_WORDS * self.taken[name], storage.words
                self._bytes[8 * start : 8 * start + len(words)], self._words[start + GIVEN] = words, k
            self._given = [storage.array for storage in held]
            self._forget_requests()
            self._go_on(self._function(*self._arguments), call)
            made: dict[int, Buffer] = {}
            return [self._output(name, buffers, made) for name in self.code.outputs]
        finally:
            self._end(self._address)
            self._given = ()
            self._offered.clear()
            for buffer in stores:
                buffer.written_everywhere()

    def _forget_requests(self) -> None:
        """They hold for one run only."""
        while self._requested:
            self._sites[self._requested.pop(), _READY] = 0

    def _go_on(self, status: int, call: object) -> None:
        """Serve C, which has just come back with the `status`, until it is done."""
        state, steps = self.state, self.code.steps
        try:
            while True:
                if state.noted:
                    noted, state.noted = self._notes[: state.noted], 0
                    notes.carry_out(noted, steps, self.code.scalars, call)
                if status:
                    raise self._failure(status)
                if not state.place or (state.site >= 0 and type(steps[state.site]) is Ending):
                    return
                if state.site >= 0:
                    self._serve(state.site, call)
                elif state.site < _PAUSE:
                    self._offer(_PAUSE - 1 - state.site)
                status = self._function(*self._arguments)
        except Exception as error:
            vars(error)[trace.CITED] = trace.cited_at(self.code.cites, state.place)
            raise

    def _failure(self, status: int) -> BaseException:
        if self.state.site >= 0:
            region = _region_of(self.code.steps[self.state.site])
            assert region is not None
            return region.failure(status)
        if status < 0:
            return MemoryError("cannot allocate an array")
        return type(error := self.code.errors[status - 1])(*error.args)

    def _scalar(self, name: str) -> Any:
        return self.code.scalars[name](self._scalars[name])

    def _output(self, name: str, buffers: list[Buffer], made: dict[int, Buffer]) -> Any:
        if name in self.code.scalars:
            return self._scalar(name)
        start = ARRAY_WORDS * self._numbers[name]
        if not (block := self._words[start + _BLOCK]):
            return None if (k := self._words[start + GIVEN]) < 0 else buffers[k]
        if block not in made:
            array, own = self._in_block(name), self._offered.get(self._words[start])
            array = (
                own
                if own is not None and (own.shape, own.dtype) == (array.shape, array.dtype)
                else array.copy()
            )
            made[block] = Buffer(array.shape, array.dtype, replicated=True)
            made[block].storage = Storage(array)
        return made[block]

    def _form(self, name: str) -> tuple[list[int], str]:
        start, (dtype, ndim) = ARRAY_WORDS * self._numbers[name] + _SHAPE, self.code.arrays[name]
        return self._words[start : start + ndim].tolist(), dtype

    def _offer(self, number: int) -> None:
        array = np.empty(*self._form(list(self._numbers)[number]))
        self.state.offered = address = memory.address_of(array)
        self._offered[address] = array

    def _in_block(self, name: str) -> NDArray[Any]:
        (shape, dtype), address = self._form(name), self._words[ARRAY_WORDS * self._numbers[name]]
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        return np.ndarray(shape, dtype, _memory_at(address, nbytes, _WRITABLE))

    def _serve(self, number: int, call: object) -> None:
        step = self.code.steps[number]
        assert isinstance(step, Step)
        if (region := step.region) and region.runs_unplanned(*map(self._scalar, region.sizes)):
            self._sites[number, _READY] = 1
            return
        wrapped: Wrapped = {}
        code = step.function.__code__
        names = code.co_varnames[: code.co_argcount]
        if step.takes_arrays:
            operands, size = [call], 0
            for name in names[1:]:
                operands.append(value := self._value(name))
                size += value.size if type(value) is np.ndarray else 0
            if size <= MAX_UNSHARED:
                step.function(*operands)
                return
        step.function(*[call if name == "call" else self._operand(name, wrapped) for name in names])
        if wrapped:
            self.pending.flush()
            for buffer, array in wrapped.values():
                if array.size and (values := buffer.replicate()) is not array:  # It has got other storage.
                    array[...] = values
        if region:
            site = self._sites[number]
            self.state.served, site[_REQUEST] = 1, region.request()
            site[_READY] = site[_REQUEST] != 0
            self._requested.add(number)

    def _value(self, name: str) -> Any:
        if (number := self._numbers.get(name)) is None:
            return self._scalar(name)
        if (k := self._words[ARRAY_WORDS * number + GIVEN]) >= 0:
            return self._given[k]
        # A loop's arrays keep turning up in the same few blocks.
        words = bytes(self._bytes[8 * ARRAY_WORDS * number : 8 * ARRAY_WORDS * (number + 1)])
        if (array := self._seen.get(key := (number, words))) is None:
            if len(self._seen) >= MAX_SEEN:
                self._seen.clear()
            array = self._seen[key] = self._in_block(name)
        return array

    def _operand(self, name: str, wrapped: Wrapped) -> Any:
        if name in self.code.scalars:
            return self._scalar(name)
        array = self._value(name)
        if (key := self._block_of(name) or id(array)) not in wrapped:
            wrapped[key] = Buffer.wrap(array), array
        return wrapped[key][0]

    def _block_of(self, name: str) -> int:
        """Zero unless the array lies in C's memory."""
        return self._words[ARRAY_WORDS * self._numbers[name] + _BLOCK]


_WRITABLE = 0x200
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def _whole(buffer: Buffer, ranks: int) -> Storage:
    if not all(buffer.shape):
        return Storage(np.empty(buffer.shape, buffer.dtype))
    if buffer.folded is not None or (ranks > 1 and not buffer.replicated):
        buffer.replicate()
    held = buffer.storage
    return held if held is not None and held.complete else buffer.reserve([boxes.whole(buffer.shape)])
