"""The Python side of one version of a function: its regions, its guard, and the code that steers them."""

from collections.abc import Iterator
from itertools import chain, count
from pathlib import PurePath

from hpfpy.analysis import footprints
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.footprints import position
from hpfpy.analysis.inspection import Inspection, inspect, weigher
from hpfpy.codegen.decisions import decision_options
from hpfpy.codegen.inspectors import inspector_options
from hpfpy.codegen.kernels import Interface, Kernel, emit_kernel, result_slots, slot_codes
from hpfpy.codegen.library import Library, quote
from hpfpy.codegen.tasks import emit_tasks
from hpfpy.decomposition.chunks import chunk_width, chunked
from hpfpy.ir import algebra
from hpfpy.ir.naming import RESERVED
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Check,
    Expr,
    For,
    Function,
    Host,
    If,
    Jump,
    Launch,
    Load,
    Op,
    Place,
    Product,
    Python,
    Stmt,
    Store,
    Tasks,
    Var,
    While,
)
from hpfpy.ir.operations import REDUCTIONS
from hpfpy.ir.printing import Printer, class_name
from hpfpy.ir.types import INT
from hpfpy.ir.walk import effects, loads, names, perfect_nest, statements, trips
from hpfpy_runtime.calls.versions import Request

INDENT = "    "
WIDTH = 110
CHUNKS_PER_RANK = 64
"""How finely rows of unequal length are weighed."""


def _indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [INDENT + line if line else line for line in lines] or [INDENT + "pass"]


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _wrapped(opening: str, items: list[str], closing: str, indent: int) -> list[str]:
    """One line if it fits, else an item per line."""
    line = f"{opening}{', '.join(items)}{',' * (len(items) == 1 and opening.endswith('=('))}{closing}"
    return (
        [line] if len(line) + indent <= WIDTH else [opening, *(f"{INDENT}{item}," for item in items), closing]
    )


def emit_version(
    function: Function, aliases: Aliases, library: Library, binder: str, request: Request
) -> str:
    """A function `binder(library)` that returns the `rt.Version`. Kernels are added to `library`."""
    emitter = _Emitter(function, aliases, library, "symbolic" not in request.options.disable)
    body = list(emitter.block(function.body))
    parameters = ", ".join(["call", *(parameter.name for parameter in function.parameters)])
    guards = [emitter.python.text(guard) for guard in function.guards]
    guard = (
        " and ".join(f"({text})" if " or " in text or " if " in text else text for text in guards) or "True"
    )
    stored = _stored(function.body)
    fields = [
        f"kinds={request.kinds!a}",
        f"outside={tuple((g.path, g.baked, g.fingerprint) for g in function.globals)!a}",
        f"stores={tuple(k for k, parameter in enumerate(function.parameters) if parameter in stored)}",
    ]
    lines = [
        *emitter.regions,
        f"def guard({parameters}):",
        f"{INDENT}return {guard}",
        "",
        f"def {emitter.name}({parameters}):",
        *_indented(body),
        "",
        *_wrapped("return rt.Version(", [emitter.name, "guard", *fields], ")", len(INDENT)),
    ]
    return "\n".join([f"def {binder}(library):", *_indented(lines)]) + "\n"


def _stored(body: Block) -> set[Buffer]:
    """The buffers that are stored into, under their own name or another."""
    stored = {s.target.buffer for s in statements(body) if isinstance(s, Store)}
    binds = [
        pair
        for s in statements(body)
        if isinstance(s, Bind)
        for pair in zip(s.targets, s.sources, strict=True)
    ]
    while more := {source for target, source in binds if source and target in stored} - stored:
        stored |= more
    return stored


