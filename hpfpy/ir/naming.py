"""Giving readable names to what survives optimization: `heater`, not `heater_9`."""

import keyword
from dataclasses import replace
from itertools import chain, count
from typing import TypeVar

from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Expr,
    For,
    Function,
    Host,
    Load,
    Place,
    Product,
    Stmt,
    Var,
)
from hpfpy.ir.walk import defined, effects, map_blocks, rewrite_block, statements

Named = TypeVar("Named", bound=Var | Buffer)

# Names that generated Python uses for itself.
RESERVED = frozenset(
    {
        "call",
        "rt",
        "np",
        "math",
        "library",
        "bind",
        "guard",
        "work",
        "enumerate",
        "zip",
        "reversed",
        "iter",
        "slice",
    }
    | {"range", "min", "max", "abs", "int", "float", "complex", "bool", "len", "round", "print", "list"}
    | {"locals"}
)


def renumber(function: Function, body: Block) -> Block:
    """Number afresh, in order of appearance, the local names that the front end made."""
    stems, reserved = function.stems, {*RESERVED, *keyword.kwlist, *(p.name for p in function.parameters)}
    local = dict.fromkeys(name.name for s in statements(body) for name in defined(s) if name.name in stems)
    taken = {name.name for name in effects(*body).touched} - local.keys() | reserved
    new: dict[str, str] = {}
    numbers = {stem: chain([stem], map(f"{stem}_{{}}".format, count(2))) for stem in set(stems.values())}
    for old in local:
        new[old] = next(name for name in numbers[stems[old]] if name not in taken)
        taken.add(new[old])

    def renamed(name: Named) -> Named:
        return replace(name, name=new[name.name]) if name.name in new else name

    def use(e: Expr) -> Expr | None:
        if isinstance(e, Load):
            return Load(renamed(e.buffer), e.indices)
        return renamed(e) if isinstance(e, Var | Buffer) else None

    def definitions(block: Block) -> Block:
        return tuple(map_blocks(definition(s), definitions) for s in block)

    def definition(s: Stmt) -> Stmt:
        match s:
            case Assign():
                return replace(s, target=renamed(s.target))
            case For():
                return replace(
                    s, index=renamed(s.index), home=s.home and replace(s.home, buffer=renamed(s.home.buffer))
                )
            case Alloc() | Place():
                return replace(s, buffer=renamed(s.buffer))
            case Bind():
                sources = tuple(source and renamed(source) for source in s.sources)
                return replace(s, targets=tuple(map(renamed, s.targets)), sources=sources)
            case Host():
                return replace(s, targets=tuple(map(renamed, s.targets)))
            case Product():
                (nest,) = definitions((s.nest,))
                assert isinstance(nest, For)
                return replace(s, nest=nest)
        return s

    return definitions(rewrite_block(body, use))
