"""Learning what a C compiler can do, which flags make it compute as NumPy does, and whether it then does."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from hpfpy_runtime.job.library import missing_features

if TYPE_CHECKING:
    import subprocess

FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-fno-fast-math",  # CC may be a wrapper that asks for it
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
EARLY_MATH = ("cos", "sin", "exp", "log", "pow")

NO_THREADS = "-DHP_NO_THREADS"
"""Among the flags of a compiler that cannot build POSIX threads."""

TRIAL_SOURCES = ("kernel.h", "tiles.h", "trial.c")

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


def probe(compiler: tuple[str, ...], cpu: str | None) -> Target:
    """Raises ToolchainError unless the compiler makes a real kernel, and that gives NumPy's results."""
    from concurrent.futures import ThreadPoolExecutor

    version = run([*compiler, "--version"])
    if version.returncode or not version.stdout:
        raise ToolchainError(f"{compiler[0]} is not a working C compiler: {INSTALL_ADVICE}")
    flags, features = _flags(compiler, cpu)
    # Code for a later CPU cannot run here, but the compiler is the same for this one.
    runnable = _flags(compiler, None)[0] if cpu and missing_features(features) else flags
    with ThreadPoolExecutor(1) as pool:
        vector_math = pool.submit(_vector_math, [*compiler, *flags])
        _try_kernel([*compiler, *runnable])
        flags += ("-pthread" if _has_threads([*compiler, *flags]) else NO_THREADS,)
    banner = " ".join((version.stdout.splitlines()[0], *compiler[1:]))
    return Target(banner, flags, features, vector_math.result())


