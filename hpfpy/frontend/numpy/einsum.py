"""`np.einsum`: a view, a matrix product, or products and sums over broadcast views."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.numpy.conformity import Call, conform
from hpfpy.frontend.numpy.intrinsics import (
    Context,
    cast,
    find_units,
    implements,
    operand,
    reduce,
    result_type,
)
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import NONE, Array, Unsupported, Value, axis, lift, static
from hpfpy.ir import algebra
from hpfpy.ir.algebra import ONE
from hpfpy.ir.nodes import Expr

_MAGNITUDES = (1, 4, 16, 64, 256, 1024)


@implements(np.einsum)
def einsum(
    cx: Context, subscripts: Value, *operands: Value, optimize: Value = NONE, out: Value = NONE
) -> Value:
    factors = [arrays.as_array(cx.build, value) for value in operands]
    inputs, output = _einsum_labels(static(subscripts), [factor.ndim for factor in factors])
    if output[1:]:
        find_units(cx, *factors)
    dtype, strategy = result_type(cx, *factors), static(optimize)
    if len(factors) > 2 and len({factor.element for factor in factors}) > 1 and strategy:
        raise Unsupported("the order of NumPy's contractions decides their dtypes")
    keywords = {name: value for name, value in (("optimize", optimize), ("out", out)) if value != NONE}
    call, path = Call(np.einsum, [subscripts, *operands], keywords), [range(len(factors))]
    if len(factors) > 2:
        shows = bool(strategy and output[1:] and out == NONE)  # In the memory order of the result.
        extents = _extents(cx.build, factors, inputs, shows)
        path = _path(extents, inputs, output, strategy)
        if shows:
            call = replace(call, function=partial(_in_miniature, extents, inputs.copy(), path))
    if len(factors) == 1 and set(inputs[0]) == set(output) and out == NONE:
        return conform(cx.build, call, _labelled(cx, factors[0], inputs[0], list(output)))
    for chosen in path[:-1]:
        taken, terms = [factors[k] for k in sorted(chosen)], [inputs[k] for k in sorted(chosen)]
        for k in sorted(chosen, reverse=True):
            del factors[k], inputs[k]
        kept = "".join(dict.fromkeys(c for c in "".join(terms) if c in output + "".join(inputs)))
        factors.append(arrays.as_array(cx.build, _contract(cx, taken, terms, kept, dtype)))
        inputs.append(kept)
    return conform(cx.build, call, cx.library("returned", _contract(cx, factors, inputs, output, dtype), out))


def _extents(build: Builder, factors: list[Array], inputs: list[str], is_exact: bool) -> dict[str, int]:
    extents: dict[str, int] = {}
    for factor, term in zip(factors, inputs, strict=True):
        for label, extent in zip(term, factor.shape, strict=True):
            extents[label] = max(extents.get(label, 1), _magnitude(build, extent, is_exact))
    return extents


def _path(extents: dict[str, int], inputs: list[str], output: str, strategy: Any) -> list[Any]:
    """The operands to contract in each step, as NumPy would choose them."""
    number, args = sorted(extents).index, list[Any]()
    for term in inputs:
        args += [np.broadcast_to(False, [extents[c] for c in term]), list(map(number, term))]
    try:
        return list(np.einsum_path(*args, list(map(number, output)), optimize=strategy or "greedy")[0][1:])
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        raise Unsupported("`einsum` is not compiled with these arguments") from error


def _in_miniature(
    extents: dict[str, int], inputs: list[str], path: list[Any], text: str, *stand_ins: Any, **_: Any
) -> Any:
    """NumPy's answer for the least extents that rank as these do, since it sorts its axes by them."""
    ranks = sorted({1, *extents.values()})
    operands = []
    for array, term in zip(stand_ins, inputs, strict=True):
        shape = [1 if n == 1 else ranks.index(extents[c]) + 1 for c, n in zip(term, array.shape, strict=True)]
        operands.append(np.ones_like(array, shape=shape))
    return np.einsum(text, *operands, optimize=["einsum_path", *path])


