"""Direct code as C. Its variables lie in the runtime's memory, so it can leave for Python and be resumed."""

from collections.abc import Mapping, Sequence, Set
from contextlib import nullcontext

from hpfpy.analysis import footprints
from hpfpy.analysis.dependence import accesses
from hpfpy.codegen.c_expressions import CPrinter, bare, c_type
from hpfpy.codegen.c_statements import Writer
from hpfpy.codegen.calls import outcomes
from hpfpy.codegen.kernels import Kernel, slot_field
from hpfpy.codegen.notes import is_noted, noted_variables
from hpfpy.codegen.steady import Site
from hpfpy.diagnostics import Span
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Append,
    Assign,
    Bind,
    Block,
    Buffer,
    Check,
    Draw,
    Expr,
    For,
    Host,
    If,
    Launch,
    Load,
    Product,
    Stmt,
    Transform,
    Var,
    While,
)
from hpfpy.ir.types import FLOAT, INT, Type
from hpfpy.ir.walk import Name, effects, names

TRANSFORM_WORK = 16
"""The operations for each element of a line."""

_SUMS = {"int64": "HP_INTEGER_SUM", "float64": "HP_REAL_SUM", "complex128": "HP_COMPLEX_SUM"}


def needs_python(s: Launch | Host) -> bool:
    """Whether it may, at least for some values."""
    return isinstance(s, Host) or isinstance(s.body[0], Product | Host)


def transform_work(call: Transform) -> Expr:
    return algebra.mul(algebra.size(call.code.args[-1]), TRANSFORM_WORK)


class _Printer(CPrinter):
    """Notes the `scalars` but for `temporaries`, and numbers the `arrays`. `raised` has the latest flags."""

    def __init__(self) -> None:
        super().__init__(frozenset())
        self.scalars: dict[Var, str] = {}
        self.arrays: dict[Buffer, int] = {}
        self.temporaries: set[Var] = set()
        self.raised: set[str] = set()

    def number(self, buffer: Buffer) -> int:
        return self.arrays.setdefault(buffer, len(self.arrays))

    def flag(self, error: tuple[str, str]) -> str:
        self.raised.add(flag := super().flag(error))
        return flag

    def value(self, expr: Expr, checked: bool = True) -> str:
        if isinstance(expr, Var) and expr not in self.temporaries:
            return f"hp_own->{self.scalars.setdefault(expr, self.name(expr.name))}"
        return super().value(expr, checked)

    def _element(self, element: Load) -> str:
        words = f"hp_arrays[{self.number(element.buffer)}]"
        parts = [self.value(index, checked=False) for index in element.indices]
        scaled = [f"{part} * {words}[{2 + axis}].i" for axis, part in enumerate(parts[:-1])]
        return f"(({c_type(element.type)} *){words}[0].p)[{' + '.join(scaled + parts[-1:]) or 0}]"

    def _libm(self, name: str, of: Type, args: list[str]) -> str:
        """The C library's own, which Python would call."""
        if of.name == "float64":
            return f"__builtin_{name}({', '.join(map(bare, args))})"
        return super()._libm(name, of, args)


