"""Python's scopes: which names each binds, and which it reads."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(eq=False)
class Scope:
    """A module, function, lambda, class or comprehension. `statements` leaves out those of inner scopes."""

    node: ast.AST
    parent: "Scope | None"
    bound: set[str] = field(default_factory=set)
    reads: list[ast.Name] = field(default_factory=list)
    statements: list[ast.stmt] = field(default_factory=list)

    def chain(self) -> Iterator["Scope"]:
        """Yield the scopes whose names are visible here, innermost first. Methods cannot see a class's."""
        scope: Scope | None = self
        while scope:
            if scope is self or not isinstance(scope.node, ast.ClassDef):
                yield scope
            scope = scope.parent


def find_scopes(root: ast.AST, lazy_annotations: bool = False) -> list[Scope]:
    """Return every scope in `root`, each after the one around it. `import *` binds the name `*`."""
    scopes = [Scope(root, None)]
    pending = [(root, scopes[0])]

    def visit(nodes: Iterable[ast.AST | None], scope: Scope) -> None:
        pending.extend((node, scope) for node in reversed(list(nodes)) if node)

    def enter(node: ast.AST, parent: Scope) -> Scope:
        scopes.append(Scope(node, parent))
        return scopes[-1]

    while pending:
        node, scope = pending.pop()
        if isinstance(node, ast.stmt):
            scope.statements.append(node)
        scope.bound.update(_binds(node))
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                inner, arguments = enter(node, scope), node.args
                named = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
                named += filter(None, (arguments.vararg, arguments.kwarg))
                inner.bound.update(parameter.arg for parameter in named)
                visit([node.body] if isinstance(node, ast.Lambda) else node.body, inner)
                visit(
                    [*arguments.defaults, *arguments.kw_defaults, *getattr(node, "decorator_list", ())], scope
                )
                if not lazy_annotations:
                    visit(
                        [*(parameter.annotation for parameter in named), getattr(node, "returns", None)],
                        scope,
                    )
            case ast.ClassDef():
                visit(node.body, enter(node, scope))
                visit([*node.decorator_list, *node.bases, *node.keywords], scope)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                first = node.generators[0]
                parts = [part for part in ast.iter_child_nodes(node) if part is not first]
                visit([*parts, first.target, *first.ifs], enter(node, scope))
                visit([first.iter], scope)
            case ast.NamedExpr():
                owner = scope
                while isinstance(owner.node, _COMPREHENSIONS) and owner.parent:
                    owner = owner.parent
                visit([node.target], owner)
                visit([node.value], scope)
            case ast.AnnAssign():  # Python never evaluates the annotation of a local variable
                visit([node.target, node.value], scope)
            case ast.AugAssign(target=ast.Name() as target):  # this needs a value that was bound elsewhere
                scope.reads.append(target)
                visit([node.value], scope)
            case ast.Global(names=names):
                scopes[0].bound.update(names)
            case ast.Name(ctx=ast.Load() | ast.Del()):
                scope.reads.append(node)
            case _:
                visit(ast.iter_child_nodes(node), scope)
    return scopes


def _binds(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.MatchMapping(rest=str(name)):
            return [name]
        case ast.alias():
            return [node.asname or node.name.partition(".")[0]]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar() if node.name:
            return [node.name]
    return []
