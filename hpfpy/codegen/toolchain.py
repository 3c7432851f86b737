"""The C compiler: finding it, learning what it can do, and making shared libraries with it.

What a compiler can do is probed once and recorded in the cache directory. A node without a compiler reads
the record that another node left, so it derives the same cache keys and finds the code built there.
"""

import contextlib
import ctypes
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from hpfpy_runtime.job import cache as cache_directory
from hpfpy_runtime.job.library import host_features

RECORD_VERSION = 2

FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=off",  # NumPy rounds a product before adding to it
    "-fno-math-errno",
    "-fno-trapping-math",  # lets loops with conditional arithmetic vectorize
    "-fwrapv",  # NumPy's integers wrap
    "-fopenmp-simd",
    "-fPIC",
    "-shared",
)

# The extensions that compilers use unasked: the macro that announces each, and its name in /proc/cpuinfo.
FEATURES = {
    "__SSE3__": "pni",
    "__SSSE3__": "ssse3",
    "__SSE4_1__": "sse4_1",
    "__SSE4_2__": "sse4_2",
    "__SSE4A__": "sse4a",
    "__POPCNT__": "popcnt",
    "__LZCNT__": "abm",
    "__MOVBE__": "movbe",
    "__BMI__": "bmi1",
    "__BMI2__": "bmi2",
    "__TBM__": "tbm",
    "__F16C__": "f16c",
    "__FMA__": "fma",
    "__FMA4__": "fma4",
    "__XOP__": "xop",
    "__GFNI__": "gfni",
    "__AVX__": "avx",
    "__AVX2__": "avx2",
    "__AVXVNNI__": "avx_vnni",
    "__AVX512F__": "avx512f",
    "__AVX512BW__": "avx512bw",
    "__AVX512CD__": "avx512cd",
    "__AVX512DQ__": "avx512dq",
    "__AVX512ER__": "avx512er",
    "__AVX512VL__": "avx512vl",
    "__AVX512IFMA__": "avx512ifma",
    "__AVX512VBMI__": "avx512vbmi",
    "__AVX512VBMI2__": "avx512_vbmi2",
    "__AVX512VNNI__": "avx512_vnni",
    "__AVX512BITALG__": "avx512_bitalg",
    "__AVX512VPOPCNTDQ__": "avx512_vpopcntdq",
    "__AVX512FP16__": "avx512_fp16",
    "__ARM_FEATURE_ATOMICS": "atomics",
    "__ARM_FEATURE_COMPLEX": "fcma",
    "__ARM_FEATURE_DOTPROD": "asimddp",
    "__ARM_FEATURE_SVE": "sve",
    "__ARM_FEATURE_SVE2": "sve2",
}

UNARY_MATH = (
    *("acos", "asin", "atan", "cos", "sin", "tan", "acosh", "asinh", "atanh", "cosh", "sinh", "tanh"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "cbrt", "erf", "erfc"),
)
BINARY_MATH = ("atan2", "hypot", "pow")

INSTALL_ADVICE = (
    "install one (`apt install gcc`, `dnf install gcc`, `xcode-select --install`, or `module load gcc` "
    "on a cluster), or set CC to the one to use"
)


class ToolchainError(Exception):
    """The C compiler is missing or failed. The message says what to do."""

    def render(self) -> str:
        return f"hpfpy: error: {self}"


class RejectedCode(ToolchainError):
    """The C compiler works, but not on this source."""


@dataclass(frozen=True, slots=True)
class Target:
    """What one compiler makes of one CPU."""

    compiler: str
    flags: tuple[str, ...]
    features: tuple[str, ...]
    vector_math: tuple[str, ...]


def find_compiler() -> tuple[str, ...]:
    """The command that compiles C: `CC`, which may hold options, else the first of cc, gcc and clang."""
    chosen = shlex.split(os.environ.get("CC", ""))
    for name, *options in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(name):
            return (path, *options)
    tried = f"CC is {chosen[0]!r}, which is not a program" if chosen else "cc, gcc and clang are not on PATH"
    raise ToolchainError(f"no C compiler found ({tried}): {INSTALL_ADVICE}")


def compile_library(c_source: Path, output: Path, cpu: str | None = None) -> None:
    """Compile `c_source` for `cpu` (None: this one). `output` appears whole or not at all.

    OSError means that `output` could not be written.
    """
    compiler = find_compiler()
    flags = _target(compiler, cpu, cache_directory.directory()).flags
    with tempfile.TemporaryDirectory(prefix="hpfpy-") as scratch:
        partial = Path(scratch) / output.name
        result = _run(
            [*compiler, *flags, *_extra_flags(), str(c_source.absolute()), "-o", str(partial), "-lm"]
        )
        if result.returncode:
            raise RejectedCode(f"{compiler[0]} could not compile {c_source}:\n{_excerpt(result)}")
        cache_directory.write(output, partial.read_bytes(), 0o777)


def identity(cpu: str | None = None) -> str:
    """All that determines the machine code besides the C source, for cache keys."""
    found = target(cpu)
    flags = " ".join((*found.flags, *_extra_flags()))
    return " | ".join((found.compiler, platform.machine(), flags, " ".join(found.features)))


def _extra_flags() -> list[str]:
    return shlex.split(os.environ.get("HPFPY_CFLAGS", ""))


