"""The Python side of one version of a function: its regions, its guard, and the code that steers them."""

from collections.abc import Iterator

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.inspection import weigher
from hpfpy.codegen import edges
from hpfpy.codegen.calls import receipt, scalar_arguments
from hpfpy.codegen.decompositions import describe_decomposition
from hpfpy.codegen.kernels import Interface
from hpfpy.codegen.library import Library, quote
from hpfpy.codegen.listing import INDENT, Listing, indented, tuple_of
from hpfpy.codegen.regions import Context, describe_region
from hpfpy.codegen.routines import call_draw, describe_draw, describe_transform, launch_routines
from hpfpy.codegen.steady import Site, describe_loop, may_be_steady
from hpfpy.codegen.tasks import describe_tasks
from hpfpy.decomposition.chunks import chunk_width, chunked
from hpfpy.frontend.lowering.lower import Stretch
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Check,
    Decide,
    Draw,
    For,
    Function,
    Host,
    If,
    Jump,
    Launch,
    LibraryCall,
    Load,
    Op,
    Place,
    Stmt,
    Store,
    Tasks,
    Transform,
    Var,
    While,
)
from hpfpy.ir.printing import Printer
from hpfpy.ir.types import INT
from hpfpy.ir.walk import effects, names, statements

CHUNKS_PER_RANK = 64
"""How finely rows of unequal length are weighed."""


def emit_version(stretch: Stretch, aliases: Aliases, library: Library, symbolic: bool) -> str:
    """A function `bind(library)` that returns the `rt.Version`. Kernels are added to `library`."""
    function = stretch.function
    emitter = _Emitter(function, aliases, library, symbolic)
    if stretch.recurs:
        emitter.variant = frozenset(v for v in effects(*function.body).touched if isinstance(v, Var))
    body = list(emitter.block(emitter.body))
    parameters = ["call", *(parameter.name for parameter in function.parameters)]
    arrays = {k: p for k, p in enumerate(function.parameters) if isinstance(p, Buffer)}
    stored, touched = stored_buffers(function.body), effects(*function.body).touched
    fields = {
        "run": emitter.name,
        "stores": str(tuple(k for k, buffer in arrays.items() if buffer in stored)),
        "unused": str(tuple(k for k, buffer in arrays.items() if buffer not in touched)),
        "appends": str(stretch.appends),
    }
    run = [
        *emitter.regions,
        *emitter.decompositions(),
        *Listing(f"def {emitter.name}(", parameters, "):").lines(len(INDENT)),
        *indented(body),
        "",
    ]
    return edges.binder(stretch, run, fields)


