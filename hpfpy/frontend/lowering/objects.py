"""The objects of libraries that compiled code uses: random generators, and SciPy's sparse matrices."""

import ast
from dataclasses import replace

from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.numpy import arrays, draws
from hpfpy.frontend.symbolic.values import Array, Items, Ref, Selection, Static, Unsupported, Value
from hpfpy.ir.nodes import Python

TRANSPOSED = "transposed sparse"
"""The form of `A.T`, which exists only for the compiler. Its read is that of `A`."""

_SPARSE = ("sparse", TRANSPOSED)
_METHODS = {"generator": draws.METHODS, **dict.fromkeys(_SPARSE, ("dot", "diagonal", "transpose"))}


def is_sparse(value: Value) -> bool:
    return isinstance(value, Ref) and value.form in _SPARSE


def has_method(value: Value, name: str) -> bool:
    return isinstance(value, Ref) and name in _METHODS.get(value.form, ())


def method(cx: Context, ref: Ref, name: str, args: list[Value], keywords: dict[str, Value]) -> Value:
    with cx.seal():
        if ref.form == "generator":
            is_usual = cx.reader.ask("bits", ref.read or 0) in ("Generator PCG64", "RandomState MT19937")
            source = draws.Source(type(cx.reader.object(ref)), Python(f"call.held({ref.read})"), is_usual)
            return draws.method(cx, source, name, args, keywords)
        if keywords or len(args) != (name == "dot"):
            raise Unsupported(f"`.{name}()` of a sparse matrix is not compiled with these arguments")
        if name == "dot":
            return operate(cx, ast.MatMult, ref, *args)
        return _transposed(ref) if name == "transpose" else cx.library("sparse_diagonal", _matrix(cx, ref))


def attribute(cx: Context, ref: Ref, name: str) -> Value:
    if name == "T":
        return _transposed(ref)
    if name == "shape":
        return _matrix(cx, ref).items[1]
    if (
        name in ("data", "indices", "indptr")
        and ref.form == "sparse"
        and cx.reader.object(ref).format != "coo"
    ):
        return _array(cx, ref, name)
    if name == "dtype":
        return Static(_array(cx, ref, "data").element.dtype)
    raise Unsupported(f"`.{name}` of a sparse matrix is not compiled")


def operate(cx: Context, op: type, *operands: Value) -> Value:
    """A product of a sparse matrix and an array. For the classes named `_matrix`, `*` is one too."""
    match operands:
        case (Ref() as sparse, Array() | Selection() as dense) | (
            Array() | Selection() as dense,
            Ref() as sparse,
        ):
            is_matrix = type(cx.reader.object(sparse)).__name__.endswith("_matrix")
            if op is ast.MatMult or (op is ast.Mult and is_matrix):
                matrix, x = _matrix(cx, sparse), arrays.as_array(cx.build, dense)
                if sparse is operands[0]:
                    return cx.library("sparse_times", matrix, x)
                return cx.library("times_sparse", x, matrix)
    raise Unsupported("of the operations on a sparse matrix, only products with arrays are compiled")


def _transposed(ref: Ref) -> Ref:
    if ref.form == TRANSPOSED:
        raise Unsupported("a sparse matrix is transposed twice")
    return replace(ref, form=TRANSPOSED, identity=(TRANSPOSED, ref.identity))


def _array(cx: Context, ref: Ref, name: str) -> Array:
    found = cx.reader.part("sparse", name, replace(ref, steady=False), name)
    if not isinstance(found, Array) or found.ndim != 1:
        raise Unsupported("a sparse matrix has a dtype that is not compiled")
    return found


def _matrix(cx: Context, ref: Ref) -> Items:
    """The matrix in the form that the prelude takes."""
    form = cx.reader.object(ref).format
    names = ("row", "col") if form == "coo" else ("indptr", "indices")
    shape = cx.reader.part("sparse", "shape", replace(ref, steady=False), "shape")
    matrix = cx.library("sparse_matrix", Static(form), shape, *(_array(cx, ref, n) for n in ("data", *names)))
    matrix = cx.library("sparse_transpose", matrix) if ref.form == TRANSPOSED else matrix
    assert isinstance(matrix, Items)
    return matrix
