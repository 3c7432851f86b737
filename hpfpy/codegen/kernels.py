"""One C function for each region, following the convention of driver.h."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.codegen.c_expressions import CPrinter, bare, c_type
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Block,
    Buffer,
    Check,
    Const,
    Expr,
    For,
    If,
    Jump,
    Launch,
    Op,
    Stmt,
    Store,
    Var,
    While,
)
from hpfpy.ir.operations import REDUCTIONS, identity
from hpfpy.ir.types import INT, Type
from hpfpy.ir.walk import jumps, loads, statements, trips
from hpfpy.scheduling.inner import box_bounds, is_innermost, prepare
from hpfpy.scheduling.interchange import is_short

# Sums are formed in blocks of this many terms; shorter loops than the second are not worth a vector's set-up.
SUM_BLOCK, MIN_VECTOR_REDUCTION = 2048, 16
MAX_STACK_ELEMENTS = 1024
_NO_MEMORY = ("MemoryError", "a temporary array does not fit in memory")
_CLAUSES = {"sum": "+", "prod": "*", "max": "max", "min": "min", "and": "&", "or": "|", "xor": "^"}


@dataclass(frozen=True)
class Interface:
    """The arguments of a kernel, in the order in which it is launched."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    scalars: tuple[Var, ...]


@dataclass(frozen=True)
class Kernel:
    """`text` is the function's body. A status of k stands for `errors[k - 1]`."""

    text: str
    errors: tuple[tuple[str, str], ...]
    vector_math: frozenset[str]


def slot_codes(of: Type) -> str:
    """How a scalar is passed, in the codes of `struct`."""
    return {"f": "d", "c": "dd"}.get(of.kind, "Q" if of.name == "uint64" else "q")


def result_slots(variable: Var, op: str) -> list[tuple[str, str]]:
    """The runtime's operation and dtype for a result. A Python int is summed in halves, which cannot overflow."""
    return [(REDUCTIONS.get(op, op), variable.type.name)] * (2 if (variable.type, op) == (INT, "add") else 1)


def emit_kernel(
    launch: Launch,
    interface: Interface,
    scratch: frozenset[Buffer],
    aliases: Aliases,
    vector_math: frozenset[str],
) -> Kernel:
    writer = _Writer(CPrinter(vector_math), launch)
    writer.function(prepare(launch, aliases), interface, scratch)
    return Kernel("\n".join(writer.lines), tuple(writer.c.errors), frozenset(writer.c.vector))


