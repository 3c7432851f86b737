"""The large arrays that every rank holds when a call with a controller begins.

Each rank works in its own copy, so they need be neither scattered nor sent back, unless Python takes them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import numpy as np

from hpfpy_runtime import engine
from hpfpy_runtime.calls import controller, shipping
from hpfpy_runtime.calls.geometry import Geometry, is_plainly_stored, is_writeable, owner_of
from hpfpy_runtime.calls.inputs import DTYPES
from hpfpy_runtime.calls.mirrors import Mirror
from hpfpy_runtime.calls.survey import Survey
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job import world as worlds

surveys: list[Survey] = []
"""This rank's survey of the call in progress."""


class Common:
    """On the controller: gives such arrays mirrors, by their numbers in the survey."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        arrays = {k: item for k, item in enumerate(survey.objects) if isinstance(item, np.ndarray)}
        owners = Counter(id(owner_of(array)) for array in arrays.values())
        least = 1 if worlds.current().force_parallel else shipping.BROADCAST_BYTES
        self._mirrors = {
            k: Mirror(array, Geometry.of(array))
            for k, array in arrays.items()
            if type(array) is np.ndarray and array.dtype in DTYPES and array.nbytes >= least
            if array.base is None and is_plainly_stored(array) and owners[id(array)] == 1
        }
        if self._mirrors:
            controller.everywhere(_wrap, {k: mirror.number for k, mirror in self._mirrors.items()})
        self._buffers: dict[int, tuple[Buffer, int]] = {}
        for k, mirror in self._mirrors.items():
            mirror.buffer, mirror.is_common = (buffer := controller.shared[mirror.number]), True
            self._buffers[k] = buffer, buffer.version

    def settle(self) -> None:
        """Complete each rank's copy of those that compiled code has kept, and tell the survey of the rest."""
        kept = {k: mirror for k, mirror in self._mirrors.items() if mirror.buffer is not None}
        if kept:
            controller.everywhere(_complete, {k: mirror.number for k, mirror in kept.items()})
        for k, (buffer, version) in self._buffers.items():
            if k in kept:
                kept[k].drop()
                self._survey.outdated[k] = False
            elif buffer.version != version:  # Python may have restored it, but only here.
                self._survey.outdated[k] = True


def _wrap(numbers: dict[int, Hashable]) -> None:
    for k, number in numbers.items():
        controller.shared[number] = Buffer.wrap(
            np.require(surveys[0].objects[k], requirements=("C", "A", "W"))
        )


def _complete(numbers: dict[int, Hashable]) -> None:
    engine.flush()
    for k, number in numbers.items():
        array, values = surveys[0].objects[k], controller.shared[number].replicate()
        if values is not array and is_writeable(array):
            array[...] = values
