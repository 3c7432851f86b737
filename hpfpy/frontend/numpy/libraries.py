"""Calls that NumPy and SciPy make themselves, on each rank's share, as the runtime's table describes them."""

import ast
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hpfpy.diagnostics import Span
from hpfpy.frontend.numpy import arrays, conformity, scalars, standins
from hpfpy.frontend.numpy.intrinsics import PRELUDE_NAMES, Context, element_type, primitive, ravel
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Scalar,
    Selection,
    Static,
    Unsupported,
    Value,
    axis,
    is_static,
    lift,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr, LibraryCall, Python, Transform
from hpfpy_runtime.calls.lookup import exported
from hpfpy_runtime.library import ordering
from hpfpy_runtime.library.table import ENTRIES, Axes, Entry, ufunc_entry

Keywords = dict[str, Value]
Signature = list[list[ast.expr]]
_HOMES = (*dict.fromkeys(name.rpartition(".")[0] for name in ENTRIES), "scipy.special")
# These ask for what the runtime decides, and never change a result.
_HINTS = ("workers", "overwrite_x")
_TRANSFORMED = ("float32", "float64", "complex64", "complex128")
_ARITHMETIC: dict[Any, Callable[..., Expr]] = {
    ast.Add: algebra.add,
    ast.Sub: algebra.sub,
    ast.Mult: algebra.mul,
    ast.FloorDiv: algebra.floordiv,
}

PRELUDE_NAMES["ranked"] = Static(ordering.ranked)


def look_up(function: Any) -> tuple[str, Entry] | None:
    """The name by which the runtime finds a function, and its entry in the table."""
    name = str(getattr(function, "__name__", ""))
    for home in _HOMES:
        if exported(home, name) is function:
            full = f"{home}.{name}"
            if isinstance(function, np.ufunc) and function.signature is None:
                return full, ufunc_entry(function)
            return (full, ENTRIES[full]) if full in ENTRIES else None
    return None


@primitive
def by_library(cx: Context, function: Value, /, *args: Value, **keywords: Value) -> Value:
    """Call a function of the table, which is given itself or by its full name."""
    if isinstance(callee := static(function), str):
        home, _, last = callee.rpartition(".")
        callee = getattr(sys.modules[home], last)
    found = look_up(callee)
    assert found
    name, entry = found
    given = _by_name(callee, args, keywords)
    out = given.pop("out", NONE)
    if isinstance(given.get("output"), Array):
        out, given["output"] = given["output"], Static(arrays.types_of(given["output"])[0].dtype)  # type: ignore[arg-type]
    result = _Caller(cx, callee, name, entry).call(given)
    if out != NONE and isinstance(result, Items):
        raise Unsupported("`out` is given for several results")
    return result if out == NONE else cx.library("returned", result, out)


def _by_name(function: Any, args: Sequence[Value], keywords: Keywords) -> Keywords:
    """The arguments that are given, in the order of the parameters, and the default `axis`."""
    if isinstance(function, np.ufunc):
        if not function.nin <= len(args) <= function.nin + 1 or keywords.keys() - {"out"}:
            raise Unsupported(f"`{function.__name__}` is not compiled with these arguments")
        return dict(zip([*(f"x{k}" for k in range(function.nin)), "out"], args, strict=False)) | keywords
    signature = inspect.signature(function)
    try:
        given = dict(signature.bind(*args, **keywords).arguments)
    except TypeError as error:
        raise Unsupported(f"the arguments do not fit `{function.__name__}`") from error
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            given |= given.pop(name, {})
        elif name == "axis":
            given.setdefault(name, lift(parameter.default))
    return {name: value for name, value in given.items() if name not in _HINTS}


def _parsed(side: str) -> Signature:
    tree = ast.parse(f"({side.strip().rstrip(',')},)", mode="eval").body
    assert isinstance(tree, ast.Tuple)
    return [core.elts for core in tree.elts if isinstance(core, ast.List)]


