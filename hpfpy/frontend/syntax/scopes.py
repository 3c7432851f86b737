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
    holds_types: bool = False
    """Whether this is the scope of the type parameters of a definition. `node` is then the first of them."""

    def chain(self) -> Iterator["Scope"]:
        """Yield the scopes whose names are visible here, innermost first. Methods cannot see a class's."""
        scope: Scope | None = self
        while scope:
            adjacent = scope is self or (self.holds_types and scope is self.parent)
            if adjacent or not isinstance(scope.node, ast.ClassDef):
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

    def with_types(node: ast.AST, scope: Scope) -> Scope:
        """Bounds and defaults are evaluated on demand, so they read nothing here."""
        types = getattr(node, "type_params", ())
        if types:
            scopes.append(Scope(types[0], scope, {parameter.name for parameter in types}, holds_types=True))
        return scopes[-1] if types else scope

    while pending:
        node, scope = pending.pop()
        if isinstance(node, ast.stmt):
            scope.statements.append(node)
        scope.bound.update(_binds(node))
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                typed = with_types(node, scope)
                inner, arguments = enter(node, typed), node.args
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
                        typed,
                    )
            case ast.ClassDef():
                typed = with_types(node, scope)
                visit(node.body, enter(node, typed))
                visit([*node.bases, *node.keywords], typed)
                visit(node.decorator_list, scope)
            case _ if type(node).__name__ == "TypeAlias":  # Its value is evaluated on demand.
                visit([vars(node)["name"]], scope)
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
