"""A module beside the script reads the script's variables, and has its own read by name."""

import numpy as np

u = np.arange(30.0) * 2
import _reads_the_script as other


def total(name):
    return getattr(other, name).sum()


other.v = np.arange(30.0) * 3
print(sorted(["v"], key=lambda name: print(total(name)) or 0))
