"""Holding a compiled call to what NumPy makes of stand-ins for its arguments.

NumPy decides whether the arguments are valid, and the result's structure, dtypes, memory order and which
parts of it are views. The prelude has to get only the values and the shapes right.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy.frontend.numpy import arrays, reshaping, standins
from hpfpy.frontend.numpy.warnings import warn_if
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import Array, Items, Scalar, Selection, Static, Unsupported, Value, leaves
from hpfpy.frontend.symbolic.values import Sequence as Counted
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Const
from hpfpy.ir.types import type_of
from hpfpy_runtime.calls.geometry import owner_of

# Parameters whose integers grow or shrink with the arrays, and those whose integers point into them.
_SIZES = frozenset(
    {"shape", "dimensions", "N", "M", "n", "m", "k", "num", "start", "stop", "step"}
    | {"reps", "repeats", "pad_width", "minlength", "s", "size", "window_shape"}
)
_OFFSETS = frozenset({"ddof", "offset", "shift"})
_POSITIONS = frozenset({"indices", "key", "kth", "rank", "places", "obj"})
_LENGTH = 3
_MAX_ELEMENTS = 1 << 16


class _Opaque(Exception):
    """An argument has no stand-in."""


@dataclass
class _Trial:
    """One choice of stand-ins: arrays have axes of `length`, and are full of `value`.

    If they are `regular`, matrices have a strong diagonal as well.
    """

    build: Builder
    length: int
    value: int
    regular: bool = False
    made: list[tuple[Buffer, NDArray[Any]]] = field(default_factory=list)
    warned: str = ""

    def argument(self, name: str, given: Value) -> Any:
        match given:
            case Static():
                return given.value
            case Scalar():
                return self._number(name, given)
            case Array():
                return self._array(given)
            case Selection():
                return self._array(given.packed)
            case Items() if given.kind in (list, tuple):
                return given.kind(self.argument(name, item) for item in given.items)
            case Items() if given.kind is slice:
                return slice(None)
            case Counted():
                return range(self.length)
        raise _Opaque

    def _number(self, name: str, given: Scalar) -> Any:
        known = self.build.assumptions.canonical(given.expr)
        own = given.types[-1]
        value = known.value if isinstance(known, Const) else None
        if own.kind in "iu" and name in _POSITIONS:
            return own.python(0)
        if name in _SIZES and own.kind in "iuf" and (value is None or abs(value) > 1 or name == "step"):
            return own.python(0 if name in ("start", "k") else 1 if name == "step" else self.length)
        return own.python(1 if value is None else value)

    def _array(self, given: Array) -> NDArray[Any]:
        if self.length**given.ndim > _MAX_ELEMENTS:
            raise _Opaque
        given = replace(given, shape=tuple(map(self.build.assumptions.canonical, given.shape)))
        array = standins.stand_in(given, self.length, self.value, gaps=not reshaping.is_dense(given))
        if self.regular and array.ndim > 1 and array.flags.writeable:
            array += (self.length * np.eye(*array.shape[-2:])).astype(array.dtype)
        self.made.append((given.buffer, array))
        return array


def _trials(build: Builder, given: Sequence[Value]) -> Iterator[_Trial]:
    """Arrays may have to be as long as a list among the arguments, and indices to be zero."""
    for length in dict.fromkeys([_LENGTH, *(count for count in _lengths(given) if count > 1)]):
        yield _Trial(build, length, 1)
        yield _Trial(build, length, 0)
        yield _Trial(build, length, 1, regular=True)


def _lengths(given: Sequence[Value]) -> Iterator[int]:
    for value in given:
        if isinstance(value, Items):
            yield len(value.items)
            yield from _lengths(value.items)


@dataclass(frozen=True)
class Call:
    """A call of NumPy's `function`. `parameters` are the names of the positional arguments, if known."""

    function: Callable[..., Any]
    args: Sequence[Value]
    keywords: dict[str, Value] = field(default_factory=dict)
    parameters: Sequence[str] = ()

    @property
    def given(self) -> list[Value]:
        return [*self.args, *self.keywords.values()]


def refuse_narrow_sizes(call: Call) -> None:
    """NumPy works out lengths in the type that it is given, and so may overflow or wrap."""
    named = [*zip(call.parameters, call.args, strict=False), *call.keywords.items()]
    sizes = leaves(*(value for name, value in named if name in _SIZES or name in _OFFSETS))
    kinds = (kind for size in sizes if isinstance(size, Scalar) for kind in size.types)
    if any(kind.kind == "u" or kind.name in ("int8", "int16") for kind in kinds):
        raise Unsupported("a length or an offset is an unsigned or a narrow integer")


