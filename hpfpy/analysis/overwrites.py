"""Which writes of a nest make the earlier values of their elements dead."""

from hpfpy.analysis.dependence import Access, Dependences
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr


def overwrites(place: int, found: list[Access], test: Dependences) -> bool:
    """Whether `found[place]` is a certain write of elements that nothing reads before it.

    `found` are all the accesses of the statements of `test`, in the order of the text.
    """
    write = found[place]
    reads = [
        (number < place, read)
        for number, read in enumerate(found)
        if (read.op or not read.writes) and test.aliases.overlap(read.buffer, write.buffer)
    ]
    if not write.writes or write.op or not write.certain:
        return False
    if any(earlier and read.element == write.element for earlier, read in reads):
        return False
    return not any(_may_precede(read, write, earlier, test) for earlier, read in reads)


def _may_precede(read: Access, write: Access, earlier_in_text: bool, test: Dependences) -> bool:
    before: Expr = algebra.TRUE if earlier_in_text else algebra.FALSE
    shared = [a.index for a, b in zip(read.loops, write.loops, strict=False) if a is b]
    for index in reversed(shared):
        other = test.other(index)
        before = algebra.either(algebra.lt(index, other), algebra.both(algebra.eq(index, other), before))
    return before != algebra.FALSE and test.meets(read, write, before)
