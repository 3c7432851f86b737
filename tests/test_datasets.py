"""HDF5 files and Zarr stores, checked with h5py and zarr themselves."""

import os
import signal
import sys

import h5py
import numpy as np
import pytest
import zarr

import hpfpy_runtime as rt

ROUND_TRIPS = """
import h5py, zarr, pytest, numpy as np, hpfpy_runtime as rt
from mpi4py import MPI
from hpfpy_runtime.data import datasets, staging

staging.LEAST_BYTES = 256  # so that small arrays take many turns
world, same = MPI.COMM_WORLD, lambda got, expected: np.testing.assert_array_equal(got, expected, strict=True)
CASES = [
    ((13, 7), "f8", None, "*, CYCLIC(2)"), ((5, 40), "c8", "BLOCK, BLOCK", None),
    ((70,), "i2", "CYCLIC", None), ((3, 4, 5), "?", "*, *, *", "*, BLOCK, *"),
    ((0, 3), "f4", None, None), ((), "u8", None, None),
]
for path, read in [("a.h5", h5py.File), ("a.zarr", zarr.open)]:
    saved = {}
    for k, (shape, dtype, written, wanted) in enumerate(CASES):
        key = "/deep/er/u" if k % 2 else f"u{k}"
        a = saved[key] = np.asarray(np.random.default_rng(k).integers(0, 3, shape), dtype)
        rt.save(path, rt.distribute(a, written), key=key)
        same(rt.load(path, wanted, key=key).gather(), a)
    rt.save(path, np.arange(6, dtype=">i4").reshape(2, 3).T + rt.rank(), key="plain")
    saved["plain"] = np.arange(6, dtype="i4").reshape(2, 3).T
    for key, a in saved.items():
        same(np.asarray(read(path, mode="r")[key.strip("/")][...]), a)
    for kind, text, code in [
        (KeyError, "holds deep, plain", "rt.load(path, key='v')"),
        (ValueError, "no array of booleans", "rt.load(path, key='deep')"),
        (ValueError, "replace", "rt.save(path, np.ones(3), key='deep')"),
        (ValueError, "cannot hold", "rt.save(path, np.ones(3), key='plain/u')"),
        (ValueError, "through", "rt.save(path, np.ones(3), key='../u')"),
        (ValueError, "differ", "rt.load(path, key=f'u{2 * rt.rank()}')"),
        (FileNotFoundError, "missing", "rt.load('missing' + path, key='u')"),
        (FileNotFoundError, "missing", "rt.save('missing/' + path, np.ones(3), key='u')"),
        ((ValueError, OSError), "name a dataset", "rt.load(path)"),
        (ValueError, "which a.txt is not", "rt.save('a.txt', np.ones(3), key='u')"),
    ]:
        with pytest.raises(kind, match=text):
            eval(code)

# What other programs wrote: chunked, compressed and big-endian. Slices stream through rank 0's open object.
a = np.arange(23.0 * 6 * 11).reshape(23, 6, 11)
if rt.rank() == 0:
    with h5py.File("b.nc", "w") as file:
        file.create_dataset("u", data=a.astype(">f8"), chunks=(4, 3, 5), compression="gzip")
    zarr.open_group("b.zarr", zarr_format=2).create_array("u", data=a, chunks=(4, 3, 5))
for path, reopen in [("b.nc", lambda path: h5py.File(path, "r+")), ("b.zarr", zarr.open)]:
    for dist in (None, "*, *, BLOCK"):
        same(rt.load(path, dist, key="u").gather(), a)
    world.Barrier()
    dataset, b = reopen(path)["u"] if rt.rank() == 0 else None, a.copy()
    for key in (..., 3, np.s_[2:21:3, ..., 4], np.s_[5:, -1, ::7], np.s_[9:2]):
        own = datasets.window(dataset, key)
        sent = world.bcast(own)
        window = own or sent
        same(rt.DistArray(window.read()).gather(), b[key])
        b[key] = -b[key] - 1
        window.write(rt.distribute(b[key]).commit())
    if rt.rank() == 0:
        np.testing.assert_array_equal(dataset[...], b)
        assert not any(datasets.window(dataset, key) for key in np.s_[::-1, None, [1, 2], 99])
"""

KILLED = """
import os, signal, sys, types, numpy as np, hpfpy_runtime as rt
from hpfpy_runtime.data import staging
from hpfpy_runtime.job import replacement

def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)

path, moment = sys.argv[1:]
if moment == "writing":
    staging.drain = os.pwrite = die
else:  # On a file system that cannot exchange two folders.
    replacement.ctypes = types.SimpleNamespace(CDLL=lambda name: None)
    rename = os.rename
    os.rename = lambda *paths: (rename(*paths), die())
rt.save(path, rt.random(0, 100), key="u")
"""

PEAK = """
import re, sys, h5py, zarr, numpy as np, hpfpy_runtime as rt
from hpfpy_runtime.data import memory

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

shape = (4096, 4096)
for path in ("a.h5", "a.zarr"):
    rt.save(path, rt.random(0, (1024, 1024)), key="u")
    rt.load(path, key="u")
idle = peak()
for path in ("a.h5", "a.zarr"):
    rt.save(path, rt.fromfunction(np.add, shape, "*, BLOCK"), key="u")
    memory.trim(0)
    assert rt.load(path, key="u")[-1, 5] == 4100
    memory.trim(0)
    assert peak() - idle < 1.5 * 8 * 4096 * 4096 / rt.size(), (path, peak() - idle)
"""


def test_round_trips_and_slices(mpi, tmp_path):
    assert mpi(3, ROUND_TRIPS, cwd=tmp_path).stderr == ""
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "a.zarr", "b.nc", "b.zarr"]


