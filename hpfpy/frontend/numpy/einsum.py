"""`np.einsum`: a view, a matrix product, or products and sums over broadcast views."""

import numpy as np

from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.numpy.intrinsics import Context, cast, implements, operand, reduce, result_type
from hpfpy.frontend.symbolic.values import NONE, Array, Unsupported, Value, axis, lift, static
from hpfpy.ir.algebra import ONE


@implements(np.einsum)
def einsum(
    cx: Context, subscripts: Value, *operands: Value, optimize: Value = NONE, out: Value = NONE
) -> Value:
    factors = [arrays.as_array(cx.build, value) for value in operands]
    inputs, output = _einsum_labels(static(subscripts), [factor.ndim for factor in factors])
    dtype = result_type(cx, *factors)
    if len(factors) == 1 and set(inputs[0]) == set(output) and out == NONE:
        return _labelled(cx, factors[0], inputs[0], list(output))
    is_mixed = len(factors) > 2 and len({factor.element for factor in factors}) > 1
    if is_mixed and optimize not in (NONE, lift(False)):
        raise Unsupported("the order of NumPy's contractions decides their dtypes")
    while len(factors) > 2:  # Pair by pair, which spares a loop for each label that a pair uses up.
        kept = "".join(dict.fromkeys(c for c in inputs[0] + inputs[1] if c in output + "".join(inputs[2:])))
        paired = _contract(cx, factors[:2], inputs[:2], kept, dtype)
        factors, inputs = [arrays.as_array(cx.build, paired), *factors[2:]], [kept, *inputs[2:]]
    return cx.library("returned", _contract(cx, factors, inputs, output, dtype), out)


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
    summed = [c for c in dict.fromkeys("".join(inputs)) if c not in output]
    matrices = [len(set(term)) for term in inputs] == [f.ndim for f in factors] == [2, 2]
    if matrices and len(output) == 2 and len(summed) == 1 and all(summed[0] in term for term in inputs):
        pairs = zip(factors, inputs, strict=True)
        (a, left), (b, right) = sorted(pairs, key=lambda pair: output[0] not in pair[1])
        a, b = (arrays.as_array(cx.build, cx.library("np_asarray", factor, dtype)) for factor in (a, b))
        a = a.transposed((1, 0)) if left[0] in summed else a
        b = b.transposed((1, 0)) if right[1] in summed else b
        inner = arrays.common_extent(cx.build, a.shape[1], b.shape[0])
        a = arrays.stretch(cx.build, a, (a.shape[0], inner))
        return cx.library("matmul", a, arrays.stretch(cx.build, b, (inner, b.shape[1])))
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
