"""`regressions.py FOLDER` runs one small program for each kind of fault that the search has found."""

import sys

from harness import Ranks
from programs import Call, Case

CASES = {
    "one dim tiled along two axes": (
        "q[1:-1] = q[:-2] * 2; q[-1, 3:-1] = -q[2:-2, -2]",
        Call(1, (17, 7, 7), cache=1024),
    ),
}

Ranks(sys.argv[1]).check_all(
    {name: Case(body, (call,), optimize=False) for name, (body, call) in CASES.items()}
)
