"""Exchanges as mpi4py: broadcasts, shifts between neighbours, all to all, or else a list for each rank."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpfpy.codegen.listing import INDENT, Listing, indented
from hpfpy.emit.formulas import Constants, Slices, slice_of
from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Axis, Box
from hpfpy_runtime.data.exchange import Exchange

MAX_STATEMENTS = 32
"""An exchange that would take more goes into a table."""

Pairs = dict[tuple[int, int], Slices]
"""A box for each sender and receiver."""


class Family(NamedTuple):
    """The `number`-th box of an array in the messages that have so many."""

    array: str
    number: int


def slices(box: Box) -> Iterator[Slices]:
    return itertools.product(*map(_stretches, box))


def _stretches(axis: Axis) -> list[tuple[int, int, int]]:
    if isinstance(axis, range):
        return [(axis.start, axis.stop, 1)]
    if len(steps := set(np.diff(axis).tolist())) == 1:
        return [(int(axis[0]), int(axis[-1]) + 1, steps.pop())]
    return [
        (start, stop, 1) for start, stop in zip(*(ends.tolist() for ends in boxes.runs(axis)), strict=True)
    ]


def literal(box: Slices) -> str:
    axes = [slice_of(list(map(str, ends if ends[2] > 1 else ends[:2]))) for ends in box]
    return f"box[{', '.join(axes) or '...'}]"


def step(verb: str, box: Slices, array: str, peer: int, tag: int = 0) -> str:
    """An entry for `follow`."""
    return f"({verb!r}, {literal(box)}, {array!r}, {peer}, {tag})"


def table(constants: Constants, stem: str, lists: Sequence[Sequence[str]]) -> str:
    """An expression for this rank's list."""
    return f"{constants.define(stem, Listing('[', [Listing('[', own, ']') for own in lists], ']'))}[rank]"


def lines(
    constants: Constants, part: Callable[[int], Exchange], names: Sequence[str], margin: int
) -> list[str]:
    """`part` gives each rank's part in the exchange, and `names` the array in each slot."""
    families: dict[Family, Pairs] = defaultdict(dict)
    for receiver in range(constants.size):
        counts: dict[tuple[int, int], int] = defaultdict(int)
        for message in part(receiver).receives:
            for piece, box in [(each, box) for each in message.pieces for box in slices(each.box)]:
                families[Family(names[piece.slot], counts[message.peer, piece.slot])][
                    message.peer, receiver
                ] = box
                counts[message.peer, piece.slot] += 1
    # Broadcasts and turns round the ring take one statement, however many ranks there are.
    plans = [(family.array, pairs, _by_offset(pairs)) for family, pairs in families.items()]
    forms = [
        _is_broadcast(pairs, constants.size) or _is_complete(pairs, constants.size) for _, pairs, _ in plans
    ]
    if sum(1 if whole else len(plan[2]) for whole, plan in zip(forms, plans, strict=True)) > MAX_STATEMENTS:
        return _listed(constants, families, margin)
    text = []
    for array, pairs, offsets in plans:
        if _is_broadcast(pairs, constants.size):
            text += _broadcasts(constants, array, pairs)
        elif _is_complete(pairs, constants.size):
            text += _all_to_all(constants, array, pairs, margin)
        else:
            text += [
                line for item in offsets.items() for line in _shift(constants, array, *item).lines(margin)
            ]
    return text


def _by_offset(pairs: Pairs) -> dict[int, Pairs]:
    found: dict[int, Pairs] = defaultdict(dict)
    for (sender, receiver), box in sorted(pairs.items()):
        found[receiver - sender][sender, receiver] = box
    return found


def _is_broadcast(pairs: Pairs, size: int) -> bool:
    """Whether each sender has one box for all the others. Of two ranks, both must, or it is a mere shift."""
    senders = {(sender, box) for (sender, _), box in pairs.items()}
    whole = len(dict(senders)) == len(senders) and len(pairs) == len(senders) * (size - 1)
    return whole and size > 2


def _broadcasts(constants: Constants, array: str, pairs: Pairs) -> list[str]:
    owned = {sender: box for (sender, _), box in pairs.items()}
    root = "owner" if len(owned) > 1 else min(owned)
    call = f"{constants.helper('broadcast')}({array}[{constants.subscript(owned, 'owner')}], {root})"
    if len(owned) == 1:
        return [call]
    condition = constants.condition(owned, "owner")
    return [
        "for owner in range(RANKS):",
        *indented([f"if {condition}:", INDENT + call] if condition else [call]),
    ]


def _along(pairs: Pairs, axis: int, side: int) -> dict[int, Slices] | None:
    """An axis of the boxes by the sender (side 0) or the receiver (side 1), if it depends on no more."""
    found = {(pair[side], box[axis : axis + 1]) for pair, box in pairs.items()}
    return dict(found) if len(dict(found)) == len(found) else None


def _is_complete(pairs: Pairs, size: int) -> bool:
    axes = range(len(next(iter(pairs.values()))))
    separable = all(_along(pairs, axis, 0) or _along(pairs, axis, 1) for axis in axes)
    return size > 2 and len(pairs) == size * (size - 1) and separable


def _all_to_all(constants: Constants, array: str, pairs: Pairs, margin: int) -> list[str]:
    def elements(*ranks: str) -> str:
        axes = [
            next(
                constants.subscript(own, ranks[side])
                for side in range(2)
                if (own := _along(pairs, axis, side))
            )
            for axis in range(len(next(iter(pairs.values()))))
        ]
        return f"{array}[{', '.join(axes)}]"

    arguments = [elements("rank", "destination"), "destination", elements("source", "rank"), "source"]
    ring = "destination, source = (rank + turn) % RANKS, (rank - turn) % RANKS"
    call = Listing(constants.helper("shift") + "(", arguments, ")").lines(margin + len(INDENT))
    return ["for turn in range(1, RANKS):", *indented([ring, *call])]


def _shift(constants: Constants, array: str, offset: int, pairs: Pairs) -> Listing:
    arguments = []
    for side, distance in enumerate((offset, -offset)):
        own = {pair[side]: box for pair, box in pairs.items()}
        stem = ("after" if distance > 0 else "before") + (f"_by_{abs(distance)}" if abs(distance) > 1 else "")
        neighbour = f"rank {'+' if distance > 0 else '-'} {abs(distance)}"
        peer = f"{neighbour} if {constants.condition(own)} else MPI.PROC_NULL"
        arguments += [f"{array}[{constants.subscript(own)}]", constants.define(stem.upper(), peer)]
    return Listing(constants.helper("shift") + "(", arguments, ")")


def _listed(constants: Constants, families: Mapping[Family, Pairs], margin: int) -> list[str]:
    sends: list[list[str]] = [[] for _ in range(constants.size)]
    receives: list[list[str]] = [[] for _ in range(constants.size)]
    for (array, _), pairs in families.items():
        for (sender, receiver), box in pairs.items():
            sends[sender].append(step("send", box, array, receiver))
            receives[receiver].append(step("receive", box, array, sender))
    own = table(constants, "MESSAGES", [first + then for first, then in zip(sends, receives, strict=True)])
    arrays = [f"{array}={array}" for array in dict.fromkeys(family.array for family in families)]
    return Listing(constants.helper("follow") + "(", [own, *arrays], ")").lines(margin)
