"""What calls and generated code use of the layers below, to run kernels over distributed buffers."""

from hpfpy_runtime.data.trace import Launch, Operand, Transfer, record
from hpfpy_runtime.describe.decomposition import Array, Batch, Directive, Flow, Graph, Phase
from hpfpy_runtime.describe.footprint import (
    ANY,
    Accumulate,
    Footprint,
    Index,
    MayWrite,
    Overwrite,
    Read,
    Scatter,
    Write,
    span,
)
from hpfpy_runtime.describe.irregular import Found, Inspector, Solved
from hpfpy_runtime.describe.nest import Part, Statement, Use
from hpfpy_runtime.execute.decomposition import Decomposition
from hpfpy_runtime.execute.direct import Direct, Ending, Holder, Step
from hpfpy_runtime.execute.launches import Region, is_small, is_spread, workers
from hpfpy_runtime.execute.notes import Note
from hpfpy_runtime.execute.queue import (
    Room,
    cleared,
    empty,
    end_call,
    flush,
    is_light,
    is_queued,
    item,
    options,
    release,
    returned,
    scratch,
)
from hpfpy_runtime.execute.steady import Loop
from hpfpy_runtime.execute.whole import Whole

__all__ = [
    "ANY",
    "Accumulate",
    "Array",
    "Batch",
    "Decomposition",
    "Direct",
    "Directive",
    "Ending",
    "Flow",
    "Graph",
    "Phase",
    "Footprint",
    "Found",
    "Holder",
    "Index",
    "Inspector",
    "Launch",
    "Loop",
    "MayWrite",
    "Note",
    "Operand",
    "Overwrite",
    "Part",
    "Read",
    "Region",
    "Room",
    "Scatter",
    "Solved",
    "Statement",
    "Step",
    "Transfer",
    "Use",
    "Whole",
    "Write",
    "cleared",
    "empty",
    "end_call",
    "flush",
    "is_light",
    "is_queued",
    "is_small",
    "is_spread",
    "item",
    "options",
    "record",
    "release",
    "returned",
    "scratch",
    "span",
    "workers",
]
