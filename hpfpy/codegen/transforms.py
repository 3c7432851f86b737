"""A Fourier transform as a launch like any other, whose kernel calls the runtime's fourier.c."""

from collections.abc import Callable
from pathlib import PurePath

import numpy as np

from hpfpy.codegen.kernels import Interface, Kernel
from hpfpy.codegen.library import Library
from hpfpy.codegen.listing import INDENT, Listing
from hpfpy.codegen.regions import RegionText
from hpfpy.ir.nodes import Assign, Block, Buffer, Launch, Stmt, Transform, Var
from hpfpy.ir.types import INT
from hpfpy.ir.walk import map_blocks
from hpfpy_runtime.library.table import ENTRIES


def launch_transforms(block: Block, fresh: Callable[[str], str]) -> Block:
    """Put each transform in a launch of its own. Its `inputs` are the transform's sizes, in order."""
    body: list[Stmt] = []
    for s in block:
        if not isinstance(s, Transform):
            body.append(map_blocks(s, lambda inner: launch_transforms(inner, fresh)))
            continue
        sizes = []
        for size in s.code.args[2:]:
            sizes.append(size if isinstance(size, Var) else Var(fresh("extent"), INT, small=True))
            if sizes[-1] is not size:
                body.append(Assign(sizes[-1], size, s.span))
        body.append(Launch((s,), (), (), tuple(sizes), (), None, s.span))
    return tuple(body)


def describe_transform(library: Library, name: str, launch: Launch) -> RegionText:
    (call,) = launch.body
    assert isinstance(call, Transform)
    buffers = tuple(arg for arg in call.code.args if isinstance(arg, Buffer))
    library.link("fourier")
    fields = [
        f"library.{library.add(_kernel(call, buffers), name, call.span)}",
        "library",
        f"rt.Usage({call.function!r}, {PurePath(call.span.file).name!a}, {call.span.line}, {call.axes})",
        f"norm={call.norm!r}",
    ]
    lines = Listing(f"{name} = rt.Transform(", fields, ")").lines(len(INDENT))
    return RegionText(lines, Interface(buffers, launch.inputs, ()), irregular=False)


def _kernel(call: Transform, buffers: tuple[Buffer, ...]) -> Kernel:
    form = ENTRIES[call.function].fourier
    assert form is not None
    sides = []
    for buffer, dims in zip(buffers, call.dims, strict=True):
        parts = 2 if buffer.element.kind == "c" else 1
        axes = ", ".join("HP_ALONG" if dim is None else str(dim) for dim in dims)
        sides.append(f"{{{parts}, {np.dtype(buffer.element.name).itemsize // parts}, {{{axes}}}}}")
    fields = f"{buffers[0].ndim}, HP_TO_{form.result.upper()}, {form.sign}, {form.power(call.norm)}"
    lines = (
        f"    static const hp_fourier form = {{{fields}, {', '.join(sides)}}};",
        "    return hp_transform(&form, box, args);",
    )
    return Kernel("\n".join(lines), (), (), frozenset())
