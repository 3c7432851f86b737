"""Compiling at first call, behind a cache on disk. Nothing heavy is imported unless the cache misses.

A cache entry is a folder for one function, its kinds of arguments and all else that affects the code.
It holds numbered versions, each a JSON record beside its C source and library.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from hpfpy.codegen import toolchain
from hpfpy_runtime.calls import scopes
from hpfpy_runtime.calls.versions import FORMAT, Artifact, Request
from hpfpy_runtime.job.cache import directory

# Once a function has this many versions for one signature, the next assumes nothing about sizes.
MAX_VERSIONS = 12


@cache
def compiler_identity() -> str:
    """Changes whenever the compiler's own code does."""
    digest, root = hashlib.sha256(), Path(__file__).parent
    stages = ("frontend", "ir", "analysis", "transform", "decomposition", "codegen")
    sources = (p for stage in stages for p in (root / stage).rglob("*.*"))
    for path in [root / "driver.py", *sorted(p for p in sources if "__pycache__" not in p.parts)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def find_or_compile(request: Request, suits: Callable[[Artifact], bool]) -> Artifact:
    """A version that `suits` the call in hand."""
    try:
        return _find_or_compile(request, suits)
    except toolchain.ToolchainError as error:
        # What was built elsewhere must answer every call here, even without a C compiler.
        built = getattr(request.function, "binders", ()) or any(_home(request).glob("*/*.json"))
        if (request.block is None and not built) or getattr(request.function, "stranded", False):
            raise
        return _interpreted(request, f"this call needs code that was not built, and {error}")


def _home(request: Request) -> Path:
    return directory() / "functions" / str(scopes.digest(request.function))


def _interpreted(request: Request, reason: str) -> Artifact:
    from hpfpy.codegen.library import Library
    from hpfpy.driver import compile_version

    return Artifact(
        compile_version(replace(request, refusal=reason), Library(frozenset()), "bind").python, "", ()
    )


def _find_or_compile(request: Request, suits: Callable[[Artifact], bool]) -> Artifact:
    options = request.options
    facts = (FORMAT, compiler_identity(), toolchain.identity(options.cpu), sorted(options.disable))
    key = ascii((*facts, request.block, request.kinds))
    folder = _home(request) / hashlib.sha256(key.encode()).hexdigest()[:32]
    if found := next(filter(suits, _stored(folder)), None):
        return found
    from filelock import FileLock

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        stored = list(_stored(folder))
        found = next(filter(suits, stored), None)
        return found or _compile(replace(request, cautious=len(stored) >= MAX_VERSIONS), folder)


def _stored(folder: Path) -> Iterator[Artifact]:
    """The versions that are whole, oldest first."""
    for record in sorted(folder.glob("*.json")):
        try:
            fields = json.loads(record.read_text(encoding="utf-8"))
            artifact = Artifact(
                fields["python"],
                fields["library"] and str(folder / fields["library"]),
                tuple(fields["features"]),
            )
        except (OSError, ValueError, KeyError):
            continue
        if not artifact.library or Path(artifact.library).is_file():
            yield artifact


def _compile(request: Request, folder: Path) -> Artifact:
    from hpfpy.codegen.library import Library
    from hpfpy.recovery import compile_or_interpret, fault

    toolchain.find_compiler()
    library, cpu = Library(toolchain.vector_math()), request.options.cpu
    python = compile_or_interpret(request, library, "bind").python
    source = library.source()
    digest = hashlib.sha256((python + source + folder.name).encode()).hexdigest()[:16]
    stem = f"{len(list(folder.glob('*.json'))):03}-{digest}"
    artifact = Artifact(python, f"{stem}.so" if library.functions else "", toolchain.cpu_features(cpu))
    if library.functions:
        (folder / f"{stem}.c").write_text(source, encoding="utf-8")
        try:
            toolchain.compile_library(folder / f"{stem}.c", folder / artifact.library, cpu)
        except toolchain.RejectedCode as error:
            return _interpreted(request, fault(error))
    partial = folder / f"{stem}.partial"
    partial.write_text(json.dumps({"format": FORMAT, **asdict(artifact)}), encoding="utf-8")
    partial.replace(folder / f"{stem}.json")
    return replace(artifact, library=artifact.library and str(folder / artifact.library))
