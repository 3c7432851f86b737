"""Calls nest as deeply as under Python, and a function can tell which line has called it."""

import logging
import sys

import numpy as np

logging.basicConfig(stream=sys.stdout, format="%(lineno)d %(message)s")


def walk(depth):
    return 1 + sum(walk(depth - 1) for _ in range(depth > 0))


def fill(seen, k):
    seen[k] = True
    return 1 + (fill(seen, k + 1) if k + 1 < len(seen) else 0)


def note(k):
    logging.warning("noted", stacklevel=2)
    return k


print(walk(280), sum(note(k) for k in range(2)))
sys.setrecursionlimit(100_000)
print(fill(np.zeros(40_000, bool), 0))
