"""Which variables decide what host code launches. A dry run watches them for rounds that repeat."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hpfpy.ir.nodes import Assign, Block, Check, For, Host, If, Launch, LibraryCall, Stmt, Tasks, Var
from hpfpy.ir.walk import Name, blocks, defined, effects, evaluated, loads, names


class Steering(NamedTuple):
    """It is `by_data` if a kernel's result or an array's element takes part."""

    variables: tuple[str, ...]
    by_data: bool


def find_steering(body: Block, sizes: Callable[[Launch], Iterable[Var]]) -> Steering:
    steering, computed, flows, by_data = set[Name](), set[Name](), [], False
    for s in _own_statements(body):
        values = evaluated(s)
        steering |= names(*(index for element in loads(*values) for index in element.indices))
        match s:
            case Launch():
                steering.update(sizes(s))
                computed.update(variable for variable, _ in s.results)
            case Tasks():
                steering |= effects(s).reads
            case Assign() | Host() if not isinstance(s, LibraryCall) and defined(s):
                flows.append((set(defined(s)), names(*values)))
                computed.update(defined(s) if loads(*values) else ())
            case Check():
                pass
            case Host() if not s.pure:
                pass  # It only shows its operands to Python.
            case _:
                steering |= names(*values)
                by_data |= isinstance(s, If | For) and bool(loads(*values))
    while more := {name for targets, used in flows if targets & steering for name in used} - steering:
        steering |= more
    variables = sorted(name.name for name in steering if isinstance(name, Var))
    return Steering(tuple(variables), by_data or bool(steering & computed))


def _own_statements(block: Block) -> Iterator[Stmt]:
    """Those of the host, and not of its kernels."""
    for s in block:
        yield s
        if not isinstance(s, Launch | Tasks) or (isinstance(s, Tasks) and s.graph.optional):
            for inner in blocks(s):
                yield from _own_statements(inner)
