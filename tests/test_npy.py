"""Parallel `.npy` files: the same bytes as NumPy's, in any layout, and never half written."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

ROUND_TRIPS = """
import io, os, numpy as np, hpfpy_runtime as rt
from mpi4py import MPI
from hpfpy_runtime.data import layout, npy
from hpfpy_runtime.data.buffer import Buffer

npy.LEAST_BYTES = 100  # many rounds, and stretches shorter than a row

def check_saved(path, a):
    expected = io.BytesIO()
    np.save(expected, a)
    assert open(path, "rb").read() == expected.getvalue(), path

def write(a, version):
    MPI.COMM_WORLD.Barrier()
    if rt.rank() == 0:
        with open("in.npy", "wb") as file:
            np.lib.format.write_array(file, a, version)

for shape, dist, dtype, version in [
    ((7, 5), None, ">f8", (1, 0)),
    ((7, 30), "*, BLOCK", "<i4", (2, 0)),
    ((7, 5), "BLOCK, BLOCK", ">c16", (3, 0)),
    ((9, 2, 10), "CYCLIC(2), *, CYCLIC(3)", "f4", None),
    ((3, 4), "*, *", "?", None),
    ((61,), "CYCLIC", ">u2", None),
    ((2,), None, "i1", None),
    ((0, 3), "*, BLOCK", "f8", None),
    ((), None, "f8", None),
]:
    a = np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(dtype)
    native = a.astype(a.dtype.newbyteorder("="))
    for order in "CF":
        write(a.copy(order), version)
        d = rt.load("in.npy", dist)
        np.testing.assert_array_equal(d.gather(), native, strict=True)
    rt.save("out", d)
    check_saved("out.npy", native)

a = np.arange(90.0)
for subscripts in ([(0, -2, 199), 3], [(0, 1, 2), None]):
    for template in ("BLOCK, BLOCK", "CYCLIC(4), BLOCK"):
        d = rt.distribute(a)
        d.buffer.place(layout.align(layout.parse(template, (200, 4), rt.size()), a.shape, subscripts))
        rt.save("aligned.npy", d)
        check_saved("aligned.npy", a)

npy.save_buffer("12:00 é.npy", Buffer.wrap(a))
np.testing.assert_array_equal(rt.load("12:00 é").gather(), a)
rt.save("plain.npy", np.array(["a", "b"]))
check_saved("plain.npy", np.array(["a", "b"]))
assert not [name for name in os.listdir() if name.endswith(".partial")]
"""


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_round_trips(mpi, tmp_path, ranks):
    assert mpi(ranks, ROUND_TRIPS, cwd=tmp_path).stderr == ""


def test_bad_files_raise_on_every_rank(mpi, tmp_path):
    np.save(tmp_path / "whole.npy", np.arange(100.0))
    content = (tmp_path / "whole.npy").read_bytes()
    (tmp_path / "short.npy").write_bytes(content[:-1])
    (tmp_path / "headless.npy").write_bytes(content[:40])
    (tmp_path / "garbled.npy").write_bytes(content.replace(b"(100,)", b"(100,("))
    (tmp_path / "empty.npy").touch()
    (tmp_path / "folder.npy").mkdir()
    (tmp_path / "link.npy").symlink_to("whole.npy")
    (tmp_path / "whole.npy").chmod(0o600)
    np.savez(tmp_path / "archive.npz", a=1)
    np.save(tmp_path / "objects.npy", np.array([None]))
    script = """
        import pytest, hpfpy_runtime as rt
        for name, kind, text in [
            ("short.npy", ValueError, "short.npy is truncated"),
            ("headless.npy", ValueError, "damaged"),
            ("garbled.npy", ValueError, "damaged"),
            ("empty.npy", ValueError, "not a .npy file"),
            ("archive.npz", ValueError, "not a .npy file"),
            ("objects.npy", ValueError, "holds object"),
            ("missing.npy", FileNotFoundError, "missing.npy"),
            (f"part{rt.rank()}.npy", ValueError, "differ"),
        ]:
            with pytest.raises(kind, match=text):
                rt.load(name)
        for name, kind in [("nowhere/u.npy", FileNotFoundError), ("folder.npy", IsADirectoryError)]:
            with pytest.raises(kind, match=name):
                rt.save(name, rt.zeros(3))
        rt.save("link.npy", rt.zeros(3))
    """
    mpi(2, script, cwd=tmp_path)
    assert (tmp_path / "link.npy").is_symlink() and np.load(tmp_path / "whole.npy").shape == (3,)
    assert (tmp_path / "whole.npy").stat().st_mode & 0o777 == 0o600


def test_killed_save_leaves_the_old_file(mpi, tmp_path):
    np.save(tmp_path / "u.npy", np.ones(4))
    script = """
        import os, hpfpy_runtime as rt
        from hpfpy_runtime.data.npyfile import File
        if rt.rank() == 1:
            File.write = lambda *_: os.kill(os.getpid(), 9)
        rt.save("u.npy", rt.zeros(1000))
    """
    assert mpi(2, script, cwd=tmp_path, check=False, timeout=60).returncode != 0
    np.testing.assert_array_equal(np.load(tmp_path / "u.npy"), np.ones(4))

    (abandoned,) = tmp_path.glob(".u.npy.*.partial")
    in_progress = abandoned.with_name(re.sub(r"-\d+-", f"-{os.getpid()}-", abandoned.name))
    in_progress.touch()
    mpi(1, "import hpfpy_runtime as rt; rt.save('u.npy', rt.zeros(3))", cwd=tmp_path)
    assert list(tmp_path.glob(".*")) == [in_progress]


def test_full_disk_leaves_the_old_file(start, mpi_command, tmp_path):
    # A small file system that only this job can see, and that disappears with it.
    private = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none "$0" && cd "$0" && "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs in a private namespace is not permitted here")
    script = """
        import os, pytest, numpy as np, hpfpy_runtime as rt
        rt.save("u.npy", np.ones(4))
        for big in (rt.zeros((500, 500)), rt.zeros((500, 500), dist="*, CYCLIC"), np.zeros((500, 500))):
            with pytest.raises(OSError, match="(No space left|disk full).*'u.npy'"):
                rt.save("u.npy", big)
            assert rt.load("u.npy").shape == (4,) and os.listdir() == ["u.npy"]
            rt.should_stop()
    """
    start([*private, *mpi_command(2, script)]).finish()


@pytest.mark.skipif(not os.environ.get("CI"), reason="needs 7 GB of memory and 2 GB of disk; set CI=true")
def test_past_two_gibibytes(mpi, tmp_path):
    script = """
        import os, numpy as np, hpfpy_runtime as rt
        n = 2**31 + 1000
        d = rt.zeros(n, "int8", f"GEN_BLOCK(5, {n - 5})")
        d[-3:] = [1, 2, 3]
        whole = d.gather(root=0)
        assert rt.rank() == 1 or whole[-4:].tolist() == [0, 1, 2, 3]
        del whole
        rt.save("u.npy", d)
        assert rt.load("u.npy")[: -2**31 - 2 : -2**30].tolist() == [3, 0, 0]
        assert np.load("u.npy", mmap_mode="r")[-2] == 2
    """
    try:
        mpi(2, script, cwd=tmp_path, timeout=600)
    finally:
        (tmp_path / "u.npy").unlink(missing_ok=True)
