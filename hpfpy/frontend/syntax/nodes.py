"""The `ast` node that each rule of `python.lark` stands for.

A rule's function gets the values of its parts, without punctuation and keywords, and None for a missing
`[part]`. Names arrive as strings. The parser gives each new node its place.
"""

import ast
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hpfpy.frontend.syntax.places import Malformed, Place, newer_node

Block = list[ast.stmt]

_BINARY: dict[str, type[ast.operator]] = {
    "+": ast.Add, "-": ast.Sub, "*": ast.Mult, "@": ast.MatMult, "/": ast.Div, "//": ast.FloorDiv,
    "%": ast.Mod, "**": ast.Pow, "<<": ast.LShift, ">>": ast.RShift,
    "&": ast.BitAnd, "|": ast.BitOr, "^": ast.BitXor,
}  # fmt: skip
_UNARY: dict[str, type[ast.unaryop]] = {"+": ast.UAdd, "-": ast.USub, "~": ast.Invert, "not": ast.Not}
_COMPARISONS: dict[str, type[ast.cmpop]] = {
    "<": ast.Lt, ">": ast.Gt, "==": ast.Eq, "!=": ast.NotEq, "<=": ast.LtE, ">=": ast.GtE,
    "in": ast.In, "not in": ast.NotIn, "is": ast.Is, "is not": ast.IsNot,
}  # fmt: skip


# ---- Targets


def _target(node: ast.expr, context: type[ast.expr_context] = ast.Store) -> Any:
    """Turn an expression into the target of an assignment or deletion."""
    match node:
        case ast.Name() | ast.Attribute() | ast.Subscript():
            pass
        case ast.Tuple(elts=elements) | ast.List(elts=elements):
            for element in elements:
                _target(element, context)
        case ast.Starred(value=value) if context is ast.Store:
            _target(value)
        case _:
            verb = "assign to" if context is ast.Store else "delete"
            if isinstance(node, ast.Call):
                raise Malformed(f"cannot {verb} a call", node, "subscripts take square brackets: `a[i]`")
            hint = "a target is a name, an element or an attribute; to compare, write `==`"
            raise Malformed(f"cannot {verb} this expression", node, hint)
    node.ctx = context()
    return node


def _single_target(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple | ast.List | ast.Starred):
        raise Malformed("this statement takes a single target", node, "write one statement for each")
    return _target(node)


def _annotated(place: Place, target: ast.expr, annotation: ast.expr, value: ast.expr | None) -> ast.AnnAssign:
    simple = isinstance(target, ast.Name) and Place.of(target)[:2] == place[:2]  # not in parentheses
    return ast.AnnAssign(_single_target(target), annotation, value, int(simple))


# ---- Definitions and calls


class _Parameter(NamedTuple):
    mark: str | None  # `*`, `**` or `/`
    name: ast.arg | None
    default: ast.expr | None


def _parameters(place: Place, *parameters: _Parameter) -> ast.arguments:
    result = _no_parameters()
    starred = False
    for mark, name, default in parameters:
        fits = result.kwarg is None and (mark is None or default is None)
        if name and isinstance(name.annotation, ast.Starred) and mark != "*":
            fits = False
        if mark == "/":
            fits &= name is None and bool(result.args) and not result.posonlyargs and not starred
            result.posonlyargs, result.args = result.args, []
        elif mark == "*":
            fits &= not starred
            starred, result.vararg = True, name
        elif mark == "**":
            fits &= name is not None
            result.kwarg = name
        elif name and starred:
            result.kwonlyargs.append(name)
            result.kw_defaults.append(default)
        elif name:
            result.args.append(name)
            if default:
                result.defaults.append(default)
            elif result.defaults:
                message = f"parameter `{name.arg}` has no default, but follows one that has"
                raise Malformed(message, name, "give it a default, or move it forward")
        if not fits:
            raise Malformed(
                "invalid parameter list", name or place, "the order is `a, /, b=1, *args, c, **more`"
            )
    if starred and not result.vararg and not result.kwonlyargs:
        raise Malformed("a bare `*` needs named parameters after it", place, "remove the `*`")
    return result


