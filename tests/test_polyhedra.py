"""Questions for isl."""

from functools import partial

from hpfpy.ir import algebra, polyhedra
from hpfpy.ir.nodes import Var
from hpfpy.ir.types import INT


def test_a_budget_that_runs_out_anywhere_gives_the_cautious_answer(monkeypatch):
    i, n, budget, answers = Var("i", INT), Var("n", INT), polyhedra.budget, set()
    for operations in range(1, 1500):
        monkeypatch.setattr(polyhedra, "budget", partial(budget, operations))
        polyhedra._shadow.cache_clear()
        answers.add(polyhedra.project([algebra.le(7, i), algebra.lt(i, n)], lambda atom: atom == n))
    polyhedra._shadow.cache_clear()
    assert answers == {algebra.TRUE, algebra.le(8, n)}
