"""Which variables of a normalized function may still be read, at each statement."""

import ast
from collections.abc import Iterable

from hpfpy.frontend.lowering.normalize import own_nodes

Names = frozenset[str]


def used(*nodes: ast.AST) -> Names:
    found = {n.id for root in nodes for n in ast.walk(root) if isinstance(n, ast.Name) and not _stored(n)}
    updated = (n.target for n in own_nodes(*nodes) if isinstance(n, ast.AugAssign))
    return frozenset(found | {target.id for target in updated if isinstance(target, ast.Name)})


def assigned(*nodes: ast.AST) -> Names:
    found: set[str] = set()
    inside = list(own_nodes(*nodes))
    private = {n for c in inside if isinstance(c, ast.comprehension) for n in ast.walk(c.target)}
    for node in inside:
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()) if node not in private:
                found.add(node.id)
            case ast.alias():
                found.add(node.asname or node.name.partition(".")[0])
            case ast.FunctionDef() | ast.ClassDef() | ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
                found.update(filter(None, [node.name]))
    return frozenset(found)


def _stored(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


class Liveness:
    """`after[s]` is live after statement `s`, and `head[loop]` between its iterations."""

    def __init__(self, function: ast.FunctionDef, always: Iterable[str]) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.head: dict[ast.stmt, Names] = {}
        inside = list(own_nodes(*function.body))
        # A closure may be called at any later time, unless it is a lambda handed straight to a call.
        passed = {arg for node in inside if isinstance(node, ast.Call) for arg in node.args}
        closures = (n for n in inside if isinstance(n, ast.Lambda | ast.FunctionDef) and n not in passed)
        self.always = frozenset(always).union(*map(free, closures))
        self._suite(function.body, frozenset(), None)

    def _suite(self, suite: list[ast.stmt], live: Names, loop: ast.stmt | None) -> Names:
        for statement in reversed(suite):
            self.after[statement] = live = live | self.always
            live = self._before(statement, live, loop)
        return live

    def _before(self, s: ast.stmt, live: Names, loop: ast.stmt | None) -> Names:
        match s:
            case ast.Break() if loop:
                return self.after[loop]
            case ast.Continue() if loop:
                return self.head[loop]
            case ast.Raise() | ast.Return():
                return used(s)
            case ast.If():
                return used(s.test) | self._suite(s.body, live, loop) | self._suite(s.orelse, live, loop)
            case ast.For() | ast.While():
                target = [s.target] if isinstance(s, ast.For) else []
                head = self.head.get(s, frozenset()) | (live if target else self.always)
                while True:
                    self.head[s] = head
                    head |= self._suite(s.body, head, s) - assigned(*target) | used(*target)
                    if head == self.head[s]:
                        return head | used(s.iter) if isinstance(s, ast.For) else head
            case (
                ast.Assign()
                | ast.AnnAssign(value=ast.expr())
                | ast.FunctionDef()
                | ast.Import()
                | ast.ImportFrom()
            ):
                return live - assigned(s) | used(s)
        jumps = self.after[loop] | self.head[loop] if loop and hasattr(s, "body") else frozenset()
        return live | used(s) | jumps


def free(closure: ast.Lambda | ast.FunctionDef) -> Names:
    """The names that a local function reads from around it."""
    parameters = frozenset(n.arg for n in ast.walk(closure.args) if isinstance(n, ast.arg))
    body = closure.body if isinstance(closure, ast.FunctionDef) else []
    return used(closure) - parameters - assigned(*body)


def has_jumps(suite: Iterable[ast.AST]) -> bool:
    """Whether a `break` or `continue` leaves these statements."""
    return any(
        isinstance(node, ast.Break | ast.Continue)
        or (
            not isinstance(node, ast.For | ast.While | ast.FunctionDef)
            and has_jumps(ast.iter_child_nodes(node))
        )
        for node in suite
    )
