"""Traversing and rewriting the IR, and what statements read and write."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import wraps
from itertools import chain
from typing import TypeVar

from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Check,
    Expr,
    For,
    Host,
    If,
    Jump,
    Launch,
    LibraryCall,
    Load,
    Op,
    Place,
    Product,
    Python,
    Stmt,
    Store,
    Sum,
    Tasks,
    Var,
    While,
)

Name = Var | Buffer
Rule = Callable[[Expr], Expr | None]


Node = TypeVar("Node")
Result = TypeVar("Result")

# Past this many nodes, a table of `remembered` starts afresh.
MAX_REMEMBERED = 1 << 14


def remembered(function: Callable[[Node], Result]) -> Callable[[Node], Result]:
    """Cache a function of a node by its identity, since hashing a tree costs as much as walking it."""
    table: dict[int, tuple[Result, Node]] = {}  # Holding the node keeps its id from being used again.

    @wraps(function)
    def recall(node: Node) -> Result:
        if (entry := table.get(id(node))) is None:
            if len(table) >= MAX_REMEMBERED:
                table.clear()
            entry = table[id(node)] = function(node), node
        return entry[0]

    return recall


def operands(expr: Expr) -> tuple[Expr, ...]:
    if type(expr) is Op or type(expr) is Python:
        return expr.args
    if type(expr) is Load:
        return expr.indices
    return tuple([atom for atom, _ in expr.terms]) if type(expr) is Sum else ()


@remembered
def _preorder(expr: Expr) -> tuple[Expr, ...]:
    found, stack = [], [expr]
    while stack:
        found.append(stack.pop())
        stack += operands(found[-1])[::-1]
    return tuple(found)


def subexpressions(*exprs: Expr) -> Iterator[Expr]:
    return chain.from_iterable(map(_preorder, exprs))


@remembered
def _names(expr: Expr) -> frozenset[Name]:
    if isinstance(expr, (Var, Buffer)):
        return frozenset((expr,))
    return frozenset([expr.buffer] if isinstance(expr, Load) else []).union(*map(_names, operands(expr)))


def names(*exprs: Expr) -> set[Name]:
    """The variables and buffers that the expressions read."""
    return set().union(*map(_names, exprs))


def loads(*exprs: Expr) -> list[Load]:
    return [e for e in subexpressions(*exprs) if isinstance(e, Load)]


def may_fail(*exprs: Expr) -> bool:
    """Whether evaluation checks a subscript."""
    return any(isinstance(e, Op) and e.name == "index" for e in subexpressions(*exprs))


def rewrite(expr: Expr, rule: Rule) -> Expr:
    """Apply `rule` bottom-up; where it gives None the node stays. What changes is simplified again."""
    if not (old := operands(expr)):
        return rule(expr) or expr
    new = tuple([rewrite(operand, rule) for operand in old])
    if any(map(operator.is_not, old, new)):
        match expr:
            case Op():
                expr = algebra.apply(expr.name, new, expr.type)
            case Load():
                expr = algebra.load(expr.buffer, new)
            case Python():
                expr = replace(expr, args=new)
            case Sum():
                weights = (weight for _, weight in expr.terms)
                return algebra.weighted([*zip(new, weights, strict=True), (expr.constant, 1)])
        if not isinstance(expr, Op | Load | Python) or operands(expr) != new:
            return expr  # Simplified into parts that the rule has seen already.
    return rule(expr) or expr


def replacing(values: Mapping[Var, Expr]) -> Rule:
    return lambda expr: values.get(expr) if isinstance(expr, Var) else None


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    return expr if values.keys().isdisjoint(_names(expr)) else rewrite(expr, replacing(values))


def blocks(statement: Stmt) -> tuple[Block, ...]:
    if isinstance(statement, (For, While, Launch, Tasks)):
        return (statement.body,)
    if isinstance(statement, If):
        return (statement.body, statement.orelse)
    return ((statement.nest,),) if isinstance(statement, Product) else ()


def statements(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, at any depth, in program order."""
    for statement in block:
        yield statement
        for inner in blocks(statement):
            yield from statements(inner)


def evaluated(statement: Stmt) -> tuple[Expr, ...]:
    """The expressions whose values the statement itself needs, leaving out its blocks."""
    match statement:
        case Assign() | Store() if statement.op:
            return (statement.target, statement.value)
        case Assign():
            return (statement.value,)
        case Store():
            return (*statement.target.indices, statement.value)
        case For():
            return (statement.start, statement.stop)
        case If() | Check():
            return (statement.condition,)
        case Alloc():
            return statement.shape
        case Bind():
            return tuple(source for source in statement.sources if source)
        case Place():
            return (statement.buffer, statement.layout)
        case Host():
            return (statement.code,)
    return ()


