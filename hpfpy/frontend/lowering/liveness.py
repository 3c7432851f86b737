"""Which variables of a simplified function may still be read, at each statement."""

import ast
from collections.abc import Callable, Iterable
from functools import lru_cache

from hpfpy_runtime.rewriting.control import LOOPS, SCOPES, Suite, is_hidden, own_nodes, suites

Names = frozenset[str]
_CONSUMERS = frozenset({"sum", "min", "max", "any", "all", "tuple", "list"})
_NONE: Names = frozenset()


@lru_cache(maxsize=4096)
def used(*nodes: ast.AST) -> Names:
    """The names that they read, less the own variables of the functions in them."""
    found, pending = set[str](), list(nodes)
    while pending:
        match node := pending.pop():
            case ast.FunctionDef() | ast.Lambda():
                found |= captured(node)
                pending += _at_once(node)
                continue
            case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)):
                found.add(name)
        pending += ast.iter_child_nodes(node)
    return frozenset(found)


@lru_cache(maxsize=4096)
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
            case ast.MatchMapping(rest=str(name)):
                found.add(name)
    return frozenset(found)


def declared(*nodes: ast.AST) -> Names:
    """The names in `global` and `nonlocal` statements."""
    found = (n for n in own_nodes(*nodes) if isinstance(n, ast.Global | ast.Nonlocal))
    return frozenset(name for statement in found for name in statement.names)


def local_names(function: ast.FunctionDef | ast.Lambda) -> Names:
    body = _body(function)
    parameters = {n.arg for n in ast.iter_child_nodes(function.args) if isinstance(n, ast.arg)}
    return (assigned(*body) | parameters) - declared(*body)


def captured(*nodes: ast.AST) -> Names:
    """The names that the functions, classes and generators made by `nodes` can use at any later time."""
    found: set[str] = set()
    inside = list(own_nodes(*nodes))
    consumers = _CONSUMERS - assigned(*nodes)
    calls = (n for n in inside if isinstance(n, ast.Call) and getattr(n.func, "id", "") in consumers)
    consumed = {call.args[0] for call in calls if len(call.args) == 1}
    unpacking = (n for n in inside if isinstance(n, ast.Assign) and isinstance(n.targets[0], ast.Tuple))
    consumed |= {node.value for node in unpacking if len(node.targets) == 1}
    for node in inside:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            body = _body(node)
            own = local_names(node) - _passed_over(node)
            found |= (_named_at_once(*body) | captured(*body)) - own | captured(*_at_once(node))
        elif isinstance(node, ast.ClassDef):
            found |= captured(*_at_once(node))
        elif isinstance(node, (*SCOPES, ast.GeneratorExp)) and node not in consumed:
            found |= used(node)
    return frozenset(found)


def _passed_over(function: ast.AST) -> set[str]:
    """The names that code inside a function may look up among the globals, though it has such variables."""
    inside = list(ast.walk(function))
    found = {name for node in inside if isinstance(node, ast.Global) for name in node.names}
    return found.union(*(assigned(*node.body) for node in inside if isinstance(node, ast.ClassDef)))


def _at_once(scope: ast.AST) -> list[ast.AST]:
    """The parts of a function or class that run as it is defined."""
    later = [] if isinstance(scope, ast.ClassDef) else _body(scope)
    return [part for part in ast.iter_child_nodes(scope) if part not in later]


def _body(function: ast.AST) -> list[ast.AST]:
    return body if isinstance(body := getattr(function, "body", []), list) else [body]


def _named_at_once(*nodes: ast.AST) -> set[str]:
    inside = list(own_nodes(*nodes))
    parts = [part for node in inside if isinstance(node, SCOPES) for part in _at_once(node)]
    return {n.id for n in inside if isinstance(n, ast.Name)} | (_named_at_once(*parts) if parts else set())


class Liveness:
    """`before[s]` and `after[s]` are live around statement `s`, and `head[loop]` between its iterations.

    For a statement inside `try` or `with`, `handled[s]` is live if compiled code raises an error there.
    `catches` tells after which of those blocks the program may then go on.
    """

    def __init__(
        self, body: Suite, always: Iterable[str], catches: Callable[[ast.stmt], bool] = bool
    ) -> None:
        self.catches = catches
        self.before: dict[ast.stmt, Names] = {}
        self.after: dict[ast.stmt, Names] = {}
        self.head: dict[ast.stmt, Names] = {}
        self.handled: dict[ast.stmt, Names] = {}
        self._suite(body, _NONE, None, frozenset(always))

    def _suite(self, suite: Suite, live: Names, loop: ast.stmt | None, always: Names) -> Names:
        for statement in reversed(suite):
            self.after[statement] = live = live | always
            self.before[statement] = live = self._before(statement, live, loop, always) | always
        return live

    def _before(self, s: ast.stmt, live: Names, loop: ast.stmt | None, always: Names) -> Names:
        match s:
            case ast.Break() if loop:
                return self.after[loop]
            case ast.Continue() if loop:
                return self.head[loop]
            case ast.Raise() | ast.Return() | ast.Assert():
                return used(s)
            case ast.If():
                return used(s.test).union(
                    *(self._suite(arm, live, loop, always) for arm in (s.body, s.orelse))
                )
            case ast.For() | ast.While():
                target, source = ([s.target], used(s.iter)) if isinstance(s, ast.For) else ([], _NONE)
                cursor = frozenset(name for name in source if name.startswith(".cursor"))
                head = self.head.get(s, _NONE) | cursor | (live if target else always)
                while True:
                    self.head[s] = head
                    head |= self._suite(s.body, head, s, always) - assigned(*target) | used(*target)
                    if head == self.head[s]:
                        return head | source
            case ast.Assign(targets=targets):
                return live - assigned(*targets) | used(s)
            case ast.AnnAssign(value=ast.expr()):
                return live - assigned(s.target) | used(s)
        if not suites(s):
            return live | used(s)
        # An exception can take control from anywhere in a block to any other, or past them all.
        jumps = self.after[loop] | self.head[loop] if loop else _NONE
        handlers = [*getattr(s, "handlers", ()), *getattr(s, "finalbody", ()), *getattr(s, "items", ())]
        anywhere = always | live | _awaited(*handlers) | (jumps if has_jumps([s]) else _NONE)
        following = live | _awaited(*getattr(s, "orelse", ()))
        blocks = [self._suite(getattr(*place), following, loop, anywhere) for place in suites(s)]
        caught = anywhere if self.catches(s) else _awaited(*getattr(s, "finalbody", ()))
        for inner in own_nodes(*getattr(s, "body", ())):
            if isinstance(inner, ast.stmt) and caught:
                self.handled[inner] = self.handled.get(inner, _NONE) | caught
        entered = frozenset().union(*blocks) - assigned(*getattr(s, "items", ()))
        return anywhere | entered | (_awaited(s) | used(s.subject) if isinstance(s, ast.Match) else _NONE)


def _awaited(*blocks: ast.AST) -> Names:
    """What whole statements may read from before them. Their own temporaries they assign first."""
    return used(*blocks) - {name for name in assigned(*blocks) if is_hidden(name)}


def has_jumps(suite: Iterable[ast.AST]) -> bool:
    """Whether a `break` or `continue` leaves these statements."""
    return any(map(_jumps, suite))


@lru_cache(maxsize=4096)
def _jumps(node: ast.AST) -> bool:
    if isinstance(node, (*LOOPS, *SCOPES, ast.expr)):
        return False
    return isinstance(node, ast.Break | ast.Continue) or has_jumps(ast.iter_child_nodes(node))
