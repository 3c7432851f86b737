"""`hpfpy emit` writes plain mpi4py that agrees with NumPy."""

import random

import emitted_checks
import pytest
from click.testing import CliRunner
from emitted_checks import CASES, SOURCE, signature

from hpfpy.cli.emit import emit
from hpfpy.diagnostics import CompileError
from hpfpy.emit.formulas import Constants


def run(text, ranks, output):
    arguments = [str(SOURCE), "-n", str(ranks), "--signature", text, "-o", str(output)]
    return CliRunner(env={"HPFPY_CFLAGS": "-O0"}).invoke(emit, arguments, catch_exceptions=False)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_emitted_modules_match_numpy(mpi, tmp_path, ranks):
    for name in CASES:
        result = run(signature(name), ranks, tmp_path / f"{name}.py")
        assert result.exit_code == 0, result.output
        assert ("every rank does all of this" in result.output) == (name == "paths" and ranks > 1)
    mpi(ranks, emitted_checks.__file__, tmp_path, timeout=60)


def test_a_stencil_is_short_on_any_number_of_ranks(tmp_path):
    run("stencil(float64[4000, 4000], 500)", 60, tmp_path / "out.py")
    lines = (tmp_path / "out.py").read_text().splitlines()
    assert len(lines) <= 300 and max(map(len, lines)) <= 120
    assert "    for step in range(steps):" in lines and sum("  shift(" in line for line in lines) == 4


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [("gathering(float64[99], int64[50])", 72, "depend on the data"), ("talking(float64[99])", 77, "print")],
)
def test_what_cannot_be_emitted_is_refused_with_its_line(tmp_path, text, line, reason):
    with pytest.raises(CompileError) as caught:
        run(text, 3, tmp_path / "out.py")
    assert f"emitted.hpy:{line}:" in caught.value.render() and reason in caught.value.render()
    assert not list(tmp_path.iterdir())


def test_a_file_of_the_users_is_not_overwritten(tmp_path):
    (tmp_path / "mine.py").write_text("mine")
    assert "left alone" in run(signature("stencil"), 2, tmp_path / "mine.py").output


def test_formulas_give_each_rank_its_value():
    draw = random.Random(0)
    for _ in range(300):
        constants = Constants(size := draw.choice([2, 3, 6, 8, 12]))
        ranks = draw.sample(range(size), draw.randint(1, size))
        stride, slope, low = draw.choice([1, 2, 3]), draw.randint(-9, 9), draw.randint(-5, 5)
        values = {r: max(slope * (r // stride), low) + (draw.random() < 0.05) for r in ranks}
        formula, condition = constants.formula(values), constants.condition(ranks) or "True"
        for rank in range(size):
            exec("\n".join(constants.lines), namespace := {"rank": rank})
            assert eval(condition, namespace) == (rank in values)
            assert eval(formula, namespace) == values.get(rank) or rank not in values
