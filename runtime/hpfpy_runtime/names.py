"""The names of `hpfpy_runtime`, for users and for generated code."""

import importlib as _importlib
from typing import Any as _Any

from hpfpy_runtime.calls.arguments import Declared as Declared
from hpfpy_runtime.calls.built import Built as Built
from hpfpy_runtime.calls.built import Program as Program
from hpfpy_runtime.calls.function import distributed as distributed
from hpfpy_runtime.calls.inputs import Input as Input
from hpfpy_runtime.calls.inputs import Kind as Kind
from hpfpy_runtime.calls.inputs import retag as retag
from hpfpy_runtime.calls.lookup import UNBOUND as UNBOUND
from hpfpy_runtime.calls.products import Along as Along
from hpfpy_runtime.calls.products import Matrix as Matrix
from hpfpy_runtime.calls.products import Product as Product
from hpfpy_runtime.calls.products import matrix_product as matrix_product
from hpfpy_runtime.calls.reports import InterpretedWarning as InterpretedWarning
from hpfpy_runtime.calls.spmd import collective as _collective
from hpfpy_runtime.calls.verify import VerificationError as VerificationError
from hpfpy_runtime.calls.versions import BeyondCompiledCode as BeyondCompiledCode
from hpfpy_runtime.calls.versions import Exit as Exit
from hpfpy_runtime.calls.versions import Options as Options
from hpfpy_runtime.calls.versions import Output as Output
from hpfpy_runtime.calls.versions import Version as Version
from hpfpy_runtime.calls.versions import about as about
from hpfpy_runtime.calls.views import Reshaped as Reshaped
from hpfpy_runtime.calls.views import View as View
from hpfpy_runtime.calls.views import position as position
from hpfpy_runtime.calls.walks import Walk as Walk
from hpfpy_runtime.data import creation as _creation
from hpfpy_runtime.data import files as _files
from hpfpy_runtime.data import layout as layout
from hpfpy_runtime.data.creation import from_local as from_local
from hpfpy_runtime.data.distarray import DistArray as DistArray
from hpfpy_runtime.data.trace import Citations as Citations
from hpfpy_runtime.describe.kernel import Result as Result
from hpfpy_runtime.engine import ANY as ANY
from hpfpy_runtime.engine import Accumulate as Accumulate
from hpfpy_runtime.engine import Footprint as Footprint
from hpfpy_runtime.engine import MayWrite as MayWrite
from hpfpy_runtime.engine import Read as Read
from hpfpy_runtime.engine import Region as Region
from hpfpy_runtime.engine import Write as Write
from hpfpy_runtime.engine import cleared as cleared
from hpfpy_runtime.engine import empty as empty
from hpfpy_runtime.engine import flush as flush
from hpfpy_runtime.engine import is_small as is_small
from hpfpy_runtime.engine import item as item
from hpfpy_runtime.engine import release as release
from hpfpy_runtime.engine import scratch as scratch
from hpfpy_runtime.engine import span as span
from hpfpy_runtime.job import stopping as _stopping
from hpfpy_runtime.job.world import rank as rank
from hpfpy_runtime.job.world import size as size
from hpfpy_runtime.job.world import stats as stats
from hpfpy_runtime.job.world import use as use
from hpfpy_runtime.machine.clock import clock as clock
from hpfpy_runtime.machine.clock import synchronize as _synchronize

distribute = _collective(_creation.distribute)
fromfunction = _collective(_creation.fromfunction)
random = _collective(_creation.random)
zeros = _collective(_creation.zeros)
load = _collective(_files.load)
save = _collective(_files.save)
should_stop = _collective(_stopping.should_stop)
synchronize = _collective(_synchronize)

# Generated code finds these when it first needs them, so that other programs start sooner.
_LATER = {
    "TaskGraph": "execute.graph",
    "is_brief": "execute.graph",
    "draw": "library.draws",
    "Method": "library.streams",
    "Draw": "library.streams",
    "Distribution": "library.distributions",
    "Transform": "library.transforms",
    "Axis": "library.shares",
    "Usage": "library.shares",
    "call_library": "library.shares",
    "warn": "library.warnings",
}


def __getattr__(name: str) -> _Any:
    if name not in _LATER:
        raise AttributeError(f"module 'hpfpy_runtime' has no attribute {name!r}")
    found = globals()[name] = getattr(_importlib.import_module(f"hpfpy_runtime.{_LATER[name]}"), name)
    return found