class DirectWriter(Writer):
    """`steps` are the launches and the statements for Python. `places` tell where each way out comes from.

    The arrays that are `local` die with the block that makes them. The `lasting` ones may outlive the run.
    """

    c: _Printer

    def __init__(self, sites: Mapping[int, Site], local: Set[Name], lasting: Set[Name]) -> None:
        super().__init__(_Printer(), {}, algebra.ZERO, set())
        self.sites, self.local, self.lasting = sites, local, lasting
        self.scalars, self.arrays = self.c.scalars, self.c.arrays
        self.steps: list[Launch | Host] = []
        self.places: list[Span | None] = [None]
        self._resumed: list[int] = []

    def kernel(self, block: Block, is_loop: bool, outputs: Set[Name]) -> Kernel:
        if is_loop:
            assert isinstance(block[0], For | While)
            self._rounds(block[0])
        else:
            self.block(block)
        self.mention(outputs)
        members = (
            "".join(f"{c_type(v.type)} {name}; " for v, name in self.scalars.items()) or "char hp_none; "
        )
        head = [
            "hp_direct *hp_run = args[0].p;",
            f"struct {{ {members}}} *hp_own = args[1].p;",
            "const hp_slot (*hp_arrays)[HP_ARRAY_WORDS] = args[2].p;",
            f"int64_t hp_status{''.join(f', {flag} = 0' for flag in self.c.errors.values())};",
            *(f"if (*box == {place}) goto hp_place{place};" for place in self._resumed),
        ]
        lines = [*(f"    {line}" for line in head), *self.lines, "    return hp_leave(hp_run, -1, 0, 0);"]
        return Kernel("\n".join(lines), (), (*self.c.errors,), frozenset(), names=(*self.c.names.values(),))

    def mention(self, some: Set[Name]) -> None:
        """Give the variables the next places, in the order of their names."""
        for name in sorted(some, key=lambda name: name.name):
            self.c.number(name) if isinstance(name, Buffer) else self.c.value(name)

    def block(self, block: Block) -> None:
        made = {s.buffer for s in block if isinstance(s, Alloc) and s.buffer in self.local}
        last = {name: k for k, s in enumerate(block) for name in made & effects(s).touched}
        for k, s in enumerate(block):
            self.statement(s)
            for number in sorted(self.c.number(buffer) for buffer in made if last[buffer] == k):
                self.line(f"hp_drop(hp_run, {number});")

    def statement(self, s: Stmt) -> None:
        c = self.c
        match s:
            case Assign():
                self._assign(s)
                self._check(s.span)
            case If():
                self.line(f"hp_status = {c.value(s.condition)} != 0;")
                self._check(s.span)
                with self.braces("if (hp_status)"):
                    self.block(s.body)
                if s.orelse:
                    with self.braces("else"):
                        self.block(s.orelse)
            case Check():
                self.line(f"hp_status = {bare(c.value(algebra.negate(s.condition)))};")
                self.line(f"{c.flag((s.error, s.message))} |= hp_status;")
                self._check(s.span)
            case For() | While():
                if isinstance(s, For):
                    self.statement(Assign(s.index, s.start, s.span))
                self._rounds(s)
            case Alloc():
                self._allocate(s)
            case Bind():
                self.line(
                    f"hp_bind(hp_run, {len(s.targets)}, {self._named(s.targets)}, {self._named(s.sources)});"
                )
            case Launch():
                self._launch(s)
            case Append() if is_noted(s):
                with self.braces("/* for a list */"):
                    values = self._slots(noted_variables(s))
                    self.line(f"hp_status = hp_note(hp_run, {self._step(s)}, {values});")
                self._resume(self._leave_if("hp_status", -1, s.span))
            case Host():
                self.mention(names(s.code))
                self._resume(self._leave_if("1", self._step(s), s.span))
            case _:
                super().statement(s)

    def _allocate(self, alloc: Alloc) -> None:
        c, buffer, number = self.c, alloc.buffer, self.c.number(alloc.buffer)
        flags = ["HP_ZEROED"] * alloc.zeroed + ["HP_LASTING"] * (is_lasting := buffer in self.lasting)
        if is_lasting:
            self._resume(place := self._place(alloc.span))
        with self.braces(f"/* {c.name(buffer.name)} */"):
            shape = self._table("int64_t", "hp_shape", [bare(c.value(algebra.size(n))) for n in alloc.shape])
            self._check(alloc.span)
            sizes = f"{buffer.element.dtype.itemsize}, {' | '.join(flags) or 0}, {shape}"
            self.line(f"hp_status = hp_new(hp_run, {number}, {sizes});")
        if is_lasting:
            self.line(f"if (hp_status == HP_ASKS) return hp_leave(hp_run, {-2 - number}, {place}, 0);")
        self._leave_if("hp_status", -1, alloc.span, "hp_status")

    def _rounds(self, loop: For | While) -> None:
        head = "for (;;)"
        if isinstance(loop, For):
            stop = Var(f"{loop.index.name}.stop", INT)
            self.statement(Assign(stop, loop.stop, loop.span))
            head = "for (; {0} < {1}; ++{0})".format(*map(self.c.value, (loop.index, stop)))
        with self.braces(head):
            self._resume(self._leave_if("hp_is_due(hp_run)", -1, loop.span))
            self.block(loop.body)

    def _launch(self, launch: Launch) -> None:
        site, step, first = self.sites[id(launch)], self._step(launch), launch.body[0]
        buffers, values = site.interface.buffers, site.interface.sizes + site.interface.scalars
        if isinstance(first, Draw):
            self.mention(names(first.code))
            buffers, values = tuple(b for b in first.code.args if isinstance(b, Buffer)), ()
        if needs_python(launch):
            with self.braces(f"/* {self.c.name(site.name)} */"):
                key = self._slots(() if isinstance(first, Product) else site.interface.sizes)
                place = self._leave_if(f"hp_is_new(hp_run, {step}, {key})", step, launch.span)
            self._resume(place)
        with self.braces(
            "if (!hp_is_served(hp_run))" if needs_python(launch) else f"/* {self.c.name(site.name)} */"
        ):
            bounds, work = _extent(launch)
            self._table("int64_t", "hp_box", list(map(self.c.index, bounds)))
            operands = (
                f"{len(buffers)}, {self._named(buffers)}, {self._slots(values)}, {_sums(launch, buffers)}"
            )
            self.line(f"hp_status = hp_launch(hp_run, {step}, hp_box, {self.c.index(work)}, {operands});")
            self._check(launch.span)
            self._leave_if("hp_status", step, launch.span, "hp_status")
            self._receive(launch)

    def _receive(self, launch: Launch) -> None:
        slot = 0
        for parts, update, may_be_absent in outcomes(launch, lambda variable, k: f"{variable.name}.part{k}"):
            self.c.temporaries.update(parts)
            for k, part in enumerate(parts, slot):
                self.declare(part, f"*(const {c_type(part.type)} *)hp_results(hp_run)[{k}].value")
            is_there = f"if (hp_results(hp_run)[{slot}].stamp != INT64_MIN)"
            with self.braces(is_there) if may_be_absent else nullcontext():
                self.statement(update)
            slot += len(parts)

    def _step(self, s: Launch | Host) -> int:
        self.steps.append(s)
        return len(self.steps) - 1

    def _named(self, buffers: Sequence[Buffer | None]) -> str:
        return f"(const int64_t[]){{{', '.join(str(self.c.number(b) if b else -1) for b in buffers) or 0}}}"

    def _table(self, of: str, name: str, items: Sequence[str]) -> str:
        """Declare it, and return the arguments that pass it."""
        self.line(f"const {of} {name}[] = {{{', '.join(items) or 0}}};")
        return f"{len(items)}, {name}"

    def _slots(self, variables: Sequence[Var]) -> str:
        slots = [
            f"{{.{slot_field(FLOAT if part else v.type)} = {part}{self.c.value(v)}}}"
            for v in variables
            for part in (("__real__ ", "__imag__ ") if v.type.kind == "c" else ("",))
        ]
        return self._table("hp_slot", "hp_values", slots)

    def _place(self, span: Span) -> int:
        self.places.append(span)
        return len(self.places) - 1

    def _leave_if(self, condition: str, step: int, span: Span, status: object = 0) -> int:
        """With no `status`, it is to be resumed at the place that this returns."""
        self.line(
            f"if ({condition}) return hp_leave(hp_run, {step}, {(place := self._place(span))}, {status});"
        )
        return place

    def _check(self, span: Span) -> None:
        """Leave if what has just been evaluated has failed."""
        for status, flag in enumerate(self.c.errors.values(), 1):
            if flag in self.c.raised:
                self._leave_if(flag, -1, span, status)
        self.c.raised.clear()

    def _resume(self, place: int) -> None:
        self._resumed.append(place)
        self.line(f"hp_place{place}:;")


def _extent(launch: Launch) -> tuple[list[Expr], Expr]:
    """The bounds of its box, and the operations of a position."""
    if isinstance(call := launch.body[0], Transform):
        return [bound for extent in call.code.args[2:-2] for bound in (algebra.ZERO, extent)], transform_work(
            call
        )
    bounds = [bound for dim in launch.dims for bound in (dim.start, dim.stop)]
    is_cut = launch.dims and not isinstance(call, Product)
    return bounds, footprints.work(
        launch.body, launch.dims, effects(launch).writes
    ) if is_cut else algebra.ZERO


def _sums(launch: Launch, buffers: Sequence[Buffer]) -> str:
    """The last argument of `hp_launch`."""
    summed = launch.dims[0].accumulated if 0 in launch.order and not needs_python(launch) else frozenset()
    uses = [access for access in accesses(launch.body) if access.buffer in summed]
    if not uses or not all(a.op == "add" and a.buffer.ndim and a.buffer.element.name in _SUMS for a in uses):
        return "0"
    return f"(const char[]){{{', '.join(_SUMS[b.element.name] if b in summed else '0' for b in buffers)}}}"
