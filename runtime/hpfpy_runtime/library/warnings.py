"""The warnings that NumPy's functions give themselves."""

import warnings
from typing import Any

from hpfpy_runtime.job import agreement, world

_SHOWN: dict[str, dict[Any, Any]] = {}


def warn(message: str, file: str, line: int, category: type[Warning]) -> None:
    """Warn once for the job, of a line of the user's. If a filter makes that an error, all ranks raise."""

    def issue() -> None:
        warnings.warn_explicit(message, category, file, line, registry=_SHOWN.setdefault(file, {}))

    agreement.on_first_rank(world.current(), issue)
