"""A rank program as text, one operation to a line."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.exchange import Message
from hpfpy_runtime.describe.kernel import Kernel
from hpfpy_runtime.program import operations as ops
from hpfpy_runtime.program.operations import Program


def text(program: Program) -> str:
    """Arrays are named by their slots, as `a0`, and stagings by their numbers, as `s0`."""
    lines = [f"rank {program.rank} of {program.size}"]
    lines += [f"  a{slot}: {array.dtype}{list(array.shape)}" for slot, array in enumerate(program.operands)]
    for slot, local in enumerate(program.locals, len(program.operands)):
        lines.append(f"  a{slot}: {'a ring' if local.ring else 'a copy'} of a{local.like}{_box(local.block)}")
    return "\n".join([*lines, *(f"  {line}" for op in program.operations for line in _operation(op))]) + "\n"


def _box(box: Box) -> str:
    axes = (f"{a.start}:{a.stop}" if isinstance(a, range) else str(a.tolist()) for a in box)
    return f"[{', '.join(axes)}]"


def _elements(message: Message) -> str:
    return ", ".join(f"a{piece.slot}{_box(piece.box)}" for piece in message.pieces)


def _stagings(numbers: Sequence[int]) -> str:
    return ", ".join(f"s{number}" for number in numbers)


def _callee(callee: ops.Callee) -> str:
    name = f"line {callee.kernel.line}" if isinstance(callee.kernel, Kernel) else str(callee.kernel)
    return f"{name} on {', '.join(f'a{slot}' for slot in callee.slots)}"


def _operation(operation: ops.Operation) -> Iterator[str]:
    match operation:
        case ops.Run(tasks=None):
            yield from (f"run {_callee(callee)} over {_box(box)}" for callee, box in operation.boxes())
        case ops.Run(tasks=ops.Tasks(starts, homes, edges)):
            for task, rows in enumerate(itertools.starmap(slice, itertools.pairwise(starts))):
                after = [] if edges is None else edges[edges[:, 1] == task, 0].tolist()
                yield f"task {task} of thread {homes[task]}{f', after {after}' if after else ''}"
                yield from (
                    f"  run {_callee(callee)} over {_box(box)}" for callee, box in operation.boxes(rows)
                )
        case ops.Spread(callee, anchor=anchor, reads=reads):
            yield from (
                f"{'broadcast' if r.is_uniform else 'fetch'} what is read of a{r.slot}" for r in reads
            )
            yield f"run {_callee(callee)} over {f'its share of a{anchor.slot}' if anchor else 'its space'}"
        case ops.Pack(message, staging):
            yield f"pack {_elements(message)} in s{staging}"
        case ops.Send(staging, peer):
            yield f"send s{staging} to rank {peer}"
        case ops.Receive(message, staging):
            yield f"receive s{staging} from rank {message.peer}"
        case ops.Wait(stagings):
            yield f"wait for {_stagings(stagings)}"
        case ops.Unpack(message, staging, op):
            yield f"unpack s{staging} to {_elements(message)}{f' by {op}' if op else ''}"
        case ops.AllToAll(outgoing, sends, incoming, receives):
            yield f"all to all: s{outgoing} to {len(sends)} ranks, and s{incoming} from {len(receives)}"
        case ops.Reset(message, op):
            yield f"reset {_elements(message)} for {op}"
        case _:
            yield str(operation)
