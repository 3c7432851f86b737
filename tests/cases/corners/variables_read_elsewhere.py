"""A variable is alive if only a default, a class body or the text of some code reads it."""

import cProfile
import os

import numpy as np


def make_scaler():
    return lambda v, s=top: v * s


def make_class():
    class Limits:
        limit = bottom

    return Limits


def by_default(reader=lambda: middle):
    return reader()


def report(a):
    print(a.sum(), w.sum())


x = np.arange(30.0)
top, bottom, middle = (x * 2).max(), (x - 1).min(), (x * 3).mean()
u, w = x * 4, x * 5
print(make_scaler()(2.0), make_class().limit, by_default())
cProfile.run("report(u)", os.devnull)

hidden, passed, own = x * 6, x * 7, x * 8


def shadows(hidden):
    passed = own = 1

    def inner():
        global hidden
        return hidden[5]

    class Holder:
        passed = passed

    return inner(), Holder.passed[5], passed, own


print(shadows(0))
