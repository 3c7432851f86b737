"""Freeing the order of a nest's loops: what passes from one loop to another goes through arrays.

`s = 0; for k: s += ...; x[i] = f(s)` ties the loop over k to the store. Once `s` is `s[i]`, only the
dependences of array elements are left, and the terms of the sum can be added as they become available.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import count, groupby

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.bounds import extremes
from hpfpy.analysis.dependence import Dependences, accesses, allocated
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Assign, Block, Buffer, Const, Expr, For, If, Load, Stmt, Store, Var
from hpfpy.ir.operations import identity
from hpfpy.ir.polyhedra import NotAffine
from hpfpy.ir.types import BOOL
from hpfpy.ir.walk import (
    Name,
    effects,
    loads,
    map_blocks,
    may_fail,
    names,
    perfect_nest,
    replace_statements,
    replacing,
    rewrite_block,
    statements,
)
from hpfpy.transform.interchange import is_short


def has_loop(statement: Stmt) -> bool:
    """Short loops are unrolled, and do not count."""
    return any(isinstance(s, For) and not is_short(s) for s in statements((statement,)))


def segments(block: Block) -> Iterator[Block]:
    """Each loop by itself, and the runs of plain statements between them."""
    for looping, group in groupby(block, has_loop):
        members = tuple(group)
        yield from ((s,) for s in members) if looping else (members,)


def expand(nest: For, results: scalars.Vars, aliases: Aliases) -> tuple[For, tuple[Alloc, ...]]:
    """The nest with every scalar but its `results` confined to one run of plain statements.

    Also returns the zeroed arrays that it then needs. Raises NotAffine if a scalar is carried round a loop.
    """
    if scalars.exposed((nest,)) & scalars.assigned(nest) - results:
        raise NotAffine
    (aligned,) = _aligned(_guards_sunk((nest,), count()), (), allocated(nest), effects(nest).writes)
    expander = _Expander(aligned, aliases)
    (expanded,) = expander.block((aligned,), (), (scalars.assigned(aligned) - results) | allocated(aligned))
    # Loops that walk nothing but temporaries can be aligned only now.
    own = allocated(expanded, *expander.arrays)
    (expanded,) = _aligned((expanded,), (), own, effects(expanded).writes, own - allocated(expanded))
    assert isinstance(expanded, For)
    return expanded, tuple(expander.arrays)


def _guards_sunk(block: Block, numbers: Iterator[int], guard: Expr | None = None) -> Block:
    """Move conditions from around loops to around the plain statements inside them."""
    result: list[Stmt] = []
    for first, *rest in segments(block):
        if not has_loop(first):
            result += [If(guard, (first, *rest), (), first.span)] if guard else [first, *rest]
        elif isinstance(first, If):
            # Both arms are chosen before either runs.
            arms = [(first.condition, first.body), (algebra.negate(first.condition), first.orelse)]
            taken = [(Var(f"if.{next(numbers)}", BOOL), *arm) for arm in arms if arm[1]]
            for flag, condition, _ in taken:
                result.append(Assign(flag, algebra.both(guard or algebra.TRUE, condition), first.span))
            result += (s for flag, _, body in taken for s in _guards_sunk(body, numbers, flag))
        else:
            result.append(map_blocks(first, lambda body: _guards_sunk(body, numbers, guard)))
    return tuple(result)


def _aligned(
    block: Block,
    outer: tuple[Var, ...],
    local: frozenset[Buffer],
    variant: frozenset[Name],
    otherwise: frozenset[Buffer] = frozenset(),
) -> Block:
    """Shift each loop so that its index is a subscript: `a[k + 1:]` then walks the same i at every k.

    The `local` arrays do not count, but for those in `otherwise` where there is no other.
    """
    result: list[Stmt] = []
    for s in block:
        if isinstance(s, For) and has_loop(s):
            found = sorted((a for a in accesses(s.body) if a.buffer not in local), key=lambda a: not a.writes)
            found = found or [a for a in accesses(s.body) if a.buffer in otherwise]
            offsets = (algebra.sub(index, s.index) for a in found for index in a.element.indices)
            fixed = (
                e for e in offsets if names(e) & variant <= set(outer) and not loads(e) and not may_fail(e)
            )
            shift = next(fixed, algebra.ZERO)
            index = replace(s.index, nonnegative=False)
            body = rewrite_block(s.body, replacing({s.index: algebra.sub(index, shift)}))
            body = _aligned(body, (*outer, index), local, variant, otherwise)
            s = For(index, algebra.add(s.start, shift), algebra.add(s.stop, shift), body, s.span)
        result.append(s)
    return tuple(result)


class _Expander:
    def __init__(self, nest: Stmt, aliases: Aliases) -> None:
        self.aliases = aliases
        self.variant = effects(nest).writes
        self.assigned = scalars.assigned(nest)
        self.local = allocated(nest)
        found = [a for a in accesses((nest,)) if a.buffer not in self.local]
        # Expanding only over loops that walk arrays keeps a temporary about as large as they are.
        self.walking = names(*(index for a in found for index in a.element.indices))
        self.ndim = max((a.buffer.ndim for a in found), default=0)
        self.arrays: list[Alloc] = []

    def block(self, block: Block, loops: tuple[For, ...], pending: frozenset[Name]) -> Block:
        """`pending` are the names that nothing outside the block touches."""
        order = {name: (_first_use(name, block), name.name) for name in pending & effects(*block).writes}
        for name in sorted(order, key=order.__getitem__):
            users = [segment for segment in segments(block) if name in effects(*segment).touched]
            if len(users) == 1 and has_loop(users[0][0]):
                continue
            pending -= {name}
            if len(users) > 1:
                block = self._substituted(name, block, loops) or self._expanded(name, block, loops)
        return tuple(
            replace(s, body=self.block(s.body, (*loops, s), pending))
            if isinstance(s, For) and has_loop(s)
            else s
            for s in block
        )

    def _substituted(self, name: Name, block: Block, loops: tuple[For, ...]) -> Block | None:
        """Put a cheap value in the place of its variable, if nothing changes it meanwhile."""
        at = _first_use(name, block)
        definition, rest = block[at], block[at + 1 :]
        if not isinstance(definition, Assign) or definition.target != name or name in effects(*rest).writes:
            return None
        value = definition.value
        if (
            names(value) & (self.assigned | self.local)
            or may_fail(value)
            or loads(value) not in ([], [value])
        ):
            return None
        test = Dependences(self.aliases, *rest)
        # A store reads before it writes, so the last use may be the one that changes the element.
        last = max(k for k, s in enumerate(rest) if name in effects(s).reads)
        meanwhile = rest[: last + (not isinstance(rest[last], Store))]
        writes = [a for a in accesses(meanwhile, loops) if a.writes]
        for read in accesses((definition,), loops):
            if any(write.buffer == read.buffer and test.meets(read, write) for write in writes):
                return None
        return block[:at] + rewrite_block(rest, replacing({definition.target: value}))

    def _expanded(self, name: Name, block: Block, loops: tuple[For, ...]) -> Block:
        scalar = isinstance(name, Var)
        element, own = (name.type, 0) if isinstance(name, Var) else (name.element, name.ndim)
        walking = [loop.index for loop in loops if loop.index in self.walking]
        over = self._like_a_store(walking[max(len(walking) + own - self.ndim, 0) :], block)
        array = Buffer(f"expanded.{len(self.arrays)}", element, len(over) + own)
        if isinstance(name, Var):
            block = _stored(_initial_value_last(block, name), name, Load(array, tuple(over)))
        else:
            block = _rebased(block, name, array, over, {loop.index for loop in loops})
        first = _first_use(array, block)
        if len(over) == len(loops) and _is_clearing(block[first], scalar):
            block = block[:first] + block[first + 1 :]
        spans = [
            [extremes(a.element.indices[axis], a.loops, self.variant) for axis in range(array.ndim)]
            for a in accesses(block, loops)
            if a.buffer == array
        ]
        axes = [[span for span in axis if span] for axis in zip(*spans, strict=True)]
        if not axes or any(len(axis) < len(spans) for axis in axes):
            raise NotAffine
        origin = [reduce(algebra.least, [algebra.ZERO, *(low for low, _ in axis)]) for axis in axes]
        ends = [reduce(algebra.greatest, (algebra.add(high, 1) for _, high in axis)) for axis in axes]
        self.arrays.append(Alloc(array, tuple(map(algebra.sub, ends, origin)), block[0].span, zeroed=True))

        def shifted(e: Expr) -> Expr | None:
            if isinstance(e, Load) and e.buffer == array:
                return Load(array, tuple(map(algebra.sub, e.indices, origin)))
            return None

        return rewrite_block(block, shifted)

    def _like_a_store(self, indices: list[Var], block: Block) -> list[Var]:
        """The indices in the order of the axes that they walk, in a store if possible."""
        for access in sorted(accesses(block), key=lambda a: not a.writes):
            walked = [v for index in access.element.indices for v in indices if v in names(index)]
            if access.buffer not in self.local and len(walked) == len(set(walked)) == len(indices):
                return walked
        return indices


def _first_use(name: Name, block: Block) -> int:
    return next(k for k, s in enumerate(block) if name in effects(s).touched)


def _is_clearing(statement: Stmt, scalar: bool) -> bool:
    loops, body = perfect_nest(statement)
    match body:
        case (Store(_, Const(value), op=None),) if scalar != bool(loops):
            return repr(complex(value)) == "0j"
    return False


def _initial_value_last(block: Block, variable: Var) -> Block:
    """Start a sum from zero, and add its first term last, where that joins the statements that use it."""
    at = _first_use(variable, block)
    match block[at : at + 2]:
        case (Assign(target, value) as first, For() as loop) if target == variable and loads(value):
            if scalars.reductions(loop).get(variable) == "add" and not names(value) & effects(loop).writes:
                zero = replace(first, value=identity("add", variable.type))
                return (*block[:at], zero, loop, replace(first, op="add"), *block[at + 2 :])
    return block


def _stored(block: Block, variable: Var, element: Load) -> Block:
    def as_store(s: Stmt) -> Stmt | None:
        if isinstance(s, Assign) and s.target == variable:
            return Store(element, s.value, s.span, s.op)
        return None

    return replace_statements(rewrite_block(block, replacing({variable: element})), as_store)


def _rebased(block: Block, old: Buffer, new: Buffer, over: list[Var], outer: set[Var]) -> Block:
    """Give a temporary leading axes, and keep its elements from sliding as the `outer` loops advance."""
    found = (a for a in accesses(block) if a.buffer == old)
    sample = max(found, key=lambda a: (len(a.loops), bool(names(a.element) & outer))).element
    drifts = []
    for terms, offset in map(algebra.linear, sample.indices):
        sliding: dict[Expr, int] = {atom: weight for atom, weight in terms.items() if atom in outer}
        drifts.append(algebra.from_linear(sliding, offset if sliding else 0))

    def moved(e: Expr) -> Expr | None:
        if isinstance(e, Load) and e.buffer == old:
            return Load(new, (*over, *map(algebra.sub, e.indices, drifts)))
        return None

    return rewrite_block(tuple(s for s in block if not (isinstance(s, Alloc) and s.buffer == old)), moved)
