"""The `rt.engine.Direct` that describes direct code to the runtime."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from hpfpy.analysis import footprints, scalars
from hpfpy.analysis.aliases import origins
from hpfpy.analysis.bounds import extremes, is_size
from hpfpy.codegen import edges
from hpfpy.codegen.calls import scalar_arguments
from hpfpy.codegen.direct.selection import hosted, nested, simplified
from hpfpy.codegen.direct.writer import DirectWriter, needs_python, transform_work
from hpfpy.codegen.kernels import Kernel
from hpfpy.codegen.listing import INDENT, Expression, Item, Listing, lambda_of, prose, tuple_of
from hpfpy.codegen.notes import describe_note, is_noted
from hpfpy.codegen.regions import Context
from hpfpy.codegen.routines import call_draw
from hpfpy.codegen.steady import Site, may_be_steady
from hpfpy.diagnostics import Span
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Append,
    Assign,
    Bind,
    Block,
    Buffer,
    Draw,
    Expr,
    For,
    Host,
    If,
    Launch,
    LibraryCall,
    Op,
    Product,
    Return,
    Stmt,
    Store,
    Transform,
    Var,
    While,
)
from hpfpy.ir.printing import Printer, class_name
from hpfpy.ir.types import INT
from hpfpy.ir.walk import (
    Name,
    blocks,
    defined,
    derived,
    effects,
    evaluated,
    loads,
    map_blocks,
    names,
    rewrite,
    statements,
    subexpressions,
    substitute,
    trips,
)

BLAS_SPEED = 6
"""How many of a product's operations take as long as one of a kernel's."""

MAX_BOUND = 40
"""An integer of more operations is not the bound of a slice."""

MIN_TAPED = 32
"""Python runs most of a loop with fewer rounds, before a tape has been made."""


class DirectText(NamedTuple):
    """The `lines` that define it, its `work` in a round, the variables that it gives, and if it `resizes`."""

    lines: list[str]
    work: Expr
    outputs: list[str]
    resizes: bool


def describe_direct(
    context: Context, name: str, given: Block, sites: Mapping[int, Site], function: Block
) -> DirectText:
    """`given` is a straight run, or one loop, which goes on from the present value of its index."""
    block, loop = simplified(given), given[0] if isinstance(given[0], For | While) else None
    own, (used, certain) = hosted(block), _flow(block)
    bound = {n for s in own if isinstance(s, Alloc | Bind) for n in defined(s)}
    outputs = bound & (_used_outside(given, function) | used)
    outputs |= scalars.assigned(*block) & scalars.live_after(function)[id(given[-1])]
    writer = DirectWriter(sites, local_arrays(block) - outputs, origins(outputs, block))
    kernel = writer.kernel(block, loop is not None, outputs)
    at_hand = scalars.exposed(block)
    inputs = (
        used | (outputs - certain) | (at_hand & writer.scalars.keys()) | set(defined(loop) if loop else ())
    )
    targets = {n for s in statements(block) if isinstance(s, Store | Host) for n in defined(s)}
    written = context.aliases.close(frozenset(origins(targets, block)))
    loaded = (
        derived({s.target for s in own if isinstance(s, Assign) and loads(s.value)}, own) if loop else set()
    )
    work, counted = _work(block, effects(*block).writes - (at_hand if loop else set()), loaded)
    fields = [
        *code_fields(context, name, given[0].span, kernel, writer),
        tuple_of(list(map(ascii, _sorted(inputs))), "inputs="),
        tuple_of(list(map(ascii, _sorted(outputs))), "outputs="),
        tuple_of(list(map(ascii, _sorted(used & written))), "stores="),
    ]
    repeats = any(_repeats(s, sites, context) for s in own if isinstance(s, For | While))
    switches = {"is_loop=True": loop, "repeats=True": repeats, "counted=False": not counted}
    switches["resizes=True"] = resizes = loop is not None and _resizes(own, loaded)
    fields += [switch for switch, is_on in switches.items() if is_on]
    return DirectText(
        Listing(f"{name} = rt.engine.Direct(", fields, ")").lines(len(INDENT)),
        work,
        _sorted(outputs),
        resizes,
    )


def code_fields(context: Context, name: str, span: Span, kernel: Kernel, writer: DirectWriter) -> list[Item]:
    """Add the `kernel` that the writer has made to the library, and describe its variables and steps."""
    arrays = [f"{b.name!a}: rt.engine.Holder({b.element.name!r}, ndim={b.ndim})" for b in writer.arrays]
    fields: list[Item] = [
        f"library.{context.library.add(kernel, name, span)}",
        "library=library",
        edges.citations(writer.places),
        tuple_of([_step(s, writer.sites) for s in writer.steps], "steps="),
        Listing("scalars={", [f"{v.name!a}: {class_name(v.type)}" for v in writer.scalars], "}"),
        Listing("arrays={", arrays, "}"),
    ]
    if raised := [Listing(f"{error}(", [prose(message)], ")") for error, message in kernel.errors]:
        fields.append(tuple_of(raised, "errors="))
    return fields


def _sorted(some: Set[Name]) -> list[str]:
    return sorted(name.name for name in some)


def _flow(block: Block) -> tuple[set[Name], set[Name]]:
    """The arrays that are used before they are bound, and those bound on every path to the end."""
    used, bound = set[Name](), set[Name]()
    for s in block:
        if isinstance(s, If | For | While):
            inner = list(map(_flow, blocks(s)))
            used |= names(*evaluated(s)).union(*(reads for reads, _ in inner)) - bound
            bound |= inner[0][1] & inner[1][1] if isinstance(s, If) else set()
        elif isinstance(s, Alloc | Bind):
            used |= effects(s).reads - bound
            bound |= effects(s).writes
        else:
            used |= effects(s).touched - bound
    return {name for name in used if isinstance(name, Buffer)}, bound


def _used_outside(block: Block, function: Block) -> set[Name]:
    inside = set(map(id, statements(block)))
    others = (s for s in statements(function) if id(s) not in inside)
    return {
        n
        for s in others
        for n in (*names(*evaluated(s)), *(() if isinstance(s, Alloc | Bind) else defined(s)))
    }


def local_arrays(block: Block) -> set[Name]:
    """The arrays that are used only in the block that makes them."""
    found = set[Name]()
    for inner in (block, *(part for s in hosted(block) if not isinstance(s, Launch) for part in blocks(s))):
        if made := {s.buffer for s in inner if isinstance(s, Alloc)}:
            found |= made - _used_outside(inner, block)
    return found


def _work(block: Block, variant: frozenset[Name], loaded: Set[Name]) -> tuple[Expr, bool]:
    """That of each launch once, and whether it is counted rather than guessed.

    A slice whose ends are `loaded`, such as a row of a sparse matrix, is taken to be short.
    """
    terms, counted, values = list[Expr](), True, dict[Var, Expr]()
    for s, loops in nested(block):
        match s:
            case Assign(target, value) if target.type == INT and is_size(value) and not s.op:
                whole = substitute(value, values)
                values[target] = whole if len([*subexpressions(whole)]) <= MAX_BOUND else target
            case Launch((Transform() as call,)):
                work = algebra.product([*map(algebra.size, call.code.args[2:-2]), transform_work(call)])
                terms += [work] * (is_known := not names(work) & variant)
                counted &= is_known
            case Launch() if _runs_over(s, loaded):
                counted = False
            case Launch((first,)):
                body = _as_windows(s.body, values, variant)
                work = footprints.work(body, (), variant, loops)
                terms.append(algebra.floordiv(work, BLAS_SPEED) if isinstance(first, Product) else work)
                inner = ((loop, around) for loop, around in nested(body, loops) if isinstance(loop, For))
                counted &= all(extremes(trips(loop), around, variant) for loop, around in inner)
    return algebra.add(*terms), counted


def _as_windows(block: Block, values: Mapping[Var, Expr], variant: Set[Name]) -> Block:
    """With each slice that slides along an array as long as it is between the ends."""

    def unclamped(e: Expr) -> Expr | None:
        match e:
            case Op("greatest" | "least", args):
                moving = [arg for arg in args if names(arg) & variant]
                return moving[0] if len(moving) == 1 else None
            case Op("select", (test, forwards, _)) if test == algebra.le(0, forwards):
                return forwards
        return None

    def window(s: Stmt) -> Stmt:
        if isinstance(s, Product):
            return window(s.nest)
        if isinstance(s, For):
            length = rewrite(substitute(trips(s), values), unclamped)
            s = s if names(length) & variant else replace(s, stop=algebra.add(s.start, length))
        return map_blocks(s, lambda body: tuple(map(window, body)))

    return tuple(map(window, block))


def _runs_over(launch: Launch, extents: Set[Name]) -> bool:
    nests = (s.nest if isinstance(s, Product) else s for s in launch.body)
    return any(isinstance(s, For) and not extents.isdisjoint(names(trips(s))) for s in statements(nests))


def _resizes(own: list[Stmt], loaded: Set[Name]) -> bool:
    """Whether the data decide an extent, as they do for what a mask selects."""
    launches = [s for s in own if isinstance(s, Launch)]
    varying = derived({variable for s in launches for variable, _ in s.results}, own) | loaded
    shapes = names(*(extent for s in own if isinstance(s, Alloc) for extent in s.shape))
    return not varying.isdisjoint(shapes) or any(_runs_over(s, loaded) for s in launches)


def _repeats(loop: For | While, sites: Mapping[int, Site], context: Context) -> bool:
    """Whether a tape may follow it, with most launches planned alike in every round."""
    if isinstance(loop, For) and (algebra.constant(trips(loop)) or MIN_TAPED) < MIN_TAPED:
        return False
    own = hosted(loop.body)
    launches = [s for s in own if isinstance(s, Launch) and s.dims]
    counters = {s.target for s in own if isinstance(s, Assign) and s.target in names(*evaluated(s))}
    results = {variable for s in own if isinstance(s, Launch) for variable, _ in s.results}
    varying = derived({*defined(loop), *counters, *results}, own)
    moving = [s for s in launches if not varying.isdisjoint(sites[id(s)].interface.sizes)]
    # A library's arrays have just their size, so no tape outlasts a change of that.
    changing = {s.buffer for s in own if isinstance(s, Alloc) and names(*s.shape) & varying}
    calls = effects(*(s for s in statements(loop.body) if isinstance(s, LibraryCall))).touched
    return may_be_steady(loop, context.aliases) and 2 * len(moving) < len(launches) and not changing & calls


def _step(s: Launch | Host, sites: Mapping[int, Site]) -> Item:
    printer = Printer()
    if isinstance(s, Append) and is_noted(s):
        return describe_note(s)
    if isinstance(s, Host):
        function = Expression(printer.tree(s.code), lambda_of(["call", *_sorted(names(s.code))], ""))
        if isinstance(s, Return):
            return Listing("rt.engine.Ending(", [function], ")")
        takes_arrays = isinstance(s, Append | LibraryCall)
        return Listing("rt.engine.Step(", [function, *["takes_arrays=True"] * takes_arrays], ")")
    name, interface = sites[id(s)]
    if not needs_python(s):
        return name
    if isinstance(draw := s.body[0], Draw):
        parameters, call = _sorted(names(draw.code)), call_draw(name, draw, printer)
    else:
        parameters = _sorted({*interface.buffers, *interface.sizes, *interface.scalars})
        arguments = [*(buffer.name for buffer in interface.buffers), *scalar_arguments(interface, printer)]
        call = Listing(f"{name}(", arguments, ")")
    opening = lambda_of(["call", *parameters], str(call.opening))
    return Listing("rt.engine.Step(", [replace(call, opening=opening), name], ")")
