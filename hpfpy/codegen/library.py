"""The C source of one shared library."""

import re
from functools import cache
from importlib.resources import files

from hpfpy.codegen import executor, objects
from hpfpy.codegen.kernels import Kernel
from hpfpy.codegen.probing import BINARY_MATH
from hpfpy.diagnostics import Span, source_line
from hpfpy_runtime.calls.records import MARK


@cache
def _header(name: str) -> str:
    return (files("hpfpy.codegen") / name).read_text(encoding="utf-8")


def quote(span: Span) -> str:
    """The source line, made safe for a comment in C or Python."""
    text = "".join(c if c.isprintable() else " " for c in source_line(span.file, span.line).strip())
    return f"line {span.line}: {text}"


# In the vector ABI, AVX without AVX2 has only two lanes of integers.
_DIVISIONS = {
    f"vector_{op}_{name}": f"HP_DIVISION({element}, {name}, {op}, {lanes})\n"
    for op in ("remainder", "floor_divide")
    for element, name, lanes in (
        ("double", "float64", "2, 4, 4, 8"),
        ("float", "float32", "4, 8, 8, 16"),
        ("int64_t", "int64", "2, 2, 4, 8"),
    )
}


class Library:
    """Collects kernels. Those that differ only in their names, as from a helper inlined twice, are one."""

    def __init__(self, vector_math: frozenset[str]) -> None:
        self.vector_math = vector_math
        self.symbols: dict[str, str] = {}
        self.functions: list[str] = []
        self.vector: set[str] = set()
        self.headers: set[str] = set()
        self._kernels: dict[str, objects.Definition] = {}
        self._measures: list[str] = []
        self._parts: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not (self.functions or self._parts)

    def add(self, kernel: Kernel, name: str, span: Span) -> str:
        """Return the symbol of the kernel."""
        parameters = "".join(f", {declaration}" for declaration, _ in kernel.arrays)
        arguments = "".join(f", args[{slot}].p" for _, slot in kernel.arrays)
        definition = objects.Definition(parameters, kernel.text, arguments, kernel.names, kernel.calls)
        if (key := definition.essence()) not in self.symbols:
            symbol = self._symbol(key, name)
            comment = quote(span).replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?")
            self.functions.append(f"/* {comment} */\n{definition.text(symbol)}")
            self._kernels[symbol] = definition
            self.vector |= kernel.vector_math
        return self.symbols[key]

    def link(self, part: str) -> None:
        """Link a part of the runtime's C. Then a library is made even without a kernel."""
        self._parts.add(part)

    def add_measure(self, body: str, name: str) -> str:
        """Return the symbol of an `hp_measure`."""
        if body not in self.symbols:
            parameters = "int64_t *box, const hp_slot *args, hp_subscript *hp_reach"
            head = f"int64_t {self._symbol(body, name)}({parameters})"
            self._measures.append(f"{head}\n{{\n{body}\n}}\n")
            self.functions.append(self._measures[-1])
        return self.symbols[body]

    def _symbol(self, key: str, name: str) -> str:
        symbol = re.sub(r"[^A-Za-z0-9_]|^_|^hp_", "x", name)
        while symbol in self.symbols.values():
            symbol += "_"
        self.symbols[key] = symbol
        return symbol

    def source(self) -> objects.Source:
        declarations = [_header("vector_math.h")] * bool(self.vector)
        declarations += [text for name, text in _DIVISIONS.items() if name in self.vector]
        for name in sorted(self.vector - _DIVISIONS.keys()):
            single = name.endswith("f") and name != "erf"
            real, lanes = ("float", "4, 8, 16") if single else ("double", "2, 4, 8")
            count = 1 + ((name[:-1] if single else name) in BINARY_MATH)
            parameters = ", ".join([real] * count)
            if name in ("pow", "powf"):
                declarations.append(f"HP_POWERS({real}, {name[3:]}, {lanes})\n")
            else:
                declarations.append(f'HP_MATH({real}, {name}, ({parameters}), "{"v" * count}", {lanes})\n')
        banner = f"/* {MARK}; do not edit. The kernels follow the support code. */\n"
        support = [executor.text("driver.h"), _header("kernel.h")]
        support += [executor.text("vectors.h")] * ("tiles.h" in self.headers)
        support += map(_header, sorted(self.headers))
        if "fourier" in self._parts:
            support.append(executor.text("fourier.h"))
        head, parts = "\n".join([banner, *support, "".join(declarations)]), sorted(self._parts - {"executor"})
        notes = [f"/* Linked with the runtime's {part}. */\n" for part in parts]
        text = "\n".join([head, "/* The kernels. */\n", *notes, *self.functions])
        return objects.Source(text, head, self._kernels, "".join(self._measures), tuple(parts))
