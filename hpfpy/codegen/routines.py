"""Fourier transforms and random draws, which the runtime has in C, as launches like any other."""

from collections.abc import Set
from pathlib import PurePath

import numpy as np

from hpfpy.codegen.c_expressions import CPrinter, bare
from hpfpy.codegen.c_statements import Writer
from hpfpy.codegen.kernels import Interface, Kernel
from hpfpy.codegen.listing import INDENT, Expression, Item, Listing, lambda_of, tuple_of
from hpfpy.codegen.regions import Context, RegionText, describe_region
from hpfpy.frontend.numpy.libraries import usage
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Block, Buffer, Draw, Launch, Python, Stmt, Transform, Var
from hpfpy.ir.printing import Printer
from hpfpy.ir.walk import names, replace_statements
from hpfpy_runtime.library.table import ENTRIES


def launch_routines(block: Block) -> Block:
    """Put each transform or draw in a launch of its own."""

    def launched(s: Stmt) -> Stmt | None:
        return Launch((s,), (), (), _sizes(s), (), None, s.span) if isinstance(s, Transform | Draw) else None

    return replace_statements(block, launched)


def _sizes(call: Transform | Draw) -> tuple[Var, ...]:
    return tuple(sorted((v for v in names(call.code) if isinstance(v, Var)), key=lambda v: v.name))


def describe_launch(context: Context, name: str, launch: Launch, variant: Set[Var]) -> RegionText:
    if isinstance(first := launch.body[0], Transform):
        return _describe_transform(context, name, first)
    if isinstance(first, Draw):
        return _describe_draw(context, name, first)
    return describe_region(context, name, launch, variant)


def _describe_draw(context: Context, name: str, call: Draw) -> RegionText:
    context.library.link("draws")
    sizes = _sizes(call)
    is_legacy, method, dtype = call.key
    fields: list[Item] = [
        "library",
        f"rt.Method(is_legacy={is_legacy}, name={method!r}, dtype={dtype!r})",
        f"source={PurePath(call.span.file).name!a}, line={call.span.line}",
        tuple_of([ascii(v.name) for v in sizes], "sizes="),
    ]
    kind = "Distribution" if call.is_by_routine else "Draw"
    lines = Listing(f"{name} = rt.{kind}(", fields, ")").lines(len(INDENT))
    return RegionText(lines, Interface((), sizes, ()), False)


def call_draw(name: str, call: Draw, printer: Printer) -> Listing:
    result, source, *values = map(printer.text, call.code.args)
    options = [f"{option}={value}" for option, value in zip(call.options, values, strict=True)]
    sizes = tuple_of(list(map(printer.text, _sizes(call))))
    return Listing(f"{name}.draw(", [result, sizes, source, *options], ")")


def _describe_transform(context: Context, name: str, call: Transform) -> RegionText:
    result, operand, *extents = call.code.args
    assert isinstance(result, Buffer) and isinstance(operand, Buffer)
    interface, library = Interface((result, operand), _sizes(call), ()), context.library
    sizes = [size.name for size in interface.sizes]
    library.link("fourier")
    fields: list[Item] = [
        f"library.{library.add(_kernel(call, interface), name, call.span)}",
        "library",
        Expression(Printer().tree(Python(usage(call.function, call.span, call.axes)))),
        f"norm={call.norm!r}",
        tuple_of(list(map(ascii, sizes)), "sizes="),
        tuple_of(list(map(Printer().text, extents)), lambda_of(sizes, "", "extents")),
    ]
    return RegionText(Listing(f"{name} = rt.Transform(", fields, ")").lines(len(INDENT)), interface, False)


def _kernel(call: Transform, interface: Interface) -> Kernel:
    form = ENTRIES[call.function].fourier
    assert form is not None
    fields = [interface.buffers[0].ndim, f"HP_TO_{form.result.upper()}", form.sign, form.power(call.norm)]
    for buffer, dims in zip(interface.buffers, call.dims, strict=True):
        parts = 2 if buffer.element.kind == "c" else 1
        axes = ", ".join("HP_ALONG" if dim is None else str(dim) for dim in dims)
        fields.append(f"{{{parts}, {np.dtype(buffer.element.name).itemsize // parts}, {{{axes}}}}}")
    out = Writer(c := CPrinter(frozenset()), {}, algebra.ZERO, set())
    first = sum(1 + buffer.ndim * (buffer.ndim > 1) for buffer in interface.buffers)
    for slot, size in enumerate(interface.sizes, first):
        out.declare(size, f"args[{slot}].i")
    extents = ", ".join(bare(c.index(extent)) for extent in call.code.args[2:])
    out.line(f"static const hp_fourier hp_form = {{{', '.join(map(str, fields))}}};")
    out.line(f"return hp_transform(&hp_form, box, args, (const int64_t[]){{{extents}}});")
    return Kernel(out.unchecked_text(), (), (), frozenset(), names=(*c.names.values(),))
