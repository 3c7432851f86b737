"""The cache's files: damage is noticed, and neither locks nor room are needed."""

import errno
import fcntl
import os
import threading

import pytest

from hpfpy.codegen import toolchain
from hpfpy_runtime.job import cache, library


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HPFPY_CACHE", str(tmp_path / "cache"))


def test_a_damaged_record_reads_as_none(tmp_path):
    path, fields = tmp_path / "r.json", {"python": "x = 1", "features": ["é"]}
    cache.write_record(path, fields)
    assert cache.read_record(path) == fields
    whole = path.read_bytes()
    for damaged in (whole[:-5], whole.replace(b"x = 1", b"x = 2"), b"", b"[1]", b"7", b"\xff\0"):
        path.write_bytes(damaged)
        assert cache.read_record(path) is None


def test_a_truncated_library_is_never_loaded(tmp_path):
    (tmp_path / "k.c").write_text("int f(void) { return 7; }")
    toolchain.compile_library(tmp_path / "k.c", tmp_path / "k.so")
    path = cache.store_library("entry", (tmp_path / "k.so").read_bytes())
    assert cache.find_library("entry") == path
    expected = library.checksum(path)
    os.truncate(path, 2000)
    assert cache.find_library("entry") is None
    with pytest.raises(ImportError, match="damaged"):
        library.load(path, expected)
    assert library.load(tmp_path / "k.so", expected).f() == 7


def test_an_unwritable_cache_gives_way_to_a_private_folder(tmp_path, capsys):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    with cache.lock("homeless"):
        path = cache.store_library("homeless", b"code")
    assert path.read_bytes() == b"code" and cache.find_library("homeless") == path
    assert "set HPFPY_CACHE" in capsys.readouterr().err


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, 524])
def test_locks_need_not_be_supported(monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, "not here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with cache.lock("entry"):
        assert cache.store_library("entry", b"code").is_relative_to(cache.directory())


def test_a_second_maker_waits_for_the_first():
    order = []

    def second():
        with cache.lock("entry"):
            order.append("second")

    rival = threading.Thread(target=second)
    with cache.lock("entry"):
        rival.start()
        rival.join(0.2)
        order.append("first")
    rival.join()
    assert order == ["first", "second"]


def test_without_locks_one_rank_compiles_for_all(mpi, tmp_path):
    spy = tmp_path / "cc"
    spy.write_text(
        f'#!/bin/sh\necho $PMI_RANK >> {tmp_path}/ranks\nexec {toolchain.find_compiler()[0]} "$@"\n'
    )
    spy.chmod(0o755)
    script = """
        import fcntl, numpy as np, hpfpy, hpfpy_runtime as rt

        def refuse(*arguments):
            raise OSError(524, "Unknown error 524")

        fcntl.flock = fcntl.lockf = refuse

        @hpfpy.jit(strict=True)
        def total(u):
            return u.sum()

        rt.synchronize()
        assert total(rt.distribute(np.arange(10))) == 45
    """
    assert mpi(3, script, env={"CC": spy, "HPFPY_CFLAGS": "-O0"}, timeout=60).stderr == ""
    assert set((tmp_path / "ranks").read_text().split()) == {"0"}