def can_raise(statement: Stmt) -> bool:
    """Leaving out its blocks."""
    if isinstance(statement, LibraryCall):
        return statement.raises
    return not statement.warns if isinstance(statement, Check) else may_fail(*evaluated(statement))


def expressions(block: Iterable[Stmt]) -> list[Expr]:
    return [expr for statement in statements(block) for expr in evaluated(statement)]


def defined(statement: Stmt) -> tuple[Name, ...]:
    """What the statement itself assigns, binds or stores into."""
    match statement:
        case Assign():
            return (statement.target,)
        case Store():
            return (statement.target.buffer,)
        case For():
            return (statement.index,)
        case Alloc():
            return (statement.buffer,)
        case Bind() | Host():
            return statement.targets
    return ()


@dataclass(frozen=True)
class Effects:
    """`opaque` statements run Python that may touch any array that has escaped."""

    reads: frozenset[Name]
    writes: frozenset[Name]
    opaque: bool
    jumps: bool

    @property
    def touched(self) -> frozenset[Name]:
        return self.reads | self.writes


def effects(*block: Stmt) -> Effects:
    return _effects(block[0]) if len(block) == 1 else _joined(list(map(_effects, block)), bool(jumps(block)))


@remembered
def _effects(s: Stmt) -> Effects:
    own = Effects(
        frozenset(names(*evaluated(s))), frozenset(defined(s)), isinstance(s, Host) and not s.pure, False
    )
    return _joined([own, *map(_effects, chain(*blocks(s)))], bool(jumps((s,))))


def _joined(parts: list[Effects], jumping: bool) -> Effects:
    return Effects(
        frozenset().union(*[part.reads for part in parts]),
        frozenset().union(*[part.writes for part in parts]),
        any([part.opaque for part in parts]),
        jumping,
    )


def jumps(block: Iterable[Stmt]) -> list[Jump]:
    """The jumps that leave `block`, as opposed to those of loops inside it."""
    found: list[Jump] = []
    for statement in block:
        if isinstance(statement, Jump):
            found.append(statement)
        elif isinstance(statement, If):
            found += jumps(statement.body + statement.orelse)
    return found


def map_blocks(statement: Stmt, change: Callable[[Block], Block]) -> Stmt:
    if isinstance(statement, (For, While, Tasks)):
        return replace(statement, body=change(statement.body))
    if isinstance(statement, If):
        return replace(statement, body=change(statement.body), orelse=change(statement.orelse))
    return statement


def replace_statements(block: Block, rule: Callable[[Stmt], Stmt | None]) -> Block:
    """Apply `rule` at any depth; where it gives None the statement stays, and its blocks are visited."""
    return tuple(rule(s) or map_blocks(s, lambda body: replace_statements(body, rule)) for s in block)


def rewrite_block(block: Block, rule: Rule) -> Block:
    """Rewrite every expression, the targets of stores included."""
    return tuple(rewrite_statement(statement, rule) for statement in block)


def rewrite_statement(s: Stmt, rule: Rule) -> Stmt:
    def new(expr: Expr) -> Expr:
        return rewrite(expr, rule)

    match s:
        case Assign():
            return replace(s, value=new(s.value))
        case Store():
            target = new(s.target)
            if isinstance(target, Var):
                return Assign(target, new(s.value), s.span, s.op)
            assert isinstance(target, Load)
            return replace(s, target=target, value=new(s.value))
        case For():
            home = s.home and Load(s.home.buffer, tuple(map(new, s.home.indices)))
            s = replace(s, start=new(s.start), stop=new(s.stop), home=home)
        case If() | Check():
            s = replace(s, condition=new(s.condition))
        case Alloc():
            return replace(s, shape=tuple(map(new, s.shape)))
        case Place():
            return replace(s, layout=new(s.layout))
        case Host():
            return replace(s, code=replace(s.code, args=tuple(map(new, s.code.args))))
        case Product():
            nest = rewrite_statement(s.nest, rule)
            assert isinstance(nest, For)
            return replace(s, nest=nest)
    return map_blocks(s, lambda block: rewrite_block(block, rule))


def perfect_nest(statement: Stmt) -> tuple[list[For], Block]:
    """The loops that directly enclose one another from `statement` inwards, and the body of the last."""
    loops: list[For] = []
    body: Block = (statement,)
    while len(body) == 1 and isinstance(body[0], For):
        loops.append(body[0])
        body = body[0].body
    return loops, body


def enclose(loops: Iterable[For], body: Block) -> Block:
    for loop in reversed(list(loops)):
        body = (replace(loop, body=body),)
    return body


def trips(loop: For) -> Expr:
    return algebra.sub(loop.stop, loop.start)


def derived(sources: Set[Name], own: Iterable[Stmt]) -> set[Name]:
    """With the variables that are computed from them."""
    found, assignments = set(sources), [s for s in own if isinstance(s, Assign)]
    while more := {s.target for s in assignments if names(s.value) & found} - found:
        found |= more
    return found
