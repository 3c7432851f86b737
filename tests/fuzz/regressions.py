"""`regressions.py FOLDER` runs one small program for each kind of fault that the search has found."""

import sys

from harness import Ranks
from programs import Call, Case

CASES = {
    "one dim tiled along two axes": (
        "q[1:-1] = q[:-2] * 2; q[-1, 3:-1] = -q[2:-2, -2]",
        Call(1, (17, 7, 7), cache=1024),
    ),
    "a check outside a dim that is empty": (
        "for step in range(steps):\n    b[-1, 2:] = (a[:-2] + a[1:-1])[1, 2:]\n"
        "    if b[-1, 0] > 99:\n        break",
        Call(4, (2, 1, 5)),
    ),
    "the recorded steps of a recurrence": (
        "t = x * 1\nfor i in range(n):\n    q[i] = t\n    t = t * 0.5 + 1",
        Call(3, (24, 4, 6), dists={"q": "BLOCK, *"}),
    ),
    "the diagonal of a cyclic array": (
        "for i in range(n):\n    x[i] += q[i, i] * x[i]",
        Call(2, (24, 4, 6), dists={"q": "CYCLIC, BLOCK", "x": "BLOCK"}),
    ),
}

Ranks(sys.argv[1]).check_all(
    {name: Case(body, (call,), optimize=False) for name, (body, call) in CASES.items()}
)