class _Caller:
    """`extents` has what the signature's names stand for."""

    def __init__(self, cx: Context, function: Any, name: str, entry: Entry) -> None:
        self.cx, self.build, self.function, self.name, self.entry = cx, cx.build, function, name, entry
        self.extents: dict[str, Expr] = {}
        self.axis: int | None = None

    def call(self, given: Keywords) -> Value:
        inputs, outputs = self._signature(given)
        names, options = list(given)[: len(inputs)], dict(list(given.items())[len(inputs) :])
        operands = [self._operand(given[name]) for name in names]
        if self.entry.along:
            self._take_axis(operands, options)
        options = {name: self._option(value) for name, value in options.items()}
        expected = conformity.ask(self.build, conformity.Call(self.function, operands, options, names))
        shaped = [(a, core) for a, core in zip(operands, inputs, strict=True) if isinstance(a, Array)]
        batch, dims = self._batch(shaped)
        answers = expected if isinstance(expected, tuple) else (expected,)
        results = [self._result(batch, *pair, options) for pair in zip(outputs, answers, strict=True)]
        if self.entry.in_place and _can_serve(self.build, shaped[0][0], results[0]):
            results[0] = shaped[0][0]
            self.build.formulas.pop(results[0].buffer, None)
        cores = [*zip(results, outputs, strict=True), *shaped]
        described = tuple(self._describe(a, len(core), dims) for a, core in cores)
        if self.entry.fourier and shaped[0][0].element.name in _TRANSFORMED:
            space = [batch[dims.index(dim)] for dim in range(len(dims))]
            self._emit_transform(results[0], shaped[0][0], space, options, described)
        else:
            self._emit(results, operands, options, described)
        values = [
            result if isinstance(answer, np.ndarray) else Scalar(result.at(()))
            for result, answer in zip(results, answers, strict=True)
        ]
        if not isinstance(expected, tuple):
            return values[0]
        return Items(type(expected), tuple(values), getattr(expected, "_fields", ()))

    def _signature(self, given: Keywords) -> tuple[Signature, Signature]:
        def sample(name: str, value: Value) -> Any:
            if isinstance(value, Array | Selection):
                return np.empty((0,) * value.ndim)
            if isinstance(value, Scalar) and value.expr.type.kind == "b":
                return static(self.cx.library("option", value))
            return static(value) if is_static(value) else NotImplemented

        text = self.entry.signature
        chosen = text if isinstance(text, str) else text({n: sample(n, value) for n, value in given.items()})
        if chosen is None:
            raise Unsupported(f"`{self.name}` is not compiled with these arguments")
        inputs, outputs = chosen.split("->")
        return _parsed(inputs), _parsed(outputs)

    def _operand(self, value: Value) -> Scalar | Array:
        if isinstance(value, Scalar) and isinstance(self.function, np.ufunc):
            if len({t.name for t in value.types}) > 1:
                raise Unsupported("the type of a number depends on the path taken")
            return value
        return stored(self.build, arrays.as_array(self.build, value))

    def _option(self, value: Value) -> Value:
        if isinstance(value, Array | Selection):
            return stored(self.build, arrays.as_array(self.build, value), in_c_order=True)
        return value

    def _take_axis(self, operands: list[Scalar | Array], options: Keywords) -> None:
        if options["axis"] == NONE and self.entry.line:
            flat = arrays.as_array(self.build, ravel(self.cx, operands[0], lift("C"), lift(True)))
            operands[0], options["axis"] = stored(self.build, flat), lift(0)
        assert isinstance(operands[0], Array)
        options["axis"] = self.cx.library("axis_of", options["axis"], lift(operands[0].ndim))
        self.axis = None if self.entry.halo else static(options["axis"])

    def _core(self, ndim: int, count: int) -> Sequence[int]:
        if count > ndim:
            raise Unsupported("an operand has too few axes")
        return range(ndim - count, ndim) if self.axis is None else [self.axis]

    def _batch(self, shaped: list[tuple[Array, list[ast.expr]]]) -> tuple[tuple[Expr, ...], list[int]]:
        """The shape of the batch, and the dim of each of its axes: the outermost in memory comes first."""
        slices = []
        for array, names in shaped:
            core = self._core(array.ndim, len(names))
            for name, k in zip(names, core, strict=True):
                self.extents.setdefault(ast.unparse(name), algebra.size(array.shape[k]))
            others = [k for k in range(array.ndim) if k not in core]
            at = tuple(axis(others.index(k)) if k in others else algebra.ZERO for k in range(array.ndim))
            slices.append(array.view(tuple(array.shape[k] for k in others), at))
        if not slices and self.build.depth:
            raise Unsupported(f"`{self.name}` of numbers is quicker in Python")
        if not slices:
            return (), []
        stretched = arrays.broadcast(self.build, slices)
        order = standins.memory_order(*stretched)
        return stretched[0].shape, [order.index(k) for k in range(len(order))]

    def _extent(self, node: ast.expr, options: Keywords) -> Expr:
        match node:
            case ast.Name(name):
                return self.extents.get(name) or scalars.as_integer(options[name])
            case ast.BinOp(left, op, right):
                return _ARITHMETIC[type(op)](self._extent(left, options), self._extent(right, options))
            case ast.Call(ast.Name("min"), args):
                a, b = (self._extent(arg, options) for arg in args)
                return self.build.choose(algebra.le(a, b), a, b)
        return algebra.integer(ast.literal_eval(node))

    def _result(self, batch: tuple[Expr, ...], core: list[ast.expr], answer: Any, options: Keywords) -> Array:
        shape, at = list(batch), len(batch) if self.axis is None else self.axis
        shape[at:at] = [self.build.let(self._extent(node, options), "n") for node in core]
        sample = np.asarray(answer)
        if sample.ndim != len(shape):
            raise Unsupported("the result has other axes for these arguments")
        return self.build.allocate(
            tuple(shape), element_type(Static(sample.dtype)), standins.order_of(sample)
        )

    def _describe(self, array: Array, count: int, dims: list[int]) -> Axes:
        core = self._core(array.ndim, count)
        others = [k for k in range(array.ndim) if k not in core]
        own = dict(zip(others[::-1], dims[::-1], strict=False))
        return tuple((array.index.index(axis(k)), own.get(k)) for k in range(array.ndim))

    def _emit(
        self, results: list[Array], operands: Sequence[Value], options: Keywords, described: tuple[Axes, ...]
    ) -> None:
        span, arguments = self.build.span, Arguments(self.build)
        texts = [
            usage(self.name, span, described),
            arguments.text(pack(*results)),
            *map(arguments.text, operands),
            *(f"{name}={arguments.text(value)}" for name, value in options.items()),
        ]
        code = Python(f"rt.call_library(library, {', '.join(texts)})", tuple(arguments.operands))
        targets = tuple(result.buffer for result in results)
        raises = not isinstance(self.function, np.ufunc) and not self.name.endswith(("sort", "ranked"))
        self.build.emit(LibraryCall(targets, code, span, raises=raises, dims=_dims_of(described)))

    def _emit_transform(
        self, result: Array, operand: Array, space: list[Expr], options: Keywords, described: tuple[Axes, ...]
    ) -> None:
        assert self.entry.fourier and self.axis is not None
        given = self.extents["m"]
        n = result.shape[self.axis] if self.entry.fourier.result == "real" else given
        if options.get("n", NONE) != NONE:
            n = scalars.as_integer(options["n"])
        self.build.require(algebra.lt(0, n), "ValueError", "Invalid number of FFT data points")
        sizes = [self.build.let(size, "n") for size in (*map(algebra.size, space), given, n)]
        args = (result.buffer, operand.buffer, *sizes)
        code = Python(f"{self.name}({', '.join(f'__{k}' for k in range(len(args)))})", args)
        norm, dims = static(options.get("norm", NONE)), _dims_of(described)
        self.build.emit(
            Transform(
                (result.buffer,),
                code,
                self.build.span,
                dims=dims,
                function=self.name,
                norm=norm,
                axes=described,
            )
        )


