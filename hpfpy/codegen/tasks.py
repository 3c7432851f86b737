"""C and host code for nests that run as graphs of tile tasks."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.resources import files
from pathlib import PurePath
from typing import TYPE_CHECKING

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.codegen.c_expressions import CPrinter, bare
from hpfpy.codegen.c_statements import Writer
from hpfpy.codegen.kernels import Interface, Kernel, _arguments, emit_kernel, result_slots, slot_codes
from hpfpy.codegen.library import quote
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Dim, If, Launch, Load, Python, Tasks, Var
from hpfpy.ir.operations import REDUCTIONS
from hpfpy.ir.printing import Printer, class_name
from hpfpy.ir.walk import names, substitute
from hpfpy.transform.blocking import box_bounds
from hpfpy.transform.tiles import MatrixProduct, Range, Tiling

if TYPE_CHECKING:
    from hpfpy.codegen.host import _Emitter

INDENT = "    "


def emit_tasks(emitter: _Emitter, tasks: Tasks) -> Iterator[str]:
    tiling: Tiling = tasks.graph
    name = emitter.fresh(f"{emitter.name}_{tasks.span.line}_tasks")
    interface = _interface(tiling)
    dims = tuple(Dim((), start, stop, frozenset()) for start, stop in tiling.space)
    # Under a guard, no loop is taken for the one whose last iteration sets the flags.
    body = If(algebra.lt(*box_bounds(0)), tiling.code, (), tasks.span)
    launch = Launch((body,), dims, (), interface.scalars, tiling.results, tiling.reason, tasks.span)
    emitter.regions += [f"# {quote(tasks.span)}", *_graph(emitter, name, tiling, launch, interface), ""]
    passed = Interface(
        interface.buffers[: len(interface.buffers) - len(tiling.temporaries)],
        interface.sizes,
        interface.scalars,
    )
    call = _call(emitter, name, launch, passed)
    if not tiling.optional:
        yield from call
        return
    operands = [buffer.name for buffer in passed.buffers] + [size.name for size in passed.sizes]
    yield f"if {name}.pays({', '.join(operands)}):"
    yield from (INDENT + line for line in call)
    yield "else:"
    yield from (INDENT + line for line in emitter.block(tasks.body))


def _call(emitter: _Emitter, name: str, launch: Launch, interface: Interface) -> Iterator[str]:
    arguments = [n.name for n in interface.buffers + interface.sizes]
    for v in interface.scalars:
        parts = {"c": [f"{v.name}.real", f"{v.name}.imag"], "b": [f"int({v.name})"]}
        arguments += parts.get(v.type.kind, [v.name])
    groups = [[emitter.fresh(f"{v.name}_part") for _ in result_slots(v, op)] for v, op in launch.results]
    targets = "".join(f"{part}, " for group in groups for part in group)
    yield f"{targets}{'= ' * bool(targets)}{name}({', '.join(arguments)})"
    for (variable, op), group in zip(launch.results, groups, strict=True):
        value = f"{class_name(variable.type)}({group[0]})" if variable.type.weak else group[0]
        if op in REDUCTIONS:
            value = f"({value} << 32) + int({group[1]})" if group[1:] else value
            yield from emitter.statement(Assign(variable, Python(value, (), variable.type), launch.span, op))
        else:
            yield from (f"if {group[0]} is not None:", f"{INDENT}{variable.name} = {value}")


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
        *(product.applies for product in tiling.products),
        *(extent for alloc in tiling.temporaries for extent in alloc.shape),
    ]
    box = {bound for dim in range(len(tiling.space)) for bound in box_bounds(dim)}
    sizes = {name for name in names(*described) if isinstance(name, Var)} - box
    others = scalars.exposed(tiling.code) - scalars.assigned(*tiling.code) - sizes - box
    first, second = (tuple(sorted(group, key=lambda v: v.name)) for group in (sizes, others))
    return Interface((*buffers, *temporaries), first, second)


def _graph(emitter: _Emitter, name: str, tiling: Tiling, launch: Launch, interface: Interface) -> list[str]:
    """A function that describes any tile, and the `rt.TaskGraph`."""
    kernel = emit_kernel(launch, interface, frozenset(), emitter.aliases, emitter.library.vector_math)
    symbol = _add_kernels(emitter, name, kernel, tiling, launch, interface)
    box = {b: emitter.fresh(b.name.rstrip(".")) for dim in range(len(tiling.space)) for b in box_bounds(dim)}
    text = Printer(name=lambda v: box.get(v, v.name) if isinstance(v, Var) else v.name).text
    sizes, describer = [size.name for size in interface.sizes], emitter.fresh(f"{name}_tile")

    def listed(ranges: tuple[Range | None, ...]) -> str:
        return ", ".join(f"range({text(r[0])}, {text(r[1])})" if r else "rt.ANY" for r in ranges)

    lines = [f"def {describer}({', '.join([*box.values(), *sizes])}):"]
    for part in tiling.parts:
        lines += [
            f"{INDENT}if {text(part.present)}:",
            f"{INDENT * 2}yield [{listed(part.hull)}], {part.work}, [",
        ]
        for touch in part.touches:
            slot, mode = interface.buffers.index(touch.buffer), "MayWrite" if touch.writes else "Read"
            lines.append(f"{INDENT * 3}rt.{mode}({slot}, {listed(touch.ranges)}),")
        lines.append(f"{INDENT * 2}]")
    temporaries = (
        f"([{', '.join(text(algebra.size(e)) for e in alloc.shape)}], {alloc.buffer.element.name!r})"
        for alloc in tiling.temporaries
    )
    options = [
        f"library.{symbol}, tile={describer}",
        f"source={PurePath(launch.span.file).name!a}, line={launch.span.line}",
        f"buffers={tuple(buffer.name for buffer in interface.buffers)!a}, sizes={tuple(sizes)!a}",
        f"space=lambda {', '.join(sizes)}: [{listed(tiling.space)}]",
        f"axes={tuple(tiling.axes.get(b, (None,) * b.ndim) for b in interface.buffers)}",
        f"leaf={tiling.leaf}, parallel={tiling.parallel}",
    ]
    if tiling.temporaries:
        options.append(f"temporaries=lambda {', '.join(sizes)}: [{', '.join(temporaries)}]")
    if interface.scalars:
        options.append(f"scalars={''.join(slot_codes(v.type) for v in interface.scalars)!r}")
    if tiling.results:
        options.append(f"results={[slot for v, op in tiling.results for slot in result_slots(v, op)]}")
    if kernel.errors:
        options.append(f"errors=[{', '.join(f'({error}, {message!a})' for error, message in kernel.errors)}]")
    return [*lines, "", f"{name} = rt.TaskGraph(", *(f"{INDENT}{option}," for option in options), ")"]


def _add_kernels(
    emitter: _Emitter, name: str, loops: Kernel, tiling: Tiling, launch: Launch, interface: Interface
) -> str:
    """Add the kernel that bisects a box, after the two that it calls, and return its symbol."""
    library, support = emitter.library, (files("hpfpy.codegen") / "tiles.h").read_text(encoding="utf-8")
    if support not in library.functions:
        library.functions.append(support)
    shortcut = library.add(_shortcut(tiling, interface, emitter.aliases), f"{name}_shortcut", launch.span)
    leaves = library.add(loops, f"{name}_leaf", launch.span)
    sides = ", ".join(map(str, tiling.leaf))
    leaf = f"{len(tiling.leaf)}, (const int64_t[]){{{sides}}}"
    call = f"hp_bisect(box, {leaf}, {shortcut}, {leaves}, args, results)"
    return library.add(Kernel(f"{INDENT}return {call};", (), (), frozenset()), name, launch.span)


def _shortcut(tiling: Tiling, interface: Interface, aliases: Aliases) -> Kernel:
    """Deals with a box that is a matrix product, or empty."""
    c = CPrinter(frozenset())
    out = Writer(c, {}, algebra.ZERO, set())
    arrays = _arguments(out, interface, frozenset(), aliases)
    for dim in range(len(tiling.space)):
        for side, bound in enumerate(box_bounds(dim)):
            out.declare(bound, f"box[{2 * dim + side}]")
    for product in tiling.products:
        with out.braces(f"if ({c.index(product.applies)})"):
            out.line(f"{_product_call(c, product)};")
            out.line("return 1;")
    out.line(f"return !({c.index(algebra.either(*(part.present for part in tiling.parts)))});")
    return Kernel("\n".join(out.lines), arrays, (), frozenset())


def _product_call(c: CPrinter, product: MatrixProduct) -> str:
    def matrix(corner: Load, *dims: int) -> list[str]:
        """The address of the first element, and the strides along two dims."""
        lows = (box_bounds(dim)[0] for dim in dims)
        beside = (substitute(corner, {low: algebra.add(low, 1)}) for low in lows)
        return [f"&{c.value(corner)}", *(f"&{c.value(element)} - &{c.value(corner)}" for element in beside)]

    rows, columns, inner = product.dims
    arguments = [
        *(c.index(algebra.sub(high, low)) for low, high in map(box_bounds, product.dims)),
        bare(c.value(product.scale, checked=False)),
        *matrix(product.target, rows, columns),
        *matrix(product.left, rows, inner),
        *matrix(product.right, inner, columns),
    ]
    return f"hp_product_{product.target.type.name}({', '.join(arguments)})"
