"""What a rank program sends."""

from __future__ import annotations

from hpfpy_runtime.program.operations import AllToAll, Broadcast, Gather, Program, Send, Synchronized


def sent(program: Program) -> list[tuple[int, int]]:
    """The peer and the bytes of each message of array data. A collective counts as one to each other rank."""
    messages = []
    for operation in program.operations:
        match operation:
            case Send(staging, peer):
                messages.append((peer, program.stagings[staging]))
            case Synchronized(sends=sends):
                messages += [(peer, program.stagings[staging]) for peer, staging in sends]
            case AllToAll(sends=places):
                messages += [(peer, length) for peer, _, length in places]
            case Broadcast(staging, root) if root == program.rank:
                messages += _to_all(program, staging)
            case Gather(part) if program.stagings[part]:
                messages += _to_all(program, part)
    return messages


def _to_all(program: Program, staging: int) -> list[tuple[int, int]]:
    return [(peer, program.stagings[staging]) for peer in range(program.size) if peer != program.rank]