def stored_buffers(body: Block) -> set[Buffer]:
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
        self.python = Printer()
        self.regions: list[str] = []
        self.cited: object = None
        self.margin = len(INDENT)
        self.variant: frozenset[Var] = frozenset()
        self.sites: dict[int, Site] = {}
        self.weighed: dict[int, frozenset[Var | Buffer]] = {}
        self.rooms: dict[int, str] = {}
        self.decisions: dict[str, Decide] = {}
        self.context = Context(function, aliases, library, symbolic)
        self.fresh, self.taken, self.scratch = self.context.fresh, self.context.taken, self.context.scratch
        self.name = self.fresh(function.name)
        self.body = launch_routines(function.body)

    def block(self, block: Block) -> Iterator[str]:
        own = {s.buffer for s in block if isinstance(s, Alloc)} & self.scratch
        last_use = {name: k for k, s in enumerate(block) if own for name in effects(s).touched & own}
        dead: dict[int, list[str]] = {}
        for buffer, k in last_use.items():
            dead.setdefault(k, []).append(buffer.name)
        self.margin += len(INDENT)
        for k, s in enumerate(block):
            if (s.span.file, s.span.line) != self.cited and not isinstance(s, Jump):
                self.cited = (s.span.file, s.span.line)
                yield f"# {quote(s.span)}"
            yield from self.statement(s)
            if k in dead:
                yield f"rt.release({', '.join(sorted(dead[k]))})"
        self.margin -= len(INDENT)

    def statement(self, s: Stmt) -> Iterator[str]:
        text = self.python.text
        match s:
            case Assign():
                value = Op(s.op, (s.target, s.value), s.target.type) if s.op else s.value
                yield f"{s.target.name} = {text(value)}"
            case For() | While():
                yield from self.loop(s)
            case If() if s.orelse and not s.body:
                yield from self.statement(If(algebra.negate(s.condition), s.orelse, (), s.span))
            case If():
                yield from (f"if {text(s.condition)}:", *indented(self.block(s.body)))
                yield from ("else:", *indented(self.block(s.orelse))) if s.orelse else ()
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
                shape = tuple_of([text(algebra.size(extent)) for extent in s.shape])
                opening = f"{s.buffer.name} = {self.rooms.get(id(s), 'rt')}.{maker}("
                yield from Listing(opening, [shape, repr(s.buffer.element.name)], ")").lines(self.margin)
            case Bind():
                sources = (source.name if source else "None" for source in s.sources)
                yield f"{', '.join(target.name for target in s.targets)} = {', '.join(sources)}"
            case Place():
                yield f"call.place({s.buffer.name}, {text(s.layout)})"
            case Decide():
                yield from self.decide(s)
            case Host():
                if isinstance(s, LibraryCall):
                    self.context.library.link("executor")
                targets = ", ".join(target.name for target in s.targets)
                yield f"{targets} = {text(s.code)}" if targets else text(s.code)
            case Launch():
                yield from self.launch(s)
            case Tasks():
                yield from self.tasks(s)

    def loop(self, loop: For | While) -> Iterator[str]:
        outer, steady = self.variant, may_be_steady(loop, self.aliases)
        self.variant = outer | scalars.assigned(loop) | ({loop.index} if isinstance(loop, For) else set())
        for alloc in self._reshaped(loop):
            self.rooms[id(alloc)] = self.fresh(f"{alloc.buffer.name}_room")
            yield f"{self.rooms[id(alloc)]} = rt.engine.Room()"
        self.margin += len(INDENT) if steady else 0
        body = list(self.block(loop.body))
        self.margin -= len(INDENT) if steady else 0
        self.variant = outer
        head, rounds = "while True:", ""
        if isinstance(loop, For):
            bounds = (loop.stop,) if loop.start == algebra.ZERO else (loop.start, loop.stop)
            rounds = f"range({', '.join(map(self.python.text, bounds))})"
            head = f"for {loop.index.name} in {rounds}:"
        # Only Python can weigh a region's rows again, as it must if what gives their lengths changes.
        weighed = [name for s in statements(loop.body) for name in self.weighed.get(id(s), ())]
        if not steady or not self.aliases.close(effects(loop).writes).isdisjoint(weighed):
            yield from (head, *indented(body))
            return
        name, watch = self.fresh(f"{self.name}_{loop.span.line}_loop"), self.fresh("rounds")
        described = describe_loop(self.context.library, name, loop, self.sites, self.rooms, self.body)
        self.regions += [f"# {quote(loop.span)}", *described.lines, ""]
        if isinstance(loop, For):
            head = f"for {loop.index.name} in {watch}.over({rounds}):"
        resume = Listing("(", described.carried, f") = {watch}.resumed", lone=",")
        top = [f"if {watch}.watching and {watch}.repeat(locals()):"]
        top += indented(resume.lines(self.margin + 3 * len(INDENT)) if described.carried else [])
        yield from (f"with {name}.watch() as {watch}:", *indented([head, *indented(top + body)]))

    def _reshaped(self, loop: For | While) -> list[Alloc]:
        """The temporaries whose shapes change with each round."""
        varying = scalars.assigned(loop) | ({loop.index} if isinstance(loop, For) else set())
        allocations = (s for s in loop.body if isinstance(s, Alloc))
        return [s for s in allocations if s.buffer in self.scratch and names(*s.shape) & varying]

    def decide(self, decide: Decide) -> Iterator[str]:
        name = self.fresh(f"{self.name}_{decide.span.line}_layouts")
        self.decisions[name] = decide
        yield from Listing(f"{name}(", list(map(self.python.text, decide.code.args)), ")").lines(self.margin)

    def decompositions(self) -> Iterator[str]:
        """They name the regions, and so come after all of them."""
        for name, decide in self.decisions.items():
            yield from (*describe_decomposition(name, decide, lambda s: self.sites[id(s)]), "")

    def launch(self, launch: Launch) -> Iterator[str]:
        name = self.fresh(f"{self.name}_{launch.span.line}")
        first = launch.body[0]
        if isinstance(first, Transform):
            region = describe_transform(self.context, name, first)
        elif isinstance(first, Draw):
            region = describe_draw(self.context, name, first)
        else:
            region = describe_region(self.context, name, launch, self.variant)
        self.sites[id(launch)] = self.sites[id(launch.body[0])] = Site(name, region.interface)
        self.regions += [f"# {quote(launch.span)}", *region.lines, ""]
        if region.irregular:
            yield from self._weigh(name, launch)
        if isinstance(first, Draw):
            yield from call_draw(name, first, self.python).lines(self.margin)
        else:
            yield from self.call(name, launch, region.interface)

    def tasks(self, tasks: Tasks) -> Iterator[str]:
        name = self.fresh(f"{self.name}_{tasks.span.line}_tasks")
        graph = describe_tasks(self.context, name, tasks)
        self.regions += [f"# {quote(tasks.span)}", *graph.lines, ""]
        call = self.call(name, graph.launch, graph.interface)
        if not tasks.graph.optional:
            yield from call
            return
        operands = [operand.name for operand in graph.interface.buffers + graph.interface.sizes]
        yield from Listing(f"if {name}.pays(", operands, "):").lines(self.margin)
        yield from (*indented(call), "else:", *indented(self.block(tasks.body)))

    def call(self, name: str, launch: Launch, interface: Interface) -> Iterator[str]:
        """Call what `name` is bound to, and fold its results into their variables."""
        arguments = [
            *(buffer.name for buffer in interface.buffers),
            *scalar_arguments(interface, self.python),
        ]
        assignment, lines = receipt(launch, self.python, self.fresh)
        yield from (*Listing(f"{assignment}{name}(", arguments, ")").lines(self.margin), *lines)

    def _weigh(self, name: str, launch: Launch) -> Iterator[str]:
        """Count the inner iterations of rows whose lengths are data, so that the ranks get equal work."""
        weights = Buffer(f"{name}_weights", INT.strong, 1)
        chunk, width = (
            Var(f"{name}_{stem}", INT, small=True, nonnegative=True) for stem in ("chunk", "width")
        )
        loop = weigher(launch, Load(weights, (chunk,)), self.aliases)
        if loop is None or not self.taken.isdisjoint((weights.name, chunk.name, width.name)):
            return
        self.weighed[id(launch)] = effects(loop).reads - effects(loop).writes
        counting = chunked(loop, chunk, width, (), ())
        buffers = sorted(n.name for n in effects(loop).reads if isinstance(n, Buffer) and n != weights)
        values = [variable.name for variable in counting.inputs if variable != width]
        weighing = Alloc(weights, (counting.dims[0].stop,), launch.span, zeroed=True)
        steps = (chunk_width(loop, width, CHUNKS_PER_RANK), weighing, counting)
        yield f"if {name}.needs_weights({tuple_of(buffers)}, {tuple_of(values)}):"
        yield from indented([*self.block(steps), f"{name}.balance({weights.name}, {width.name})"])