def _no_parameters() -> ast.arguments:
    return ast.arguments([], [], None, [], [], None, [])


def _function(
    is_async: str | None,
    name: str,
    types: list[ast.AST] | None,
    parameters: ast.arguments | None,
    returns: ast.expr | None,
    body: Block,
) -> ast.stmt:
    kind: Any = ast.AsyncFunctionDef if is_async else ast.FunctionDef
    return _generic(kind(name, parameters or _no_parameters(), body, [], returns, None), types)


def _class(
    name: str,
    types: list[ast.AST] | None,
    arguments: tuple[list[ast.expr], list[ast.keyword]] | None,
    body: Block,
) -> ast.stmt:
    bases, keywords = arguments or ([], [])
    return _generic(ast.ClassDef(name, bases, keywords, body, []), types)


def _generic(definition: ast.stmt, types: list[ast.AST] | None) -> ast.stmt:
    if "type_params" in definition._fields:  # from Python 3.12
        vars(definition)["type_params"] = types or []
    return definition


def _type_parameter(kind: str, place: Place, *fields: Any) -> Any:
    node = newer_node(kind, place, *fields[:-1])
    if "default_value" in node._fields:  # from Python 3.13
        node.default_value = fields[-1]
    return node


def _type_alias(place: Place, name: ast.Name, types: list[ast.AST] | None, value: ast.expr) -> Any:
    return newer_node("TypeAlias", place, _target(name), types or [], value)


def _decorated(*parts: Any) -> Any:
    *decorators, definition = parts
    definition.decorator_list = decorators
    return definition


def _arguments(*arguments: ast.expr | ast.keyword) -> tuple[list[ast.expr], list[ast.keyword]]:
    positional: list[ast.expr] = []
    keywords: list[ast.keyword] = []
    for argument in arguments:
        if isinstance(argument, ast.keyword):
            keywords.append(argument)
        elif keywords and (not isinstance(argument, ast.Starred) or any(k.arg is None for k in keywords)):
            raise Malformed("a positional argument follows a keyword argument", argument, "move it forward")
        else:
            positional.append(argument)
    return positional, keywords


def _call(function: ast.expr, arguments: Any) -> ast.Call:
    if isinstance(arguments, ast.GeneratorExp):
        return ast.Call(function, [arguments], [])
    return ast.Call(function, *arguments)


# ---- Compound statements


def _if(test: ast.expr, body: Block, rest: ast.If | Block | None) -> ast.If:
    return ast.If(test, body, [rest] if isinstance(rest, ast.If) else rest or [])


def _for(
    is_async: str | None, target: ast.expr, values: ast.expr, body: Block, rest: Block | None
) -> ast.stmt:
    return (ast.AsyncFor if is_async else ast.For)(_target(target), values, body, rest or [], None)


def _try(body: Block, handlers: Any, rest: Block | None, final: Block | None) -> Any:
    kind, clauses = handlers
    return kind(body, clauses, rest or [], final or [])


def _handler(caught: tuple[ast.expr, str | None] | None, body: Block) -> ast.ExceptHandler:
    kind, name = caught or (None, None)
    return ast.ExceptHandler(kind, name, body)


def _origin(*parts: str | None) -> tuple[str | None, int]:
    """Return the module and the level of a `from`."""
    return parts[-1], (parts[0] or "").count(".") if len(parts) == 2 else 0


# ---- Patterns


def _capture(name: str) -> str | None:
    return None if name == "_" else name


def _value_pattern(value: ast.expr) -> ast.pattern:
    if isinstance(value, ast.Name):
        return ast.MatchAs(None, _capture(value.id))
    if isinstance(value, ast.Constant) and (value.value is None or isinstance(value.value, bool)):
        return ast.MatchSingleton(value.value)
    return ast.MatchValue(_pattern_literal(value))


