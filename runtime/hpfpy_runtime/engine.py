"""Running compiled regions over distributed buffers."""

from hpfpy_runtime.data.trace import Launch, Operand, Transfer, record
from hpfpy_runtime.describe.footprint import (
    ANY,
    Accumulate,
    Footprint,
    Index,
    MayWrite,
    Read,
    Scatter,
    Write,
    span,
)
from hpfpy_runtime.describe.irregular import Found, Inspector, Solved
from hpfpy_runtime.execute.graph import TaskGraph, is_brief
from hpfpy_runtime.execute.queue import (
    cleared,
    empty,
    end_call,
    flush,
    is_small,
    is_spread,
    item,
    options,
    release,
    scratch,
)
from hpfpy_runtime.execute.region import Region
from hpfpy_runtime.place.choice import Outlook
from hpfpy_runtime.place.orientation import orient

__all__ = [
    "ANY",
    "Accumulate",
    "Footprint",
    "Found",
    "Index",
    "Inspector",
    "Launch",
    "MayWrite",
    "Operand",
    "Outlook",
    "Read",
    "Region",
    "Scatter",
    "Solved",
    "TaskGraph",
    "Transfer",
    "Write",
    "cleared",
    "empty",
    "end_call",
    "flush",
    "is_brief",
    "is_small",
    "is_spread",
    "item",
    "options",
    "orient",
    "record",
    "release",
    "scratch",
    "span",
]
