"""When generators are closed and objects finalized, against CPython.

A file with such code is compiled in shorter stretches, so these stand apart from edge_checks.py.
"""

from functools import partial

import numpy as np
import oracle

import hpfpy


def tidying(a, log):
    try:
        yield from range(100)
    finally:
        log.append(a.sum())
        a[0] = -1


def closes_generators_as_it_leaves(a):
    def search(log):
        for k in tidying(a, log):
            np.add(a, 1, out=a)
            if k > 70:
                return 1 / (k - len(log) - 69)

    log = []
    for count, _ in enumerate(tidying(a, log)):
        a *= 1.01
        if count > 70:
            break
    log.append(search(log))
    log.pop()
    try:
        search(log)
    except ZeroDivisionError:
        log.append("handled")
    return log, a


def rebinds_a_generator(a):
    log = []
    steps = tidying(a, log)
    next(steps)
    a += 1
    steps = None
    a *= 2
    return log, a


class Noting:
    def __init__(self, log):
        self.log, self.gain = log, 2.0

    def __del__(self):
        self.log.append(0)


def drops_a_temporary(a):
    log = []
    a += Noting(log).gain
    log.append(1)
    return log, a


def check(function):
    oracle.check(hpfpy.jit(function), function, lambda: [np.arange(6.0)], interpreted=None)


if __name__ == "__main__":
    cases = closes_generators_as_it_leaves, rebinds_a_generator, drops_a_temporary
    oracle.run_all((case.__name__, partial(check, case)) for case in cases)