def _flags(compiler: tuple[str, ...], cpu: str | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The flags for `cpu`, and the extensions that they allow."""
    flags, defined = _tuning(compiler, cpu)
    if "__AVX512F__" in defined:
        flags.append("-mprefer-vector-width=512")
    if "__INTEL_LLVM_COMPILER" in defined:
        # icx defaults to fast math, and to libraries that compute nodes may not have on their path.
        flags += ["-fp-model=precise", "-no-intel-lib"]
    if "__clang__" not in defined:
        # These move work into branches, and then loops with np.where, maximum or clip do not vectorize.
        flags += ["-fno-tree-pre", "-fno-tree-sink", "-fno-thread-jumps"]
        # It would turn a chain of choices into masked loads from a table, out of the sight of hazards.py.
        flags.append("-fno-tree-switch-conversion")
        # Of what -O3 adds, only these speed kernels up. The rest would double the time to compile them.
        flags += ["-fvect-cost-model=dynamic", "-funswitch-loops", "-fpredictive-commoning"]
        # These parts of -O2 take a fifth of that time, and find nothing in kernels.
        flags += ["-fno-gcse", "-fno-expensive-optimizations", "-fno-rerun-cse-after-loop", "-fno-ipa-cp"]
        flags += ["-fno-cse-follow-jumps", "-fno-code-hoisting"]
        flags += ["-fno-schedule-insns2"] * ("__x86_64__" in defined)
    return (*flags, *FLAGS), tuple(name for macro, name in FEATURES.items() if macro in defined)


def _tuning(compiler: tuple[str, ...], cpu: str | None) -> tuple[list[str], set[str]]:
    """The flag that names the CPU, and the macros that are defined under it."""
    option = "-march" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu"
    # Cross compilers, and Apple's before version 15, do not know "native".
    for flags in [[f"{option}={cpu}"]] if cpu else [[f"{option}=native"], []]:
        macros = run([*compiler, *flags, "-dM", "-E", "-x", "c", os.devnull])
        if macros.returncode == 0:
            return flags, set(re.findall(r"^#define (\w+)", macros.stdout, re.MULTILINE))
    if cpu is None:
        raise ToolchainError(f"{compiler[0]} is not a working C compiler:\n{excerpt(macros)}")
    raise ToolchainError(
        f"{compiler[0]} cannot build for the CPU {cpu!r}; give --cpu a name that it knows:\n{excerpt(macros)}"
    )


def _try_kernel(command: Sequence[str]) -> None:
    here, advice = Path(__file__).parent, "set CC to another compiler, such as gcc or clang"
    with tempfile.TemporaryDirectory() as scratch:
        source, library = Path(scratch) / "trial.c", Path(scratch) / "trial.so"
        parts = [files("hpfpy_runtime.execute") / name for name in ("driver.h", "vectors.h")]
        parts += [here / name for name in TRIAL_SOURCES]
        source.write_bytes(b"\n".join(part.read_bytes() for part in parts))
        if (built := run([*command, str(source), "-o", str(library), "-lm"])).returncode:
            raise ToolchainError(f"{command[0]} cannot compile a kernel; {advice}:\n{excerpt(built)}")
        ran = run([sys.executable, "-I", "-S", str(here / "trial.py"), str(library)])
    if ran.returncode:
        raise ToolchainError(f"{command[0]} failed the numerical self-test; {advice}:\n{excerpt(ran)}")


def _has_threads(command: Sequence[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "threads.c"
        source.write_text(
            "#include <pthread.h>\nint join(pthread_t other) { return pthread_join(other, 0); }\n"
        )
        return not run([*command, "-pthread", str(source), "-o", str(source.with_suffix(".so"))]).returncode


def _vector_math(command: Sequence[str]) -> tuple[str, ...]:
    """The functions that this libmvec exports, if the compiler links them and calls such in vector loops."""
    try:
        libmvec = ctypes.CDLL("libmvec.so.1")
    except OSError:
        return ()
    # The vector ABI's names for the 128-bit variants on x86-64 and on AArch64.
    variants = {
        function + suffix: symbol
        for function in (*UNARY_MATH, *BINARY_MATH)
        for suffix, lanes in (("", 2), ("f", 4))
        for isa in "bn"
        if hasattr(
            libmvec,
            symbol := f"_ZGV{isa}N{lanes}{'vv' if function in BINARY_MATH else 'v'}_{function}{suffix}",
        )
    }
    # The compiler may link with an older libmvec than this process has loaded. glibc 2.22 had only a few.
    early = {name: variants[name] for name in variants if name.removesuffix("f") in EARLY_MATH}
    return next((tuple(sorted(tried)) for tried in (variants, early) if _calls_variants(command, tried)), ())


def _calls_variants(command: Sequence[str], variants: dict[str, str]) -> bool:
    symbols = [symbol for name, symbol in variants.items() if name != "sin"]
    with tempfile.TemporaryDirectory() as scratch:
        source, library = Path(scratch) / "probe.c", Path(scratch) / "probe.so"
        source.write_text(
            "".join(f"void {symbol}(void);\n" for symbol in symbols)
            + f"void (*variants[])(void) = {{0, {', '.join(symbols)}}};\n"
            'double sine(double) __asm__("sin") __attribute__((simd("notinbranch"), const, nothrow));\n'
            "void loop(double *x) { for (int i = 0; i < 256; ++i) x[i] = sine(x[i]); }\n"
        )
        linked = run([*command, str(source), "-o", str(library), "-Wl,-z,defs", "-lm"])
        return not linked.returncode and re.search(rb"_ZGV[a-z]N\d+v_sin\0", library.read_bytes()) is not None


def run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    import subprocess

    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise ToolchainError(f"cannot run {command[0]} ({error.strerror}): {INSTALL_ADVICE}") from None


def excerpt(result: subprocess.CompletedProcess[str]) -> str:
    """What a failed command said, from its first error on: warnings may come first, and by the page."""
    lines = result.stderr.splitlines()
    first = next((k for k, line in enumerate(lines) if re.search(r"\berror\b ?[:#]", line)), 0)
    return "\n".join(lines[first : first + 30]) or f"exit status {result.returncode}"
