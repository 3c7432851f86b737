"""A function as numbered steps, each of which does one thing to variables and constants.

A stretch can begin and end at any step, so the array arithmetic on both sides of a call that only Python
can make is still compiled. The order of evaluation is Python's. The runtime and the compiler each derive the
steps from the source, and name them to each other by their positions.
"""

import ast
import copy
from collections.abc import Iterator, Sequence
from itertools import count

from hpfpy_runtime.rewriting.control import (
    Suite,
    assign,
    changed,
    detached,
    load,
    own_nodes,
    placed,
    simplify,
    suites,
    unless,
)

Routine = ast.FunctionDef | ast.Lambda | ast.Module
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
RESULT, CURSOR = ".result", ".cursor"


class End(ast.Pass):
    """Closes a block of a `try`, `with` or `match`, which no stretch leaves."""


class Steps:
    """`body` ends in a `return`, and each loop in a `continue`. `source` has the statements as written.

    `wholes` has, by its first step, each statement that was taken apart, with the number of its steps. That
    of an `if` or `for` has the test or iterable as written, and the blocks of the last step. `origins` gives
    each step's statement, `openers` has the first step of each, and `plain` each loop's body before it was
    taken apart. `spent` lists the temporaries that are dead after a step.
    """

    def __init__(self, routine: Routine) -> None:
        self.wholes: dict[ast.stmt, tuple[ast.stmt, int]] = {}
        self.origins: dict[ast.stmt, ast.stmt] = {}
        self.openers: set[ast.stmt] = set()
        self.plain: dict[ast.stmt, Suite] = {}
        self.spent: dict[ast.stmt, list[str]] = {}
        self._out: Suite = []
        self._temporaries = count(1)
        self._depth = 0
        self._stem = ".t"
        if isinstance(routine, ast.Lambda):
            body: Suite = [placed(ast.Return(routine.body), routine.body)]
        else:
            last = routine.body[-1] if routine.body else ast.parse("pass").body[0]
            body = [*routine.body, _after(ast.Return(None), last)]
        self.source, self.body = body, self._suite(simplify(body))
        self.nodes = list(_numbered(self.body))
        self.positions = {node: position for position, node in enumerate(self.nodes)}

    def end(self, step: ast.stmt) -> int:
        """The position after the step and all that is inside it."""
        return self.positions[step] + sum(1 for _ in _numbered([step]))

    def _suite(self, suite: Suite) -> Suite:
        outer, self._out = (self._out, self._temporaries), []
        for statement in suite:
            first, self._temporaries = len(self._out), count(1)
            whole = self._statement(statement)
            steps = self._out[first:]
            for step in _numbered(steps):
                self.origins.setdefault(step, statement)
            self.openers.add(steps[0])
            self._find_spent(steps)
            if whole is not None and steps != [whole]:
                self.wholes[steps[0]] = (whole, len(steps))
        result = self._out
        self._out, self._temporaries = outer
        return result

    def _find_spent(self, steps: Suite) -> None:
        last: dict[str, ast.stmt] = {}
        for step in steps:
            parts = _head(step) if step is steps[-1] and suites(step) else [step]
            for node in own_nodes(*parts):
                if isinstance(node, ast.Name) and self._is_temporary(node.id):
                    last[node.id] = step
        for name, step in last.items():
            if name not in self.spent.setdefault(step, []):
                self.spent[step].append(name)

    def _is_temporary(self, name: str) -> bool:
        return name.rstrip("0123456789") in (self._stem, CURSOR, ".manager")

    def _statement(self, s: ast.stmt) -> ast.stmt | None:
        """Emit the steps, and return the statement that does the same as all of them, if there is one."""
        match s:
            case ast.Assign():
                value = self._atom(s.value, kept=len(s.targets) > 1 or not _is_name(s.targets[0]))
                for target in s.targets:
                    self._store(target, value)
            case ast.AnnAssign(value=ast.expr() as given):
                self._store(s.target, self._atom(given, kept=not _is_name(s.target)))
                self._out += [changed(s, value=None)] if _is_name(s.target) else []
                return None if _is_name(s.target) else s
            case ast.AugAssign():
                self._update(s)
            case ast.Expr():
                self._temporary(self._atom(s.value), s)
            case ast.Return():
                result = s.value or placed(ast.Constant(None), s)
                self._out += self._suite([assign(RESULT, result, s)])
                self._out.append(placed(ast.Return(load(RESULT)), s))
                return None
            case ast.Raise(exc=ast.expr() as error):
                parts = self._atoms([error, *filter(None, [s.cause])])
                self._out.append(changed(s, exc=parts[0], cause=parts[1] if s.cause else None))
                return None
            case ast.Assert(msg=ast.expr() as message):
                self._out.append(changed(s, msg=self._atom(message)))
                return None
            case ast.Delete():
                for target in s.targets:
                    self._out.append(placed(ast.Delete([self._place(target)]), s))
            case ast.If():
                test = self._truth(s.test)
                step = changed(s, test=test, body=self._suite(s.body), orelse=self._suite(s.orelse))
                self._out.append(step)
                return changed(step, test=s.test)
            case ast.For() | ast.While():
                return self._loop(s)
            case ast.With() | ast.Try() | ast.TryStar() | ast.Match():
                self._block(s)
                return s if isinstance(s, ast.With) else None
            case _:
                self._out.append(s)
        return s

    def _loop(self, s: ast.For | ast.While) -> ast.stmt:
        step, body = copy.copy(s), s.body
        self._depth += 1
        if isinstance(step, ast.For):
            cursor = f"{CURSOR}{self._depth}"
            self._out.append(assign(cursor, self._atom(step.iter), step.iter))
            step.iter = placed(load(cursor), step.iter)
            if not _is_name(step.target):
                item = f".item{self._depth}"
                body = [placed(ast.Assign([step.target], load(item)), step.target), *body]
                step.target = placed(ast.Name(item, ast.Store()), step.target)
        step.body = self._suite([*body, _after(ast.Continue(), s)])
        self._depth -= 1
        self.plain[step] = body
        self._out.append(step)
        return changed(step, iter=s.iter) if isinstance(s, ast.For) else step

    def _block(self, s: ast.With | ast.Try | ast.TryStar | ast.Match) -> None:
        step = detached(s)
        self._depth += 1
        if isinstance(step, ast.Match):
            step.subject = self._atom(step.subject, kept=True)
        elif isinstance(step, ast.With):
            (item,), manager = step.items, f".manager{self._depth}"
            self._out.append(assign(manager, self._atom(item.context_expr), item.context_expr))
            step.items = [changed(item, context_expr=placed(load(manager), item.context_expr))]
        for holder, field in suites(step):
            suite = getattr(holder, field)
            setattr(holder, field, self._suite([*suite, _after(End(), suite[-1])]))
        self._depth -= 1
        self._out.append(step)

    def _fresh(self) -> str:
        return f"{self._stem}{next(self._temporaries)}"

    def _temporary(self, value: ast.expr, at: ast.AST) -> ast.Name:
        name = self._fresh()
        self._out.append(assign(name, value, at))
        return placed(load(name), at)

    def _atom(self, node: ast.expr, kept: bool = False) -> ast.expr:
        """A variable or constant with the value. If `kept`, no later step assigns that variable."""
        if isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and not kept):
            return node
        match node:
            case ast.NamedExpr():
                value = self._atom(node.value, kept=True)
                self._store(node.target, value)
                return value
            case ast.BoolOp():
                return self._connect(node, truths=False)
            case ast.Compare(ops=[_, _, *_]):
                return self._chain(node)
            case ast.IfExp():
                test, result = self._truth(node.test), self._fresh()
                arms = self._arm(result, node.body), self._arm(result, node.orelse)
                self._out.append(placed(ast.If(test, *arms), node))
                return placed(load(result), node)
            case ast.ListComp() | ast.DictComp() if _is_loop(node):
                return self._collected(node)
        return self._temporary(self._operation(node), node)

    def _atoms(self, nodes: Sequence[ast.expr], kept: bool = False) -> list[ast.expr]:
        last = max((k for k, node in enumerate(nodes) if _may_assign(node)), default=0)
        return [self._operand(node, kept or k < last) for k, node in enumerate(nodes)]

    def _operand(self, node: ast.expr, kept: bool) -> ast.expr:
        match node:
            case ast.Starred():
                items = ast.Tuple([changed(node, value=self._atom(node.value))], ast.Load())
                return changed(node, value=self._temporary(items, node))
            case ast.Slice():
                fields = [field for field in node._fields if getattr(node, field)]
                parts = self._atoms([getattr(node, field) for field in fields], kept)
                return changed(node, **dict(zip(fields, parts, strict=True)))
            case ast.Tuple() if any(isinstance(part, ast.Slice) for part in node.elts):
                return changed(node, elts=self._atoms(node.elts, kept))
        return self._atom(node, kept)

    def _operation(self, node: ast.expr) -> ast.expr:
        """The expression on atoms. What is not taken apart stays as it is."""
        match node:
            case ast.BinOp():
                left, right = self._atoms([node.left, node.right])
                return changed(node, left=left, right=right)
            case ast.UnaryOp():
                return changed(node, operand=self._atom(node.operand))
            case ast.Compare():
                left, right = self._atoms([node.left, *node.comparators])
                return changed(node, left=left, comparators=[right])
            case ast.Attribute() | ast.Subscript():
                return self._place(node)
            case ast.Tuple() | ast.List() | ast.Set():
                return changed(node, elts=self._atoms(node.elts))
            case ast.Dict() if None not in node.keys:
                pairs = zip(filter(None, node.keys), node.values, strict=True)
                parts = self._atoms([part for pair in pairs for part in pair])
                return changed(node, keys=parts[::2], values=parts[1::2])
            case ast.Call():
                return self._call(node)
            case ast.JoinedStr():
                return changed(node, values=[self._field(part) for part in node.values])
            case ast.GeneratorExp() | ast.SetComp() | ast.ListComp() | ast.DictComp():
                first, *rest = node.generators  # Only its first iterable is evaluated outside its scope.
                return changed(node, generators=[changed(first, iter=self._atom(first.iter)), *rest])
            case ast.Yield(value=ast.expr() as value) | ast.YieldFrom(value=value):
                return changed(node, value=self._atom(value))
        return node

    def _call(self, node: ast.Call) -> ast.expr:
        callee = node.func.value if isinstance(node.func, ast.Attribute) else node.func
        first, *rest = self._atoms([callee, *node.args, *(keyword.value for keyword in node.keywords)])
        function = changed(node.func, value=first) if isinstance(node.func, ast.Attribute) else first
        named = zip(node.keywords, rest[len(node.args) :], strict=True)
        keywords = [changed(keyword, value=value) for keyword, value in named]
        return changed(node, func=function, args=rest[: len(node.args)], keywords=keywords)

    def _field(self, part: ast.expr) -> ast.expr:
        """Format one field of an f-string now, since a later one may change what it shows."""
        if not isinstance(part, ast.FormattedValue):
            return part
        value = self._atom(part.value, kept=part.format_spec is not None and _may_assign(part.format_spec))
        spec = part.format_spec and self._operation(part.format_spec)
        text = self._temporary(ast.JoinedStr([changed(part, value=value, format_spec=spec)]), part)
        return placed(ast.FormattedValue(text, -1, None), part)

    def _place(self, node: ast.expr, kept: bool = False) -> ast.expr:
        match node:
            case ast.Attribute():
                return changed(node, value=self._atom(node.value, kept))
            case ast.Subscript():
                value, key = self._atoms([node.value, node.slice], kept)
                return changed(node, value=value, slice=key)
        return node

    def _store(self, target: ast.expr, value: ast.expr) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            self._out.append(placed(ast.Assign([self._place(target)], value), target))
            return
        names = [self._fresh() for _ in target.elts]
        slots: list[ast.expr] = []
        for name, part in zip(names, target.elts, strict=True):
            slot = ast.Name(name, ast.Store())
            slots.append(ast.Starred(slot, ast.Store()) if isinstance(part, ast.Starred) else slot)
        self._out.append(placed(ast.Assign([ast.Tuple(slots, ast.Store())], value), target))
        for name, part in zip(names, target.elts, strict=True):
            self._store(part.value if isinstance(part, ast.Starred) else part, placed(load(name), part))

    def _update(self, s: ast.AugAssign) -> None:
        if _is_name(s.target) and not _may_assign(s.value):
            self._out.append(changed(s, value=self._atom(s.value)))
            return
        place = self._place(s.target, kept=_may_assign(s.value))
        old = self._temporary(changed(place, ctx=ast.Load()), s.target)
        self._out.append(changed(s, target=changed(old, ctx=ast.Store()), value=self._atom(s.value)))
        self._out.append(placed(ast.Assign([place], old), s))

    def _truth(self, node: ast.expr) -> ast.expr:
        return self._connect(node, truths=True) if isinstance(node, ast.BoolOp) else self._atom(node)

    def _arm(self, result: str, node: ast.expr) -> Suite:
        outer, self._out = self._out, []
        self._out.append(assign(result, self._atom(node), node))
        arm, self._out = self._out, outer
        return arm

    def _connect(self, node: ast.BoolOp, truths: bool) -> ast.expr:
        """`and` or `or`. In a test only `truths` matter, and each is asked for once."""
        values = node.values
        if truths:
            values = [placed(ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), v)), v) for v in values]
        result = self._temporary(self._atom(values[0]), node)
        rest = values[1] if len(values) == 2 else changed(node, values=values[1:])
        arm = self._arm(result.id, rest)
        arms = (arm, []) if isinstance(node.op, ast.And) else ([placed(ast.Pass(), node)], arm)
        self._out.append(placed(ast.If(result, *arms), node))
        return result

    def _chain(self, node: ast.Compare) -> ast.expr:
        left, middle = self._atoms([node.left, node.comparators[0]], kept=True)
        first = changed(node, left=left, ops=node.ops[:1], comparators=[middle])
        rest = changed(node, left=middle, ops=node.ops[1:], comparators=node.comparators[1:])
        return self._connect(placed(ast.BoolOp(ast.And(), [first, rest]), node), truths=False)

    def _collected(self, node: ast.ListComp | ast.DictComp) -> ast.expr:
        """The loop that fills the list or dict, with hidden variables for those of the comprehension."""
        stem = f".{node.lineno}.{node.col_offset}."
        outermost, node = node.generators[0].iter, copy.deepcopy(node)
        stored = (n for clause in node.generators for n in ast.walk(clause.target))
        own = {n.id for n in stored if isinstance(n, ast.Name)}
        for name in ast.walk(node):
            if isinstance(name, ast.Name) and name.id in own:
                name.id = stem + name.id
        node.generators[0].iter = outermost
        if isinstance(node, ast.ListComp):
            append = ast.Attribute(load(stem), "append", ast.Load())
            body: Suite = [placed(ast.Expr(ast.Call(append, [node.elt], [])), node.elt)]
            empty: ast.expr = ast.List([], ast.Load())
        else:
            entry = ast.Subscript(load(stem), load(f"{stem}0"), ast.Store())
            body = [
                assign(f"{stem}0", node.key, node.key),
                placed(ast.Assign([entry], node.value), node.value),
            ]
            empty = ast.Dict([], [])
        for clause in reversed(node.generators):
            skips = [unless(test, [placed(ast.Continue(), test)]) for test in clause.ifs]
            body = [placed(ast.For(clause.target, clause.iter, [*skips, *body], []), clause.iter)]
        self._out.append(assign(stem, empty, node))
        for step in _numbered(loop := self._suite_within(body)):
            self.origins.pop(step, None)
        self._out += loop
        result = self._temporary(load(stem), node)
        self._out.append(assign(stem, ast.Constant(None), node))
        return result

    def _suite_within(self, suite: Suite) -> Suite:
        """Statements inside an expression, whose temporaries must differ from those around them."""
        outer, self._stem = self._stem, self._stem + "t"
        try:
            return self._suite(suite)
        finally:
            self._stem = outer


