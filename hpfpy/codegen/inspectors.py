"""A region's inspector, as kernels and as an argument of its `rt.Region`."""

from collections.abc import Callable
from dataclasses import replace

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.inspection import Inspection
from hpfpy.codegen.kernels import Interface, slot_codes
from hpfpy.ir.nodes import Launch
from hpfpy.ir.walk import effects


def inspector_options(
    launch: Launch,
    inspection: Inspection,
    interface: Interface,
    aliases: Aliases,
    emit: Callable[[Launch, Interface], str],
) -> list[str]:
    """`emit` adds a kernel to the library, and returns the Python for it."""
    options = [f"notes={inspection.notes!a}"] * bool(inspection.notes)
    if not inspection.bodies:
        return options
    marking = replace(interface, buffers=inspection.marks + interface.buffers)
    kernels = ", ".join(emit(replace(launch, body=body, results=()), marking) for body in inspection.bodies)
    read = aliases.close(effects(*(s for body in inspection.bodies for s in body)).reads)
    sources = tuple(k for k, buffer in enumerate(interface.buffers) if buffer in read)
    slots = [v for v in interface.sizes + interface.scalars for _ in slot_codes(v.type)]
    values = tuple(k for k, variable in enumerate(slots) if variable in read)
    fields = f"[{kernels}], levels={inspection.levels}, sources={sources}, values={values}"
    return [*options, f"inspector=rt.engine.Inspector({fields})"]