def _ask(build: Builder, call: Call) -> tuple[Any, _Trial]:
    names = [*call.parameters, *[""] * len(call.args)]
    refusal = ""
    for trial in _trials(build, call.given):
        args = [trial.argument(name, value) for name, value in zip(names, call.args, strict=False)]
        keywords = {name: trial.argument(name, value) for name, value in call.keywords.items()}
        try:
            with warnings.catch_warnings(action="error", record=True) as caught, np.errstate(all="ignore"):
                warnings.simplefilter("ignore", RuntimeWarning)  # These are about values, not forms.
                warnings.simplefilter("always", np.exceptions.ComplexWarning)
                answer = call.function(*args, **keywords)
                trial.warned = str(caught[0].message) if caught else ""
                return answer, trial
        except Exception as error:
            refusal = refusal or type(error).__name__
    raise Unsupported(f"NumPy answers such arguments with {refusal}")


def ask(build: Builder, call: Call) -> Any:
    """What NumPy makes of stand-ins. Raises Unsupported if it objects, or there are none."""
    try:
        answer, trial = _ask(build, call)
    except _Opaque:
        raise Unsupported("an argument is neither a number nor an array") from None
    if trial.warned:
        raise Unsupported("complex numbers lose their imaginary parts")
    return answer


def conform(build: Builder, call: Call, result: Value, decides_views: bool = False) -> Value:
    """`result` in the form that NumPy gives it. Raises Unsupported if it has another, or NumPy objects.

    Where a view depends on the actual sizes, the code that made `result` `decides_views` itself.
    """
    try:
        expected, trial = _ask(build, call)
    except _Opaque:
        return result
    if trial.warned:
        warn_if(build, algebra.TRUE, trial.warned, "np.exceptions.ComplexWarning")
    settled = all(len({t.name for t in v.types}) == 1 for v in leaves(*call.given) if isinstance(v, Scalar))

    def visit(ours: Value, theirs: Any) -> Value:
        if isinstance(theirs, tuple | list):
            if not isinstance(ours, Items) or ours.kind is not type(theirs) or len(ours.items) != len(theirs):
                raise Unsupported("NumPy gives another kind of result for these arguments")
            return replace(ours, items=tuple(map(visit, ours.items, theirs)))
        if not isinstance(ours, Scalar | Array | Selection):
            return ours
        if settled and arrays.types_of(ours)[0].dtype != np.asarray(theirs).dtype:
            raise Unsupported(f"the result has dtype {np.asarray(theirs).dtype} for these arguments")
        if (0 if isinstance(ours, Scalar) else ours.ndim) != np.ndim(theirs):
            raise Unsupported("the result has other axes for these arguments")
        if isinstance(theirs, np.ndarray):
            return _as_array(build, ours, theirs, trial, decides_views)
        number = ours if isinstance(ours, Scalar) else Scalar(arrays.as_array(build, ours).at(()))
        return Scalar(algebra.cast(number.expr, type_of(theirs) or number.expr.type)) if settled else number

    return visit(result, expected)


def _as_array(
    build: Builder, ours: arrays.Operand, theirs: NDArray[Any], trial: _Trial, decides_views: bool
) -> Value:
    array = ours.packed if isinstance(ours, Selection) else arrays.as_array(build, ours)
    result = ours if isinstance(ours, Selection) else array
    is_view = any(array.buffer == buffer for buffer, _ in trial.made)
    # A view of a short stand-in may be empty, and so share no memory with it.
    must_be_view = any(
        np.may_share_memory(theirs, stand_in) or (not theirs.size and owner_of(theirs) is owner_of(stand_in))
        for _, stand_in in trial.made
    )
    if is_view and must_be_view or decides_views and (is_view or must_be_view):
        return result
    if must_be_view:
        raise Unsupported("the result is a view for these arguments")
    order = standins.order_of(theirs)
    moving = [k for k in order if theirs.shape[k] > 1 and array.shape[k] != algebra.ONE]
    own = [k for k in standins.memory_order(array) if k in moving]
    if is_view or own != moving:
        return arrays.copy(build, arrays.as_array(build, result), order)
    is_whole = array.transposed(tuple(standins.memory_order(array))).is_whole
    is_owner = result is array and is_whole and theirs.base is None
    return replace(array, derived=False) if is_owner and array.derived else result
