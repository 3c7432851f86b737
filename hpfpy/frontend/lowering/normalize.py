"""Rewrite a function, in place, into the few control structures that lowering knows.

Afterwards it has one `return`, at the end; loops have no `else`; every `while` is `while True`;
and there is no `assert`. The result is still Python, so any statement can go to the interpreter.
"""

import ast
from collections.abc import Iterator

RESULT, DONE = "__result", "__done"
_LOOPS = (ast.For, ast.While)
Suite = list[ast.stmt]


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """Walk the trees, but not into the functions and classes that they define."""
    for root in roots:
        yield root
        if not isinstance(root, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            yield from own_nodes(*ast.iter_child_nodes(root))


def _parse(text: str, at: ast.AST) -> ast.stmt:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement


def _unless(test: ast.expr, body: Suite, at: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.If(ast.copy_location(ast.UnaryOp(ast.Not(), test), test), body, []), at)


def _on(test: str, body: Suite, at: ast.stmt) -> ast.stmt:
    statement = _parse(f"if {test}: pass", at)
    assert isinstance(statement, ast.If)
    statement.body = body
    return statement


def _suites(statement: ast.AST) -> list[tuple[ast.AST, str]]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    holders = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [
        (h, field) for h in holders for field in ("body", "orelse", "finalbody") if getattr(h, field, None)
    ]


def _has_return(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in own_nodes(statement))


def _always_leaves(suite: Suite) -> bool:
    last = suite[-1] if suite else None
    if isinstance(last, ast.If):
        return _always_leaves(last.body) and _always_leaves(last.orelse)
    return isinstance(last, ast.Return | ast.Raise)


def _is_errstate(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.With) and all(
        item.optional_vars is None
        and ast.unparse(item.context_expr).startswith(("np.errstate(", "numpy.errstate("))
        for item in statement.items
    )


def _factors(loop: ast.For, count: int) -> list[ast.expr]:
    """The ranges of a loop over `itertools.product` or `np.ndindex`, if a nest of loops does the same."""
    inside = list(own_nodes(loop))
    changed = {n.id for n in inside if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
    if not isinstance(call := loop.iter, ast.Call) or call.keywords or loop.orelse:
        return []
    steady = (ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load)
    for node in (n for argument in call.args for n in ast.walk(argument)):
        if getattr(node, "id", None) in changed or not (isinstance(node, steady) or _is_size(node)):
            return []
    name, texts = ast.unparse(call.func), [ast.unparse(argument) for argument in call.args]
    if name == "np.ndindex":
        extents = [f"{texts[0]}[{k}]" for k in range(count)] if len(texts) == 1 else texts
        texts = [f"range({extent})" for extent in extents]
    plain = name in ("np.ndindex", "itertools.product") and all(text.startswith("range(") for text in texts)
    if not plain or len(texts) != count or any(isinstance(node, ast.Break) for node in inside):
        return []
    return [statement.value for text in texts if isinstance(statement := _parse(text, loop), ast.Expr)]


def _is_size(node: ast.AST) -> bool:
    match node:
        case (
            ast.Attribute(attr="shape")
            | ast.Subscript(ast.Attribute(attr="shape"))
            | ast.Call(ast.Name("range" | "len"))
        ):
            return True
    return False


class _Normalizer:
    """`replaced` maps a statement that is gone to the one that takes over its directives."""

    def __init__(self) -> None:
        self.replaced: dict[ast.stmt, ast.stmt] = {}
        self.flags = 0

    def flag(self, stem: str) -> str:
        self.flags += 1
        return f"__{stem}{self.flags}"

    def simplify(self, suite: Suite) -> Suite:
        result: Suite = []
        for statement in suite:
            for holder, field in _suites(statement):
                setattr(holder, field, self.simplify(getattr(holder, field)))
            new = self.statement(statement)
            if statement not in new:
                self.replaced[statement] = new[0]
            result += new
        return result

    def statement(self, s: ast.stmt) -> Suite:
        match s:
            case ast.With() if _is_errstate(s):  # Compiled code gives no floating-point warnings anyway.
                return s.body
            case ast.Assert():
                error = _parse("raise AssertionError()", s)
                assert isinstance(error, ast.Raise) and isinstance(error.exc, ast.Call)
                error.exc.args = [s.msg] if s.msg else []
                return [_unless(s.test, [error], s)]
            case ast.For(target=ast.Tuple(targets)) if ranges := _factors(s, len(targets)):
                for target, iterable in reversed(list(zip(targets, ranges, strict=True))[1:]):
                    s.body = [ast.copy_location(ast.For(target, iterable, s.body, []), s)]
                s.target, s.iter = targets[0], ranges[0]
            case ast.For() | ast.While():
                return self.loop(s)
            case ast.FunctionDef():
                self.function(s)
        return [s]

    def loop(self, loop: ast.For | ast.While) -> Suite:
        before: Suite = []
        after: Suite = []
        if loop.orelse:
            finished = self.flag("finished")
            self.before_breaks(loop, f"{finished} = False")
            before, after = [_parse(f"{finished} = True", loop)], [_on(finished, loop.orelse, loop)]
            loop.orelse = []
        if isinstance(loop, ast.While) and not (isinstance(loop.test, ast.Constant) and loop.test.value):
            loop.body.insert(0, _unless(loop.test, [_parse("break", loop)], loop))
            loop.test = ast.copy_location(ast.Constant(True), loop)
        return [*before, loop, *after]

    def before_breaks(self, statement: ast.AST, text: str) -> None:
        for holder, field in _suites(statement):
            if field == "orelse" and isinstance(statement, _LOOPS):
                continue
            suite: Suite = []
            for inner in getattr(holder, field):
                if isinstance(inner, ast.Break):
                    suite.append(_parse(text, inner))
                elif not isinstance(inner, _LOOPS):
                    self.before_breaks(inner, text)
                suite.append(inner)
            setattr(holder, field, suite)

    def hoist_raises(self, suite: Suite, pending: list[tuple[str, ast.stmt]] | None) -> Suite:
        """Move each `raise` that formats a message out of its `for` loops, which can then be all C."""
        result: Suite = []
        for s in suite:
            inside: list[tuple[str, ast.stmt]] = []
            if isinstance(s, ast.Raise) and pending is not None and _formats(s):
                pending.append((self.flag("failed"), s))
                result += [_parse(f"{pending[-1][0]} = True", s), _parse("break", s)]
                continue
            if isinstance(s, ast.If):
                s.body, s.orelse = self.hoist_raises(s.body, pending), self.hoist_raises(s.orelse, pending)
            elif isinstance(s, _LOOPS):
                s.body = self.hoist_raises(
                    s.body, inside if isinstance(s, ast.For) or pending is not None else None
                )
            if pending is None:
                result += [_parse(f"{flag} = False", error) for flag, error in inside]
                result += [s, *(_on(flag, [error], error) for flag, error in inside)]
            else:
                result += [s, *(_on(flag, [_parse("break", s)], s) for flag, _ in inside)]
                pending += inside
        return result

    def single_exit(self, suite: Suite, in_loop: bool) -> Suite:
        for k, s in enumerate(suite):
            if not _has_return(s):
                continue
            rest = suite[k + 1 :]
            if isinstance(s, ast.Return):
                result = _parse(f"{RESULT} = None", s)
                assert isinstance(result, ast.Assign)
                result.value = s.value or result.value
                self.replaced[s] = result
                return [*suite[:k], result, _parse(f"{DONE} = True", s), *[_parse("break", s)] * in_loop]
            if isinstance(s, ast.If) and not in_loop and (_always_leaves(s.body) or _always_leaves(s.orelse)):
                (s.orelse if _always_leaves(s.body) else s.body).extend(rest)
                rest = []
            for holder, field in _suites(s):
                setattr(
                    holder, field, self.single_exit(getattr(holder, field), in_loop or isinstance(s, _LOOPS))
                )
            rest = self.single_exit(rest, in_loop)
            if in_loop:
                return [
                    *suite[: k + 1],
                    *[_on(DONE, [_parse("break", s)], s)] * isinstance(s, _LOOPS),
                    *rest,
                ]
            return [*suite[: k + 1], *[_on(f"not {DONE}", rest, s)] * bool(rest)]
        return suite

    def function(self, function: ast.FunctionDef) -> None:
        last = function.body[-1]
        body = self.hoist_raises(self.simplify(function.body), None)
        if not _always_leaves(body):
            body.append(_parse("return", last))
        body = self.single_exit(body, in_loop=False)
        function.body = [_parse(f"{DONE} = False", function), *body, _parse(f"return {RESULT}", last)]


def _formats(statement: ast.Raise) -> bool:
    call = statement.exc
    return isinstance(call, ast.Call) and not all(isinstance(arg, ast.Constant) for arg in call.args)


def normalize(function: ast.FunctionDef) -> dict[ast.stmt, ast.stmt]:
    """Normalize the function and those inside it. Return which statements were replaced by which."""
    normalizer = _Normalizer()
    normalizer.function(function)
    return normalizer.replaced
