"""What compiled hpfpy modules run on.

Its names are in `names`, which is loaded at their first use: the launcher of ranks needs only `job`.
"""

import importlib as _importlib
import importlib.util as _util
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from hpfpy_runtime.job import faults as _faults

if _TYPE_CHECKING:
    from hpfpy_runtime.names import *  # noqa: F403


def __getattr__(name: str) -> _Any:
    if name == "__all__":
        return [each for each in __dir__() if not each.startswith("_")]
    if name.isidentifier() and _util.find_spec(f"{__name__}.{name}"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(_importlib.import_module(f"{__name__}.names"), name)
    return found


def __dir__() -> list[str]:
    offered = dir(_importlib.import_module(f"{__name__}.names"))
    return [*{*globals(), *(name for name in offered if not name.startswith("_"))}]


_faults.install()