class _Writer:
    def __init__(self, printer: CPrinter, launch: Launch) -> None:
        self.c = printer
        self.launch = launch
        self.lines: list[str] = []
        self.depth = 1
        self.locals: list[str] = []
        self.exits = False
        self.stamps = {
            variable: printer.name(f"{variable.name}.stamp")
            for variable, op in launch.results
            if op == "last"
        }
        # A last value varies only if the outermost loop is the one that is split; see `parallel.Splitter`.
        self.position: Expr = getattr(launch.body[0], "index", algebra.ZERO)

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def braces(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def function(self, body: Block, interface: Interface, scratch: frozenset[Buffer]) -> None:
        c = self.c
        self._arguments(interface, scratch)
        for k in range(len(self.launch.dims)):
            low, high = (c.value(bound) for bound in box_bounds(k))
            self.line(f"const int64_t {low} = box[{2 * k}], {high} = box[{2 * k + 1}];")
        starts = {
            variable: identity(op, variable.type) for variable, op in self.launch.results if op in REDUCTIONS
        }
        for variable in sorted(
            scalars.assigned(*body) - set(interface.sizes + interface.scalars), key=lambda v: v.name
        ):
            self.line(
                f"{c_type(variable.type)} {c.value(variable)} = {c.value(starts[variable]) if variable in starts else 0};"
            )
        for stamp in self.stamps.values():
            self.line(f"int64_t {stamp} = INT64_MIN;")
        preamble = len(self.lines)
        self.block(body)
        self._results()
        if self.exits:
            self.lines.append("done:")
        for local in self.locals:
            self.line(f"__builtin_free({local}.start);")
        self.line(f"return {''.join(f'{flag} ? {k} : ' for k, flag in enumerate(c.errors.values(), 1))}0;")
        declarations = [f"int64_t {flag} = 0;" for flag in c.errors.values()] + [
            f"hp_local {n} = {{0}};" for n in self.locals
        ]
        self.lines[preamble:preamble] = [f"    {text}" for text in declarations]

    def _arguments(self, interface: Interface, scratch: frozenset[Buffer]) -> None:
        c, slot = self.c, 0
        for buffer in interface.buffers:
            self.line(f"{c_type(buffer.element)} *{c.name(buffer.name)} = args[{slot}].p;")
            c.strides[buffer] = [c.name(f"{buffer.name}.s{axis}") for axis in range(buffer.ndim - 1)]
            if buffer.ndim > 1:
                fields = list(enumerate(c.strides[buffer], slot + 2))
                if buffer in scratch:
                    c.masks[buffer] = c.name(f"{buffer.name}.ring")
                    fields.insert(0, (slot + 1, c.masks[buffer]))
                self.line(f"const int64_t {', '.join(f'{name} = args[{k}].i' for k, name in fields)};")
            slot += 1 + buffer.ndim * (buffer.ndim > 1)
        for variable in interface.sizes + interface.scalars:
            codes = slot_codes(variable.type)
            parts = [f"args[{slot + k}].{dict(q='i', Q='u', d='d')[code]}" for k, code in enumerate(codes)]
            value = parts[0] if len(parts) == 1 else f"hp_complex_{variable.type.name}({', '.join(parts)})"
            self.line(f"{c_type(variable.type)} {c.value(variable)} = {value};")
            slot += len(codes)

    def _results(self) -> None:
        c, slot = self.c, 0
        for variable, op in self.launch.results:
            name, cell = c.value(variable), f"*({c_type(variable.type)} *)results[{slot}].value"
            if len(result_slots(variable, op)) == 2:
                self.line(
                    f"{cell} += {name} >> 32, *(int64_t *)results[{slot + 1}].value += {name} & 0xffffffff;"
                )
            elif op == "last":
                stamp = self.stamps[variable]
                self.line(f"if ({stamp} != INT64_MIN && {stamp} >= results[{slot}].stamp)")
                self.line(f"    {cell} = {name}, results[{slot}].stamp = {stamp};")
            elif op == "same":
                self.line(f"{cell} = {name};")
            else:
                so_far = Var(f"{variable.name}.before", variable.type)
                self.line(f"{c_type(variable.type)} {c.value(so_far)} = {cell};")
                self.line(f"{cell} = {bare(c.value(Op(op, (so_far, variable), variable.type)))};")
            slot += len(result_slots(variable, op))

    def block(self, block: Block) -> None:
        for statement in block:
            self.statement(statement)

    def statement(self, s: Stmt) -> None:
        c = self.c
        match s:
            case Assign() | Store():
                value = Op(s.op, (s.target, s.value), s.target.type) if s.op else s.value
                counts = (
                    s.op == "add" and isinstance(s.value, Const) and (s.target, "add") in self.launch.results
                )
                self.line(f"{c.value(s.target)} = {bare(c.value(value, checked=not counts))};")
                if isinstance(s, Assign) and s.target in self.stamps:
                    self.line(f"{self.stamps[s.target]} = {c.index(self.position)};")
            case For():
                self._for(s)
            case While():
                with self.braces("for (;;)"):
                    self.block(s.body)
                    if c.errors:  # After a soft failure the values are garbage, and might never end the loop.
                        self._exit_if(" | ".join(c.errors.values()))
            case If():
                with self.braces(f"if ({bare(c.value(s.condition))})"):
                    self.block(s.body)
                if s.orelse:
                    self.lines.pop()
                    with self.braces("} else"):
                        self.block(s.orelse)
            case Jump():
                self.line("break;" if s.leaves else "continue;")
            case Check():
                failed = c.value(algebra.negate(s.condition))
                self.line(f"{c.flag((s.error, s.message))} |= {bare(failed)};")
                if not s.soft:
                    self._exit_if(c.flag((s.error, s.message)))
            case Alloc():
                self._allocate(s)
            case _:
                raise AssertionError(f"{s} belongs on the host")

    def _exit_if(self, condition: str) -> None:
        self.exits = True
        self.line(f"if ({condition}) goto done;")

    def _allocate(self, alloc: Alloc) -> None:
        c, buffer = self.c, alloc.buffer
        element, name = c_type(buffer.element), c.name(buffer.name)
        sizes = [algebra.product(map(algebra.size, alloc.shape[axis:])) for axis in range(buffer.ndim + 1)]
        c.strides[buffer] = [c.value(size, checked=False) for size in sizes[1:-1]]
        count = algebra.constant(sizes[0])
        if count is not None and count <= MAX_STACK_ELEMENTS:
            self.line(f"{element} {name}[{max(count, 1)}];")
            return
        self.locals.append(memory := c.name(f"{buffer.name}.memory{len(self.locals)}"))
        self.line(
            f"{element} *restrict {name} = hp_reserve(&{memory}, {c.value(sizes[0], checked=False)} * sizeof({element}));"
        )
        self._exit_if(f"({c.flag(_NO_MEMORY)} = !{name})")

    def _header(self, loop: For) -> str:
        index, stop = self.c.value(loop.index), self.c.index(loop.stop)
        first = f"int64_t {index} = {self.c.index(loop.start)}"
        if loads(loop.stop) or isinstance(loop.stop, Op):
            first, stop = f"{first}, {(end := self.c.name(f'{loop.index.name}.stop'))} = {stop}", end
        return f"for ({first}; {index} < {stop}; ++{index})"

    def _for(self, loop: For) -> None:
        plain = is_innermost(loop) and loop.independent and not jumps(loop.body)
        plain = plain and not any(isinstance(s, Check) and not s.soft for s in statements(loop.body))
        # Integer reductions the C compiler vectorizes unasked; these it may not reorder.
        sums = {v: op for v, op in scalars.reductions(loop).items() if v.type.kind == "f"} if plain else {}
        heap = any(
            isinstance(s, Alloc) and not all(isinstance(e, Const) for e in s.shape)
            for s in statements(loop.body)
        )
        if sums and not heap:
            with self.braces(f"if ({self.c.index(trips(loop))} >= {MIN_VECTOR_REDUCTION})"):
                self._vector_reduction(loop, sums)
            self.lines.pop()
            with self.braces("} else"), self.braces(self._header(loop)):
                self.block(loop.body)
            return
        if plain:
            self.line("#pragma GCC ivdep")
        elif is_short(loop) and not any(
            isinstance(s, For | While) and not (isinstance(s, For) and is_short(s))
            for s in statements(loop.body)
        ):
            self.line(f"#pragma GCC unroll {max(algebra.constant(trips(loop)) or 1, 1)}")
        with self.braces(self._header(loop)):
            self.block(loop.body)

    def _vector_reduction(self, loop: For, sums: dict[Var, str]) -> None:
        """Reduce block by block, in vector lanes. A NaN is noted on the side, since lanes compare as C does."""
        c, name = self.c, loop.index.name
        first, end = (Var(f"{name}.{part}", INT, small=True) for part in ("block", "block_end"))
        parts = {v: Var(f"{v.name}.part", v.type) for v in sums}
        nans = {v: Var(f"{v.name}.nan", INT.strong) for v, op in sums.items() if op in ("maximum", "minimum")}

        def retarget(block: Block) -> Block:
            result: list[Stmt] = []
            for s in block:
                if isinstance(s, If):
                    s = replace(s, body=retarget(s.body), orelse=retarget(s.orelse))
                elif isinstance(s, For):
                    s = replace(s, body=retarget(s.body))
                elif isinstance(s, Assign) and s.target in parts:
                    if s.target in nans:
                        is_nan = algebra.cast(Op("not_equal", (s.value, s.value), algebra.BOOL), INT.strong)
                        result.append(Assign(nans[s.target], is_nan, s.span, "bitwise_or"))
                    s = replace(
                        s,
                        target=parts[s.target],
                        op={"maximum": "greatest", "minimum": "least"}.get(s.op or "", s.op),
                    )
                result.append(s)
            return tuple(result)

        start, stop = c.index(loop.start), c.index(loop.stop)
        with self.braces(
            f"for (int64_t {c.value(first)} = {start}; {c.value(first)} < {stop}; {c.value(first)} += {SUM_BLOCK})"
        ):
            self.line(
                f"const int64_t {c.value(end)} = {c.index(algebra.least(algebra.add(first, SUM_BLOCK), loop.stop))};"
            )
            clauses = [
                f"reduction({_CLAUSES[REDUCTIONS[sums[v]]]}:{c.value(part)})" for v, part in parts.items()
            ]
            clauses += [f"reduction(|:{c.value(nan)})" for nan in nans.values()]
            for variable, part in parts.items():
                self.line(
                    f"{c_type(part.type)} {c.value(part)} = {c.value(identity(sums[variable], part.type))};"
                )
            for nan in nans.values():
                self.line(f"int64_t {c.value(nan)} = 0;")
            self.line(f"#pragma omp simd {' '.join(clauses)}")
            with self.braces(self._header(replace(loop, start=first, stop=end))):
                self.block(retarget(loop.body))
            for variable, part in parts.items():
                total = (
                    algebra.select(nans[variable], Const(float("nan"), part.type), part)
                    if variable in nans
                    else part
                )
                self.statement(Assign(variable, total, loop.span, sums[variable]))
