"""Time-stepped stencils: NumPy's bits on any ranks and layout, tiled or not, with no needless traffic."""

from pathlib import Path

TESTS = Path(__file__).parent


def test_stencils_are_bit_identical_to_numpy(mpi, tmp_path):
    mpi(4, TESTS / "fuzz" / "stencils.py", tmp_path, "plain", timeout=300)


def test_no_optimization_changes_the_answer(mpi, tmp_path):
    mpi(4, TESTS / "fuzz" / "stencils.py", tmp_path, "disabled", timeout=300)


def test_traffic_is_what_was_worked_out_on_paper(mpi):
    mpi(4, TESTS / "kernels" / "traffic.py", env={"HPFPY_CFLAGS": "-O0"})
