"""Finding the C compiler, and what its flags promise."""

import ctypes
import os
import platform
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from hpfpy.codegen import objects, probing, toolchain
from hpfpy.codegen.kernels import Kernel
from hpfpy.codegen.library import Library
from hpfpy.diagnostics import Span
from hpfpy_runtime.job import cache, library

x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs Linux on x86-64"
)


def compiled(folder, text, cpu=None, source=None):
    (folder / "k.c").write_text(text)
    toolchain.compile_library(folder / "k.c", folder / "k.so", cpu, source)
    return library.load(folder / "k.so")


def test_arithmetic_is_numpys(tmp_path):
    kernels = compiled(
        tmp_path,
        "void f(double *x) { for (int i = 0; i < 1000; ++i) x[i] = x[i] * x[i] + 0.1; }\n"
        "int grows(int i) { return i + 1 > i; }\n",
    )
    x = np.random.default_rng(0).random(1000)
    expected = x * x + 0.1
    kernels.f(ctypes.c_void_p(x.ctypes.data))
    np.testing.assert_array_equal(x, expected)
    assert not kernels.grows(2**31 - 1)


def test_failed_compilation_leaves_the_old_library(tmp_path):
    compiled(tmp_path, "int f(void) { return 1; }")
    before = (tmp_path / "k.so").read_bytes()
    with pytest.raises(toolchain.ToolchainError, match="undeclared"):
        compiled(tmp_path, "int f(void) { return nothing; }")
    assert (tmp_path / "k.so").read_bytes() == before
    assert sorted(os.listdir(tmp_path)) == ["k.c", "k.so"]


def test_only_kernels_that_the_cache_lacks_are_compiled(tmp_path, monkeypatch):
    def build(*kernels):
        """Returns the constants of the kernels that the C compiler saw."""
        source, seen, run = Library(frozenset()), [], probing.run
        for symbol, variable, value in kernels:
            text = f"    int64_t {variable} = {value};\n    return {variable};"
            source.add(
                Kernel(text, (), (), frozenset(), names=(variable,)),
                symbol,
                Span("f.hpy", len(symbol), 0, 0, 0),
            )

        def spy(command):
            files = [Path(word).read_text() for word in command if word.endswith(".c")]
            seen.extend(re.findall(r"= (70\d\d);", "".join(files)))
            return run(command)

        with monkeypatch.context() as patch:
            patch.setattr(probing, "run", spy)
            loaded = compiled(
                Path(tempfile.mkdtemp(dir=tmp_path)), source.source().text, source=source.source()
            )
        assert [loaded[symbol](None, None, None) for symbol, _, _ in kernels] == [k[2] for k in kernels]
        return sorted(map(int, seen))

    monkeypatch.setattr(objects, "BATCH_CHARACTERS", 1)
    assert build(("a", "x", 7001), ("b", "x", 7002), ("c", "x", 7003)) == [7001, 7002, 7003]
    assert build(("renamed", "y", 7002), ("a", "x", 7004)) == [7004]
    assert build(("a", "x", 7003), ("b", "z", 7004)) == []
    for path in (cache.directory() / "kernels").glob("*.o"):
        os.truncate(path, 100)
    assert build(("a", "x", 7003)) == [7003]


def test_missing_compiler_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HPFPY_CACHE", str(tmp_path / "cache"))
    with pytest.raises(toolchain.ToolchainError, match="no C compiler found.*install gcc"):
        toolchain.identity()


@pytest.mark.parametrize("cc", ["no-such-compiler", "false"])
def test_node_without_a_compiler_derives_the_same_keys(tmp_path, monkeypatch, cc):
    expected = toolchain.identity(), toolchain.vector_math(), toolchain.cpu_features()
    monkeypatch.setenv("CC", cc)
    assert (toolchain.identity(), toolchain.vector_math(), toolchain.cpu_features()) == expected
    with pytest.raises(toolchain.ToolchainError, match="install"):
        compiled(tmp_path, "int f;")


def test_probe_is_read_back_from_disk(tmp_path, monkeypatch):
    expected = toolchain.target()
    monkeypatch.setenv("HPFPY_CACHE", str(shutil.copytree(os.environ["HPFPY_CACHE"], tmp_path / "copy")))
    monkeypatch.setattr(probing, "probe", None)
    assert toolchain.target() == expected


def wrapper(path, trailing):
    """A compiler that has the last word on its flags."""
    real = toolchain.find_compiler()[0]
    path.write_text(f'#!/bin/sh\nPATH="{os.environ["PATH"]}" exec {real} "$@" {trailing}\n')
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("trailing", "complaint"),
    [
        ("-ffast-math", "self-test"),
        ("-ffinite-math-only", "self-test(.|\\n)*nan"),
        ("-Daligned_alloc=7", "cannot compile a kernel"),
    ],
)
def test_a_compiler_that_fails_the_self_test_is_never_used(tmp_path, monkeypatch, trailing, complaint):
    monkeypatch.setenv("CC", str(wrapper(tmp_path / "cc", trailing)))
    with pytest.raises(toolchain.ToolchainError, match=complaint):
        compiled(tmp_path, "int f;")


def test_the_next_compiler_stands_in_and_doctor_tells_of_none(tmp_path, monkeypatch, cli):
    bad, good = wrapper(tmp_path / "cc", "-ffast-math"), wrapper(tmp_path / "gcc", "")
    result = cli("doctor", env={"CC": bad}, check=False)
    assert result.returncode == 1 and "failed the numerical self-test" in result.stdout
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HPFPY_CACHE", str(tmp_path / "cache"))
    assert toolchain.find_compiler() == (str(good),)


def test_the_error_is_shown_however_many_warnings_precede_it(tmp_path):
    with pytest.raises(toolchain.RejectedCode, match="the cause"):
        compiled(tmp_path, "#warning noise\n" * 50 + "#error the cause\n")


def test_unknown_cpu_is_named():
    with pytest.raises(toolchain.ToolchainError, match="cannot build for the CPU 'abacus'"):
        toolchain.identity("abacus")


@x86_linux
def test_features_follow_the_chosen_cpu(monkeypatch):
    assert library.missing_features(toolchain.cpu_features()) == ()
    haswell = toolchain.cpu_features("haswell")
    assert "avx2" in haswell and "avx512f" not in haswell
    monkeypatch.setattr(library, "host_features", lambda: frozenset(haswell) - {"avx2"})
    assert library.missing_features(haswell) == ("avx2",)


def test_unloadable_library_says_what_to_do(tmp_path):
    with pytest.raises(ImportError, match="hpfpy build"):
        library.load(tmp_path / "gone.so")