def cpu_features(cpu: str | None = None) -> tuple[str, ...]:
    """The extensions that code built for `cpu` may use, as `job.library.missing_features` takes them."""
    return target(cpu).features


def vector_math() -> frozenset[str]:
    """The libm names (`exp`, `expf`, ...) that become libmvec calls when declared with `simd`."""
    return frozenset(target(None).vector_math)


def target(cpu: str | None = None) -> Target:
    """What the compiler makes of `cpu`; without a working compiler, the newest record for that CPU."""
    directory = cache_directory.directory()
    try:
        return _target(find_compiler(), cpu, directory)
    except ToolchainError:
        records = directory.glob(f"toolchain/{_cpu_key(cpu)}-*.json")
        for record in sorted(records, key=lambda path: path.stat().st_mtime, reverse=True):
            if found := _read_record(record):
                return found
        raise


@cache
def _target(compiler: tuple[str, ...], cpu: str | None, directory: Path) -> Target:
    program = os.stat(compiler[0])
    key = _digest(compiler, program.st_size, program.st_mtime, platform.libc_ver())
    record = directory / "toolchain" / f"{_cpu_key(cpu)}-{key}.json"
    if found := _read_record(record):
        return found
    found = _probe(compiler, cpu)
    # A read-only cache only costs the next process another probe.
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        cache_directory.write(record, json.dumps({"version": RECORD_VERSION, **asdict(found)}).encode())
    return found


def _cpu_key(cpu: str | None) -> str:
    host = sorted((host_features() or frozenset()) & set(FEATURES.values()))
    return _digest(RECORD_VERSION, FLAGS, platform.machine(), cpu or host)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _read_record(path: Path) -> Target | None:
    try:
        fields = json.loads(path.read_text())
        if fields["version"] != RECORD_VERSION:
            return None
        return Target(
            fields["compiler"],
            tuple(fields["flags"]),
            tuple(fields["features"]),
            tuple(fields["vector_math"]),
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _probe(compiler: tuple[str, ...], cpu: str | None) -> Target:
    version = _run([*compiler, "--version"])
    if version.returncode or not version.stdout:
        raise ToolchainError(f"{compiler[0]} is not a working C compiler: {INSTALL_ADVICE}")
    option = "-march" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu"
    flags = [f"{option}={cpu or 'native'}"]
    macros = _run([*compiler, *flags, "-dM", "-E", "-x", "c", os.devnull])
    if macros.returncode:
        raise ToolchainError(
            f"{compiler[0]} cannot build for the CPU {cpu or 'native'!r}; "
            f"give --cpu a name that it knows:\n{_excerpt(macros)}"
        )
    defined = set(re.findall(r"^#define (\w+)", macros.stdout, re.MULTILINE))
    if "__AVX512F__" in defined:
        flags.append("-mprefer-vector-width=512")
    if "__clang__" not in defined:
        # These move work into branches, and then loops with np.where, maximum or clip do not vectorize.
        flags += ["-fno-tree-pre", "-fno-tree-sink"]
        # Of what -O3 adds, only these speed kernels up. The rest would double the time to compile them.
        flags += ["-fvect-cost-model=dynamic", "-funswitch-loops", "-fpredictive-commoning"]
    flags += FLAGS
    features = tuple(name for macro, name in FEATURES.items() if macro in defined)
    banner = " ".join((version.stdout.splitlines()[0], *compiler[1:]))
    return Target(banner, tuple(flags), features, _probe_vector_math([*compiler, *flags]))


def _probe_vector_math(command: Sequence[str]) -> tuple[str, ...]:
    """The functions that this libmvec exports and that the compiler does call in a vectorized loop."""
    try:
        libmvec = ctypes.CDLL("libmvec.so.1")
    except OSError:
        return ()
    lines = []
    for function in (*UNARY_MATH, *BINARY_MATH):
        arity = 2 if function in BINARY_MATH else 1
        for name, real, lanes in ((function, "double", 2), (function + "f", "float", 4)):
            # The vector ABI's names for the 128-bit variants on x86-64 and on AArch64.
            if not any(hasattr(libmvec, f"_ZGV{isa}N{lanes}{'v' * arity}_{name}") for isa in "bn"):
                continue
            lines.append(
                f'{real} v_{name}({", ".join([real] * arity)}) __asm__("{name}") '
                '__attribute__((simd("notinbranch"), const, nothrow));\n'
                f"void use_{name}({real} *x) "
                f"{{ for (int i = 0; i < 256; ++i) x[i] = v_{name}({', '.join(['x[i]'] * arity)}); }}"
            )
    with tempfile.TemporaryDirectory() as scratch:
        source, library = Path(scratch) / "probe.c", Path(scratch) / "probe.so"
        source.write_text("\n".join(lines))
        if _run([*command, str(source), "-o", str(library), "-Wl,-z,defs", "-lm"]).returncode:
            return ()
        called = re.findall(rb"_ZGV[a-z]N\d+v+_([a-z0-9]+)", library.read_bytes())
    return tuple(sorted({name.decode() for name in called}))


def _run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise ToolchainError(f"cannot run {command[0]} ({error.strerror}): {INSTALL_ADVICE}") from None


def _excerpt(result: subprocess.CompletedProcess[str]) -> str:
    return "\n".join(result.stderr.splitlines()[:30]) or f"exit status {result.returncode}"