def _pattern_literal(value: ast.expr) -> ast.expr:
    """Refuse what the grammar takes for a literal in a pattern, and Python does not."""
    if isinstance(value, ast.BinOp):
        real, imaginary = ast.literal_eval(value.left), ast.literal_eval(value.right)
        if isinstance(imaginary, complex) and not isinstance(real, complex):
            return value
    elif not isinstance(value, ast.Name | ast.JoinedStr):
        return value
    raise Malformed("a pattern cannot compute a value", value, "use a literal, or compare in an `if` guard")


def _mapping_pattern(place: Place, *items: list[Any]) -> ast.MatchMapping:
    pairs = list(items)
    rest = pairs.pop()[0] if pairs and len(pairs[-1]) == 1 else None
    if rest == "_" or any(len(pair) == 1 for pair in pairs):
        raise Malformed(
            "misplaced `**` in a mapping pattern", place, "put it last, with a name other than `_`"
        )
    return ast.MatchMapping(
        [_pattern_literal(key) for key, _ in pairs], [pattern for _, pattern in pairs], rest
    )


def _as_pattern(pattern: ast.pattern, name: str) -> ast.MatchAs:
    if name == "_":
        raise Malformed("a pattern cannot be bound to `_`", pattern, "remove `as _`")
    return ast.MatchAs(pattern, name)


def _class_pattern(kind: ast.expr, *items: list[Any]) -> ast.MatchClass:
    node = ast.MatchClass(kind, [], [], [])
    for *name, pattern in items:
        if node.kwd_attrs and not name:
            raise Malformed("a positional pattern follows a keyword pattern", pattern, "move it forward")
        node.kwd_attrs += name
        (node.kwd_patterns if name else node.patterns).append(pattern)
    return node


def _all(*parts: Any) -> list[Any]:
    return list(parts)


def _only(part: Any) -> Any:
    return part


# These rules stand for their own text, such as `not in`.
SPELLED = frozenset(
    {"async", "dots", "minus", "parameter_mark"}
    | {f"{kind}_operator" for kind in ("augmented", "not", "comparison", "or", "xor", "and", "shift")}
    | {f"{kind}_operator" for kind in ("sum", "product", "sign", "power")}
)

# These get their place as a first argument.
PLACED: dict[str, Callable[..., Any]] = {
    "annotated_assign": _annotated,
    "parameters": _parameters,
    "mapping_pattern": _mapping_pattern,
    "type_alias": _type_alias,
    "type_variable": partial(_type_parameter, "TypeVar"),
    "type_tuple": partial(_type_parameter, "TypeVarTuple"),
    "type_signature": partial(_type_parameter, "ParamSpec"),
}

RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("fragment", "initializer", "cause", "as_name", "else_block", "finally_block"), _only),
    **dict.fromkeys(("decorator", "returns", "default", "bound", "step", "filter", "condition"), _only),
    **dict.fromkeys(("block", "with_items", "caught", "mapping_item", "class_item", "pair"), _all),
    "type_parameters": _all,
    "type_bound": _only,
    "star_default": _only,
    "module": lambda *body: ast.Module(list(body), []),
    # Simple statements
    "expression_statement": ast.Expr,
    "assign": lambda *parts: ast.Assign([_target(target) for target in parts[:-1]], parts[-1], None),
    "augmented_assign": lambda target, op, value: ast.AugAssign(
        _single_target(target), _BINARY[op[:-1]](), value
    ),
    "delete": lambda *targets: ast.Delete([_target(target, ast.Del) for target in targets]),
    "pass_statement": ast.Pass,
    "break_statement": ast.Break,
    "continue_statement": ast.Continue,
    "return_statement": ast.Return,
    "raise_statement": lambda error=None, cause=None: ast.Raise(error, cause),
    "assert_statement": lambda test, message=None: ast.Assert(test, message),
    "global_statement": lambda *names: ast.Global(list(names)),
    "nonlocal_statement": lambda *names: ast.Nonlocal(list(names)),
    "import_statement": lambda *aliases: ast.Import(list(aliases)),
    "import_from": lambda origin, *aliases: ast.ImportFrom(origin[0], list(aliases), origin[1]),
    "dotted_name": lambda *names: ".".join(names),
    "origin": _origin,
    "alias": ast.alias,
    "star_alias": lambda: ast.alias("*", None),
    # Compound statements
    "if_statement": _if,
    "while_statement": lambda test, body, rest: ast.While(test, body, rest or []),
    "for_statement": _for,
    "with_statement": lambda is_async, items, body: (ast.AsyncWith if is_async else ast.With)(
        items, body, None
    ),
    "with_item": lambda manager, target=None: ast.withitem(manager, target and _target(target)),
    "try_statement": _try,
    "try_finally": lambda body, final: ast.Try(body, [], [], final),
    "handlers": lambda *clauses: (ast.Try, list(clauses)),
    "group_handlers": lambda *clauses: (ast.TryStar, list(clauses)),
    "handler": _handler,
    "caught_several": lambda kinds: (kinds, None),
    "decorated": _decorated,
    "function": _function,
    "class_definition": _class,
    "parameter": _Parameter,
    "separator": lambda mark: _Parameter(mark, None, None),
    "parameter_name": lambda name, annotation=None: ast.arg(name, annotation, None),
    # Patterns
    "match_statement": lambda subject, *cases: ast.Match(subject, list(cases)),
    "case": ast.match_case,
    "sequence_pattern": lambda *patterns: ast.MatchSequence(list(patterns)),
    "star_pattern": lambda name: ast.MatchStar(_capture(name)),
    "as_pattern": _as_pattern,
    "or_pattern": lambda *patterns: ast.MatchOr(list(patterns)),
    "value_pattern": _value_pattern,
    "class_pattern": _class_pattern,
    # Operators
    "starred": lambda value: ast.Starred(value, ast.Load()),
    "yield": ast.Yield,
    "yield_from": ast.YieldFrom,
    "named_expression": lambda name, value: ast.NamedExpr(_target(name), value),
    "conditional": lambda body, test, rest: ast.IfExp(test, body, rest),
    "lambda_expression": lambda parameters, body: ast.Lambda(parameters or _no_parameters(), body),
    "disjunction": lambda *values: ast.BoolOp(ast.Or(), list(values)),
    "conjunction": lambda *values: ast.BoolOp(ast.And(), list(values)),
    "comparison": lambda left, *rest: ast.Compare(
        left, [_COMPARISONS[op]() for op in rest[::2]], list(rest[1::2])
    ),
    "binary": lambda left, op, right: ast.BinOp(left, _BINARY[op](), right),
    "unary": lambda op, operand: ast.UnaryOp(_UNARY[op](), operand),
    "await_expression": ast.Await,
    # Primaries
    "attribute": lambda value, name: ast.Attribute(value, name, ast.Load()),
    "call": _call,
    "arguments": _arguments,
    "keyword": ast.keyword,
    "keywords": lambda value: ast.keyword(None, value),
    "subscript": lambda value, index: ast.Subscript(value, index, ast.Load()),
    "slice": ast.Slice,
    "name": lambda name: ast.Name(name, ast.Load()),
    "ellipsis": lambda: ast.Constant(...),
    "group": _only,
    "tuple": lambda *elements: ast.Tuple(list(elements), ast.Load()),
    "list": lambda *elements: ast.List(list(elements), ast.Load()),
    "set": lambda *elements: ast.Set(list(elements)),
    "dict": lambda *entries: ast.Dict([key for key, _ in entries], [value for _, value in entries]),
    "unpacked_entry": lambda value: (None, value),
    "generator": lambda element, *clauses: ast.GeneratorExp(element, list(clauses)),
    "list_comprehension": lambda element, *clauses: ast.ListComp(element, list(clauses)),
    "set_comprehension": lambda element, *clauses: ast.SetComp(element, list(clauses)),
    "dict_comprehension": lambda pair, *clauses: ast.DictComp(pair[0], pair[1], list(clauses)),
    "clause": lambda is_async, target, values, *filters: ast.comprehension(
        _target(target), values, list(filters), int(bool(is_async))
    ),
}