def _magnitude(build: Builder, extent: Expr, is_exact: bool) -> int:
    if is_exact and build.assumptions.on_entry(algebra.le(0, extent)):
        return algebra.constant(build.assumptions.pin(extent)) or 1
    for limit in _MAGNITUDES[:-1]:
        if build.choose(algebra.le(extent, limit), ONE, algebra.ZERO) == ONE:
            return limit
    return _MAGNITUDES[-1]


def _einsum_labels(text: object, ndims: list[int]) -> tuple[list[str], str]:
    if not isinstance(text, str):
        raise Unsupported("`einsum` is compiled only with a string of subscripts")
    left, arrow, right = text.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ndims):
        raise Unsupported("the subscripts of `einsum` do not fit its operands")
    hidden = [ndim - len(term) + 3 if "..." in term else 0 for term, ndim in zip(terms, ndims, strict=True)]
    dots = "0123456789"[: max(hidden)]
    inputs = [
        term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, hidden, strict=True)
    ]
    labels = "".join(inputs)
    implicit = dots + "".join(sorted(c for c in labels if labels.count(c) == 1 and c not in dots))
    output = right.replace("...", dots) if arrow else implicit
    if (
        list(map(len, inputs)) != ndims
        or len(set(output)) < len(output)
        or not set(dots) <= set(output) <= set(labels)
    ):
        raise Unsupported("the subscripts of `einsum` do not fit its operands")
    return inputs, output


def _labelled(cx: Context, factor: Array, term: str, labels: list[str]) -> Array:
    """The view with an axis for each of `labels`. A label that `term` repeats walks a diagonal."""
    for k, label in enumerate(term):
        arrays.match_extents(cx.build, factor.shape[k], factor.shape[term.index(label)])
    shape = tuple(factor.shape[term.index(c)] if c in term else ONE for c in labels)
    return factor.view(shape, tuple(axis(labels.index(c)) for c in term))


def _contract(cx: Context, factors: list[Array], inputs: list[str], output: str, dtype: Value) -> Value:
    if len(factors) == 2 and (multiplied := _as_matrices(cx, factors, inputs, output, dtype)):
        return multiplied
    summed = [c for c in dict.fromkeys("".join(inputs)) if c not in output]
    widest = max(inputs, key=len)
    labels = list(dict.fromkeys("".join(c for c in output if c not in widest) + widest + "".join(inputs)))
    product: Value | None = None
    for factor, term in zip(factors, inputs, strict=True):
        spread = _labelled(cx, arrays.as_array(cx.build, cast(cx, factor, dtype)), term, labels)
        product = arrays.ufunc(cx.build, "multiply", [product, spread]) if product else spread
    assert product is not None
    total = reduce(
        cx, lift("add"), operand(cx, product), lift(tuple(map(labels.index, summed))), dtype, lift(True)
    )
    kept = [c for c in labels if c in output]
    return total.transposed(tuple(map(kept.index, output))) if isinstance(total, Array) else total


def _as_matrices(
    cx: Context, factors: list[Array], inputs: list[str], output: str, dtype: Value
) -> Array | None:
    """The contraction as a product of matrices, or of stacks of them, if they are large enough for that."""
    left, right = (list(dict.fromkeys(term)) for term in inputs)
    stack, inner = ([c for c in left if c in right and (c in output) == is_kept] for is_kept in (True, False))
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]
    if not (rows and inner and columns) or not set(rows + columns) <= set(output):
        return None
    extents: dict[str, Expr] = {}
    for factor, term in zip(factors, inputs, strict=True):
        for label, extent in zip(term, factor.shape, strict=True):
            extents[label] = arrays.common_extent(cx.build, extents.get(label, ONE), extent)
    views = []
    for factor, term, own in zip(factors, inputs, (rows + inner, inner + columns), strict=True):
        shape = tuple(extents[c] for c in stack + own)
        views.append(arrays.stretch(cx.build, _labelled(cx, factor, term, stack + own), shape))
    product = cx.library("grouped_product", *views, dtype, *(lift(len(own)) for own in (stack, rows, inner)))
    if not isinstance(product, Array):
        return None
    return product.transposed(tuple(map((stack + rows + columns).index, output)))
