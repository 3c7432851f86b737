"""`stencils.py FOLDER GROUP` compares time loops with CPython bit for bit, on one to four ranks."""

import sys
from dataclasses import replace

from expressions import ARRAYS
from harness import Ranks
from programs import Call, Case

from hpfpy_runtime.calls.versions import OPTIMIZATIONS

STENCILS = {
    "Jacobi": """
        for _ in range(steps):
            b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
            a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])
        """,
    "heat in three dimensions, with swapped buffers": """
        for _ in range(steps):
            across = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
            around = across + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]
            v[1:-1, 1:-1, 1:-1] = 0.4 * u[1:-1, 1:-1, 1:-1] + 0.1 * around
            u, v = v, u
        """,
    "FDTD": """
        for t in range(steps):
            b[0, :] = t
            b[1:, :] -= 0.5 * (d[1:, :] - d[:-1, :])
            a[:, 1:] -= 0.5 * (d[:, 1:] - d[:, :-1])
            d[:-1, :-1] -= 0.7 * (a[:-1, 1:] - a[:-1, :-1] + b[1:, :-1] - b[:-1, :-1])
        return abs(d).max(), d.min()
        """,
    "in place, with corners and boundary statements": """
        for _ in range(steps):
            a[1:-1, 1:-1] = 0.3 * (a[:-2, :-2] + a[2:, 2:]) + 0.2 * (a[:-2, 2:] + a[2:, :-2])
            a[0], a[:, -1] = a[1], 0.1
            a[-1, :] = a[-2, :]
        """,
    "of high order": """
        for _ in range(steps):
            b[4:-4] = 0.6 * a[4:-4] - b[4:-4] + 0.1 * (a[:-8] + a[8:]) + 0.3 * (a[2:-6] + a[6:-2])
            a, b = b, a
        """,
    "periodic, by rolling": """
        for _ in range(steps):
            a += 0.1 * (np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, (1, -1), (0, 1)) - 3 * a)
        """,
    "periodic, by ghost cells": """
        for _ in range(steps):
            a[0], a[-1] = a[-2], a[1]
            flux = 0.3 * (a[1:] - a[:-1]) / (1 + b[1:] ** 2)
            a[1:-1] += flux[1:] - flux[:-1]
        """,
    "written as loops": """
        for _ in range(steps):
            for i in range(1, n - 1):
                for j in range(1, m - 1):
                    b[i, j] = 0.3 * (a[i - 1, j] + a[i + 1, j - 1] + a[i, j + 1])
            for i in range(1, n - 1):
                for j in range(1, m - 1):
                    a[i, j] = 0.9 * b[i, j] + 0.1 * b[i - 1, j]
        """,
}


def call(ranks, sizes, formats=None, **options):
    dists = {name: ", ".join(formats.split()[: len(axes)]) for name, axes in ARRAYS.items() if formats}
    return Call(ranks, sizes, 7, dists, **options)


TILED = [call(1, (37, 29, 9), cache=2048), call(2, (101, 23, 6), "BLOCK * *", cache=2048, twice=True)]
GRID = call(4, (31, 27, 7), "BLOCK BLOCK *", cache=1024)
CALLS = (
    *(call(ranks, (23, 17, 5)) for ranks in (1, 2, 3, 4)),
    *TILED,
    GRID,
    call(4, (10, 11, 9), "BLOCK BLOCK BLOCK", twice=True),
    call(3, (11, 13, 5), "* BLOCK *"),
    call(4, (9, 9, 5), "BLOCK * *"),  # Blocks of 3, 3, 3 and 0 rows: narrower than the halo of high order.
    call(3, (17, 10, 5), "CYCLIC(2) * *"),
)

plain = {name: Case(body, CALLS, strict=True) for name, body in STENCILS.items()}
disabled = {
    f"{name} without {option}": replace(plain[name], calls=(*TILED, GRID), disable=(option,), optimize=False)
    for name in ("FDTD", "periodic, by ghost cells")
    for option in OPTIMIZATIONS
}
Ranks(sys.argv[1]).check_all({"plain": plain, "disabled": disabled}[sys.argv[2]])
