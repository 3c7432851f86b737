"""Compiling a stretch when it is first met, behind a cache on disk.

Nothing heavy is imported unless that misses.

A cache entry is a folder for one function and all else that affects its code. It holds a JSON record for each
version of each stretch, beside the C source and library of those that have kernels.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from hpfpy.codegen import toolchain
from hpfpy_runtime.calls import versions
from hpfpy_runtime.calls.versions import FORMAT, Artifact, Exit, Request, Version
from hpfpy_runtime.data import memory
from hpfpy_runtime.job import cache as caches
from hpfpy_runtime.job import library as libraries
from hpfpy_runtime.rewriting.sources import Unit

if TYPE_CHECKING:
    from hpfpy.frontend.lowering.lower import Stretch

PROGRESS_SECONDS = 2.0
"""A compilation that takes longer says so, if someone is watching."""

Suits = Callable[[Version], bool]


@cache
def compiler_identity() -> str:
    """Changes whenever the code of the compiler or the runtime does, or the Python or NumPy that they ask."""
    digest = xxhash.xxh3_128(f"{FORMAT} {sys.version_info[:2]} {np.__version__} {__debug__}".encode())
    for root in (Path(__file__).parent, Path(versions.__file__).parents[1]):
        for folder, inner, names in os.walk(root):
            inner[:] = sorted(set(inner) - {"__pycache__", "benchmarks"})
            for name in sorted(names):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read())
    return digest.hexdigest()


def _entry(unit: Unit, *facts: object) -> Path:
    key = ascii((compiler_identity(), unit.file, *facts))
    return Path("functions", unit.digest, caches.checksum(key.encode()))


def annotations(unit: Unit) -> dict[int, Any]:
    """The declared types of a .hpy file's functions, by line. Raises CompileError for a mistake in it."""
    entry = _entry(unit, "annotations")
    fields = next(filter(None, (caches.read_record(f / "types.json") for f in caches.folders(entry))), None)
    if fields is None:
        from hpfpy.loading import checked_types

        fields = {"types": checked_types(unit)}
        caches.store(entry, lambda folder: caches.write_record(folder / "types.json", fields))
    return {int(line): types for line, types in fields["types"].items()}


def find_or_compile(request: Request, suits: Suits) -> Version:
    """A version that `suits` the frame in hand."""
    options = request.options
    facts = (request.address, request.is_main, request.is_declared, request.is_verified, request.stepwise)
    uses = (request.is_local, request.is_alone, request.is_shortcut, request.subject)
    entry = _entry(request.unit, *facts, *uses, sorted(options.disable), options.cpu)
    if found := next(filter(suits, _stored(entry, request)), None):
        return found
    with caches.lock(entry):
        stored = list(_stored(entry, request))
        found = next(filter(suits, stored), None) or _widened(stored, suits)
        with memory.without_collection():  # It would take a tenth of the compiler's time.
            return found or _compile(versions.with_history(request, stored), entry, suits, stored)


def _widened(stored: list[Version], suits: Suits) -> Version | None:
    """One that expects the mirrors which the compiler's own reading made in an earlier run."""
    for version in (version for version in stored if not version.widens):
        version.widens = True
        if suits(version):
            return version
        version.widens = False
    return None


def _stored(entry: Path, request: Request) -> Iterator[Version]:
    """The versions that are whole, and for this compiler and CPU: those with code first."""
    for path in (
        path for folder in caches.folders(entry) for path in sorted(folder.glob(f"{request.position}-*.json"))
    ):
        with contextlib.suppress(ImportError, toolchain.ToolchainError):
            fields = caches.read_record(path)
            if fields and (not fields["library"] or fields["toolchain"] == _toolchain(request.options.cpu)):
                library = fields["library"] and str(path.with_name(fields["library"]))
                yield versions.load(
                    Artifact(fields["python"], library, fields["checksum"], tuple(fields["features"]))
                )


def _toolchain(cpu: str | None) -> str:
    return caches.checksum(toolchain.identity(cpu).encode())


