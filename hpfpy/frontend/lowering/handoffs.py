"""Handing code to the runtime: to be interpreted, or to be compiled once its types are known."""

import ast
from collections.abc import Callable, Iterable

from hpfpy.frontend.lowering import boxing, continuations, control
from hpfpy.frontend.lowering.calls import Calls
from hpfpy.frontend.lowering.liveness import Names, assigned, has_jumps, used
from hpfpy.frontend.lowering.normalize import RESULT, own_nodes
from hpfpy.frontend.symbolic.values import (
    Array,
    Closure,
    Object,
    Suspend,
    Unreachable,
    Unsupported,
    Unsure,
    Value,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr, Host, Python, Var
from hpfpy.ir.types import BOOL, INT, OBJECT

NEXT, BREAK, CONTINUE = range(3)
Evaluated = list[tuple[ast.AST, Value]]


class Handoffs(Calls):
    """`leave` ends a resumed block at a `break` or `continue` whose loop is in the caller."""

    leave: Callable[[int], Unreachable] | None = None

    def _jump(self, how: int) -> Unreachable:
        if not self.frame.loops:
            assert self.leave is not None
            return self.leave(how)
        return control.jump(self.build, self.frame, how == BREAK)

    def jump_if(self, condition: Expr, how: int) -> None:
        def jump() -> None:
            raise self._jump(how)

        control.branch(self.build, self.frame, condition, (jump, lambda: None))

    def _visible(self, names: Iterable[str]) -> dict[str, Value]:
        return {name: boxing.current(self.build, value) for name, value in self.frame.visible(names).items()}

    def _execute(self, node: ast.AST, source: str, outputs: list[str], reason: str) -> list[Var]:
        """Have the runtime interpret `source` with the variables that `node` uses."""
        variables = self._visible(used(node) | set(outputs))
        while closures := {name: v for name, v in variables.items() if isinstance(v, Closure)}:
            for name, closure in closures.items():
                text = ast.unparse(closure.node)
                source = (
                    f"{name} = {text}\n{source}"
                    if isinstance(closure.node, ast.Lambda)
                    else f"{text}\n{source}"
                )
                del variables[name]
                variables |= {
                    n: v for n, v in self._visible(used(closure.node)).items() if not isinstance(v, Closure)
                }
        assert self.frame.function is not None
        boxed = {name: boxing.box(self.build, value) for name, value in variables.items()}
        code = boxing.invoke(
            "call.execute",
            self.python.site(reason, *variables.values()),
            boxing.box(self.build, self.frame.function),
            boxing.literal(source),
            boxing.spell(dict, tuple(boxed.values()), tuple(boxed)),
            boxing.literal(tuple(outputs)),
        )
        targets = [self.build.variable(name, INT if name == "__jump" else OBJECT) for name in outputs]
        self.build.emit(Host(tuple(targets), code, self.build.span))
        return targets

    def interpret_expression(self, node: ast.expr, reason: str) -> Value:
        if self.frame.function is None:
            raise Unsupported(reason)
        return Object(self._execute(node, f"__value = {ast.unparse(node)}", ["__value"], reason)[0])

    def _outputs(self, block: list[ast.stmt]) -> list[str]:
        """The variables that the block may bind, and that are read afterwards."""
        liveness, env = self.frame.definition.liveness, self.frame.env
        live = liveness.after[block[-1]].union(*(self.frame.loops[-1][1:] if self.frame.loops else ()))
        if not self.frame.loops and has_jumps(block):
            live = self.frame.definition.locals
        updated = {n.target for n in own_nodes(*block) if isinstance(n, ast.AugAssign)}
        rebound = {
            n.id
            for n in own_nodes(*block)
            if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load) and n not in updated
        }
        named = {n.id for n in updated if isinstance(n, ast.Name)}
        in_place = {name for name in named - rebound if isinstance(env.get(name), Array)}
        return sorted(assigned(*block) & live - in_place)

    def _receive(
        self, block: list[ast.stmt], outputs: list[str], targets: list[Var], signal: Var | None
    ) -> None:
        build, frame = self.build, self.frame
        certain = set() if signal else assigned(*(s for s in block if isinstance(s, ast.Assign)))
        for name, target in zip(outputs, targets, strict=True):
            frame.env[name] = Object(target)
            if name not in certain:
                frame.env[name] = Unsure(
                    Object(target),
                    build.host(Python("__0 is not rt.UNBOUND", (target,)), "is_set", BOOL, True),
                )
        for how in (BREAK, CONTINUE) if signal else ():
            assert signal is not None
            self.jump_if(algebra.eq(signal, how), how)

    def _interpret(self, node: ast.stmt, reason: str) -> None:
        outputs, source = self._outputs([node]), ast.unparse(node)
        jumps = has_jumps([node])
        if jumps:
            body = "\n".join(f"    {line}" for line in source.splitlines())
            ending = f"    __jump = {NEXT}\n    break\nelse:\n    __jump = {CONTINUE}"
            source = f"__jump = {BREAK}\nfor __once in (0,):\n{body}\n{ending}"
        targets = self._execute(node, source, [*outputs, *["__jump"] * jumps], reason)
        if isinstance(node, ast.Raise):
            raise Unreachable
        self._receive([node], outputs, targets[: len(outputs)], targets[-1] if jumps else None)

    def _suspend(self, block: list[ast.stmt], done: Evaluated) -> None:
        """Leave the rest of a block to be compiled when it is reached, for the types met then."""
        outputs = self._outputs(block)
        wanted = used(*block) | set(outputs) | self.frame.definition.directive_names
        if self.frame.parent and not self._waits_here(wanted, done):
            raise Suspend
        signal, *targets = self._resume_later(block[0], wanted, done, outputs)
        self._receive(block, outputs, targets, signal if has_jumps(block) else None)

    def deferred(self, node: ast.expr, own_scope: bool = False) -> Value:
        frame, mark = self.frame, len(self.frame.done)
        try:
            return self.evaluate(node)
        except Suspend:
            wanted, done = used(node), frame.done[mark:]
            if frame.function is None or not self._waits_here(wanted if own_scope else (), done):
                raise
            if assigned(node):
                raise Unsupported("`:=` needs a type that only the run tells") from None
            frame.done[mark:] = [(node, value := Object(self._resume_later(node, wanted, done, [RESULT])[1]))]
            return value

    def _waits_here(self, wanted: Iterable[str], done: Evaluated) -> bool:
        """Whether a type is unknown that the statement around this code could not wait for."""
        local = (self.frame.env[name] for name in wanted if name in self.frame.env)
        return continuations.has_unknown(*local, *(value for _, value in done))

    def _resume_later(self, first: ast.AST, wanted: Names, done: Evaluated, outputs: list[str]) -> list[Var]:
        build, frame, definition = self.build, self.frame, self.frame.definition
        variables = self._visible(wanted)
        while more := continuations.captured(frame, *variables.values()) - wanted:
            variables = self._visible(wanted := wanted | more)
        variables |= {n: v for n, v in frame.extents.items() if n in wanted and n not in frame.env}
        given = {node: value for node, value in done if not _tests_identity(node)}
        values = [*variables.values(), *given.values()]
        packed = [continuations.pack_up(build, frame, value) for value in values]
        if not continuations.has_unknown(*(value for _, value in packed)):
            raise Unsupported("a type depends on values that only the run tells")
        assert frame.function is not None
        # Compiling for each length of a list that a loop grows would never end.
        growing = [k for k, name in enumerate(variables) if build.depth and name in definition.growing]
        filled = [k for k, value in enumerate(values) if isinstance(value, Object) and value.container]
        spec = (
            (definition.position, definition.nodes.index(first)),
            tuple(variables),
            tuple(map(definition.nodes.index, given)),
            tuple(outputs),
            tuple(sorted({*growing, *filled})),
            tuple(template for template, _ in packed),
        )
        boxed = [boxing.box(build, value) for _, value in packed]
        code = boxing.invoke("call.resume", boxing.box(build, frame.function), boxing.literal(spec), *boxed)
        targets = [build.variable("jump", INT), *(build.variable(name, OBJECT) for name in outputs)]
        build.emit(Host(tuple(targets), code, build.span))
        return targets


def _tests_identity(node: ast.AST) -> bool:
    """`x is None` is better asked again, when the answer is known."""
    match node:
        case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant()]):
            return True
    return False