def usage(function: str, span: Span, arrays: Sequence[Axes]) -> str:
    """The text of an `rt.Usage`."""
    axes = ("".join(f"rt.Axis(stored={stored}, dim={dim}), " for stored, dim in own) for own in arrays)
    place = f"source={span.file.rpartition('/')[2]!a}, line={span.line}"
    return f"rt.Usage({function!r}, {place}, arrays=({''.join(f'({own}), ' for own in axes)}))"


def _dims_of(described: tuple[Axes, ...]) -> tuple[tuple[int | None, ...], ...]:
    return tuple(tuple(dim for _, dim in sorted(axes)) for axes in described)


def _can_serve(build: Builder, operand: Array, result: Array) -> bool:
    """Whether an operand that nothing else can see has just the form of the result."""
    canonical = build.assumptions.canonical
    extents = ([algebra.size(canonical(extent)) for extent in array.shape] for array in (operand, result))
    is_alike = (operand.index, operand.element) == (result.index, result.element) and operator.eq(*extents)
    return operand.fresh and is_alike and not operand.read_only and operand.buffer not in build.undecided


@primitive
def unnamed(cx: Context, value: Value) -> Value:
    """An array of the prelude's own that it will not use again."""
    return replace(arrays.as_array(cx.build, value), fresh=True)


def stored(build: Builder, array: Array, in_c_order: bool = False) -> Array:
    """The array if it is all of a buffer, perhaps transposed, and otherwise a copy that is."""
    own = [axis(k) for k in range(array.ndim)]
    order = [own.index(subscript) for subscript in array.index if subscript in own]
    canonical = build.assumptions.canonical
    fits = sorted(order) == list(range(array.ndim)) and len(order) == len(array.index) and not array.part
    fits = fits and [canonical(array.shape[k]) for k in order] == list(map(canonical, array.extents))
    if fits and array.buffer.values is None and (not in_c_order or order == sorted(order)):
        return array
    return arrays.copy(build, array, range(array.ndim) if in_c_order else None)


class Arguments:
    """Writes values as the arguments of a call in host code. Arrays must be `stored`."""

    def __init__(self, build: Builder) -> None:
        self.build = build
        self.operands: list[Expr] = []

    def slot(self, operand: Expr) -> str:
        self.operands.append(operand)
        return f"__{len(self.operands) - 1}"

    def text(self, value: Value) -> str:
        match value:
            case Array():
                return self.slot(value.buffer)
            case Scalar():
                return self.slot(self.build.let(value.expr))
            case Items() if value.kind in (tuple, list):
                return f"({''.join(f'{self.text(item)}, ' for item in value.items)})"
            case Static(None | str()):
                return ascii(value.value)
            case Static(np.dtype() | type()):
                return repr(element_type(value).name)
        raise Unsupported("an argument is neither a number, an array, a string nor a dtype")
