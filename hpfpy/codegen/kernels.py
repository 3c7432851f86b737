"""One C function for each region, following the convention of driver.h."""

from dataclasses import dataclass

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import accesses
from hpfpy.analysis.rows import joinable_rows
from hpfpy.codegen.c_expressions import CPrinter, bare, c_type
from hpfpy.codegen.c_statements import Writer
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Block, Buffer, For, Launch, Op, Var
from hpfpy.ir.operations import REDUCTIONS, identity
from hpfpy.ir.types import INT, Type
from hpfpy.ir.walk import names, statements
from hpfpy.transform.blocking import box_bounds
from hpfpy.transform.inner import prepare
from hpfpy.transform.interchange import is_innermost

_FIELDS = {"q": "i", "Q": "u", "d": "d"}


@dataclass(frozen=True)
class Interface:
    """The arguments of a kernel, in the order in which it is launched."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    scalars: tuple[Var, ...]


@dataclass(frozen=True)
class Kernel:
    """`text` is the function's body, and `arrays` its further parameters, each with the slot that holds it.

    A status of k stands for `errors[k - 1]`. The scratch arrays in `unringed` must have all their rows.
    `names` are those of its variables, and `calls` the symbols of the other kernels that it uses.
    """

    text: str
    arrays: tuple[tuple[str, int], ...]
    errors: tuple[tuple[str, str], ...]
    vector_math: frozenset[str]
    unringed: frozenset[Buffer] = frozenset()
    names: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()


def slot_codes(of: Type) -> str:
    """How a scalar is passed, in the codes of `struct`."""
    return {"f": "d", "c": "dd"}.get(of.kind, "Q" if of.name == "uint64" else "q")


def slot_field(of: Type) -> str:
    """The member of an `hp_slot` that holds a real scalar."""
    return _FIELDS[slot_codes(of)]


def result_slots(variable: Var, op: str) -> list[tuple[str, str]]:
    """The runtime's operation and dtype. A Python int is summed in halves, which cannot overflow."""
    return [(REDUCTIONS.get(op, op), variable.type.name)] * (2 if (variable.type, op) == (INT, "add") else 1)


def emit_kernel(
    launch: Launch,
    interface: Interface,
    scratch: frozenset[Buffer],
    aliases: Aliases,
    vector_math: frozenset[str],
    errors: tuple[tuple[str, str], ...] = (),
) -> Kernel:
    """Its errors begin with those given."""
    c, body, results = CPrinter(vector_math), prepare(launch, aliases), dict(launch.results)
    for error in errors:
        c.flag(error)
    stamps = {variable: c.name(f"{variable.name}.stamp") for variable, op in results.items() if op == "last"}
    # A last value varies only if the outermost loop is the one that is split; see `parallel.Splitter`.
    # Its index may not survive `prepare`, but the start of the box tells as well which call is the later.
    outermost = getattr(launch.body[0], "index", None)
    starts = (box_bounds(k)[0] for k, dim in enumerate(launch.dims) if outermost in dict(dim.shifts))
    position = next(starts, algebra.ZERO)
    out = Writer(c, stamps, position, {variable for variable, op in results.items() if op == "add"})
    unringed = scratch.intersection(interface.buffers) & _walked_down(body)
    arrays = unpack_arguments(out, interface, scratch - unringed, aliases)
    _unpack_box(out, launch)
    own = scalars.assigned(*body) - set(interface.sizes + interface.scalars)
    for variable in sorted(own, key=lambda variable: variable.name):
        op = results.get(variable, "")
        out.declare(variable, c.value(identity(op, variable.type)) if op in REDUCTIONS else "0")
    preamble, c.fixed = len(out.lines), set(interface.sizes + interface.scalars) - scalars.assigned(*body)
    out.block(body)
    _results(out, results)
    out.lines += ["done:"] * out.exits
    for memory in out.memories:
        out.line(f"__builtin_free({memory}.start);")
    out.line(f"return {''.join(f'{flag} ? {k} : ' for k, flag in enumerate(c.errors.values(), 1))}0;")
    out.lines[preamble:preamble] = [
        *(f"    const {of} {name} = {text};" for (of, text), name in c.invariants.items()),
        *(f"    int64_t {stamp} = INT64_MIN;" for stamp in stamps.values()),
        *(f"    int64_t {flag} = 0;" for flag in c.errors.values()),
        *(f"    hp_local {memory} = {{0}};" for memory in out.memories),
    ]
    return Kernel(
        "\n".join(out.lines), arrays, tuple(c.errors), frozenset(c.vector), unringed, (*c.names.values(),)
    )


