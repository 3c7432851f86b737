"""The choice of layouts, as arguments of an `rt.Region`."""

from collections.abc import Sequence

from hpfpy.analysis.footprints import Reference
from hpfpy.ir.nodes import Buffer, Launch


def decision_options(launch: Launch, buffers: Sequence[Buffer], references: Sequence[Reference]) -> list[str]:
    decision = launch.decision
    read = {reference.buffer for reference in references if reference.mode == "Read"}

    def numbers(some: frozenset[Buffer]) -> tuple[int, ...]:
        return tuple(number for number, buffer in enumerate(buffers) if buffer in some)

    outlook: dict[str, tuple[object, ...]] = {
        "overwrites": tuple(k for k, r in enumerate(references) if r.overwrites and r.buffer in read)
    }
    if len(launch.order) > 1:
        outlook["later"] = tuple(map(numbers, decision.later)) * any(decision.later)
        outlook["repeated"] = decision.repeated * any(decision.repeated)
        outlook["invariant"] = numbers(decision.invariant)
    fields = ", ".join(f"{name}={value}" for name, value in outlook.items() if value)
    return [
        f"dims={len(launch.dims)}, order={launch.order}" + ", cyclic=True" * decision.cyclic,
        *[f"outlook=rt.engine.Outlook({fields})"] * bool(fields),
        *[f"reasons={decision.reasons!a}"] * bool(decision.reasons),
    ]
