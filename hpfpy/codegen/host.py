"""The Python side of one version of a function: its regions, its guard, and the code that steers them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import allocated
from hpfpy.analysis.inspection import weigher
from hpfpy.codegen import edges
from hpfpy.codegen.calls import assignment, receipt, scalar_arguments
from hpfpy.codegen.decompositions import describe_decomposition
from hpfpy.codegen.direct.description import describe_direct
from hpfpy.codegen.direct.selection import may_be_direct, straight_runs, without_serial_copies
from hpfpy.codegen.kernels import Interface
from hpfpy.codegen.library import Library, quote
from hpfpy.codegen.listing import (
    INDENT,
    Expression,
    Item,
    Listing,
    Names,
    assigning,
    comment,
    prose,
    tuple_of,
)
from hpfpy.codegen.regions import Context
from hpfpy.codegen.routines import call_draw, describe_launch, launch_routines
from hpfpy.codegen.steady import Site, describe_loop, may_be_steady
from hpfpy.codegen.steering import find_steering
from hpfpy.codegen.suites import Line, render
from hpfpy.codegen.tasks import describe_tasks
from hpfpy.decomposition.chunks import chunk_width, chunked
from hpfpy.diagnostics import Span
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
    Expr,
    For,
    Function,
    Host,
    If,
    Jump,
    Launch,
    LibraryCall,
    Load,
    Place,
    Return,
    Stmt,
    Tasks,
    Var,
    While,
)
from hpfpy.ir.printing import Printer
from hpfpy.ir.types import INT
from hpfpy.ir.walk import effects, names, statements
from hpfpy_runtime.calls.stretches import UNKNOWN_TRIPS

CHUNKS_PER_RANK = 64
"""How finely rows of unequal length are weighed."""


class HostCode:
    """The Python of one version. Its kernels are added to `library`."""

    def __init__(self, stretch: Stretch, aliases: Aliases, library: Library, symbolic: bool) -> None:
        self._stretch, function = stretch, stretch.function
        context = Context(function, aliases, library, symbolic, spread=not stretch.is_alone)
        self._emitter = emitter = _Emitter(function, context)
        if stretch.recurs:
            emitter.variant = frozenset(v for v in effects(*function.body).touched if isinstance(v, Var))
        self._body = list(emitter.block(emitter.body))
        if stretch.is_declared and not emitter.resizes:  # Ranks were asked for, and can share it well.
            self._stretch = replace(stretch, largest=None)
        self.steering = find_steering(emitter.body, lambda s: emitter.sites[id(s)].interface.sizes)
        self._definitions = [*emitter.regions, *emitter.decompositions()]
        self._definitions += [*(f"{name} = {number}" for number, name in sorted(emitter.exits.items())), ""]

    def text(self, name: str = "bind", is_dry: bool = False) -> str:
        """A function `name(library)` that returns the `rt.Version`. Dry loops go through `call.loop`."""
        function, margin = self._stretch.function, len(INDENT)
        parameters = ["call", *(parameter.name for parameter in function.parameters)]
        head = Line(Listing(f"def {self._emitter.name}(", parameters, "):"), suite=self._body)
        lines = list(render([head], margin, is_dry))
        fields: list[Item] = [f"run={self._emitter.name}", edges.citations([span for _, span in lines])]
        fields += edges.changes(self._stretch)
        run = [*self._definitions, *(text[margin:] for text, _ in lines), ""]
        return edges.binder(self._stretch, run, fields, name)


class _Emitter:
    def __init__(self, function: Function, context: Context) -> None:
        self.context, self.aliases = context, context.aliases
        self.python = Printer()
        self.regions: list[str] = []
        self.exits: dict[int, str] = {}
        self.variant: frozenset[Var] = frozenset()
        self.sites: dict[int, Site] = {}
        self.weighed: dict[int, frozenset[Var | Buffer]] = {}
        self.rooms: dict[int, str] = {}
        self.decisions: dict[str, Decide] = {}
        self.fresh, self.taken, self.scratch = self.context.fresh, self.context.taken, self.context.scratch
        self.name = self.fresh(function.name)
        self.body = without_serial_copies(launch_routines(function.body))
        self.is_in_direct = self.resizes = False
        returned = names(*(s.code for s in statements(self.body) if isinstance(s, Return)))
        loops = [s for s in statements(self.body) if isinstance(s, For | While)]
        #: The arrays that are made once, and that Python gets.
        self.results = self.aliases.close(frozenset(returned)) - allocated(*loops)

    def code(self, expr: Expr, before: str | Names = "", after: str = "") -> Expression:
        return Expression(self.python.tree(expr), before, after)

    def define(self, span: Span, lines: list[str]) -> None:
        self.regions += [*comment(quote(span), len(INDENT)), *lines, ""]

    def block(self, block: Block) -> Iterator[Line]:
        own = {s.buffer for s in block if isinstance(s, Alloc)} & self.scratch
        last_use = {name: k for k, s in enumerate(block) if own for name in effects(s).touched & own}
        dead: dict[int, list[str]] = {}
        for buffer, k in last_use.items():
            dead.setdefault(k, []).append(buffer.name)
        numbers = count()
        for is_direct, run in [(False, block)] if self.is_in_direct else straight_runs(block):
            outer, self.is_in_direct, lines = self.is_in_direct, self.is_in_direct or is_direct, list[Line]()
            for s, k in zip(run, numbers, strict=False):
                for number, line in enumerate(self.statement(s)):
                    lines.append(line if number or isinstance(s, Jump) else line._replace(span=s.span))
                if k in dead:
                    lines.append(Line(Listing("rt.release(", sorted(dead[k]), ")")))
            self.is_in_direct = outer
            yield from (
                (self.direct(run)._replace(span=run[0].span), Line("else:", suite=lines))
                if is_direct
                else lines
            )

    def direct(self, block: Block, watch: str = "") -> Line:
        """The `if` that runs a straight run, or what is left of a loop, as direct code where that pays."""
        name, first = self.fresh(f"{self.name}_{block[0].span.line}_direct"), block[0]
        lines, work, outputs, resizes = describe_direct(self.context, name, block, self.sites, self.body)
        self.resizes |= resizes
        self.define(first.span, lines)
        options: list[Item] = [f"watch={watch}"] if watch else []
        if isinstance(first, For | While):
            rounds = (
                algebra.sub(first.stop, first.index)
                if isinstance(first, For)
                else algebra.integer(UNKNOWN_TRIPS)
            )
            options.append(self.code(rounds, "rounds="))
        suite = [Line(Listing("(", outputs, f") = {name}.results()", lone=","))] * bool(outputs)
        suite += [Line("break")] * isinstance(first, For | While)
        return Line(
            Listing(f"if {name}.pays(", [self.code(work), *options], f") and {name}.run(locals()):"),
            suite=suite,
        )

    def statement(self, s: Stmt) -> Iterator[Line]:
        match s:
            case Assign():
                yield assignment(s, self.python)
            case For() | While():
                yield from self.loop(s)
            case If() if s.orelse and not s.body:
                yield from self.statement(If(algebra.negate(s.condition), s.orelse, (), s.span))
            case If():
                yield Line(self.code(s.condition, "if ", ":"), suite=list(self.block(s.body)))
                if s.orelse:
                    yield Line("else:", suite=list(self.block(s.orelse)))
            case Jump():
                yield Line("break" if s.leaves else "continue")
            case Check():
                error = Line(Listing(f"raise {s.error}(", [prose(s.message)] if s.message else [], ")"))
                failed = algebra.negate(s.condition)
                yield error if failed == algebra.TRUE else Line(self.code(failed, "if ", ":"), suite=[error])
            case Alloc():
                maker = "cleared" if s.zeroed else "scratch" if s.buffer in self.scratch else "empty"
                shape = tuple_of([self.code(algebra.size(extent)) for extent in s.shape])
                opening = f"{s.buffer.name} = {self.rooms.get(id(s), 'rt')}.{maker}("
                yield Line(Listing(opening, [shape, repr(s.buffer.element.name)], ")"))
                if s.buffer in self.results:
                    yield Line(f"rt.engine.returned({s.buffer.name})")
            case Bind():
                sources = [source.name if source else "None" for source in s.sources]
                left = assigning([target.name for target in s.targets])
                yield Line(tuple_of(sources, left) if sources[2:] else left + ", ".join(sources))
            case Place():
                yield Line(Listing("call.place(", [s.buffer.name, self.code(s.layout)], ")"))
            case Decide():
                if self.context.spread:
                    self.decisions[name := self.fresh(f"{self.name}_{s.span.line}_layouts")] = s
                    yield Line(Listing(f"{name}(", list(map(self.code, s.code.args)), ")"))
            case Return():
                if s.number not in self.exits:
                    self.exits[s.number] = self.fresh(f"exit_at_{s.span.line}")
                yield Line(tuple_of([self.exits[s.number], *map(self.code, s.code.args)], "return "))
            case Host():
                if isinstance(s, LibraryCall):
                    self.context.library.link("executor")
                yield Line(self.code(s.code, assigning([target.name for target in s.targets])))
            case Launch():
                yield from self.launch(s)
            case Tasks():
                yield from self.tasks(s)

    def loop(self, loop: For | While) -> Iterator[Line]:
        outer = self.variant
        self.variant = outer | scalars.assigned(loop) | ({loop.index} if isinstance(loop, For) else set())
        for alloc in self._reshaped(loop):
            self.rooms[id(alloc)] = self.fresh(f"{alloc.buffer.name}_room")
            yield Line(f"{self.rooms[id(alloc)]} = rt.engine.Room()")
        is_direct, was_in_direct = may_be_direct(loop), self.is_in_direct
        self.is_in_direct |= is_direct or may_be_steady(loop, self.aliases)
        body = list(self.block(loop.body))
        self.variant, self.is_in_direct = outer, was_in_direct
        head: Item = "while True:"
        dry: Item = f"for {self.fresh('turn')} in call.loop(None, {loop.span.line}):"
        if isinstance(loop, For):
            ends = (loop.stop,) if loop.start == algebra.ZERO else (loop.start, loop.stop)
            opening, bounds = f"for {loop.index.name} in ", list(map(self.code, ends))
            head = Listing(f"{opening}range(", bounds, "):")
            dry = Listing(f"{opening}call.loop(range(", bounds, f"), {loop.span.line}):")
        # Only Python can weigh a region's rows again, as it must if what gives their lengths changes.
        weighed = [name for s in statements(loop.body) for name in self.weighed.get(id(s), ())]
        if may_be_steady(loop, self.aliases) and self.aliases.close(effects(loop).writes).isdisjoint(weighed):
            name, watch = self.fresh(f"{self.name}_{loop.span.line}_loop"), self.fresh("rounds")
            described = describe_loop(self.context.library, name, loop, self.sites, self.rooms, self.body)
            self.define(loop.span, described.lines)
            if isinstance(loop, For):
                head = Listing(f"{opening}{watch}.over(range(", bounds, ")):")
            resume = Line(Listing("(", described.carried, f") = {watch}.resumed", lone=","))
            top = f"if {watch}.watching and {watch}.repeat(locals()):"
            shortcuts = [self.direct((loop,), watch)] if is_direct else []
            shortcuts.append(Line(top, suite=[resume] if described.carried else []))
            line = Line(f"with {name}.watch() as {watch}:", suite=[Line(head, suite=shortcuts + body)])
        else:
            line = Line(head, suite=[self.direct((loop,)), *body] if is_direct else body)
        yield line._replace(dry=Line(dry, suite=body))

    def _reshaped(self, loop: For | While) -> list[Alloc]:
        """The temporaries whose shapes change with each round, and which may be larger than they seem."""
        varying = scalars.assigned(loop) | ({loop.index} if isinstance(loop, For) else set())
        # A kernel has bounds of its own, but a library goes by the shapes of its arrays.
        calls = (s for s in statements(self.body) if isinstance(s, LibraryCall))
        roomy = self.scratch - effects(*calls).touched
        allocations = (s for s in loop.body if isinstance(s, Alloc))
        return [s for s in allocations if s.buffer in roomy and names(*s.shape) & varying]

    def decompositions(self) -> Iterator[str]:
        """They name the regions, and so come after all of them."""
        for name, decide in self.decisions.items():
            yield from (*describe_decomposition(name, decide, lambda s: self.sites[id(s)]), "")

    def launch(self, launch: Launch) -> Iterator[Line]:
        name = self.fresh(f"{self.name}_{launch.span.line}")
        first, region = launch.body[0], describe_launch(self.context, name, launch, self.variant)
        self.sites[id(launch)] = self.sites[id(launch.body[0])] = Site(name, region.interface)
        self.define(launch.span, region.lines)
        if region.irregular:
            yield from self._weigh(name, launch)
        if isinstance(first, Draw):
            yield Line(call_draw(name, first, self.python))
        else:
            yield from self.call(name, launch, region.interface)

    def tasks(self, tasks: Tasks) -> Iterator[Line]:
        name = self.fresh(f"{self.name}_{tasks.span.line}_tasks")
        graph = describe_tasks(self.context, name, tasks)
        self.define(tasks.span, graph.lines)
        call = self.call(name, graph.launch, graph.interface)
        if not tasks.graph.optional:
            yield from call
            return
        operands = [operand.name for operand in graph.interface.buffers + graph.interface.sizes]
        yield Line(Listing(f"if {name}.pays(", operands, "):"), suite=list(call))
        yield Line("else:", suite=list(self.block(tasks.body)))

    def call(self, name: str, launch: Launch, interface: Interface) -> Iterator[Line]:
        """Call what `name` is bound to, and fold its results into their variables."""
        arguments = [
            *(buffer.name for buffer in interface.buffers),
            *scalar_arguments(interface, self.python),
        ]
        targets, lines = receipt(launch, self.python, self.fresh)
        yield from (Line(Listing(targets + f"{name}(", arguments, ")")), *lines)

    def _weigh(self, name: str, launch: Launch) -> Iterator[Line]:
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
        test = Listing(f"if {name}.needs_weights(", [tuple_of(buffers), tuple_of(values)], "):")
        balance = Line(Listing(f"{name}.balance(", [weights.name, width.name], ")"))
        yield Line(test, suite=[*self.block(steps), balance])
