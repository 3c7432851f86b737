"""Parallel `.npy` files: the same bytes as NumPy's, in any layout, and never half written."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from hpfpy_runtime.data import npy

ROUND_TRIPS = """
import io, os, numpy as np, hpfpy_runtime as rt
from mpi4py import MPI
from hpfpy_runtime.data import layout, npy, staging
from hpfpy_runtime.data.buffer import Buffer

staging.LEAST_BYTES = 100  # many rounds, and stretches shorter than a row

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
    for order in "CF":
        for transposed in (False, True):
            npy.save_buffer("out", d.buffer, transposed, fortran_order=order == "F")
            check_saved("out.npy", (native.T if transposed else native).copy(order))
            again = npy.load_buffer("out.npy", dist, transposed=transposed)
            np.testing.assert_array_equal(again.replicate(), native, strict=True)

a = np.arange(90.0)
for subscripts in ([(0, -2, 199), 3], [(0, 1, 2), None]):
    for template in ("BLOCK, BLOCK", "CYCLIC(4), BLOCK"):
        d = rt.distribute(a)
        d.buffer.place(layout.align(layout.parse(template, (200, 4), rt.size()), a.shape, subscripts))
        rt.save("aligned.npy", d)
        check_saved("aligned.npy", a)

npy.save_buffer("12:00 é.npy", Buffer.wrap(a))
np.testing.assert_array_equal(rt.load("12:00 é").gather(), a)
for plain in (["a", "b"], [None], np.ones((2, 3), ">f2", order="F"), np.zeros(2, "i1,M8[s]")):
    rt.save("plain.npy", plain)
    check_saved("plain.npy", plain)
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


def test_files_end_up_as_numpy_leaves_them(mpi, tmp_path):
    script = """
        import os, stat, tempfile, numpy as np, hpfpy_runtime as rt
        from mpi4py import MPI

        def prepare(folder):
            os.chmod(folder, 0o777)
            os.mkdir(f"{folder}/closed")
            for name in ("locked", "private", "linked", "foreign", "closed/open"):
                np.save(f"{folder}/{name}", np.ones(50 if name == "foreign" else 2))
                os.chmod(f"{folder}/{name}.npy", {"locked": 0o444, "private": 0o600}.get(name, 0o666))
                if os.getuid() == 0 and name != "foreign":
                    os.chown(f"{folder}/{name}.npy", 12345, 0)
            os.chmod(f"{folder}/closed", 0o555)
            os.link(f"{folder}/linked.npy", f"{folder}/twin.npy")
            os.symlink("absent.npy", f"{folder}/dangling.npy")
            os.symlink("loop.npy", f"{folder}/loop.npy")
            os.symlink(os.devnull, f"{folder}/device.npy")

        def outcome(save, values):
            scratch = tempfile.TemporaryDirectory()
            folder = MPI.COMM_WORLD.bcast(scratch.name)
            if rt.rank() == 0:
                prepare(folder)
            MPI.COMM_WORLD.Barrier()
            os.seteuid(os.getuid() or 12345)  # Nothing is read-only to root.
            seen = {}
            names = "locked private linked foreign closed/open closed/new dangling loop device new"
            for name in names.split():
                try:
                    save(f"{folder}/{name}.npy", values)
                except OSError as error:
                    seen[name] = str(error).replace(folder, "")
            os.seteuid(os.getuid())
            if rt.rank() == 0:
                for name in [*os.listdir(folder), "closed/open.npy"]:
                    status = os.lstat(path := f"{folder}/{name}")
                    content = stat.S_ISREG(status.st_mode) and open(path, "rb").read()
                    seen[name] = status.st_mode, status.st_uid, status.st_nlink, content
            MPI.COMM_WORLD.Barrier()
            return seen

        a = np.arange(12.0).reshape(3, 4)
        expected = outcome(lambda path, a: rt.rank() or np.save(path, a), a)
        for values in (a, rt.distribute(a), rt.distribute(a, "*, CYCLIC")):
            rt.save("warm-up", values)
            seen = outcome(rt.save, values)
            assert {"locked", "closed/new", "loop"} <= set(seen)
            assert rt.rank() or seen == expected, seen.items() ^ expected.items()
    """
    mpi(2, script, cwd=tmp_path)


def test_only_plain_files_of_native_numbers_are_loadable(tmp_path):
    np.save(tmp_path / "f.npy", np.ones((2, 3), "f4", order="F"))
    header = npy.loadable(tmp_path / "f.npy")
    assert (header.shape, header.dtype, header.fortran_order) == ((2, 3), np.float32, True)
    np.save(tmp_path / "swapped.npy", np.ones(2, np.dtype(float).newbyteorder()))
    np.save(tmp_path / "text.npy", ["a"])
    np.savez(tmp_path / "archive.npz", a=1)
    os.mkfifo(tmp_path / "pipe.npy")
    for name in ("swapped.npy", "text.npy", "archive.npz", "pipe.npy", "missing.npy", "."):
        assert npy.loadable(tmp_path / name) is None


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
