"""A call that every rank makes, of a function whose Python must run once.

Rank 0 is the controller until the function returns. Then the result, and what the call changed in all that
it can reach, go to the other ranks. DistArrays appear to the function as NumPy arrays.
"""

from __future__ import annotations

import functools
import io
import pickle
import time
from collections import Counter
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime import engine
from hpfpy_runtime.calls import (
    common,
    controller,
    handover,
    mirrors,
    replicas,
    shipping,
    stretches,
    substitutes,
    views,
)
from hpfpy_runtime.calls.common import Common
from hpfpy_runtime.calls.geometry import Geometry, is_writeable, owner_of
from hpfpy_runtime.calls.inputs import DTYPES
from hpfpy_runtime.calls.lookup import UNBOUND, is_record
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.survey import Survey, restore, state_of
from hpfpy_runtime.data import files
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.job import agreement
from hpfpy_runtime.job import world as worlds

F = TypeVar("F", bound=Callable[..., Any])


def call(survey: Survey, variables: dict[str, Any], run: Callable[[], Any], distributed: bool) -> Any:
    """`run` makes the call with the `variables`, which `survey` has walked. Collective."""
    world = worlds.current()
    arrays = [item for item in survey.objects if type(item) is DistArray]
    numbers = [("argument", k) for k in range(len(arrays))]
    for number, array in zip(numbers, arrays, strict=True):
        array.sync()
        session.borrowed[array.buffer] = array
        controller.shared[number] = array.buffer
    outcome, common.surveys[:] = _Outcome(survey, distributed or bool(arrays)), [survey]
    try:
        if world.size == 1 or world.comm is None:
            outcome.obtain(variables, run, arrays, numbers)
        elif world.rank == 0:
            with controller.leading(world):
                outcome.common = Common(survey)
                outcome.obtain(variables, run, arrays, numbers)
            outcome.send(world)
        else:
            controller.follow(world)
            outcome.receive(world)
    finally:
        common.surveys.clear()
        if world.size > 1:
            controller.shared.clear()
        stretches.finish()
    if outcome.error is not None:
        raise outcome.error
    return outcome.result


