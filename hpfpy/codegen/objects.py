"""Object files for a library's kernels: cached kernel by kernel, and compiled side by side.

Starting the C compiler costs as much as a typical kernel does. So the kernels that the cache lacks are
compiled in a few batches, and the cache remembers which batch holds each. Their symbols are named after
their code, and weak, so that any batches can be linked together.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from hpfpy.codegen import executor, probing
from hpfpy_runtime.job import cache, launch

BATCH_CHARACTERS = 1500
"""Less code than this does not pay for a compiler of its own."""

MAX_BATCHES = 16

_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


class Definition(NamedTuple):
    """A kernel's loops. `names` are those of its variables, and `calls` the other kernels that it uses."""

    parameters: str
    body: str
    arguments: str
    names: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()

    def text(self, symbol: str, entry: str = "") -> str:
        return (
            f"static int64_t hp_loops_{symbol}(HP_PARAMETERS{self.parameters})\n{{\n{self.body}\n}}\n"
            f"int64_t {entry or symbol}(HP_PARAMETERS)\n"
            f"{{ return hp_loops_{symbol}(box, args, results{self.arguments}); }}\n"
        )

    def essence(self) -> str:
        """Equal for definitions that differ only in their names."""
        own, numbers = set(self.names), dict[str, str]()

        def numbered(name: re.Match[str]) -> str:
            return numbers.setdefault(name[0], f"${len(numbers)}") if name[0] in own else name[0]

        return _NAME.sub(numbered, self.text("_"))


class Source(NamedTuple):
    """The C of a library, whole in `text`, and in the pieces that may be compiled apart.

    `support` goes with each batch, and so may define nothing that is not static. `parts` are those of the
    runtime that it needs besides the executor.
    """

    text: str
    support: str
    kernels: Mapping[str, Definition]
    others: str
    parts: tuple[str, ...] = ()


class Batch(NamedTuple):
    """C source, and the cache's keys for the kernels in it."""

    text: str
    keys: tuple[str, ...] = ()


def compile_objects(source: Source, command: Sequence[str], identity: str, scratch: Path) -> list[Path]:
    """Objects in `scratch` that stand for `source`. The cache knows `command` by `identity`."""
    support, others = source.support, source.others
    support_key = cache.checksum((identity + support).encode())
    entries, callers, missing, cached = [], [], {}, dict[str, bytes]()
    for symbol, kernel in source.kernels.items():
        if kernel.calls:
            callers.append(kernel.text(symbol))  # Other libraries lack the names that it uses.
            continue
        key = cache.checksum((support_key + kernel.essence()).encode())
        hidden = f'__attribute__((visibility("hidden"))) int64_t hp_{key}(HP_PARAMETERS);\n'
        entries.append(
            f"{hidden}int64_t {symbol}(HP_PARAMETERS) {{ return hp_{key}(box, args, results); }}\n"
        )
        if (name := _holder(key)) and (content := cached.get(name) or _read(name)):
            cached[name] = content
        else:
            missing[key] = f"__attribute__((weak)) {hidden}" + kernel.text(symbol, f"hp_{key}")
    head = executor.text("driver.h") if entries and not (callers or others) else support
    batches = [*_divide(support, missing), Batch("".join([head, *entries, *callers, others]))]
    with ThreadPoolExecutor(len(batches)) as pool:
        made = [
            pool.submit(_compile, batch, command, scratch / f"batch{k}.c") for k, batch in enumerate(batches)
        ]
    for name, content in cached.items():
        (scratch / name).write_bytes(content)
    return [*(future.result() for future in made), *(scratch / name for name in cached)]


def _divide(support: str, kernels: dict[str, str]) -> list[Batch]:
    """Batches of about equal length."""
    count = min(
        launch.cores(), MAX_BATCHES, len(kernels), sum(map(len, kernels.values())) // BATCH_CHARACTERS + 1
    )
    batches = [Batch(support)] * count
    for key in sorted(kernels, key=lambda key: -len(kernels[key])):
        batches.sort(key=lambda batch: len(batch.text))
        batches[0] = Batch(batches[0].text + kernels[key], (*batches[0].keys, key))
    return batches


def _compile(batch: Batch, command: Sequence[str], file: Path) -> Path:
    file.write_text(batch.text, encoding="utf-8")
    built = file.with_suffix(".o")
    result = probing.run([*command, "-ffunction-sections", "-c", str(file), "-o", str(built)])
    if result.returncode:
        raise probing.RejectedCode(probing.excerpt(result))
    # A read-only cache only costs the next library another compilation.
    with contextlib.suppress(OSError):
        if batch.keys:
            _folder().mkdir(parents=True, exist_ok=True)
            name = f"{cache.checksum(content := built.read_bytes())}.o"
            cache.write(_folder() / name, content)
            for key in batch.keys:
                cache.write_record(_folder() / f"{key}.json", {"object": name})
    return built


def _folder() -> Path:
    return cache.directory() / "kernels"


def _holder(key: str) -> str | None:
    record = cache.read_record(_folder() / f"{key}.json")
    return record["object"] if record else None


def _read(name: str) -> bytes | None:
    """An object that is whole. It is named by its checksum."""
    try:
        content = (_folder() / name).read_bytes()
    except OSError:
        return None
    return content if f"{cache.checksum(content)}.o" == name else None
