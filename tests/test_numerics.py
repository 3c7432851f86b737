"""Every ufunc and dtype agrees with NumPy to the promised precision."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "group", ["integers", "reals", "complex", "conversions", "sums", "products", "periods"]
)
def test_operations_match_numpy(mpi, tmp_path, group):
    mpi(1, Path(__file__).with_name("numerics.py"), tmp_path, group)