class _Outcome:
    """What a call returned or raised, and the new states of the surveyed objects that it `changed`."""

    def __init__(self, survey: Survey, distributed: bool) -> None:
        self.survey, self.distributed = survey, distributed
        self.result: Any = None
        self.error: BaseException | None = None
        self.changed: dict[int, Any] = {}
        self.interpreted_before = worlds.current().counts.interpreted
        self.common: Common | None = None
        self.made: dict[int, Hashable] = {}
        self.replaced: dict[int, tuple[Any, Any]] = {}

    def obtain(
        self, variables: dict[str, Any], run: Callable[[], Any], arrays: list[DistArray], numbers: list[Any]
    ) -> None:
        """On the controller."""
        stand_ins = [
            mirrors.adopt(array.buffer, number) for array, number in zip(arrays, numbers, strict=True)
        ]
        self.replaced = {id(array): (array, other) for array, other in zip(arrays, stand_ins, strict=True)}
        self._replace_all(variables)
        for stand_in in stand_ins:
            handover.own(stand_in)
        try:
            self.result = run()
        except BaseException as error:
            self.error = error
        for array, stand_in in zip(arrays, stand_ins, strict=True):
            _write_back(array, stand_in)
        self.replaced = {id(other): (other, array) for array, other in zip(arrays, stand_ins, strict=True)}
        self.result = self._replace_all({"": self.result}, distribute=self.distributed)[""]
        for stand_in in stand_ins:
            for mirror in list(session.mirrors.get(id(owner_of(stand_in)), ())):
                mirror.drop()
        if self.common is not None:
            self.common.settle()
        mirrors.settle(mirrors.everyone())

    def _replace_all(self, roots: dict[str, Any], distribute: bool = False) -> dict[str, Any]:
        if self.replaced or distribute:
            seen = {id(item) for item in self.survey.objects if type(item) in (list, dict)}
            for holder in self.survey.objects if self.replaced else ():
                self._replace_in(holder, distribute, seen)
            self._replace_in(roots, distribute, seen)
        return roots

    def _replace_in(self, holder: Any, distribute: bool, seen: set[int]) -> None:
        state = state_of(holder)
        if isinstance(state, dict):
            new = {key: self._replace(item, distribute, seen) for key, item in state.items()}
            if any(new[key] is not item for key, item in state.items()):
                restore(holder, new)

    def _replace(self, value: Any, distribute: bool, seen: set[int]) -> Any:
        if id(value) in self.replaced:
            return self.replaced[id(value)][1]
        if type(value) is tuple:
            items = tuple([self._replace(item, distribute, seen) for item in value])
            return value if all(a is b for a, b in zip(items, value, strict=True)) else items
        if type(value) in (list, dict) and id(value) not in seen:
            seen.add(id(value))
            self._replace_in(value, distribute, seen)
        is_numeric = type(value) is np.ndarray and value.dtype in DTYPES and value.ndim
        if distribute and is_numeric and self.survey.array_around(value) is None:
            number = next(controller.numbers)
            array = controller.everywhere(_distribute, number, *_source(value), self._is_taken(value))
            self.replaced[id(value)], self.made[id(array)] = (value, array), number
            return array
        return value

    def _is_taken(self, array: NDArray[Any]) -> bool:
        return any(
            isinstance(old, np.ndarray) and owner_of(old) is owner_of(array)
            for old, _ in self.replaced.values()
        )

    def send(self, world: worlds.World) -> None:
        start, blocks = time.perf_counter(), list[pickle.PickleBuffer]()
        self.changed = self.survey.changes()
        pickler = _Pickler(stream := io.BytesIO(), 5, buffer_callback=blocks.append)
        arrays = handover.reach([self.result, self.error, self.changed]).arrays
        pickler.outcome, pickler.views, pickler.memories = self, Counter(map(id, map(owner_of, arrays))), {}
        pickler.dump((self.result, self.error, self.changed))
        raw = [np.frombuffer(block.raw(), np.uint8) for block in blocks]
        interpreted = world.counts.interpreted - self.interpreted_before
        agreement.broadcast(world, (stream.getvalue(), raw, interpreted))
        shipping.count("scatter", start, [block.nbytes for block in raw] * (world.size - 1))

    def receive(self, world: worlds.World) -> None:
        message, blocks, interpreted = agreement.broadcast(world, None)
        world.counts.interpreted += interpreted
        unpickler = _Unpickler(io.BytesIO(message), buffers=[np.require(b, requirements="W") for b in blocks])
        unpickler.survey, unpickler.views = self.survey, {}
        self.result, self.error, changed = unpickler.load()
        for k, state in changed.items():
            restore(self.survey.objects[k], state)


def _source(array: NDArray[Any]) -> tuple[Hashable, tuple[int, ...], Any]:
    """The shared buffer that holds the array's values, with the array's shape and walks in it."""
    found = mirrors.locate(array, {}) or mirrors.locate(array := np.array(_current(array)), {})
    assert found is not None
    mirror, walks = found
    mirror.upload()
    _alive[:] = [array]  # A mirror ends with its array.
    return mirror.number, array.shape, walks


_alive: list[NDArray[Any]] = []


def _current(array: NDArray[Any]) -> NDArray[Any]:
    handover.show(array)
    return array


def _view(number: Hashable, shape: tuple[int, ...], walks: Any) -> views.View:
    buffer = controller.shared[number]
    return views.as_view(buffer) if walks is None else views.View(buffer, shape, walks)


def _distribute(
    new: Hashable, number: Hashable, shape: tuple[int, ...], walks: Any, copies: bool
) -> DistArray:
    buffer = controller.shared[number]
    if walks is not None or copies or buffer.wrapped:
        views.copy(views.as_view(buffer := Buffer(shape, buffer.dtype)), _view(number, shape, walks))
    engine.flush()
    controller.shared[new] = array = DistArray(buffer)
    return array


def _write_back(array: DistArray, stand_in: NDArray[Any]) -> None:
    """Give a DistArray what Python has stored in the array that stood for it."""
    if not any(mirror.buffer is array.buffer for mirror in session.mirrors.get(id(owner_of(stand_in)), ())):
        controller.everywhere(_copy_back, list(session.borrowed).index(array.buffer), *_source(stand_in))