def _after(step: ast.stmt, statement: ast.stmt) -> ast.stmt:
    """Place a step of our own on the statement's line, but where no directive will take it for that."""
    step.lineno = step.end_lineno = statement.lineno
    step.col_offset = step.end_col_offset = statement.col_offset + 1
    return step


def _numbered(suite: Suite) -> Iterator[ast.stmt]:
    """The steps in order. A plain `pass` is none, since the compiler's parser adds some for directives."""
    for step in suite:
        if type(step) is not ast.Pass:
            yield step
        for holder, field in suites(step):
            yield from _numbered(getattr(holder, field))


def _head(step: ast.stmt) -> list[ast.AST]:
    """What a compound step evaluates before its blocks."""
    parts = [getattr(step, field, None) for field in ("test", "iter", "subject")]
    return [*filter(None, parts), *getattr(step, "items", ())]


def _is_name(node: ast.expr) -> bool:
    return isinstance(node, ast.Name)


def _may_assign(node: ast.expr) -> bool:
    """Whether evaluating it may rebind a variable that was read before."""
    running = (ast.Call, ast.NamedExpr, ast.Yield, ast.YieldFrom, *COMPREHENSIONS)
    return any(isinstance(part, running) for part in own_nodes(node))


def _is_loop(node: ast.ListComp | ast.DictComp) -> bool:
    """Whether a comprehension can be a loop: nothing inside it keeps its scope, or asks for one."""
    inside = [part for part in ast.walk(node) if part is not node]
    asks = any(
        getattr(part, "id", "") in ("locals", "vars", "dir", "eval", "exec", "super") for part in inside
    )
    return not asks and not any(
        isinstance(part, ast.Lambda | ast.GeneratorExp | ast.SetComp) for part in inside
    )
