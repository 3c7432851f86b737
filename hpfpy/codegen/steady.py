"""A host loop once more, as C, which the runtime runs once its rounds have come to repeat."""

from collections.abc import Container, Mapping
from contextlib import nullcontext
from typing import NamedTuple

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.codegen.c_expressions import CPrinter, bare, c_type
from hpfpy.codegen.c_statements import Writer
from hpfpy.codegen.calls import outcomes
from hpfpy.codegen.kernels import Interface, Kernel, slot_field
from hpfpy.codegen.library import Library
from hpfpy.codegen.listing import INDENT, Listing, tuple_of
from hpfpy.codegen.notes import describe_note, is_noted, noted_variables
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Append,
    Assign,
    Bind,
    Block,
    Buffer,
    Check,
    Const,
    Expr,
    For,
    If,
    Jump,
    Launch,
    Load,
    Op,
    Stmt,
    Sum,
    Var,
    While,
)
from hpfpy.ir.operations import POWERS
from hpfpy.ir.printing import class_name
from hpfpy.ir.types import INT
from hpfpy.ir.walk import effects, evaluated, loads, names, statements, subexpressions
from hpfpy_runtime.execute.notes import MAX_NOTES, NOTE_WORDS

# Python and C both run parts of such a loop, so they must agree to the bit. These operations are exact...
_EXACT = {
    *("add", "subtract", "multiply", "divide", "negative", "positive", "absolute", "fabs", "sqrt", "square"),
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isnan", "isinf", "isfinite"),
    *("and", "or", "select", "cast", "promote", "logical_and", "logical_or", "logical_not", "logical_xor"),
    *("greatest", "least", "maximum", "minimum", "widen"),
}
_EXACT_ON_INTEGERS = {
    *("floor_divide", "remainder", "index", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
}
# ...and for these, Python's own floats call the C library.
_LIBRARY = {"sin", "cos", "tan", "tanh", "exp", "log"}
_NOT_FINITE = ("ArithmeticError", "Python may raise here")


class Site(NamedTuple):
    """What host code calls for a launch."""

    name: str
    interface: Interface


class LoopText(NamedTuple):
    """The `lines` that define an `rt.engine.Loop`, and the variables that it may change."""

    lines: list[str]
    carried: list[str]


def _calls_library(op: Op) -> bool:
    return op.type.name == "float64" and (op.name in POWERS or (op.name in _LIBRARY and op.type.weak))


def _agrees(expr: Expr) -> bool:
    if not isinstance(expr, Const | Var | Load | Sum | Op) or expr.type.kind not in "biuf":
        return False
    if isinstance(expr, Load):
        return expr.buffer.values is None
    if not isinstance(expr, Op) or _calls_library(expr):
        return True
    if expr.name in ("cast", "promote") and expr.args[0].type.kind in "fi" and expr.type.kind in "iu":
        return expr.type == INT or (expr.args[0].type.kind == "i" and expr.type.name == "int64")
    return expr.name in _EXACT or (expr.name in _EXACT_ON_INTEGERS and expr.type.kind != "f")


def _is_plain(block: Block) -> bool:
    for s in block:
        if isinstance(s, Launch):
            operands: list[Expr] = [*s.inputs, *(variable for variable, _ in s.results)]
        elif isinstance(s, Assign | If | Check | Alloc):
            operands = [*evaluated(s)]
        elif isinstance(s, Append) and is_noted(s):
            operands = [*noted_variables(s)]
        elif isinstance(s, Bind) or (isinstance(s, Jump) and s.leaves):
            operands = []
        else:
            return False
        if isinstance(s, Assign):
            operands.append(Op(s.op, (s.target, s.value), s.target.type) if s.op else s.target)
        if not all(map(_agrees, subexpressions(*operands))):
            return False
        if isinstance(s, If) and not (_is_plain(s.body) and _is_plain(s.orelse) and _shows_on_tape(s)):
            return False
    return True


def _shows_on_tape(branch: If) -> bool:
    """A tape tells which way a branch went only by launches, so one that rebinds arrays must have some."""
    both = branch.body + branch.orelse
    return any(isinstance(s, Launch) for s in both) or not any(isinstance(s, Bind) for s in _steps(both))


def _renewed(loop: For | While, function: Block) -> set[Buffer]:
    """The array variables that each round binds before it uses them, and that nothing else uses."""
    inside = set(map(id, statements(loop.body)))
    used = {name for s in statements(function) if id(s) not in inside for name in names(*evaluated(s))}
    bound: set[Var | Buffer] = set()
    for s in loop.body:
        reads = effects(s).reads if isinstance(s, Alloc | Bind) else effects(s).touched
        used |= reads - bound
        bound |= effects(s).writes
    outside = (s for s in statements(function) if id(s) not in inside and isinstance(s, Launch))
    used |= effects(*outside).touched
    return {name for name in bound - used if isinstance(name, Buffer)}


def may_be_steady(loop: For | While, aliases: Aliases) -> bool:
    if not _is_plain(loop.body) or not any(isinstance(s, Launch) for s in _steps(loop.body)):
        return False
    return aliases.close(effects(*loop.body).writes).isdisjoint(_tables(loop))


def _evaluated(loop: For | While) -> list[Expr]:
    """What the host computes."""
    return [e for s in _steps(loop.body) if isinstance(s, Assign | If | Check | Alloc) for e in evaluated(s)]


def _tables(loop: For | While) -> list[Buffer]:
    """The arrays whose elements the host reads."""
    return sorted({element.buffer for element in loads(*_evaluated(loop))}, key=lambda buffer: buffer.name)


def _steps(block: Block) -> list[Stmt]:
    """The host's own statements."""
    return [step for s in block for step in ([s, *_steps(s.body + s.orelse)] if isinstance(s, If) else [s])]


def describe_loop(
    library: Library,
    name: str,
    loop: For | While,
    sites: Mapping[int, Site],
    rooms: Container[int],
    function: Block,
) -> LoopText:
    """`sites` has each launch by its `id`, and `rooms` the allocations that may get larger buffers."""
    steps = _steps(loop.body)
    own = {id(s): sites[id(s)] for s in steps if isinstance(s, Launch)}
    index = loop.index if isinstance(loop, For) else Var("round.", INT, small=True)
    changed = {s.target for s in steps if isinstance(s, Assign)}
    changed |= {variable for s in steps if isinstance(s, Launch) for variable, _ in s.results}
    read = {v for site in own.values() for v in site.interface.sizes + site.interface.scalars}
    read |= {e for e in subexpressions(*_evaluated(loop)) if isinstance(e, Var)}
    appends = [s for s in steps if isinstance(s, Append)]
    noted = [variable for s in appends for variable in noted_variables(s)]
    read |= set(noted)
    used = sorted((read | changed) - {index}, key=lambda variable: variable.name)
    lasting = scalars.live_after(function)[id(loop)] | scalars.exposed(loop.body)
    variables = [variable for variable in used if variable in lasting or variable not in changed]
    carried = [variable for variable in variables if variable in changed]
    writer = _LoopWriter(own, rooms, appends)
    for variable in used:
        if variable not in variables:
            writer.declare(variable, "0")
    symbol = library.add(writer.kernel(loop.body, index, variables, carried, _tables(loop)), name, loop.span)
    renewed = _renewed(loop, function)
    buffers = {name for name in effects(*loop.body).touched if isinstance(name, Buffer)} - renewed
    fields: list[str | Listing] = [
        f"library.{symbol}",
        tuple_of([site.name for site in own.values()], "regions="),
        tuple_of(sorted(ascii(buffer.name) for buffer in buffers), "buffers="),
        tuple_of(sorted(ascii(buffer.name) for buffer in renewed), "renewed="),
        Listing("scalars={", [f"{v.name!a}: {class_name(v.type)}" for v in variables], "}"),
        tuple_of([ascii(variable.name) for variable in carried], "carried="),
    ]
    if tables := _tables(loop):
        fields.append(tuple_of([ascii(buffer.name) for buffer in tables], "tables="))
    if appends:
        fields.append(tuple_of(list(map(describe_note, appends)), "appends="))
        kinds = [f"{v.name!a}: {class_name(v.type)}" for v in dict.fromkeys(noted)]
        fields.append(Listing("noted={", kinds, "}"))
    if isinstance(loop, For):
        fields.append(f"index={index.name!a}")
        carried.insert(0, index)
    lines = Listing(f"{name} = rt.engine.Loop(", fields, ")").lines(len(INDENT))
    return LoopText(lines, [variable.name for variable in carried])


class _HostPrinter(CPrinter):
    """Calls the C library where Python does, with no short cuts."""

    def _op(self, op: Op, checked: bool) -> str:
        if not _calls_library(op):
            return super()._op(op, checked)
        operands = ", ".join(f"hp_opaque({bare(self.value(arg))})" for arg in op.args)
        call = f"__builtin_{'pow' if op.name in POWERS else op.name}({operands})"
        return f"hp_checked_finite({call}, &{self.flag(_NOT_FINITE)})"


class _LoopWriter(Writer):
    """Whatever is out of the ordinary, such as an error or the loop's end, is left to Python."""

    def __init__(self, sites: Mapping[int, Site], rooms: Container[int], appends: list[Append]) -> None:
        super().__init__(_HostPrinter(frozenset()), {}, algebra.ZERO, set())
        self.sites, self.rooms, self.appends = sites, rooms, list(map(id, appends))

    def kernel(
        self, body: Block, index: Var, variables: list[Var], carried: list[Var], tables: list[Buffer]
    ) -> Kernel:
        self.line("hp_tape *hp_followed = args[0].p;")
        for k, variable in enumerate(variables, 1):
            self.declare(variable, f"args[{k}].{slot_field(variable.type)}")
        slot = 1 + len(variables)
        for table in tables:
            self.line(f"const {c_type(table.element)} *{self.c.name(table.name)} = args[{slot}].p;")
            self.c.strides[table] = [f"args[{slot + 2 + axis}].i" for axis in range(table.ndim - 1)]
            slot += 1 + table.ndim * (table.ndim > 1)
        if self.appends:
            self.line(f"hp_slot (*hp_notes)[{NOTE_WORDS}] = args[{slot}].p;")
            self.line("int64_t hp_noted = 0;")
        preamble, counter = len(self.lines), self.c.value(index)
        with self.braces(f"for (int64_t {counter} = box[0]; {counter} < box[1]; ++{counter})"):
            self.line("const int hp_place = hp_round(hp_followed);")
            self._exit_if("hp_place == HP_DIVERGED")
            with self.braces("if (hp_place == HP_NEW_PERIOD)"):
                for k, variable in enumerate([index, *carried]):
                    self.line(f"*({c_type(variable.type)} *)results[{k}].value = {self.c.value(variable)};")
                if self.appends:
                    self.line(f"*(int64_t *)results[{1 + len(carried)}].value = hp_noted;")
            self.block(body)
            self._exit_on_error()
        self.lines[preamble:preamble] = [f"    int64_t {flag} = 0;" for flag in self.c.errors.values()]
        return Kernel(
            "\n".join([*self.lines, "done:", "    return 0;"]),
            (),
            (),
            frozenset(),
            names=(*self.c.names.values(),),
        )

    def _exit_on_error(self) -> None:
        if self.c.errors:
            self._exit_if(" | ".join(self.c.errors.values()))

    def statement(self, s: Stmt) -> None:
        match s:
            case Launch():
                self._launch(s)
            case Alloc():
                with self.braces(f"/* {self.c.name(s.buffer.name)} */"):
                    self._event(
                        "HP_ROOM" if id(s) in self.rooms else "HP_ALLOCATION",
                        [algebra.size(extent) for extent in s.shape],
                    )
            case Check():
                self._exit_if(bare(self.c.value(algebra.negate(s.condition))))
            case Append():
                self._exit_if(f"hp_noted == {MAX_NOTES}")
                number = algebra.integer(self.appends.index(id(s)))
                for k, value in enumerate([number, *noted_variables(s)]):
                    self.line(f"hp_notes[hp_noted][{k}].{slot_field(value.type)} = {self.c.value(value)};")
                self.line("++hp_noted;")
            case Bind():
                pass
            case _:
                super().statement(s)

    def _event(self, site: int | str, values: list[Expr]) -> None:
        slots = [f"{{.{slot_field(value.type)} = {bare(self.c.value(value))}}}" for value in values]
        self.line(f"const hp_slot hp_values[] = {{{', '.join(slots) or '{0}'}}};")
        self._exit_on_error()
        self.line(f"const hp_result *hp_parts = hp_event(hp_followed, {site}, hp_values);")
        self._exit_if("!hp_parts")

    def _launch(self, launch: Launch) -> None:
        site, slot = self.sites[id(launch)], 0
        with self.braces(f"/* {self.c.name(site.name)} */"):
            self._event(list(self.sites).index(id(launch)), [*site.interface.sizes, *site.interface.scalars])
            for parts, update, may_be_absent in outcomes(
                launch, lambda variable, k: f"{variable.name}.part{k}"
            ):
                for k, part in enumerate(parts, slot):
                    self.declare(part, f"*(const {c_type(part.type)} *)hp_parts[{k}].value")
                with (
                    self.braces(f"if (hp_parts[{slot}].stamp != INT64_MIN)")
                    if may_be_absent
                    else nullcontext()
                ):
                    self.statement(update)
                slot += len(parts)