def _copy_back(k: int, number: Hashable, shape: tuple[int, ...], walks: Any) -> None:
    views.copy(views.as_view(list(session.borrowed)[k]), _view(number, shape, walks))
    engine.flush()


class _Pickler(pickle.Pickler):
    """What every rank has goes by its number. What cannot be pickled, such as an open file, becomes None.

    `views` counts the arrays in the message by their owners, and `memories` has those owners that are sent.
    """

    outcome: _Outcome
    views: Counter[int]
    memories: dict[int, NDArray[Any]]

    def persistent_id(self, item: Any) -> Any:
        kind, survey = type(item), self.outcome.survey
        if kind in handover.ATOMS:
            return None
        if item is UNBOUND:
            return ("unbound",)
        if (k := survey.positions.get(id(item))) is not None:
            return ("object", k)
        if kind is DistArray:
            return ("made", self.outcome.made[id(item)])
        if kind is np.ndarray and (whole := self._around(item)) is not None:
            where = Geometry.of(item)
            where = where._replace(address=where.address - Geometry.of(whole).address)
            return ("view", id(item), whole, tuple(where), is_writeable(item))
        return None

    def reducer_override(self, item: Any) -> Any:
        is_plain = type(item) is np.ndarray or (is_record(item) and replicas.can_send(type(item)))
        if is_plain or replicas.can_send(item):
            return NotImplemented
        return replicas.recipe(item, self.outcome.survey) or (type(None), ())

    def _around(self, array: NDArray[Any]) -> NDArray[Any] | None:
        """What the array must be a view of, to keep its strides and to share memory with others."""
        survey, owner = self.outcome.survey, owner_of(array)
        if (k := survey.array_around(array)) is not None:
            return survey.objects[k]  # type: ignore[no-any-return]
        if array is self.memories.get(id(owner)) or array.dtype.hasobject or not array.size:
            return None
        dense = Geometry.of(owner).transposed(Geometry.of(owner).memory_order)
        is_pickled_whole = self.views[id(owner)] < 2 and array.flags.forc and is_writeable(array)
        if is_pickled_whole or not dense.is_contiguous:
            return None
        return self.memories.setdefault(id(owner), dense.array(owner))


class _Unpickler(pickle.Unpickler):
    survey: Survey
    views: dict[int, NDArray[Any]]

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case ("object", k):
                return self.survey.objects[k]
            case ("made", number):
                return controller.shared[number]
            case ("view", key, whole, (offset, *form), writeable):
                view = Geometry(Geometry.of(whole).address + offset, *form).view_of(owner_of(whole))
                view.flags.writeable &= writeable
                return self.views.setdefault(key, view)
        return UNBOUND


def collective(function: F) -> F:
    """A function of the runtime that all ranks must call, made fit to be called by rewritten code too."""

    @functools.wraps(function)
    def anywhere(*args: Any, **keywords: Any) -> Any:
        if not session.depth or session.plain:
            return function(*args, **keywords)
        if function is files.save and (save := substitutes.saver(*args, **keywords)):
            return save()
        handover.lend(handover.reach([*args, *keywords.values()]), only_read=True)
        if function is files.save and controller.is_leading():
            with worlds.alone():  # The controller has the values, and no other rank needs them.
                return function(*args, **keywords)
        if any(type(arg) is FunctionType for arg in args) and controller.is_leading():
            shape = args[1] if len(args) > 1 else keywords["shape"]
            return np.array(np.broadcast_to(np.fromfunction(args[0], shape), shape))
        number = next(controller.numbers)
        result = controller.everywhere(_collectively, function.__name__, number, args, keywords)
        if not isinstance(result, DistArray):
            return result
        handover.own(array := mirrors.adopt(result.buffer, number))
        return array

    anywhere.is_collective = True  # type: ignore[attr-defined]
    _COLLECTIVES[function.__name__] = function
    return anywhere  # type: ignore[return-value]


_COLLECTIVES: dict[str, Callable[..., Any]] = {}


def _collectively(name: str, number: Hashable, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    engine.flush()
    result = _COLLECTIVES[name](*args, **keywords)
    if isinstance(result, DistArray):
        controller.shared[number] = result.buffer
    return result
