"""The C compiler: finding one that works, and making shared libraries with it.

What a compiler can do is probed once and recorded in the cache directory. A node without a compiler reads
the record that another node left, so it derives the same cache keys and finds the code built there.
A warm run imports this module too, so what only compiling needs is imported where it is used.
"""

import contextlib
import functools
import hashlib
import os
import platform
import shlex
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from hpfpy.codegen import executor, probing
from hpfpy.codegen.probing import FEATURES, FLAGS, INSTALL_ADVICE, Target
from hpfpy.codegen.probing import RejectedCode as RejectedCode
from hpfpy.codegen.probing import ToolchainError as ToolchainError
from hpfpy_runtime.job import cache
from hpfpy_runtime.job.library import host_features

if TYPE_CHECKING:
    from hpfpy.codegen.objects import Source

RECORD_VERSION = 6

Command = tuple[str, ...]


def find_compiler() -> Command:
    """The command that compiles C: `CC`, which may hold options, else cc, gcc or clang.

    It has passed the self-test (see `probing`).
    """
    chosen = shlex.split(os.environ.get("CC", ""))
    names = [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]
    found = tuple((path, *options) for name, *options in names if (path := shutil.which(name)))
    if not found:
        tried = f"CC is {chosen[0]!r}, which is not a program" if chosen else "no cc, gcc or clang on PATH"
        raise ToolchainError(f"no C compiler found ({tried}): {INSTALL_ADVICE}")
    return _first_sound(found, cache.directory())


@functools.cache
def _first_sound(compilers: tuple[Command, ...], directory: Path) -> Command:
    # One that is on record was the first to pass, so those before it need not fail again in every run.
    for compiler in compilers:
        if _read_record(_record_path(compiler, None, directory)):
            return compiler
    failures = []
    for compiler in compilers:
        try:
            _target(compiler, None, directory)
        except ToolchainError as error:
            failures.append(error)
        else:
            return compiler
    raise failures[0]


def compile_library(
    c_source: Path, output: Path, cpu: str | None = None, source: "Source | None" = None
) -> None:
    """Compile `c_source` for `cpu` (None: this one), kernel by kernel if its `source` is given.

    `output` appears whole or not at all. OSError means that `output` could not be written.
    """
    from hpfpy.codegen import objects

    compiler = find_compiler()
    found = _target(compiler, cpu, cache.directory())
    command, key = _command(compiler, found), _identity(found)
    if source is None:
        text = c_source.read_text(encoding="utf-8")
        source = objects.Source(text, text, {}, "")
    parts = {part: executor.object_code(command, key, part) for part in ("executor", *source.parts)}
    with tempfile.TemporaryDirectory(prefix="hpfpy-") as folder:
        built, linked = Path(folder) / output.name, [Path(folder) / f"{part}.o" for part in parts]
        try:
            kernels = objects.compile_objects(source, command, key, Path(folder))
        except RejectedCode as error:
            raise RejectedCode(f"{compiler[0]} could not compile {c_source}:\n{error}") from None
        for path, code in zip(linked, parts.values(), strict=True):
            path.write_bytes(code.result())
        # A cached object may hold the kernels of other libraries too.
        prune = "-Wl,-dead_strip" if platform.system() == "Darwin" else "-Wl,--gc-sections"
        result = probing.run([*command, *map(str, (*kernels, *linked)), "-o", str(built), prune, "-lm"])
        if result.returncode:
            raise RejectedCode(f"{compiler[0]} could not link {c_source}:\n{probing.excerpt(result)}")
        cache.write(output, built.read_bytes(), 0o777)


def identity(cpu: str | None = None) -> str:
    """All that determines the machine code besides the C source, for cache keys."""
    return _identity(target(cpu))


def _identity(found: Target) -> str:
    flags = " ".join((*found.flags, *_extra_flags()))
    return " | ".join(
        (found.compiler, platform.machine(), flags, " ".join(found.features), executor.digest())
    )


def _command(compiler: Command, found: Target) -> Command:
    return (*compiler, *found.flags, *_extra_flags())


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
    directory = cache.directory()
    try:
        return _target(find_compiler(), cpu, directory)
    except ToolchainError:
        records = directory.glob(f"toolchain/{_cpu_key(cpu)}-*.json")
        for record in sorted(records, key=lambda path: path.stat().st_mtime, reverse=True):
            if found := _read_record(record):
                return found
        raise


@functools.cache
def _target(compiler: Command, cpu: str | None, directory: Path) -> Target:
    record = _record_path(compiler, cpu, directory)
    if found := _read_record(record):
        return found
    found = probing.probe(compiler, cpu)
    # A first compilation is under way, whose Python leaves a core free for this.
    executor.object_code(_command(compiler, found), _identity(found), "executor")
    # A read-only cache only costs the next process another probe.
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        cache.write_record(record, {"version": RECORD_VERSION, **asdict(found)})
    return found


def _record_path(compiler: Command, cpu: str | None, directory: Path) -> Path:
    program = os.stat(compiler[0])
    # Cray's `cc` stands for whichever compiler PE_ENV names.
    key = _digest(compiler, program.st_size, program.st_mtime, platform.libc_ver(), os.environ.get("PE_ENV"))
    return directory / "toolchain" / f"{_cpu_key(cpu)}-{key}.json"


def _cpu_key(cpu: str | None) -> str:
    host = sorted((host_features() or frozenset()) & set(FEATURES.values()))
    return _digest(RECORD_VERSION, FLAGS, platform.machine(), cpu or host)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _read_record(path: Path) -> Target | None:
    fields = cache.read_record(path)
    if fields is None or fields["version"] != RECORD_VERSION:
        return None
    lists = (tuple(fields[name]) for name in ("flags", "features", "vector_math"))
    return Target(fields["compiler"], *lists)
