"""A shortcut: all of a function as direct code, which takes and gives NumPy's own arrays."""

from dataclasses import replace

from hpfpy.analysis.aliases import Aliases, origins, stored_buffers
from hpfpy.codegen import edges
from hpfpy.codegen.direct.description import code_fields, local_arrays
from hpfpy.codegen.direct.selection import hosted, may_be_whole, simplified
from hpfpy.codegen.direct.writer import DirectWriter
from hpfpy.codegen.library import Library
from hpfpy.codegen.listing import INDENT, Item, Listing, indented, tuple_of
from hpfpy.codegen.regions import Context
from hpfpy.codegen.routines import describe_launch, launch_routines
from hpfpy.codegen.steady import Site
from hpfpy.frontend.lowering import boxing
from hpfpy.frontend.lowering.lower import Stretch
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Block, Buffer, Expr, Host, Launch, Python, Return, Stmt, Var
from hpfpy.ir.types import INT, OBJECT
from hpfpy.ir.walk import defined, map_blocks, names, operands, rewrite, statements, subexpressions
from hpfpy_runtime.execute.direct import MAX_AXES, MAX_INTEGER

_VIEWS = ("rt.View(", "rt.Reshaped(")


def shortcut_text(stretch: Stretch, aliases: Aliases, library: Library) -> str | None:
    """The binder of its version, or None if it cannot be direct."""
    function = stretch.function
    body = simplified(launch_routines(function.body))
    arrays = sorted((p for p in function.parameters if isinstance(p, Buffer)), key=lambda p: p.name)
    is_repeatable = not stretch.appends and stored_buffers(body).isdisjoint(arrays)
    body = _with_endings(body)
    if not (is_repeatable or stretch.is_whole) or any(_shares_reordered(s, body) for s in statements(body)):
        return None
    if not may_be_whole(body, is_repeatable) or any(array.ndim > MAX_AXES for array in arrays):
        return None
    context = Context(function, aliases, library, symbolic=False, planned=False)
    name, sites, lines = context.fresh(function.name), dict[int, Site](), list[str]()
    for launch in (s for s in hosted(body) if isinstance(s, Launch)):
        region = describe_launch(context, own := context.fresh(f"{name}_{launch.span.line}"), launch, set())
        sites[id(launch)] = Site(own, region.interface)
        lines += region.lines
    scalars = sorted((p for p in function.parameters if isinstance(p, Var)), key=lambda p: p.name)
    writer = DirectWriter(sites, local_arrays(body) - {*arrays}, set())
    writer.mention({*arrays, *scalars})
    direct, kernel = context.fresh(f"{name}_direct"), writer.kernel(body, False, set())
    inputs = tuple_of([*(ascii(a.name) for a in arrays), *(ascii(v.name) for v in scalars)], "inputs=")
    fields = [*code_fields(context, direct, function.span, kernel, writer), inputs]
    arguments: list[Item] = ["call", tuple_of([array.name for array in arrays])]
    arguments += [
        v.name + part for v in scalars for part in ((".real", ".imag") if v.type.kind == "c" else ("",))
    ]
    lines += [
        *Listing(f"{direct} = rt.engine.Whole(", fields, ")").lines(len(INDENT)),
        *Listing(f"def {name}(", ["call", *(p.name for p in function.parameters)], "):").lines(len(INDENT)),
        *indented(Listing(f"return {direct}(", arguments, ")").lines(2 * len(INDENT))),
    ]
    integers = (v for v in scalars if v.type == INT and not v.small and not is_repeatable)
    limits = (algebra.both(algebra.le(-MAX_INTEGER, v), algebra.le(v, MAX_INTEGER)) for v in integers)
    function = replace(function, guards=(*function.guards, *limits))
    guarded = replace(stretch, function=function, largest=stretch.largest or algebra.ZERO)
    consults = tuple_of([ascii(array.name) for array in _consulted(stretch, body, arrays)], "consults=")
    return edges.binder(guarded, lines, [f"run={name}", *edges.changes(stretch), consults])


def _consulted(stretch: Stretch, body: Block, arrays: list[Buffer]) -> list[Buffer]:
    """Those of the arrays that it neither writes nor gives back."""
    given = [s.code for s in statements(body) if isinstance(s, Return)]
    reads = (k for k, read in enumerate(stretch.inputs) if getattr(read.found, "form", "") == "array")
    if not set(map(boxing.input_of, reads)).isdisjoint(subexpressions(*given)):
        return []
    seen = stored_buffers(body) | origins(names(*given), body)
    return [array for array in arrays if array not in seen]


def _with_endings(block: Block) -> Block:
    """Each `Return` makes by itself the lists and views that it gives, and puts its number first."""
    objects = {s.targets[0]: s.code for s in statements(block) if isinstance(s, Host) and _makes_object(s)}

    def ended(s: Return) -> Return:
        needed = names(s.code)
        for variable in reversed(objects):
            needed |= names(objects[variable]) if variable in needed else set()
        made = [Python(f"({v.name} := __0)", (code,)) for v, code in objects.items() if v in needed]
        values = boxing.tuple_of(algebra.integer(s.number), *s.code.args)
        code = rewrite(Python("__0[-1]", (boxing.tuple_of(*made, values),)) if made else values, as_numpys)
        assert isinstance(code, Python)
        return replace(s, code=code)

    def as_numpys(expr: Expr) -> Expr | None:
        if isinstance(expr, Python) and expr.text.startswith(_VIEWS):
            return Python("call.view(__0)", (expr,))
        return Python(expr.name) if isinstance(expr, Var) and expr in objects else None

    def changed(inner: Block) -> Block:
        kept = (s for s in inner if not _makes_object(s))
        return tuple(ended(s) if isinstance(s, Return) else map_blocks(s, changed) for s in kept)

    return changed(block)


def _makes_object(s: Stmt) -> bool:
    return type(s) is Host and s.pure and [v.type for v in defined(s) if isinstance(v, Var)] == [OBJECT]


def _shares_reordered(s: Stmt, body: Block) -> bool:
    """An array in another memory order than its buffer is a copy, which no other result may be a view of."""
    parts = list(subexpressions(s.code)) if isinstance(s, Return) else []
    views = (e for e in parts if isinstance(e, Python) and e.text.startswith(_VIEWS[0]))
    given = [origins({arg}, body) for part in parts for arg in operands(part) if isinstance(arg, Buffer)]
    own = (origins(names(view.args[0]), body) for view in views if view.args[-1] != algebra.TRUE)
    return any(sum(not other.isdisjoint(sources) for other in given) > 1 for sources in own)
