"""HPF mapping directives: from PROCESSORS, TEMPLATE, ALIGN and DISTRIBUTE to the layouts of buffers."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from hpfpy.diagnostics import CompileError, Diagnostic, Span
from hpfpy.frontend.annotations import declared
from hpfpy.frontend.directives.nodes import RANKS, Align, Directive, Distribute, Format, Processors, Template
from hpfpy.frontend.lowering import containers
from hpfpy.frontend.lowering.boxing import Boxer, invoke, literal, tuple_of
from hpfpy.frontend.lowering.context import Context, Frame
from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.symbolic.values import Array, Scalar, number
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Expr, Place
from hpfpy.ir.types import INT
from hpfpy.ir.walk import names


@dataclass(frozen=True)
class _Layout:
    """Code that makes the layout, and the axes that it distributes."""

    code: Expr
    axes: tuple[int, ...]


class Mappings:
    """A directive holds from where it stands, for each array that is bound to its name from then on."""

    def __init__(self, cx: Context) -> None:
        self.cx, self.build, self.frame = cx, cx.build, cx.frame
        self.templates = cx.frame.templates

    def open(self, before: int) -> None:
        """Bind the extent names of annotations, and obey the directives above line `before`."""
        definition, node = self.frame.definition, self.frame.definition.node
        if not definition.directives:
            return
        if isinstance(node, ast.FunctionDef):
            for name, declaration in declared(definition.unit.source, node).items():
                if declaration.extents and (array := self._array(name)):
                    sizes = zip(declaration.extents, array.shape, strict=False)
                    self.frame.extents |= {e: number(algebra.size(n)) for e, n in sizes if isinstance(e, str)}
            self.declare(definition.unit.shared)
        self.place(self.declare(d for d in definition.directives if d.span.line < before))

    def _array(self, name: str) -> Array | None:
        is_own = name in self.frame.locals or isinstance(self.frame.definition.node, ast.Module)
        value = self.cx.memory.get(self.cx.locate(name)) if is_own else None
        return value if isinstance(value, Array) else None

    def declare(self, directives: Iterable[Directive]) -> set[str]:
        """Take note of directives, and return the names whose mapping they change."""
        changed: set[str] = set()
        for directive in directives:
            if isinstance(directive, Processors | Template):
                self.templates[directive.name] = directive
            elif isinstance(directive, Distribute | Align):
                for name in directive.names if isinstance(directive, Distribute) else (directive.name,):
                    self.frame.mappings[name] = directive
                    changed.add(name)
        return changed

    def place(self, changed: set[str]) -> None:
        """Lay out the bound arrays that are named, or aligned with one that is."""
        for name in self.frame.mappings:
            if changed & set(self._chain(name)) and (array := self._array(name)):
                self._place(name, array)

    def _chain(self, name: str) -> list[str]:
        chain = [name]
        while isinstance(directive := self.frame.mappings.get(chain[-1]), Align):
            if directive.target in chain:
                raise _error(
                    f"`{name}` is aligned with itself", directive.span, "distribute one of the arrays"
                )
            chain.append(directive.target)
        return chain

    def _place(self, name: str, array: Array) -> None:
        build = self.build
        mark = len(build.block)
        layout = self._layout(name)
        walks = arrays.strides(array)
        if layout is None or walks is None or array.buffer in build.constants or not array.ndim:
            return
        if not array.is_whole:  # The buffer is aligned with its view, as nearly as HPF can say it.
            own = {k: (a, start, step) for a, (k, start, step) in enumerate(walks) if k is not None}
            subscripts = [_through(*own[k]) if k in own else literal(0) for k in range(array.ndim)]
            code = invoke("rt.layout.align", layout.code, _shape(array.extents), tuple_of(*subscripts))
            layout = _Layout(code, tuple(own[k][0] for k in layout.axes if k in own))
        statement = Place(array.buffer, layout.code, layout.axes, self.frame.mappings[name].span)
        made = [k for k, s in enumerate(build.block) if isinstance(s, Alloc) and s.buffer == array.buffer]
        early = all(build.born.get(n.name, -1) < build.born[array.buffer.name] for n in names(layout.code))
        placed = any(isinstance(s, Place) and s.buffer == array.buffer for s in build.block)
        # A new array is laid out before it is filled, so that nothing moves.
        at_birth = made and early and not placed and mark == len(build.block)
        build.block.insert(made[0] + 1 if at_birth else len(build.block), statement)

    def _extents(self, name: str) -> tuple[Expr, ...] | None:
        if isinstance(template := self.templates.get(name), Template):
            return tuple(map(self._value, template.extents))
        array = self._array(name)
        return tuple(map(algebra.size, array.shape)) if array else None

    def _value(self, node: ast.expr | None) -> Expr:
        if node is None:
            return literal(None)
        cx, frame = self.cx, self.frame
        extents = {name: size for name, size in frame.extents.items() if name not in frame.locals}
        if any(isinstance(part, ast.Name) and part.id == RANKS for part in ast.walk(node)):
            extents[RANKS] = Scalar(self.build.host(invoke("rt.size"), "ranks", INT, pure=True))
        with cx.inside(Frame(frame.definition, frame.function, frozenset(extents), frame)), cx.seal():
            cx.memory.env |= {cx.locate(name): size for name, size in extents.items()}
            value = self.build.settle(containers.plain(cx, cx.evaluate(node)))
        return Boxer(cx, shares=False).box(value)

    def _layout(self, name: str) -> _Layout | None:
        directive, extents = self.frame.mappings.get(name), self._extents(name)
        if directive is None or extents is None:
            return None
        if isinstance(directive, Distribute):
            grid = self.templates.get(directive.onto or "")
            given = directive.formats or _blocks(
                len(grid.extents) if grid else 1, len(extents), directive.span
            )
            _check_rank(name, len(extents), len(given), directive.span)
            formats = (invoke("call.format_of", literal(f.kind), self._value(f.argument)) for f in given)
            onto = [tuple_of(*map(self._value, grid.extents))] if grid else []
            code = invoke(
                "rt.layout.distribute", tuple_of(*formats), tuple_of(*extents), invoke("rt.size"), *onto
            )
            return _Layout(code, tuple(k for k, f in enumerate(given) if f.kind != "*"))
        target, target_extents = self._layout(directive.target), self._extents(directive.target)
        if target is None or target_extents is None:
            return None
        if directive.dummies is None or directive.subscripts is None:
            _check_rank(name, len(extents), len(target_extents), directive.span)
            sources: list[int | None] = list(range(len(extents)))
            subscripts: list[Expr] = [literal((k, 1, 0)) for k in range(len(extents))]
        else:
            _check_rank(name, len(extents), len(directive.dummies), directive.span)
            _check_rank(directive.target, len(target_extents), len(directive.subscripts), directive.span)
            sources = [s.axis if s else None for s in directive.subscripts]
            subscripts = [
                self._value(s.offset if s else None)
                if s is None or s.axis is None
                else tuple_of(literal(s.axis), self._value(s.scale), self._value(s.offset))
                for s in directive.subscripts
            ]
        code = invoke("rt.layout.align", target.code, tuple_of(*extents), tuple_of(*subscripts))
        return _Layout(code, tuple(source for k in target.axes if (source := sources[k]) is not None))


def _blocks(split: int, ndim: int, span: Span) -> tuple[Format, ...]:
    """HPF leaves omitted formats to the compiler: BLOCK, on as many leading axes as the grid has."""
    return (Format("BLOCK", None, span),) * split + (Format("*", None, span),) * (ndim - split)


def _through(buffer_axis: int, start: Expr, step: int) -> Expr:
    sign = 1 if step > 0 else -1
    return tuple_of(literal(buffer_axis), literal(sign), algebra.mul(start, -sign))


def _shape(extents: tuple[Expr, ...]) -> Expr:
    return tuple_of(*map(algebra.size, extents))


def _error(message: str, span: Span, hint: str) -> CompileError:
    return CompileError(Diagnostic(message, span, hint))


def _check_rank(name: str, ndim: int, given: int, span: Span) -> None:
    if ndim != given:
        axes = "axis" if ndim == 1 else "axes"
        raise _error(
            f"`{name}` has {ndim} {axes}, but the directive gives {given}", span, "give one entry per axis"
        )