def _compile(request: Request, entry: Path, suits: Suits, earlier: list[Version]) -> Version:
    from hpfpy import recovery
    from hpfpy.codegen import edges

    with _progress(request):
        stretch = recovery.for_good(recovery.find_stretch(request), request, earlier)
        artifact = Artifact(edges.binder(stretch))
        if not recovery.is_idle(stretch, request) and (
            stretch.work is None or not suits(versions.load(artifact))
        ):
            try:
                return _keep(_with_code(stretch, request, entry), request, entry, suits)
            except toolchain.ToolchainError as error:
                reason = (
                    recovery.fault(error)
                    if isinstance(error, toolchain.RejectedCode)
                    else _no_compiler(error, request)
                )
            except RecursionError:
                reason = "the code nests too deeply to compile"
            except Exception as error:
                reason = recovery.fault(error)
            version = versions.load(Artifact(edges.binder(recovery.refused(stretch, request, reason))))
            suits(version)
            return version
    return _keep(artifact, request, entry, suits)


def _no_compiler(error: toolchain.ToolchainError, request: Request) -> str:
    """A call for which nothing at all has been built must not run in NumPy unnoticed, perhaps on a whole
    job."""
    advice = "Or run `hpfpy build` again where there is one, with annotations or --signature"
    if request.is_declared and not (request.position or request.threshold or request.history):
        raise toolchain.ToolchainError(f"{error}\n{advice}") from None
    if request.is_declared or not versions.built:  # A built script's own lines are not expected to be.
        versions.complain(f"hpfpy: warning: NumPy runs what was not built, since {error}\n{advice}")
    return f"it needs code that was not built, and {error}"


def _with_code(stretch: "Stretch", request: Request, entry: Path) -> Artifact:
    from hpfpy import driver, recovery
    from hpfpy.codegen import edges
    from hpfpy.codegen.library import Library

    library, cpu = (
        Library(toolchain.vector_math() if stretch.work is not None else frozenset()),
        request.options.cpu,
    )
    if not request.is_shortcut:
        python = driver.compile_version(stretch, library, request.options.disable).host.text()
    elif not (python := driver.compile_shortcut(stretch, library, request.options.disable) or ""):
        return Artifact(edges.binder(recovery.refused(stretch, request, "it cannot be direct code")))
    if library.is_empty:
        return Artifact(python)
    toolchain.find_compiler()
    source = library.source()
    stem = caches.checksum((source.text + _toolchain(cpu)).encode())

    def fill(folder: Path) -> Path:
        caches.write(folder / f"{stem}.c", source.text.encode())
        toolchain.compile_library(
            folder / f"{stem}.c", built := folder / f"{stem}.{os.getpid()}", cpu, source
        )
        # Another version may have the same C, and linking it again need not give the same bytes.
        return built.replace(folder / f"{stem}-{libraries.checksum(built)[:8]}.so")

    path = caches.store(entry, fill)
    return Artifact(python, str(path), libraries.checksum(path), toolchain.cpu_features(cpu))


def _keep(artifact: Artifact, request: Request, entry: Path, suits: Suits) -> Version:
    version = versions.load(artifact)
    fields = asdict(replace(artifact, library=os.path.basename(artifact.library)))
    fields["toolchain"] = artifact.library and _toolchain(request.options.cpu)
    sort = "code" if version.run else "none"
    name = f"{request.position}-{sort}-{caches.checksum(artifact.python.encode())}.json"
    caches.store(entry, lambda folder: caches.write_record(folder / name, fields))
    if suits(version):
        return version
    # A guard can divide by zero, for values with which the program is about to fail.
    request.inputs.restart()
    leaving = Exit(request.position, reason="the code made for it does not apply")
    return Version((), (leaving,), lambda: False)


@contextlib.contextmanager
def _progress(request: Request) -> Iterator[None]:
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    code = request.inputs.function.__code__
    what = os.path.basename(code.co_filename) if request.address == (0, 0) else f"`{code.co_name}`"
    timer = threading.Timer(PROGRESS_SECONDS, print, [f"hpfpy: compiling {what} ..."], {"file": sys.stderr})
    if is_watched:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