class _Emitter:
    def __init__(self, function: Function, aliases: Aliases, library: Library, symbolic: bool) -> None:
        self.aliases = aliases
        self.symbolic = symbolic
        self.library = library
        self.python = Printer()
        self.regions: list[str] = []
        self.cited: object = None
        done = effects(*function.body)
        self.taken = {name.name for name in (*done.reads, *done.writes, *function.parameters)}
        self.name = self.fresh(function.name)
        self.scratch = aliases.private - {s.buffer for s in statements(function.body) if isinstance(s, Place)}
        self.scratch -= {s.buffer for s in statements(function.body) if isinstance(s, Alloc) and s.zeroed}

    def fresh(self, stem: str) -> str:
        suffixes = chain(("", *"bcdefghijklmnopqrstuvwxyz"), map("_{}".format, count()))
        candidates = (stem + suffix for suffix in suffixes)
        name = next(name for name in candidates if name not in self.taken and name not in RESERVED)
        self.taken.add(name)
        return name

    def block(self, block: Block) -> Iterator[str]:
        own = {s.buffer for s in block if isinstance(s, Alloc)} & self.scratch
        last_use = {name: k for k, s in enumerate(block) if own for name in effects(s).touched & own}
        dead: dict[int, list[str]] = {}
        for buffer, k in last_use.items():
            dead.setdefault(k, []).append(buffer.name)
        for k, s in enumerate(block):
            if (s.span.file, s.span.line) != self.cited and not isinstance(s, Jump):
                self.cited = (s.span.file, s.span.line)
                yield f"# {quote(s.span)}"
            yield from self.statement(s)
            if k in dead:
                yield f"rt.release({', '.join(sorted(dead[k]))})"

    def statement(self, s: Stmt) -> Iterator[str]:
        text = self.python.text
        match s:
            case Assign():
                value = Op(s.op, (s.target, s.value), s.target.type) if s.op else s.value
                yield f"{s.target.name} = {text(value)}"
            case For():
                bounds = [text(s.start)] * (s.start != algebra.ZERO) + [text(s.stop)]
                yield from (
                    f"for {s.index.name} in range({', '.join(bounds)}):",
                    *_indented(self.block(s.body)),
                )
            case While():
                yield from ("while True:", *_indented(self.block(s.body)))
            case If() if s.orelse and not s.body:
                yield from self.statement(If(algebra.negate(s.condition), s.orelse, (), s.span))
            case If():
                yield from (f"if {text(s.condition)}:", *_indented(self.block(s.body)))
                yield from ("else:", *_indented(self.block(s.orelse))) if s.orelse else ()
            case Jump():
                yield "break" if s.leaves else "continue"
            case Check():
                error = f"raise {s.error}({ascii(s.message) if s.message else ''})"
                yield from (
                    (error,)
                    if s.condition == algebra.FALSE
                    else (f"if {text(algebra.negate(s.condition))}:", INDENT + error)
                )
            case Alloc():
                maker = "cleared" if s.zeroed else "scratch" if s.buffer in self.scratch else "empty"
                shape = _tuple([text(algebra.size(extent)) for extent in s.shape])
                yield f"{s.buffer.name} = rt.{maker}({shape}, {s.buffer.element.name!r})"
            case Bind():
                sources = (source.name if source else "None" for source in s.sources)
                yield f"{', '.join(target.name for target in s.targets)} = {', '.join(sources)}"
            case Place():
                yield f"call.place({s.buffer.name}, {text(s.layout)})"
            case Host():
                unpacks = len(s.targets) > 1 or s.code.text.startswith(("call.resume", "call.execute"))
                targets = ", ".join(target.name for target in s.targets) + "," * (
                    unpacks and len(s.targets) == 1
                )
                yield f"{targets} = {text(s.code)}" if targets else text(s.code)
            case Launch():
                yield from self.launch(s)
            case Tasks():
                yield from emit_tasks(self, s)

    def launch(self, launch: Launch) -> Iterator[str]:
        name = self.fresh(f"{self.name}_{launch.span.line}")
        inspection = inspect(launch, footprints.references(launch, self.aliases), self.aliases, self.symbolic)
        references = inspection.references
        work = footprints.work(launch.body, launch.dims, effects(launch).writes)
        described = [
            work,
            *(e for dim in launch.dims for e in (dim.start, dim.stop)),
            *(e for r in references for e in r.subscripts),
        ]
        sized = names(*described) - set(map(position, range(len(launch.dims))))
        sizes = tuple(sorted((v for v in sized if isinstance(v, Var)), key=lambda v: v.name))
        buffers = tuple(dict.fromkeys(r.buffer for r in sorted(references, key=lambda r: r.mode == "Read")))
        interface = Interface(buffers, sizes, tuple(v for v in launch.inputs if v not in sizes))
        self.regions += [
            f"# {quote(launch.span)}",
            *self._region(name, launch, interface, inspection, work),
            "",
        ]
        yield from self._weigh(name, launch) if inspection.notes else ()
        yield from self.call(name, launch, interface)

    def call(self, name: str, launch: Launch, interface: Interface) -> Iterator[str]:
        """Call what `name` is bound to, and fold its results into their variables."""
        arguments = [n.name for n in interface.buffers + interface.sizes] + [
            text for v in interface.scalars for text in _passed(v)
        ]
        call = f"{name}({', '.join(arguments)})"
        if not launch.results:
            yield call
            return
        parts = [[self.fresh(f"{v.name}_part") for _ in result_slots(v, op)] for v, op in launch.results]
        yield f"{_tuple([part for group in parts for part in group])[1:-1]} = {call}"
        for (variable, op), group in zip(launch.results, parts, strict=True):
            value = f"{class_name(variable.type)}({group[0]})" if variable.type.weak else group[0]
            if op in REDUCTIONS:
                value = f"({value} << 32) + int({group[1]})" if group[1:] else value
                yield from self.statement(Assign(variable, Python(value, (), variable.type), launch.span, op))
            elif op == "same":
                yield f"{variable.name} = {value}"
            else:
                yield from (f"if {group[0]} is not None:", f"{INDENT}{variable.name} = {value}")

    def _weigh(self, name: str, launch: Launch) -> Iterator[str]:
        """Count the inner iterations of rows whose lengths are data, so that the ranks get equal work."""
        weights = Buffer(f"{name}_weights", INT.strong, 1)
        chunk, width = (
            Var(f"{name}_{stem}", INT, small=True, nonnegative=True) for stem in ("chunk", "width")
        )
        loop = weigher(launch, Load(weights, (chunk,)), self.aliases)
        if loop is None or not self.taken.isdisjoint((weights.name, chunk.name, width.name)):
            return
        counting = chunked(loop, chunk, width, (), ())
        buffers = sorted(n.name for n in effects(loop).reads if isinstance(n, Buffer) and n != weights)
        values = [variable.name for variable in counting.inputs if variable != width]
        weighing = Alloc(weights, (counting.dims[0].stop,), launch.span, zeroed=True)
        steps = (chunk_width(loop, width, CHUNKS_PER_RANK), weighing, counting)
        yield f"if {name}.needs_weights({_tuple(buffers)}, {_tuple(values)}):"
        yield from _indented([*self.block(steps), f"{name}.balance({weights.name}, {width.name})"])

    def _kernel(self, name: str, launch: Launch, interface: Interface) -> tuple[str, Kernel]:
        kernel = emit_kernel(launch, interface, self.scratch, self.aliases, self.library.vector_math)
        return f"library.{self.library.add(kernel, name, launch.span)}", kernel

    def _region(
        self, name: str, launch: Launch, interface: Interface, inspection: Inspection, work: Expr
    ) -> list[str]:
        references = inspection.references
        axes = {position(k): self._axis_name(k, interface) for k in range(len(launch.dims))}
        text = Printer(name=lambda variable: axes.get(variable, variable.name)).text  # type: ignore[arg-type]
        options = [f"source={PurePath(launch.span.file).name!a}, line={launch.span.line}"]
        if isinstance(product := launch.body[0], Product):
            options.insert(0, self._product(product, interface))
        else:
            symbol, kernel = self._kernel(name, launch, interface)
            options.insert(0, f"{symbol}, driver=library.hp_run")
            errors = [f"({error}, {message!a})" for error, message in kernel.errors]
            options += [f"errors={_tuple(errors)}"] * bool(errors)
        buffers, sizes = tuple(b.name for b in interface.buffers), tuple(v.name for v in interface.sizes)
        options.append(f"buffers={buffers!r}, sizes={sizes!r}")
        options += [f"scalars={''.join(slot_codes(v.type) for v in interface.scalars)!r}"] * bool(
            interface.scalars
        )
        options += decision_options(launch, interface.buffers, references)
        options += inspector_options(
            launch,
            inspection,
            interface,
            self.aliases,
            lambda *part: self._kernel(f"{name}_inspect", *part)[0],
        )
        results = tuple(slot for variable, op in launch.results for slot in result_slots(variable, op))
        options += [f"results={results!r}"] * bool(results)
        space = _tuple([f"range({text(dim.start)}, {text(dim.stop)})" for dim in launch.dims])
        accesses = []
        for r in references:
            fields = [str(interface.buffers.index(r.buffer)), *map(text, r.subscripts)]
            accesses.append(f"rt.{r.mode}({', '.join(fields + [f'op={r.op!r}'] * bool(r.op))})")
        footprint = [
            f"space={space},",
            f"work={text(work)},",
            *_wrapped("accesses=(", accesses, "),", 3 * len(INDENT)),
        ]
        parameters = ", ".join([*axes.values(), *(v.name for v in interface.sizes)])
        lines = [
            *(f"{option}," for option in options),
            f"footprint=lambda {parameters}: rt.Footprint(",
            *_indented(footprint),
            "),",
        ]
        return [f"{name} = rt.Region(", *_indented(lines), ")"]

    @staticmethod
    def _axis_name(dim: int, interface: Interface) -> str:
        name = "ijklmn"[dim] if dim < 6 else f"i{dim}"
        while any(size.name == name for size in interface.sizes):
            name += "_"
        return name

    def _product(self, product: Product, interface: Interface) -> str:
        """BLAS gets each matrix as its buffer's number and its subscripts over a box of rows and columns."""
        loops, (store,) = perfect_nest(product.nest)
        assert isinstance(store, Store)
        rows, columns, inner = (loop.index for loop in loops)
        labels = {rows: "rows", columns: "columns", inner: "inner"}
        matrices = []
        for element in (store.target, *loads(store.value)):
            walks = []
            for index in element.indices:
                terms, offset = algebra.linear(index)
                walked = next((v for v in labels if v in terms), None)
                step = terms.pop(walked) if walked else 0
                start = self.python.text(algebra.from_linear(terms, offset))
                walks.append(f"({walked and labels[walked]!r}, {start}, {step})")
            matrices.append(f"({interface.buffers.index(element.buffer)}, {_tuple(walks)})")
        parameters = ", ".join(v.name for v in interface.sizes + interface.scalars)
        length = self.python.text(trips(loops[2]))
        return f"rt.matrix_product(lambda {parameters}: ({length}, {', '.join(matrices)}))"


def _passed(variable: Var) -> list[str]:
    if variable.type.kind == "c":
        return [f"{variable.name}.real", f"{variable.name}.imag"]
    return [f"int({variable.name})" if variable.type.kind == "b" else variable.name]
