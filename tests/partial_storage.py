"""Has ranks store small arrays as they do large ones, in part, and punishes any use of what is not reserved.

A small array is otherwise whole on every rank, which hides a kernel that strays from its part.
"""

import numpy as np

from hpfpy_runtime.data import boxes, memory, storage

POISON = 0x7B


class Poisoned(storage.Storage):
    """Elements are garbage until they are reserved, and what was stored in them before then is lost."""

    def use(self, block):
        fresh = [block]
        for other in self.used:
            fresh = boxes.subtract(fresh, other)
        for box in () if self.dirty else fresh:
            self.view(box)[...] = np.frombuffer(bytes([POISON]) * self.array.itemsize, self.array.dtype)
        super().use(block)


def allocate(shape, dtype, wanted, zeroed, padded):
    block = boxes.hull(wanted)
    extents = boxes.shape_of(block)
    strides = storage.strides_of(extents, dtype, padded)
    raw = np.full(len(block[0]) * strides[0], POISON, np.uint8)
    held = Poisoned(np.ndarray(extents, dtype, raw, 0, strides), block)
    held.dirty = zeroed
    return held


def install():
    lenient = storage.allocate
    memory.SMALL = 8
    storage.allocate = lambda shape, *rest: (allocate if shape and all(shape) else lenient)(shape, *rest)
