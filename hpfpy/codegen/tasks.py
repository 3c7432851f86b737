"""C and host code for nests that run as graphs of tile tasks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, product
from typing import NamedTuple

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.codegen.c_expressions import CPrinter, bare
from hpfpy.codegen.c_statements import Writer
from hpfpy.codegen.kernels import Interface, Kernel, emit_kernel, unpack_arguments
from hpfpy.codegen.listing import INDENT, Expression, Item, Listing, indented, lambda_of, tuple_of
from hpfpy.codegen.regions import Context, kernel_fields
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Dim, Expr, If, Launch, Load, Op, Tasks, Var
from hpfpy.ir.printing import Printer
from hpfpy.ir.walk import names, substitute
from hpfpy.transform.blocking import box_bounds
from hpfpy.transform.projections import DIMS
from hpfpy.transform.tiles import MatrixProduct, Range, Tiling


class GraphText(NamedTuple):
    """The `lines` that define a graph, which is called on `interface` and gives the results of `launch`."""

    lines: list[str]
    interface: Interface
    launch: Launch


def describe_tasks(context: Context, name: str, tasks: Tasks) -> GraphText:
    tiling: Tiling = tasks.graph
    interface = _interface(tiling)
    dims = tuple(Dim((), start, stop, frozenset()) for start, stop in tiling.space)
    # Under a guard, no loop is taken for the one whose last iteration sets the flags.
    body = If(algebra.lt(*box_bounds(0)), tiling.code, (), tasks.span)
    launch = Launch((body,), dims, (), interface.scalars, tiling.results, tiling.reason, tasks.span)
    passed = interface.buffers[: len(interface.buffers) - len(tiling.temporaries)]
    lines = _graph(context, name, tiling, launch, interface)
    return GraphText(lines, replace(interface, buffers=passed), launch)


def _interface(tiling: Tiling) -> Interface:
    """Temporaries come last among the buffers."""
    temporaries = [alloc.buffer for alloc in tiling.temporaries]
    touches = [touch for part in tiling.parts for touch in part.touches]
    buffers = dict.fromkeys(touch.buffer for touch in touches if touch.buffer not in temporaries)
    ranges = [
        *tiling.space,
        *(r for p in tiling.parts for r in p.hull),
        *(r for t in touches for r in t.ranges if r),
    ]
    described = [
        *(bound for pair in ranges for bound in pair),
        *(part.present for part in tiling.parts),
        *(each.applies for each in tiling.products),
        *(extent for alloc in tiling.temporaries for extent in alloc.shape),
    ]
    box = {bound for dim in range(len(tiling.space)) for bound in box_bounds(dim)}
    sizes = {name for name in names(*described) if isinstance(name, Var)} - box
    others = scalars.exposed(tiling.code) - scalars.assigned(*tiling.code) - sizes - box
    first, second = (tuple(sorted(group, key=lambda v: v.name)) for group in (sizes, others))
    return Interface((*buffers, *temporaries), first, second)


def _graph(context: Context, name: str, tiling: Tiling, launch: Launch, interface: Interface) -> list[str]:
    """A function that describes any tile, and the `rt.TaskGraph`."""
    windows = tiling.windows.arrays if tiling.windows else {}
    called = replace(interface, buffers=(*interface.buffers, *windows))
    kernel = emit_kernel(launch, called, frozenset(), tiling.aliases, context.library.vector_math)
    symbol = _add_kernels(context, name, kernel, tiling, launch, called)
    box = {b: context.fresh(b.name.rstrip(".")) for dim in range(len(tiling.space)) for b in box_bounds(dim)}
    printer = Printer(name=lambda v: box.get(v, v.name) if isinstance(v, Var) else v.name)
    sizes, describer = [size.name for size in interface.sizes], context.fresh(f"{name}_tile")
    fields: list[Item] = [
        f"library.{symbol}",
        *kernel_fields(launch, interface, kernel),
        f"tile={describer}",
        Listing(lambda_of(sizes, "[", "space"), _ranges(printer, tiling.space), "]"),
        tuple_of([repr(tiling.axes.get(b, (None,) * b.ndim)) for b in interface.buffers], "axes="),
        f"leaf={tiling.leaf}",
    ]
    dims = {"parallel": tiling.parallel, "unordered": tiling.unordered, "indivisible": tiling.indivisible}
    fields += [f"{field}={some}" for field, some in dims.items() if some]
    if windows:
        fields.append(f"windows={tuple(map(interface.buffers.index, windows.values()))}")
    if lattice := _statements(printer, tiling, called):
        fields.append(Listing(lambda_of([*box.values(), *sizes], "[", "statements"), lattice, "]"))
    if tiling.temporaries:
        temporaries = [
            Listing(
                "rt.engine.Array(",
                [
                    tuple_of(_codes(printer, map(algebra.size, a.shape)), "shape="),
                    f"dtype={a.buffer.element.name!r}",
                ],
                ")",
            )
            for a in tiling.temporaries
        ]
        fields.append(Listing(lambda_of(sizes, "[", "temporaries"), temporaries, "]"))
    return [
        *Listing(f"def {describer}(", [*box.values(), *sizes], "):").lines(len(INDENT)),
        *indented(_parts(printer, tiling)),
        "",
        *Listing(f"{name} = rt.TaskGraph(", fields, ")").lines(len(INDENT)),
    ]


def _codes(printer: Printer, expressions: Iterable[Expr | None]) -> list[Item]:
    return ["None" if expr is None else Expression(printer.tree(expr)) for expr in expressions]


def _ranges(printer: Printer, ranges: tuple[Range | None, ...]) -> list[Item]:
    return [Listing("range(", _codes(printer, r), ")") if r else "rt.ANY" for r in ranges]


def _parts(printer: Printer, tiling: Tiling) -> Iterator[str]:
    for part in tiling.parts:
        touches = [
            Listing(
                f"rt.{'MayWrite' if touch.writes else 'Read'}(",
                [ascii(touch.buffer.name), *_ranges(printer, touch.ranges)],
                ")",
            )
            for touch in part.touches
        ]
        fields: list[Item] = [
            Listing("hull=[", _ranges(printer, part.hull), "]"),
            f"work={part.work}",
            Listing("accesses=[", touches, "]"),
        ]
        if part.loops < len(part.hull):
            fields.append(f"loops={part.loops}")
        yield from Expression(printer.tree(part.present), "if ", ":").lines(2 * len(INDENT))
        yield from indented(Listing("yield rt.engine.Part(", fields, ")").lines(3 * len(INDENT)))


def _statements(printer: Printer, tiling: Tiling, called: Interface) -> list[Item]:
    """Each part as an `rt.engine.Statement`, or none unless all can be."""
    found: list[Item] = []
    if tiling.windows is None:
        return []
    for part in tiling.parts:
        uses: list[Item] = []
        for window, writes in part.windows.items():
            corner = Listing("corner=[", _codes(printer, tiling.windows.corners[window]), "]")
            uses.append(
                Listing(
                    "rt.engine.Use(",
                    [f"window={called.buffers.index(window)}", corner, f"writes={writes}"],
                    ")",
                )
            )
        for case in _cases(part.present):
            margins = list(map(_margin, case))
            if None in margins:
                return []
            listed = Listing("margins=[", _codes(printer, margins), "]")
            fields: list[Item] = [listed, f"work={part.work}", f"loops={part.loops}"]
            found.append(Listing("rt.engine.Statement(", [*fields, Listing("uses=[", uses, "]")], ")"))
    return found


def _cases(condition: Expr) -> list[list[Expr]]:
    """The disjunctive normal form."""
    match condition:
        case Const():
            return [[]] if condition.value else []
        case Op("or", args):
            return [case for arg in args for case in _cases(arg)]
        case Op("and", args):
            return [list(chain(*cases)) for cases in product(*map(_cases, args))]
        case Op("equal", (a, b)):
            return [[algebra.le(a, b), algebra.le(b, a)]]
    return [[condition]]


def _margin(comparison: Expr) -> Expr | None:
    """What is not negative if it holds, unless that is not linear in the bounds of the box."""
    if not isinstance(comparison, Op) or comparison.name not in ("less", "less_equal"):
        return None
    margin = algebra.sub(comparison.args[1], algebra.add(comparison.args[0], int(comparison.name == "less")))
    box = {bound for dim in range(DIMS) for bound in box_bounds(dim)}
    return margin if all(atom in box or not names(atom) & box for atom in algebra.linear(margin)[0]) else None


def _add_kernels(
    context: Context, name: str, loops: Kernel, tiling: Tiling, launch: Launch, interface: Interface
) -> str:
    """Add the kernel that bisects a box, after the two that it calls, and return its symbol."""
    library = context.library
    library.headers.add("tiles.h")
    shortcut = library.add(_shortcut(tiling, interface, tiling.aliases), f"{name}_shortcut", launch.span)
    leaves = library.add(loops, f"{name}_leaf", launch.span)
    sides = ", ".join(map(str, tiling.leaf))
    leaf = f"{len(tiling.leaf)}, (const int64_t[]){{{sides}}}"
    call = f"hp_bisect(box, {leaf}, {shortcut}, {leaves}, args, results)"
    return library.add(
        Kernel(f"{INDENT}return {call};", (), (), frozenset(), calls=(shortcut, leaves)), name, launch.span
    )


def _shortcut(tiling: Tiling, interface: Interface, aliases: Aliases) -> Kernel:
    """Deals with a box that is a matrix product, or empty."""
    c = CPrinter(frozenset())
    out = Writer(c, {}, algebra.ZERO, set())
    arrays = unpack_arguments(out, interface, frozenset(), aliases)
    for dim in range(len(tiling.space)):
        for side, bound in enumerate(box_bounds(dim)):
            out.declare(bound, f"box[{2 * dim + side}]")
    for each in tiling.products:
        with out.braces(f"if ({c.index(each.applies)})"):
            out.line(f"{_product_call(c, each)};")
            out.line("return 1;")
    out.line(f"return !({c.index(algebra.either(*(part.present for part in tiling.parts)))});")
    return Kernel(out.unchecked_text(), arrays, (), frozenset(), names=(*c.names.values(),))


def _product_call(c: CPrinter, product: MatrixProduct) -> str:
    def matrix(corner: Load, *dims: int) -> list[str]:
        """The address of the first element, and the strides along two dims."""
        lows = (box_bounds(dim)[0] for dim in dims)
        beside = (substitute(corner, {low: algebra.add(low, 1)}) for low in lows)
        return [f"&{c.place(corner)}", *(f"&{c.place(element)} - &{c.place(corner)}" for element in beside)]

    rows, columns, inner = product.dims
    arguments = [
        *(c.index(algebra.sub(high, low)) for low, high in map(box_bounds, product.dims)),
        bare(c.value(product.scale, checked=False)),
        *matrix(product.target, rows, columns),
        *matrix(product.left, rows, inner),
        *matrix(product.right, inner, columns),
    ]
    return f"hp_product_{product.target.type.name}({', '.join(arguments)})"