@pytest.mark.parametrize(
    ("name", "moment"), [("a.h5", "writing"), ("a.zarr", "writing"), ("a.zarr", "renaming")]
)
def test_a_killed_save_loses_nothing(start, mpi_command, tmp_path, name, moment):
    for key in "uv":
        rt.save(tmp_path / name, np.arange(5), key=key)
    alone = mpi_command(1, KILLED, tmp_path / name, moment)[3:]
    assert start(alone).finish(check=False).returncode == -signal.SIGKILL
    for key in "uv":
        assert rt.load(tmp_path / name, key=key).gather().tolist() == [0, 1, 2, 3, 4]
    rt.save(tmp_path / name, np.ones(2), key="u")
    assert os.listdir(tmp_path) == [name]


def test_the_rest_of_an_hdf5_file_stays(tmp_path):
    path, a = tmp_path / "a.h5", np.arange(50_000.0)
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.create_group("g")
    with h5py.File(path, "w", userblock_size=512) as file:
        file["before"], file["u"], file["twice"], file["after"] = a, a, a, a
        file["alias"], file["soft"], file["far"] = (
            file["twice"],
            h5py.SoftLink("/after"),
            h5py.ExternalLink("other.h5", "/g"),
        )
        file.attrs["title"], file["u"].attrs["units"] = "run 7", "K"
        with pytest.raises(OSError, match="close it first"):
            rt.save(path, a, key="u")
    with pytest.raises(ValueError, match="itself"):
        rt.save(path, a, key="far/u")
    size = path.stat().st_size
    for step in range(4):
        rt.save(path, a + step, key="u")
    assert path.stat().st_size < size + a.nbytes / 2
    for key in ("twice", "soft"):
        rt.save(path, -a, key=key)
    with h5py.File(path, "r") as file:
        assert (file.attrs["title"], file["u"].attrs["units"]) == ("run 7", "K")
        for key, expected in dict(before=a, after=a, alias=a, u=a + 3, twice=-a, soft=-a).items():
            np.testing.assert_array_equal(file[key], expected)


@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_the_rest_of_a_zarr_store_stays(tmp_path, zarr_format):
    root = zarr.open_group(
        path := tmp_path / "a.zarr", zarr_format=zarr_format, attributes={"title": "run 7"}
    )
    for key in "uv":
        root.create_array(key, data=np.ones(4), attributes={"units": "K"})
    zarr.consolidate_metadata(path)
    rt.save(path, np.arange(9), key="u")
    root = zarr.open_group(path, mode="r")
    assert (root.attrs["title"], root["u"].attrs["units"], root["u"].metadata.zarr_format) == (
        "run 7",
        "K",
        zarr_format,
    )
    assert (root["u"][...].tolist(), root["v"][...].tolist()) == (list(range(9)), [1] * 4)


@pytest.mark.skipif("sys.platform != 'linux'", reason="reads /proc")
def test_no_rank_holds_the_whole(mpi, tmp_path):
    mpi(3, PEAK, cwd=tmp_path)
    (tmp_path / "a.h5").unlink()


SCRIPT = """
import sys, h5py, zarr, numpy as np

def watch(kind, sizes):
    read, write = kind.__getitem__, kind.__setitem__
    kind.__getitem__ = lambda self, key: sizes.append((got := read(self, key)).nbytes) or got
    kind.__setitem__ = lambda self, key, value: sizes.append(value.nbytes) or write(self, key, value)

sizes = []
watch(h5py.Dataset, sizes), watch(zarr.Array, sizes)
u = np.arange(600.0)[:, None] + np.arange(600) / 4
with h5py.File("a.h5", "w") as file:
    file.create_dataset("u", data=u, chunks=(7, 30)).attrs["units"] = "K"
    file["turned"] = u.T
    file.create_dataset("steps", (2, 598, 600), "f8")[1] = u[1:-1]
    v = np.asarray(file["turned"])
    zarr.open_group("a.zarr", mode="w").create_array("v", data=v, chunks=(64, 100))
    for w in (file["u"][1:, 2:], file["steps"][1], zarr.open("a.zarr")["v"][3:]):
        print(w.shape, w[5, :3], w[-1, -1])
    print(file["steps"][0, 0, :2], file["u"][[1, 2], 4])
    del file["u"]
with h5py.File("a.h5") as file:
    try:
        file["turned"][...] = v
    except OSError:
        print("read-only", list(file))
print(max(sizes), file=sys.stderr)
"""


def test_compiled_functions_save_and_load_datasets(mpi, tmp_path):
    script = """
        import numpy as np, hpfpy, hpfpy_runtime as rt

        @hpfpy.jit
        def checkpoint(u, path):
            u += 1
            rt.save(path, u.T, key="spread")
            rt.save(path, np.array([1, 2, 3]), key="plain")
            rt.save("list.npy", [4, 5])
            return rt.load(path, key="spread")[0].sum() + rt.load(path, key="plain").sum()

        for path in ("a.h5", "a.zarr"):
            assert checkpoint(rt.zeros((6, 4)), path) == 12
        assert np.load("list.npy").tolist() == [4, 5]
    """
    mpi(2, script, cwd=tmp_path, env={"HPFPY_CFLAGS": "-O0"})


def test_a_scripts_slices_are_streamed(start, cli, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    expected = start([sys.executable, "script.py"], cwd=tmp_path).finish()
    got = cli("run", "-n", 2, "script.py", cwd=tmp_path, env={"HPFPY_CFLAGS": "-O0"})
    assert got.stdout == expected.stdout
    assert int(got.stderr.splitlines()[0]) <= 1 << 20 < int(expected.stderr), got.stderr
