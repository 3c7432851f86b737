"""Python's lists, strings and dicts as arrays, which a stretch reads in their place.

Each step takes a list whose `sort` is known, and gives an array, or the list of some part of its items.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from hpfpy_runtime.calls import lookup, mirrors
from hpfpy_runtime.calls.bins import Bins
from hpfpy_runtime.calls.geometry import owner_of
from hpfpy_runtime.calls.lookup import OPAQUE

MAX_FIELDS, MAX_ELEMENTS, MAX_MEMBERS = 16, 4096, 256
"""The longest tuple that is taken apart, the largest array that is copied, and the largest set."""

PLACES_PER_KEY, FREE_PLACES = 64, 1 << 16
"""A dict is looked up in a dense table, which may be so much larger than it."""

_EITHER = ({float, np.float64}, {int, np.int64})


def sort(items: Any, _: None = None) -> tuple[Any, ...] | None:
    """What all the items have in common, if that lets them lie side by side."""
    kinds = {str} if type(items) is str else set(map(type, items))
    if kinds == {str} and (type(items) is str or set(map(len, items)) == {1}):
        return ("letter",)
    if kinds in _EITHER:
        return ("either",)
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    if kind in (slice, type(None)):
        return ("slice" if kind is slice else "none",)
    if kind in (bool, int, float, complex):
        return ("number",)
    if kind.__module__ == "numpy" and issubclass(kind, np.number | np.bool_):
        return ("scalar",)
    if kind is np.ndarray:
        return _sort_of_arrays(items)
    if kind is tuple and len(lengths := set(map(len, items))) == 1 and max(lengths) <= MAX_FIELDS:
        return "tuple", max(lengths)
    if kind in (tuple, list, str):
        return "row", kind is list
    if kind is dict:
        return ("entry",)
    if lookup.is_record(items[0]):
        return "record", len(items[0]) if lookup.is_named_tuple(kind) else None
    return None


def _sort_of_arrays(items: Any) -> tuple[str] | None:
    forms = {(a.dtype, a.shape, a.ndim == 1 or a.flags.c_contiguous) for a in items}
    if len({(dtype, len(shape), shape[1:]) for dtype, shape, _ in forms}) > 1:
        return None
    if not all(
        shape
        and math.prod(shape) <= MAX_ELEMENTS
        and is_in_order
        and dtype.kind in "biufc"
        and dtype.isnative
        for dtype, shape, is_in_order in forms
    ):
        return None
    return ("array",) if len(forms) == 1 else ("ragged",)


def _numbers(items: Any, _: None) -> Any:
    try:
        return np.array(items, type(items[0]))
    except OverflowError:
        return OPAQUE


def _current(arrays: Any) -> Any:
    mirrors.fetch(*arrays)
    return arrays


def _indices(items: list[Any], _: None) -> Any:
    """A list of integers as the array that NumPy makes of such a subscript."""
    is_plain = all(type(item) in (int, np.int64) and abs(int(item)) < 1 << 63 for item in items)
    return np.array(items, np.int64) if is_plain else OPAQUE


def _members(group: Any, _: None) -> Any:
    is_small = type(group) in (set, frozenset) and len(group) <= MAX_MEMBERS
    return _indices(list(group), None) if is_small else OPAQUE


def _codes(letters: Any, _: None = None) -> Any:
    return np.frombuffer("".join(letters).encode("utf-32-le", "surrogatepass"), "<i4").astype(np.int32)


def _alphabet(mapping: dict[Any, Any], _: None = None) -> Any:
    """For each code, its letter's number among those in the keys, or -1."""
    parts = (part for key in mapping for part in (key if type(key) is tuple else [key]))
    codes = np.unique(_codes([part for part in parts if type(part) is str]))
    table = np.full(codes.max(initial=0) + 1, -1, np.int32)
    table[codes] = range(len(codes))
    return table


def places(mapping: dict[Any, Any], letters: int | tuple[int, ...]) -> Any:
    """Where each key comes in the dict, or -1. A key is a string of so many `letters`, or if that is zero an
    integer, or a tuple of such. Each letter and each integer has an axis."""
    keys = list(mapping)
    if not keys or (type(letters) is tuple and sort(keys) != ("tuple", len(letters))):
        return OPAQUE
    if isinstance(letters, tuple):
        parts = [_subscripts(mapping, [key[k] for key in keys], count) for k, count in enumerate(letters)]
    else:
        parts = [_subscripts(mapping, keys, letters)]
    if any(part is OPAQUE or part.min() < 0 for part in parts):
        return OPAQUE
    axes = np.vstack(parts)
    if math.prod(shape := [int(axis.max()) + 1 for axis in axes]) > PLACES_PER_KEY * len(keys) + FREE_PLACES:
        return OPAQUE
    table = np.full(shape, -1, np.int32)
    table[tuple(axes)] = range(len(keys))
    return table


def _subscripts(mapping: dict[Any, Any], keys: list[Any], letters: int) -> Any:
    if not letters:
        return _indices(keys, None)
    are_words = all(type(key) is str and len(key) == letters for key in keys)
    return _alphabet(mapping)[_codes(keys)].reshape(-1, letters).T if are_words else OPAQUE


def _method(records: Any, name: str) -> Any:
    """The method or the property that all the records have under this name, or None."""
    member = lookup.of_class(type(records[0]), name)
    if type(member) is property:
        return member
    if type(member) is not FunctionType:
        return None
    pairs = ((object.__getattribute__(record, name), record) for record in records)
    is_common = all(type(found) is MethodType and found == MethodType(member, r) for found, r in pairs)
    return member if is_common else None


def _memory(value: Any) -> tuple[int | None, ...]:
    """Two things have one in common if a change to either may change the other. None might be any array's."""
    if isinstance(value, np.ndarray):
        return (id(owner) if (owner := owner_of(value)).base is None else None,)
    return id(value), id(lookup.members(value))


def shares(memories: frozenset[int | None] | Bins, value: Any) -> bool:
    if isinstance(memories, Bins):
        return memories.meets(value)
    own = _memory(value)
    return not memories.isdisjoint(own) or (
        isinstance(value, np.ndarray) and (None in own or None in memories)
    )


def origin(reads: Sequence[Any], number: Any) -> int:
    """The read of the container from which this one's value comes."""
    while reads[number].how in STEPS:
        number = reads[number].of
    return int(number)


STEPS: dict[str, Any] = {
    "indices": _indices,
    "members": _members,
    "numbers": _numbers,
    "strengths": lambda items, _: np.array([isinstance(item, np.generic) for item in items]),
    "stacked": lambda arrays, _: np.array(_current(arrays), order="C"),
    "concatenated": lambda arrays, _: np.ascontiguousarray(np.concatenate(_current(arrays))),
    "joined": lambda rows, _: list(itertools.chain.from_iterable(rows)),
    "offsets": lambda rows, _: np.cumsum([0, *map(len, rows)]),
    "column": lambda tuples, k: [item[k] for item in tuples],
    "bounds": lambda slices, name: [getattr(item, name) for item in slices],
    "fields": lambda records, name: [lookup.field(record, name) for record in records],
    "entries": lambda dicts, key: [entry.get(key, OPAQUE) for entry in dicts],
    "codes": _codes,
    "method": _method,
    "listed": lambda mapping, view: list(getattr(mapping, view)()),
    "alphabet": _alphabet,
    "places": places,
    "bins": Bins,
    "memories": lambda items, _: frozenset(itertools.chain.from_iterable(map(_memory, items))),
}
QUESTIONS: dict[str, Any] = {"sort": sort, "shares": shares, "shape": lambda bins, _: bins.shape}
