"""A region's kernels, and the `rt.Region` that describes it to the runtime."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import chain, count
from pathlib import PurePath
from typing import NamedTuple

from hpfpy.analysis import footprints
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.footprints import Reference, position
from hpfpy.analysis.inspection import Inspection, inspect, uninspected
from hpfpy.analysis.permutations import permutable_dims
from hpfpy.codegen.kernels import Interface, Kernel, emit_kernel, result_slots, slot_codes
from hpfpy.codegen.library import Library
from hpfpy.codegen.listing import INDENT, Expression, Item, Listing, lambda_of, prose, tuple_of
from hpfpy.codegen.measures import emit_measure
from hpfpy.codegen.products import emit_product
from hpfpy.ir import algebra
from hpfpy.ir.naming import RESERVED
from hpfpy.ir.nodes import Alloc, Buffer, Expr, Function, Launch, Place, Product, Store, Var
from hpfpy.ir.printing import Printer
from hpfpy.ir.walk import Name, effects, loads, names, perfect_nest, statements, trips
from hpfpy.transform.ownership import by_owner

Fields = Iterator[Item]


class Context:
    """What the kernels of one function share. `taken` has the names in its host code.

    Unless it `has_runtime`, no kernel can call BLAS. Launches that are not `planned` run whole, and
    those that are not `spread` over ranks need no inspectors.
    """

    def __init__(
        self,
        function: Function,
        aliases: Aliases,
        library: Library,
        symbolic: bool,
        has_runtime: bool = True,
        planned: bool = True,
        spread: bool = True,
    ) -> None:
        self.has_runtime, self.planned, self.spread = has_runtime, planned, planned and spread
        self.aliases, self.library, self.symbolic = aliases, library, symbolic
        self.taken = {name.name for name in (*effects(*function.body).touched, *function.parameters)}
        kept = (
            s
            for s in statements(function.body)
            if isinstance(s, Place) or (isinstance(s, Alloc) and s.zeroed)
        )
        self.scratch = aliases.private - {s.buffer for s in kept}

    def fresh(self, stem: str) -> str:
        suffixes = chain(("", *"bcdefghijklmnopqrstuvwxyz"), map("_{}".format, count()))
        candidates = (stem + suffix for suffix in suffixes)
        name = next(name for name in candidates if name not in self.taken and name not in RESERVED)
        self.taken.add(name)
        return name

    def add_kernel(self, name: str, launch: Launch, interface: Interface) -> tuple[str, Kernel]:
        kernel = emit_kernel(launch, interface, self.scratch, self.aliases, self.library.vector_math)
        return f"library.{self.library.add(kernel, name, launch.span)}", kernel


class RegionText(NamedTuple):
    """The `lines` that define a region, which is called on `interface`."""

    lines: list[str]
    interface: Interface
    irregular: bool


def describe_region(context: Context, name: str, launch: Launch, variant: Set[Var]) -> RegionText:
    """`variant` are the variables that change in the loops around the launch."""
    aliases = context.aliases
    references = footprints.references(launch, aliases)
    inspection = (
        inspect(launch, references, aliases, context.symbolic) if context.spread else uninspected(references)
    )
    work = footprints.work(launch.body, launch.dims, effects(launch).writes)
    inspected = aliases.close(effects(*(s for body in inspection.bodies for s in body)).reads)
    interface = _interface(launch, inspection.references, work, inspected)
    function: Item
    if isinstance(product := launch.body[0], Product):
        function, kernel = _product(product, interface), None
    else:
        function, kernel = context.add_kernel(name, launch, interface)
    fields = [
        function,
        *kernel_fields(launch, interface, kernel),
        *_native(context, name, launch, interface),
        *_decisions(launch, interface),
        *_inspector(context, name, launch, inspection, interface, inspected),
        _footprint(launch, interface, inspection.references, work),
    ]
    if (
        kernel
        and not variant.isdisjoint(interface.sizes)
        and (body := emit_measure(launch, interface.sizes, work, inspection.references))
    ):
        fields.append(f"measure=library.{context.library.add_measure(body, f'{name}_measure')}")
    if kernel and any(reference.mode == "engine.Scatter" for reference in inspection.references):
        fields += _by_owner(context, name, launch, interface, kernel)
    lines = Listing(f"{name} = rt.Region(", fields, ")").lines(len(INDENT))
    return RegionText(lines, interface, bool(inspection.notes))


def _by_owner(context: Context, name: str, launch: Launch, interface: Interface, usual: Kernel) -> Fields:
    if context.has_runtime and context.planned and (owning := by_owner(launch, context.aliases)):
        kernel = emit_kernel(
            owning, interface, context.scratch, context.aliases, context.library.vector_math, usual.errors
        )
        if kernel.errors == usual.errors:
            yield f"by_owner=library.{context.library.add(kernel, f'{name}_by_owner', launch.span)}"


def _native(context: Context, name: str, launch: Launch, interface: Interface) -> Fields:
    product, library = launch.body[0], context.library
    if (
        isinstance(product, Product)
        and context.has_runtime
        and (kernel := emit_product(product, interface, context.aliases))
    ):
        library.headers.add("blas.h")
        library.link("products")
        yield f"library=library, native=library.{library.add(kernel, name, launch.span)}"


def _interface(
    launch: Launch, references: Sequence[Reference], work: Expr, inspected: Set[Name]
) -> Interface:
    described = [
        work,
        *(e for dim in launch.dims for e in (dim.start, dim.stop)),
        *(e for r in references for e in r.subscripts),
    ]
    sized = names(*described) - set(map(position, range(len(launch.dims))))
    sizes = tuple(sorted((v for v in sized if isinstance(v, Var)), key=lambda v: v.name))
    buffers = tuple(dict.fromkeys(r.buffer for r in sorted(references, key=lambda r: r.mode == "Read")))
    # A tape holds only while the values stay the same, up to the last that the inspector reads.
    scalars = sorted((v for v in launch.inputs if v not in sizes), key=lambda v: v not in inspected)
    return Interface(buffers, sizes, tuple(scalars))


def _named(variables: Iterable[Var | Buffer], prefix: str = "") -> Listing:
    return tuple_of([ascii(variable.name) for variable in variables], prefix)


def kernel_fields(launch: Launch, interface: Interface, kernel: Kernel | None) -> Fields:
    """What regions and graphs of tiles have in common. There is no `kernel` for a call of BLAS."""
    place = f"source={PurePath(launch.span.file).name!a}, line={launch.span.line}"
    yield f"library=library, {place}" if kernel else place
    yield _named(interface.buffers, "buffers=")
    if interface.sizes:
        yield _named(interface.sizes, "sizes=")
    if interface.scalars:
        yield Listing("scalars={", [f"{v.name!a}: {v.type.name!r}" for v in interface.scalars], "}")
    if launch.results:
        slots = [slot for variable, op in launch.results for slot in result_slots(variable, op)]
        yield tuple_of([f"rt.Result(op={op!r}, dtype={dtype!r})" for op, dtype in slots], "results=")
    if kernel and kernel.unringed:
        yield _named((buffer for buffer in interface.buffers if buffer in kernel.unringed), "unringed=")
    if kernel and kernel.errors:
        yield tuple_of(
            [Listing(f"{error}(", [prose(message)], ")") for error, message in kernel.errors], "errors="
        )


def _decisions(launch: Launch, interface: Interface) -> Fields:
    def among(some: frozenset[Buffer]) -> Listing:
        return _named(buffer for buffer in interface.buffers if buffer in some)

    yield f"dims={len(launch.dims)}, order={launch.order}{', cyclic=True' if launch.cyclic else ''}"
    if permutable := permutable_dims(launch):
        yield f"permutable={permutable}"
    if any(dim.accumulated for dim in launch.dims):
        yield tuple_of([among(dim.accumulated) for dim in launch.dims], "shared=")
    if any(launch.repeated):
        yield f"repeated={launch.repeated}"


def _inspector(
    context: Context, name: str, launch: Launch, inspection: Inspection, interface: Interface, read: Set[Name]
) -> Fields:
    if inspection.notes:
        yield tuple_of([prose(note) for note in inspection.notes], "notes=")
    if not inspection.bodies:
        return
    marking = replace(interface, buffers=inspection.marks + interface.buffers)
    kernels = [
        context.add_kernel(f"{name}_inspect", replace(launch, body=body, results=()), marking)[0]
        for body in inspection.bodies
    ]
    slots = [v for v in interface.sizes + interface.scalars for _ in slot_codes(v.type)]
    fields: list[Item] = [
        Listing("[", kernels, "]"),
        f"levels={inspection.levels}",
        _named((buffer for buffer in interface.buffers if buffer in read), "sources="),
        f"values={tuple(k for k, variable in enumerate(slots) if variable in read)}",
    ]
    yield Listing("inspector=rt.engine.Inspector(", fields, ")")


def _footprint(launch: Launch, interface: Interface, references: Sequence[Reference], work: Expr) -> Listing:
    axes: dict[Var | Buffer, str] = {position(k): _axis_name(k, interface) for k in range(len(launch.dims))}
    printer = Printer(name=lambda variable: axes.get(variable, variable.name))

    def text(expr: Expr, keyword: str = "") -> Expression:
        return Expression(printer.tree(expr), keyword)

    read = {r.buffer for r in references if r.mode == "Read"}
    accesses = []
    for r in references:
        mode = "engine.Overwrite" if r.overwrites and r.buffer in read else r.mode
        arguments: list[Item] = [
            ascii(r.buffer.name),
            *map(text, r.subscripts),
            *([f"op={r.op!r}"] if r.op else []),
        ]
        accesses.append(Listing(f"rt.{mode}(", arguments, ")"))
    space = [Listing("range(", [text(dim.start), text(dim.stop)], ")") for dim in launch.dims]
    parameters = [*axes.values(), *(v.name for v in interface.sizes)]
    fields: list[Item] = [
        tuple_of(space, "space="),
        text(work, "work="),
        tuple_of(accesses, "accesses="),
    ]
    return Listing(lambda_of(parameters, "rt.Footprint(", "footprint"), fields, ")")


def _axis_name(dim: int, interface: Interface) -> str:
    name = "ijklmn"[dim] if dim < 6 else f"i{dim}"
    while any(size.name == name for size in interface.sizes):
        name += "_"
    return name


def _product(product: Product, interface: Interface) -> Listing:
    loops, (store,) = perfect_nest(product.nest)
    assert isinstance(store, Store)
    labels = dict(zip((loop.index for loop in loops), ("rows", "columns", "inner"), strict=True))
    tree = Printer().tree
    fields: list[Item] = [Expression(tree(trips(loops[2])), "inner=")]
    for role, element in zip(("result", "left", "right"), (store.target, *loads(store.value)), strict=True):
        subscripts = []
        for index in element.indices:
            terms, offset = algebra.linear(index)
            walked = next((v for v in labels if v in terms), None)
            step = terms.pop(walked) if walked else 1
            along: list[Item] = [repr(walked and labels[walked])]
            if (start := algebra.from_linear(terms, offset)) != algebra.ZERO:
                along.append(Expression(tree(start), "start="))
            if step != 1:
                along.append(f"step={step}")
            subscripts.append(Listing("rt.Along(", along, ")"))
        matrix: list[Item] = [ascii(element.buffer.name), tuple_of(subscripts, "subscripts=")]
        fields.append(Listing(f"{role}=rt.Matrix(", matrix, ")"))
    parameters = [v.name for v in interface.sizes + interface.scalars]
    described = Listing(lambda_of(parameters, "rt.Product(", "describe"), fields, ")")
    return Listing("rt.matrix_product(", [_named(interface.buffers, "names="), described], ")")