def _unpack_box(out: Writer, launch: Launch) -> None:
    c, count = out.c, len(launch.dims)
    ends = [[f"box[{2 * k}]", f"box[{2 * k + 1}]"] for k in range(count)]
    if arrays := joinable_rows(launch):
        (top, bottom), (left, right) = ends[-2:]
        tests = [f"{c.strides[array][-1]} == {right} - {left}" for array in arrays]
        tests += [f"{c.masks[array]} == -1" for array in arrays if array in c.masks and array.ndim == 2]
        out.line(f"const _Bool hp_one_row = {' && '.join(tests)};")
        ends[-2][1] = f"hp_one_row ? {top} + 1 : {bottom}"
        ends[-1][1] = f"hp_one_row ? {left} + ({bottom} - {top}) * ({right} - {left}) : {right}"
    for k, (start, stop) in enumerate(ends):
        low, high = map(c.value, box_bounds(k))
        out.line(f"const int64_t {low} = {start}, {high} = {stop};")


def _walked_down(body: Block) -> set[Buffer]:
    """The arrays whose rows a vector loop steps through. The mask of a ring would keep it scalar."""
    loops = (s for s in statements(body) if isinstance(s, For) and s.independent and is_innermost(s))
    return {
        access.buffer
        for loop in loops
        for access in accesses(loop.body)
        if access.buffer.ndim > 1 and loop.index in names(access.element.indices[0])
    }


def unpack_arguments(
    out: Writer, interface: Interface, scratch: frozenset[Buffer], aliases: Aliases
) -> tuple[tuple[str, int], ...]:
    """Unpack the arguments but for the arrays: C compilers heed `restrict` only on parameters."""
    c, slot, arrays = out.c, 0, []
    for buffer in interface.buffers:
        alone = sum(aliases.overlap(buffer, other) for other in interface.buffers) == 1
        arrays.append((f"{c_type(buffer.element)} *{'restrict ' * alone}{c.name(buffer.name)}", slot))
        c.strides[buffer] = [c.name(f"{buffer.name}.s{axis}") for axis in range(buffer.ndim - 1)]
        if buffer.ndim > 1:
            fields = list(enumerate(c.strides[buffer], slot + 2))
            if buffer in scratch:
                c.masks[buffer] = c.name(f"{buffer.name}.ring")
                fields.insert(0, (slot + 1, c.masks[buffer]))
            out.line(f"const int64_t {', '.join(f'{name} = args[{k}].i' for k, name in fields)};")
        slot += 1 + buffer.ndim * (buffer.ndim > 1)
    for variable in interface.sizes + interface.scalars:
        parts = [f"args[{k}].{_FIELDS[code]}" for k, code in enumerate(slot_codes(variable.type), slot)]
        out.declare(
            variable, f"hp_complex_{variable.type.name}({', '.join(parts)})" if parts[1:] else parts[0]
        )
        slot += len(parts)
    return tuple(arrays)


def _results(out: Writer, results: dict[Var, str]) -> None:
    c, slot = out.c, 0
    for variable, op in results.items():
        name, cell = c.value(variable), f"*({c_type(variable.type)} *)results[{slot}].value"
        if len(result_slots(variable, op)) == 2:
            out.line(f"{cell} += {name} >> 32;")
            out.line(f"*(int64_t *)results[{slot + 1}].value += {name} & 0xffffffff;")
        elif op == "last":
            stamp = out.stamps[variable]
            with out.braces(f"if ({stamp} != INT64_MIN && {stamp} >= results[{slot}].stamp)"):
                out.line(f"{cell} = {name};")
                out.line(f"results[{slot}].stamp = {stamp};")
        elif op == "same":
            out.line(f"{cell} = {name};")
        else:
            out.declare(so_far := Var(f"{variable.name}.before", variable.type), cell)
            out.line(f"{cell} = {bare(c.value(Op(op, (so_far, variable), variable.type)))};")
        slot += len(result_slots(variable, op))
