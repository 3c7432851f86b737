"""The IR: one tree of scalar statements, which prints as Python on the host and as C in a kernel."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

from hpfpy.diagnostics import Span
from hpfpy.ir.types import INT, OBJECT, Type

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def node(kind: type[T]) -> type[T]:
    """An immutable value. Only mypy enforces that, since a frozen instance takes thrice as long to make."""
    return dataclass(slots=True, unsafe_hash="__hash__" not in vars(kind))(kind)


@node
class Const:
    value: Any
    type: Type

    def __hash__(self) -> int:
        return hash(self.value)


@node
class Var:
    """A scalar variable. Extents and loop indices are `small`: sums of them cannot overflow."""

    name: str
    type: Type
    small: bool = field(default=False, compare=False)
    nonnegative: bool = field(default=False, compare=False)

    def __hash__(self) -> int:
        return hash(self.name)


@node
class Buffer:
    """A variable that holds a whole array. `values` are those of a small constant, nested by axis."""

    name: str
    element: Type = field(compare=False)
    ndim: int = field(compare=False)
    values: Any = field(default=None, compare=False)
    type: Type = field(default=OBJECT, compare=False)

    def __hash__(self) -> int:
        return hash(self.name)


@node
class Load:
    buffer: Buffer
    indices: tuple["Expr", ...]

    @property
    def type(self) -> Type:
        return self.buffer.element


@node
class Sum:
    """`constant + Σ coefficient * atom` over Python integers, in the canonical form of `algebra`."""

    terms: tuple[tuple["Expr", int], ...]
    constant: int
    type: Type = field(default=INT, compare=False)


@node
class Op:
    """A NumPy ufunc, by name, on operands of its loop's types; with weak types, Python's operator.

    Besides ufuncs: `cast`, `promote` (a cast that Python would make unasked), `select`, `and`, `or`
    (all three lazy), `greatest` and `least` (Python's `max` and `min`), `real`, `imag`, `complex`,
    `erf` and the like from `math`, and `index(i, n)`, which wraps a negative subscript and fails
    with IndexError outside the extent. `widen` casts a term of a sum that is kept in double precision only
    to be accurate, so a few such terms may be added first. Within kernels there are also those of `kernel.h`.
    """

    name: str
    args: tuple["Expr", ...]
    type: Type


@node
class Python:
    """Host-only source text, in which the names `__0`, `__1`, ... stand for the operands."""

    text: str
    args: tuple["Expr", ...] = ()
    type: Type = OBJECT


def slots(count: int, first: int = 0) -> list[str]:
    """The names of operands in the text of a `Python`."""
    return [f"__{k}" for k in range(first, first + count)]


@node
class IsSmall(Python):
    """The runtime's advice that a loop should be one serial call. Either answer gives the same values."""


Expr = Const | Var | Buffer | Load | Sum | Op | Python


@node
class Assign:
    """`target = value`, or with `op`, `target = op(target, value)`, which may be reassociated."""

    target: Var
    value: Expr
    span: Span = field(compare=False)
    op: str | None = None


@node
class Store:
    """Like `Assign`, to an array element."""

    target: Load
    value: Expr
    span: Span = field(compare=False)
    op: str | None = None


@node
class For:
    """`for index in range(start, stop)`.

    `independent` iterations are known not to conflict through arrays: by construction, or because a
    directive has `asserted` it. `home` is the reference of an ON HOME directive. A `rare` loop is a kernel's
    copy for edges and unusual cases, which is not worth optimizing. A `rolled` one counts as long.
    """

    index: Var
    start: Expr
    stop: Expr
    body: "Block"
    span: Span = field(compare=False)
    independent: bool = False
    asserted: bool = False
    home: Load | None = None
    rare: bool = False
    rolled: bool = False


@node
class While:
    """Repeat until a `Jump` leaves."""

    body: "Block"
    span: Span = field(compare=False)


@node
class If:
    condition: Expr
    body: "Block"
    orelse: "Block"
    span: Span = field(compare=False)


@node
class Jump:
    """`break` if it `leaves` the innermost loop, otherwise `continue`."""

    leaves: bool
    span: Span = field(compare=False)


OVERFLOW = ("OverflowError", "a Python int in compiled code does not fit in 64 bits")
BEYOND = "rt.BeyondCompiledCode"
"""The error of a `Check` that Python itself would not raise."""


@node
class Check:
    """Raise the built-in exception named `error` unless `condition` holds.

    It is safe to run on past a `soft` failure, so a kernel may note it and keep its loop vectorized. One that
    only `warns` is gone before the passes begin.
    """

    condition: Expr
    error: str
    message: str
    span: Span = field(compare=False)
    warns: bool = False

    @property
    def soft(self) -> bool:
        return (
            self.error in ("ZeroDivisionError", "OverflowError", BEYOND)
            or self.message == "math domain error"
        )


@node
class Alloc:
    """Bind `buffer` to a new array. Here and in loops, a negative extent means zero."""

    buffer: Buffer
    shape: tuple[Expr, ...]
    span: Span = field(compare=False)
    zeroed: bool = False


@node
class Bind:
    """Rebind buffer variables, all at once; None leaves one unbound."""

    targets: tuple[Buffer, ...]
    sources: tuple[Buffer | None, ...]
    span: Span = field(compare=False)


@node
class Place:
    """Give `buffer` the layout of a directive, which distributes `axes`."""

    buffer: Buffer
    layout: Expr
    axes: tuple[int, ...]
    span: Span = field(compare=False)


@node
class Product:
    """A matrix product for BLAS: `nest` accumulates `left * right`, over its innermost loop, from zero."""

    nest: For
    span: Span = field(compare=False)


@node
class Host:
    """Run Python and unpack its value into `targets`. Unless `pure`, it may write any array it can reach."""

    targets: tuple[Var | Buffer, ...]
    code: Python
    span: Span = field(compare=False)
    pure: bool = False


@node
class Append(Host):
    """Add numbers, and copies of arrays, to the list of Python's that this `read` gave."""

    read: int = 0


@node
class Return(Host):
    """Leave the stretch by its exit of this `number`, with the operands of `code` as the values."""

    number: int = 0


@node
class LibraryCall(Host):
    """NumPy or SciPy fills the allocated `targets` from the other arrays in `code`, and keeps none.

    The work is a batch that ranks may split. For each array, in the order of `code`, `dims` has the dim of
    the batch that each of its axes follows, or None if that axis must be whole. It `raises` if
    some values would make it fail, as a singular matrix does.
    """

    pure: bool = True
    raises: bool = False
    dims: tuple[tuple[int | None, ...], ...] = ()


@node
class Transform(LibraryCall):
    """The Fourier transform that the table of libraries has as `function`, which needs no Python.

    `code` has the result, the operand, the extents of the batch, the operand's length and the transform's.
    `axes` are the arrays of the runtime's `Usage`.
    """

    function: str = ""
    norm: str | None = None
    axes: tuple[tuple[tuple[int, int | None], ...], ...] = ()


@node
class Draw(LibraryCall):
    """Random numbers of a kind that needs no Python, which the runtime's `streams.KINDS` has by this `key`.

    `code` has the result, the generator, and the values of the `options`. Those are integers or, if it
    `is_by_routine` of NumPy's, the one array that `distributions.Distribution` takes.
    """

    key: tuple[bool, str, str] = (False, "", "")
    options: tuple[str, ...] = ()
    is_by_routine: bool = False


@node
class Decide(Host):
    """The runtime decides the layouts of the `segment` that follows, given the arguments of `code`."""

    pure: bool = True
    segment: Any = field(default=None, compare=False)


@node
class Dim:
    """One way to split a region: iteration `i` of each loop named in `shifts` is at position `i + shift`.

    Positions, which lie in `range(start, stop)`, are independent but for the `accumulated` buffers: these
    are only updated, or only stored to, in which case the last position's value stays.
    """

    shifts: tuple[tuple[Var, Expr], ...]
    start: Expr
    stop: Expr
    accumulated: frozenset[Buffer]


@node
class Launch:
    """Run `body` as one kernel, each rank its share of the positions along `dims`; serially if none.

    Ranks may split the dims listed in `order`, the first by preference. The kernel takes the scalars
    `inputs`. Each of `results` is combined over ranks by an operation of `REDUCTIONS`, "last" or "same".
    `obstacle` tells what keeps the outermost loop serial. `cyclic` work is triangular, and `repeated` is for
    each dim the share of the work that lies outside its loops.
    """

    body: "Block"
    dims: tuple[Dim, ...]
    order: tuple[int, ...]
    inputs: tuple[Var, ...]
    results: tuple[tuple[Var, str], ...]
    obstacle: str | None
    span: Span = field(compare=False)
    cyclic: bool = False
    repeated: tuple[float, ...] = ()


@node
class Tasks:
    """Run a nest as a scheduled `graph` of tiles or, where the runtime finds that slower, as `body`."""

    graph: Any
    body: "Block"
    span: Span = field(compare=False)


Stmt = (
    Assign | Store | For | While | If | Jump | Check | Alloc | Bind | Place | Product | Host | Launch | Tasks
)
Block = tuple[Stmt, ...]


@node
class Function:
    """One version of a stretch.

    `parameters` are the parts of what it reads from Python. The body is valid for those that satisfy
    `guards`. Sums into the `reducible` variables may be reordered even in single precision. `stems` has what
    each local variable was named after.
    """

    name: str
    parameters: tuple[Var | Buffer, ...]
    guards: tuple[Expr, ...]
    body: Block
    reducible: frozenset[Var]
    stems: dict[str, str] = field(compare=False)
    span: Span
