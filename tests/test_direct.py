"""Short launches run as direct code, which gives what the host code would."""

from pathlib import Path

TESTS = Path(__file__).parent


def test_direct_code_matches_numpy(mpi, tmp_path, monkeypatch):
    from hpfpy.build import build

    monkeypatch.setenv("HPFPY_CFLAGS", "-O0")
    build(TESTS / "kernels" / "direct.hpy", tmp_path)
    for ranks in (1, 2):
        env = {"HPFPY_FORCE_PARALLEL": 0, "HPFPY_DEBUG": 1}
        mpi(ranks, TESTS / "direct_checks.py", tmp_path / "direct.py", env=env)
