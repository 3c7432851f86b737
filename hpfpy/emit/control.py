"""A function's host code as plain Python, with loops as loops.

Every rank has room for whole arrays, of which it keeps a part up to date. Each launch is planned alone, from
what is known at that point. Where paths meet, as at the top of a loop, all first bring their arrays to the
same layouts, so that one set of messages serves them.
"""

import ast
import builtins
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

import hpfpy_runtime as rt
from hpfpy.codegen.library import quote
from hpfpy.codegen.listing import tuple_of
from hpfpy.emit.knowledge import Known, State, Writer, refusal, safe
from hpfpy.emit.launches import CALLS_LIBRARY, Launcher, builtin
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Check,
    Decide,
    Expr,
    For,
    Function,
    Host,
    If,
    IsSmall,
    Jump,
    Launch,
    LibraryCall,
    Op,
    Place,
    Return,
    Stmt,
    Tasks,
    Var,
    While,
)
from hpfpy.ir.types import OBJECT
from hpfpy.ir.walk import blocks, effects, evaluated, names, rewrite, statements, subexpressions
from hpfpy_runtime.calls.versions import Exit
from hpfpy_runtime.data import layout
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.rewriting.steps import RESULT, Steps


class Control:
    """Methods that write a statement return whether control may come out at its end."""

    def __init__(self, function: Function, exits: Sequence[Exit], launcher: Launcher, steps: Steps) -> None:
        self.steps = steps
        self.function, self.exits, self.launcher = function, exits, launcher
        self.out: Writer = launcher.out
        self._objects: dict[Expr, Expr] = {}
        self._loops: list[tuple[State | None, list[State]]] = []
        self._cited: object = None

    def block(self, block: Block) -> bool:
        return all(map(self._statement, block))

    def _statement(self, s: Stmt) -> bool:
        out = self.out
        out.span = s.span
        if (s.span.file, s.span.line) != self._cited and not isinstance(s, Jump):
            self._cited = s.span.file, s.span.line
            if out.lines and out.lines[-1].lstrip().startswith("# line ") and "#HPF$" not in out.lines[-1]:
                out.lines.pop()
            out.add(f"# {quote(s.span)}")
        match s:
            case Assign():
                value = Op(s.op, (s.target, s.value), s.target.type) if s.op else s.value
                out.add(f"{safe(s.target.name)} = {out.text(value)}")
                self._learn(s.target, out.known(value))
            case Check():
                return self._check(s)
            case Alloc():
                self._allocate(s)
            case Bind():
                sources = ", ".join(safe(source.name) if source else "None" for source in s.sources)
                out.add(f"{', '.join(safe(target.name) for target in s.targets)} = {sources}")
                arrays = out.state.arrays
                bound = {
                    t: arrays[source]
                    for t, source in zip(s.targets, s.sources, strict=True)
                    if source in arrays
                }
                out.state.arrays = {b: facts for b, facts in arrays.items() if b not in s.targets} | bound
            case Place():
                stand_ins = {"rt": rt, "call": SimpleNamespace(format_of=self._format)}
                if (found := out.fix(s.layout, **stand_ins)) is not None:
                    self._lay_out(s.buffer, found[0], pinned=True)
            case Host():
                return self._host(s)
            case Launch():
                self.launcher.region(s)
            case Tasks() if s.graph.optional:
                return self.block(s.body)
            case Tasks():
                self.launcher.graph(s)
            case If():
                return self._branch(s)
            case For() | While():
                return self._loop(s)
            case Jump():
                self._end_round()
                out.add("break" if s.leaves else "continue")
                return False
        return True

    def _learn(self, variable: Var, known: Known | None) -> None:
        self.out.state.scalars.pop(variable, None)
        if known is not None:
            self.out.state.scalars[variable] = known

    def _certain(self, condition: Expr) -> bool | None:
        """The truth of a condition, if that is the same for any arguments."""
        known = self.out.known(condition)
        return bool(known.value) if known and not known.arguments else None

    def _check(self, check: Check) -> bool:
        kind = getattr(rt, check.error[3:]) if check.error.startswith("rt.") else None
        error = (
            f"raise {builtin(kind) if kind else check.error}({ascii(check.message) if check.message else ''})"
        )
        holds = self._certain(check.condition)
        if holds is None:
            with self.out.under(f"if {self.out.text(algebra.negate(check.condition))}:"):
                self.out.add(error)
        elif not holds:
            self.out.add(error)
        return holds is not False

    def _allocate(self, alloc: Alloc) -> None:
        out, extents, dtype = self.out, list(map(algebra.size, alloc.shape)), alloc.buffer.element.dtype
        shape = out.fix(*extents)
        text = tuple_of(list(map(out.text, extents)) if shape is None else list(map(str, shape)))
        out.add(
            f"{safe(alloc.buffer.name)} = np.{'zeros' if alloc.zeroed else 'empty'}({text}, {dtype.name!r})"
        )
        scratch = alloc.buffer in self.launcher.context.scratch
        facts = Facts(tuple(map(int, shape or ())), dtype, None, alloc.zeroed, alloc.zeroed, scratch=scratch)
        out.state.arrays[alloc.buffer] = None if shape is None else facts

    def _format(self, kind: str, argument: Any) -> layout.Format:
        if isinstance(argument, Buffer):
            raise refusal("its messages depend on the data, which give a layout", self.out.span)
        return layout.Format(kind, np.asarray(argument).tolist())

    def _lay_out(self, array: Buffer, wanted: layout.Layout, pinned: bool = False) -> None:
        if (facts := self.out.state.arrays.get(array)) is not None:
            self.out.convert(array, facts._replace(layout=wanted, pinned=pinned, copies=()))

    def _decide(self, decide: Decide) -> None:
        """Any choice gives the right values, so the arguments that it rests on are not fixed by it."""
        out, operands = self.out, decide.code.args
        facts = [out.state.arrays.get(operand) for operand in operands if isinstance(operand, Buffer)]
        scalars = [out.known(operand) for operand in operands if not isinstance(operand, Buffer)]
        if None not in facts and None not in scalars and out.size > 1:
            self.launcher.decide(
                decide, list(filter(None, facts)), [known.value for known in scalars if known]
            )

    def _host(self, s: Host) -> bool:
        out = self.out
        if isinstance(s, Return):
            self._return(self.exits[s.number], s.code.args)
            return False
        if isinstance(s, LibraryCall):
            raise refusal(CALLS_LIBRARY, s.span)
        if isinstance(s, Decide):
            self._decide(s)
        elif not s.targets:
            out.add(out.text(s.code))
        elif s.pure and isinstance(target := s.targets[0], Var) and len(s.targets) == 1:
            if target.type == OBJECT:
                self._objects[target] = rewrite(
                    s.code, self._objects.get
                )  # It is made only if it is returned.
            else:
                out.add(f"{safe(target.name)} = {out.text(s.code)}")
                self._learn(target, out.known(s.code))
        else:
            raise refusal("it needs Python's own objects", s.span)
        return True

    def _return(self, taken: Exit, values: Sequence[Expr]) -> None:
        out, keys = self.out, [output.key for output in taken.outputs]
        step = self.steps.nodes[taken.position]
        stop = self.steps.origins.get(step, step)
        out.span = replace(
            out.span,
            line=stop.lineno,
            column=stop.col_offset,
            end_line=stop.end_lineno or 0,
            end_column=stop.end_col_offset or 0,
        )
        if any(output.of is not None for output in taken.outputs):
            raise refusal("the function assigns a global, an attribute or an item", out.span)
        if raised := _plain_raise(stop):
            self._leave(algebra.ZERO)
            out.add(raised)
            return
        if RESULT not in keys or taken.reason:
            raise refusal(taken.reason or "Python runs this statement", out.span)
        self._leave(result := rewrite(values[keys.index(RESULT) + taken.is_side], self._objects.get))
        out.add(f"return {out.text(result)}")

    def _leave(self, result: Expr) -> None:
        """Bring every rank all of the arguments and the result."""
        out = self.out
        for array in dict.fromkeys([*self.function.parameters, *sorted(names(result), key=lambda n: n.name)]):
            if isinstance(array, Buffer) and array in out.state.arrays:
                out.gather(array)

    def _branch(self, s: If) -> bool:
        out = self.out
        if any(isinstance(e, IsSmall) for e in subexpressions(s.condition)):
            return self.block(s.orelse)
        if (truth := self._certain(s.condition)) is not None:
            return self.block(s.body if truth else s.orelse)
        condition, ends = out.text(s.condition), []
        for block in (s.body, s.orelse):
            with self._trial():
                if self.block(block):
                    ends.append(out.state)
        before, after = out.state, self._joined(ends, s)
        for header, block in ((f"if {condition}:", s.body), ("else:", s.orelse)):
            out.state, first = before.copy(), len(out.lines)
            with out.under(header):
                if self.block(block):
                    out.reach(after)
            if header == "else:" and [line.strip() for line in out.lines[first + 1 :]] == ["pass"]:
                del out.lines[first:]
        out.state = after
        return bool(ends)

    @contextmanager
    def _trial(self) -> Iterator[None]:
        cited = self._cited
        with self.out.trial():
            yield
        self._cited = cited

    def _joined(self, states: Sequence[State], around: Stmt) -> State:
        """A state that all of these can be brought to. Arrays that only `around` uses are left out."""
        if len(states) == 1 and isinstance(around, If):
            return states[0]
        inside = set(map(id, statements((around,))))
        outside = [s for s in statements(self.function.body) if id(s) not in inside]
        used = {*self.function.parameters, *(name for s in outside for name in _own_names(s))}
        joined = State()
        for variable, known in states[0].scalars.items() if states else ():
            others = [state.scalars.get(variable) for state in states]
            if all(other is not None and repr(other.value) == repr(known.value) for other in others):
                arguments = frozenset().union(*(other.arguments for other in filter(None, others)))
                joined.scalars[variable] = Known(known.value, arguments)
        for array in dict.fromkeys(array for state in states for array in state.arrays if array in used):
            joined.arrays[array] = _common([state.arrays[array] for state in states if array in state.arrays])
        return joined

    def _end_round(self) -> None:
        top, ends = self._loops[-1]
        ends.append(self.out.state.copy())
        if top is not None:
            self.out.reach(top)

    def _round(self, loop: For | While, start: State, top: State | None) -> list[State]:
        """Write the body once, and return the states in which it may end."""
        self.out.state = start.copy()
        self._loops.append((top, []))
        if isinstance(loop, For):
            self._learn(loop.index, None)
        if self.block(loop.body):
            self._end_round()
        return self._loops.pop()[1]

    def _loop(self, loop: For | While) -> bool:
        out, header = self.out, "while True:"
        if isinstance(loop, For):
            bounds = (loop.stop,) if loop.start == algebra.ZERO else (loop.start, loop.stop)
            header = f"for {safe(loop.index.name)} in range({', '.join(map(out.text, bounds))}):"
        # Layouts follow those at the end of a round. What is known can only shrink, so this ends.
        top, rounds = self._joined([out.state], loop), 0
        while True:
            with self._trial():
                ends = self._round(loop, top, None)
            before, top, rounds = top, self._joined([top, *ends], loop), rounds + 1
            if rounds > 1 and _outline(before) == _outline(top):
                break
        out.reach(top)
        with out.under(header):
            self._round(loop, top, top)
        out.state = top
        return True


def _plain_raise(statement: ast.stmt) -> str | None:
    """A statement that raises one of Python's own errors, without any message that is computed."""
    match statement:
        case ast.Raise(exc=ast.Call(func=ast.Name(id=error), args=arguments)) if hasattr(builtins, error):
            given = [ascii(argument.value) for argument in arguments if isinstance(argument, ast.Constant)]
            return f"raise {error}({', '.join(given)})"
    return None


def _own_names(s: Stmt) -> set[Var | Buffer]:
    return set(names(*evaluated(s))) if blocks(s) else set(effects(s).touched)


def _outline(state: State) -> object:
    return state.scalars.keys(), [(array, facts is None) for array, facts in state.arrays.items()]


def _common(options: Sequence[Facts | None]) -> Facts | None:
    """The last that is distributed, since replicated values need no message to become so."""
    if None in options or len({facts.shape for facts in filter(None, options)}) > 1:
        return None
    best: Facts = max(
        reversed(list(filter(None, options))), key=lambda facts: (facts.home is not None, facts.defined)
    )
    return best._replace(copies=())
