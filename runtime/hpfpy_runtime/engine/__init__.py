"""Running compiled regions over distributed buffers."""

from hpfpy_runtime.data.trace import Launch, Operand, Transfer, record
from hpfpy_runtime.engine.footprint import (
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
from hpfpy_runtime.engine.irregular import Found, Inspector, Solved
from hpfpy_runtime.engine.orientation import orient
from hpfpy_runtime.engine.outlook import Outlook
from hpfpy_runtime.engine.queue import (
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
from hpfpy_runtime.engine.region import Region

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
    "Transfer",
    "Write",
    "cleared",
    "empty",
    "end_call",
    "flush",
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
