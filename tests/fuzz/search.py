"""`search.py FOLDER COUNT SEED` has Hypothesis look for a program on which hpfpy and CPython disagree."""

import sys

from harness import Ranks
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from programs import draw_case

folder, count, start = sys.argv[1:]
ranks = Ranks(folder)


@seed(int(start))
@settings(
    max_examples=int(count),
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(note_method_calls=False).map(draw_case))
def agrees_with_cpython(case):
    problem = ranks.check(case)
    assert problem is None, problem


ranks.lead(agrees_with_cpython)
