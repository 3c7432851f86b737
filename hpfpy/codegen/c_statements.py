"""IR statements as C, with the hints that make inner loops vectorize."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from hpfpy.analysis import scalars
from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.codegen import hazards, pointers, prefetch
from hpfpy.codegen.c_expressions import DIVISIONS, CPrinter, bare, c_type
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
    Load,
    Op,
    Stmt,
    Store,
    Var,
    While,
)
from hpfpy.ir.operations import cost, identity
from hpfpy.ir.speculation import is_call
from hpfpy.ir.types import INT, Type
from hpfpy.ir.walk import (
    effects,
    expressions,
    jumps,
    loads,
    map_blocks,
    may_fail,
    names,
    operands,
    statements,
    subexpressions,
    substitute,
    trips,
)
from hpfpy.transform.interchange import MAX_SHORT, is_innermost, is_short

# Sums are formed in blocks of this many terms. Loops shorter than the second are not worth a vector's set-up.
SUM_BLOCK, MIN_VECTOR_REDUCTION = 2048, 24
SINGLE_BLOCK, MIN_SUM_BLOCK = 256, 64
FLOAT32 = Type("float32")
MAX_STACK_ELEMENTS = 1024
# Further references to arrays that make a loop a stencil, and the operations that repay vector gathers.
MIN_SHIFTED, MIN_GATHERING_COST = 3, 16

_NO_MEMORY = ("MemoryError", "a temporary array does not fit in memory")
# The C compiler vectorizes reductions of truth values only in this form.
_BITWISE: dict[str | None, str] = {"logical_or": "bitwise_or", "logical_and": "bitwise_and"}


class Writer:
    """Writes the lines of one function.

    Assigning a variable of `stamps` also records `position` in its stamp. The `counters` start from zero,
    so that adding a constant to them cannot overflow. `memories` must be declared, and freed at `done`.
    """

    def __init__(self, printer: CPrinter, stamps: dict[Var, str], position: Expr, counters: set[Var]) -> None:
        self.c = printer
        self.stamps, self.position, self.counters = stamps, position, counters
        self.lines: list[str] = []
        self.depth = 1
        self.memories: list[str] = []
        self.exits = False

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def braces(self, header: str) -> Iterator[None]:
        if header == "else":
            self.lines[-1] += " else {"
        else:
            self.line(f"{header} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def declare(self, variable: Var, value: str) -> None:
        self.line(f"{c_type(variable.type)} {self.c.value(variable)} = {value};")

    def unchecked_text(self) -> str:
        """The lines, for code that reads none of its flags: it works only on extents, which are valid."""
        return "\n".join([*(f"    int64_t {flag} = 0;" for flag in self.c.errors.values()), *self.lines])

    def block(self, block: Block) -> None:
        declared: set[Buffer] = set()
        for k, statement in enumerate(block):
            if isinstance(statement, Alloc):
                if statement.buffer in declared:  # Copies of a loop's body follow one another.
                    with self.braces("if (1)"):
                        self.block(block[k:])
                    return
                declared.add(statement.buffer)
            self.statement(statement)

    def statement(self, s: Stmt) -> None:
        c = self.c
        match s:
            case Assign() | Store():
                self._assign(s)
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
                    with self.braces("else"):
                        self.block(s.orelse)
            case Jump():
                self.line("break;" if s.leaves else "continue;")
            case Check():
                failed = bare(c.value(algebra.negate(s.condition)))
                self.line(f"{c.flag((s.error, s.message))} |= {failed};")
                if not s.soft:
                    self._exit_if(c.flag((s.error, s.message)))
            case Alloc():
                self._allocate(s)
            case _:
                raise AssertionError(f"{s} belongs on the host")

    def _assign(self, s: Assign | Store) -> None:
        op = _BITWISE.get(s.op, s.op) if s.target.type.kind == "b" else s.op
        value = Op(op, (s.target, s.value), s.target.type) if op else s.value
        counts = s.target in self.counters and isinstance(s.value, Const) and abs(s.value.value) < 2**16
        bounded = counts or (isinstance(s.target, Var) and s.target.small)
        self.line(f"{self.c.place(s.target)} = {bare(self.c.value(value, checked=not bounded))};")
        if isinstance(s, Assign) and s.target in self.stamps:
            self.line(f"{self.stamps[s.target]} = {self.c.index(self.position)};")

    def _exit_if(self, condition: str) -> None:
        self.exits = True
        self.line(f"if ({condition}) goto done;")

    def _allocate(self, alloc: Alloc) -> None:
        c, buffer = self.c, alloc.buffer
        element, name = c_type(buffer.element), c.name(buffer.name)
        sizes = [algebra.product(map(algebra.size, alloc.shape[axis:])) for axis in range(buffer.ndim + 1)]
        c.strides[buffer] = [self._stride(f"{buffer.name}.s{k}", size) for k, size in enumerate(sizes[1:-1])]
        if _is_on_stack(alloc):
            aligned = "_Alignas(64) " * ((algebra.constant(sizes[0]) or 0) > MAX_SHORT)
            self.line(f"{aligned}{element} {name}[{c.index(algebra.greatest(sizes[0], 1))}];")
            return
        self.memories.append(memory := c.name(f"{buffer.name}.memory{len(self.memories)}"))
        count = c.value(sizes[0], checked=False)
        self.line(f"{element} *restrict {name} = hp_reserve(&{memory}, {count}, sizeof({element}));")
        self._exit_if(f"({c.flag(_NO_MEMORY)} = !{name})")

    def _stride(self, name: str, size: Expr) -> str:
        text = self.c.value(size, checked=False)
        if isinstance(size, Const | Var):
            return text
        self.line(f"const int64_t {self.c.name(name)} = {bare(text)};")
        return self.c.name(name)

    def _loop(self, loop: For, scattered: dict[Load, Expr] | None = None) -> None:
        index, stop = self.c.value(loop.index), self.c.index(loop.stop)
        first = f"int64_t {index} = {self.c.index(loop.start)}"
        if not all(isinstance(atom, Var) for atom in algebra.linear(loop.stop)[0]):
            first, stop = f"{first}, {(end := self.c.name(f'{loop.index.name}.stop'))} = {stop}", end
        with self.braces(f"for ({first}; {index} < {stop}; ++{index})"):
            if hazards.must_stay_scalar(loop):
                self.line("hp_no_vectors();")
            if scattered:
                self._prefetch(loop, scattered, stop)
            self.block(loop.body)

    def _prefetch(self, loop: For, scattered: dict[Load, Expr], stop: str) -> None:
        later = algebra.add(loop.index, prefetch.DISTANCE)
        extent = self.c.index(reduce(algebra.greatest, scattered.values()))
        with self.braces(f"if ({extent} >= {prefetch.MIN_EXTENT} && {self.c.index(later)} < {stop})"):
            for element in scattered:
                self.line(f"__builtin_prefetch(&{self.c.place(substitute(element, {loop.index: later}))});")

    def _for(self, loop: For) -> None:
        inside = list(statements(loop.body))
        straight = is_innermost(loop) and not (loop.rare or jumps(loop.body) or any(map(_exits, inside)))
        # The C compiler vectorizes integer reductions unasked; these it may not reorder.
        sums = [v for v, op in scalars.reductions(loop).items() if v.type.kind == "f" and op == "add"]
        gathers = straight and loop.independent and cost(*expressions(loop.body)) >= MIN_GATHERING_COST
        if straight and not (sums or gathers or is_short(loop)) and (scattered := prefetch.scattered(loop)):
            self._loop(loop, scattered)
        elif not (straight and loop.independent):
            if is_short(loop) and all(is_short(s) for s in inside if isinstance(s, For)):
                self.line(f"#pragma GCC unroll {max(algebra.constant(trips(loop)) or 1, 1)}")
            self._loop(loop)
        elif sums and gathers:  # Beside a dear body, a vector's set-up does not count.
            self._vector_reduction(loop, sums)
        elif sums:
            is_long = f"{self.c.index(trips(loop))} >= {MIN_VECTOR_REDUCTION}"
            if may_fail(*expressions(loop.body)):  # Sparse rows are mostly short: give them the registers.
                is_long = f"__builtin_expect({is_long}, 0)"
            with self.braces(f"if ({is_long})"):
                self._vector_reduction(loop, sums)
            with self.braces("else"):
                self._loop(loop)
        else:
            self.c.branchless, self.c.in_lanes = gathers or _only_divides(loop), True
            self._vector_loop(loop)
            self.c.branchless = self.c.in_lanes = False

    def _vector_loop(self, loop: For) -> None:
        """A stencil runs in two parts, so that in the second most vectors lie within a cache line."""
        element = _aligned_element(loop)
        if element is None and _needs_vectors(loop):
            limit = Var(f"{loop.index.name}.limit", INT, small=True)
            with self.braces("/* Priced as any call is, it would stay scalar. */"):
                self.declare(limit, self.c.index(loop.stop))
                self.line("#pragma omp simd")
                self._loop(replace(loop, stop=limit))
            return
        if element is None:
            self.line("#pragma GCC ivdep")
            self._loop(loop)
            return
        c = self.c
        low, high = (Var(f"{loop.index.name}.{part}", INT, small=True) for part in ("low", "high"))
        first, end, stop = c.value(low), c.value(high), c.index(loop.stop)
        lead = f"hp_line_start({c.place(substitute(element, {loop.index: low}))}, {first}, {stop})"
        self.line("#pragma GCC unroll 1")
        starts = f"int64_t {first} = {c.index(loop.start)}, {end} = {lead}"
        with self.braces(f"for ({starts}; {first} < {stop}; {first} = {end}, {end} = {stop})"):
            rows, part = pointers.by_rows(replace(loop, start=low, stop=high))
            for row, start in rows.items():
                c.strides[row] = []
                self.line(f"{c_type(row.element)} *{c.name(row.name)} = hp_row(&{c.place(start)});")
            self.line("#pragma GCC ivdep")
            self._loop(part)

    def _vector_reduction(self, loop: For, sums: list[Var]) -> None:
        """Reduce block by block, in vector lanes. A block of single precision is summed in that."""
        c = self.c
        first, end = (Var(f"{loop.index.name}.{part}", INT, small=True) for part in ("block", "block_end"))
        parts = {v: Var(f"{v.name}.part", FLOAT32 if _is_widened(loop, v) else v.type) for v in sums}
        block, start, stop = c.value(first), c.index(loop.start), c.index(loop.stop)
        longest = SINGLE_BLOCK if any(part.type == FLOAT32 for part in parts.values()) else SUM_BLOCK
        length = max(longest // max(_terms(loop.body, v) for v in sums), MIN_SUM_BLOCK)
        with self.braces(f"for (int64_t {block} = {start}; {block} < {stop}; {block} += {length})"):
            self.declare(end, c.index(algebra.least(algebra.add(first, length), loop.stop)))
            for part in parts.values():
                self.declare(part, c.value(identity("add", part.type)))
            clauses = (f"reduction(+:{c.value(part)})" for part in parts.values())
            self.line(f"#pragma omp simd {' '.join(clauses)}")
            c.branchless, c.in_lanes = (
                _only_divides(loop) or cost(*expressions(loop.body)) >= MIN_GATHERING_COST,
                True,
            )
            self._loop(replace(loop, start=first, stop=end, body=_into_parts(loop.body, parts)))
            c.branchless = c.in_lanes = False
            for variable, part in parts.items():
                self.statement(Assign(variable, algebra.cast(part, variable.type), loop.span, "add"))


def _only_divides(loop: For) -> bool:
    """Whether nothing but `%` and `//` would keep it from running in vectors."""
    values = (e for e in subexpressions(*expressions(loop.body)) if isinstance(e, Op))
    divisions = (e for e in values if e.name in DIVISIONS and algebra.constant(e.args[1]) is None)
    dear = {e.name for e in divisions if e.type.kind == "f" or e.type == INT.strong}
    if not dear or "fmod" in dear:
        return False
    found = subexpressions(*(index for a in accesses(loop.body) for index in a.element.indices))
    assigned = scalars.assigned(loop)
    return not any(isinstance(e, Load | Op) or e in assigned for e in found)


def _needs_vectors(loop: For) -> bool:
    """Whether it calls a function of libmvec on strided elements, and passes nothing to the next turn."""
    strides = any(loop.index in names(*a.element.indices[:-1]) for a in accesses(loop.body))
    is_plain = not (allocated(loop) or scalars.assigned(loop) & scalars.exposed(loop.body))
    return strides and is_plain and any(map(is_call, subexpressions(*expressions(loop.body))))


def _is_widened(loop: For, total: Var) -> bool:
    terms = (s.value for s in statements(loop.body) if isinstance(s, Assign) and s.target == total)
    return all(isinstance(term, Op) and term.name == "widen" for term in terms)


def _terms(block: Block, total: Var) -> int:
    """How many terms an iteration gives to a total, through its short loops."""
    loops = (s for s in block if isinstance(s, For))
    inner = sum(int(algebra.constant(trips(s)) or 1) * _terms(s.body, total) for s in loops)
    return max(1, inner + sum(isinstance(s, Assign) and s.target == total for s in block))


def _into_parts(block: Block, parts: dict[Var, Var]) -> Block:
    result: list[Stmt] = []
    for s in block:
        if isinstance(s, Assign) and (part := parts.get(s.target)):
            s = replace(s, target=part, value=s.value if part.type == s.target.type else operands(s.value)[0])
        result.append(map_blocks(s, lambda body: _into_parts(body, parts)))
    return tuple(result)


def _aligned_element(loop: For) -> Load | None:
    """The element that a loop stores at unit stride, if it reads enough others for alignment to matter."""
    variant, found = effects(loop).writes, list(accesses(loop.body))
    streams = [
        a
        for a in found
        if a.element.indices
        and not names(*a.element.indices[:-1], algebra.sub(a.element.indices[-1], loop.index)) & variant
        and not may_fail(a.element)
        and not loads(*a.element.indices)
    ]
    stencil = len({a.element for a in streams}) >= len({a.buffer for a in streams}) + MIN_SHIFTED
    steady = not names(loop.start, loop.stop) & variant and not allocated(loop)
    return next((a.element for a in streams if a.writes), None) if stencil and steady else None


def _is_on_stack(alloc: Alloc) -> bool:
    count = algebra.constant(algebra.product(map(algebra.size, alloc.shape)))
    return count is not None and count <= MAX_STACK_ELEMENTS


def _exits(s: Stmt) -> bool:
    return (isinstance(s, Check) and not s.soft) or (isinstance(s, Alloc) and not _is_on_stack(s))
