"""`call` in generated code: one activation of a compiled function, and all that it asks of Python."""

from __future__ import annotations

import ast
import operator
from collections import deque
from contextlib import nullcontext
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from hpfpy_runtime import engine
from hpfpy_runtime.calls import fallback, scopes, versions, views
from hpfpy_runtime.calls.fallback import Remote, Site, contents
from hpfpy_runtime.calls.kinds import UNBOUND, Description
from hpfpy_runtime.calls.loans import Loans
from hpfpy_runtime.calls.versions import Block, Options, Request, Version
from hpfpy_runtime.calls.views import HANDLES, View
from hpfpy_runtime.data import files, layout, npy, trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.job import world as worlds

_CONTAINERS = (list, dict, tuple, deque)
_PLAIN = (str, int, float, bool)
_KEEPING = frozenset(
    {"append", "extend", "insert", "pop", "clear", "reverse", "copy", "appendleft", "popleft", "rotate"}
    | {"get", "setdefault", "update", "keys", "values", "items", "popitem"}
)
_STRUCTURAL = (enumerate, zip, reversed, list, tuple, dict, iter, next)
MAX_SIGNATURES = 256


def position(index: int, extent: int) -> int:
    """Where a subscript lands."""
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of bounds for an axis of size {max(extent, 0)}")
    return index % extent


def is_same(a: Any, b: Any) -> bool:
    """Python's `is`, for which a view is handed on afresh each time."""
    if type(a) is type(b) is View:
        return bool((a.buffer, a.shape, a.walks) == (b.buffer, b.shape, b.walks))
    return a is b


class Activation:
    """`function` is what is running: a compiled function, or a plain one that compiled code has called."""

    __slots__ = ("function", "loans", "options", "parts")

    def __init__(self, function: Any, loans: Loans, options: Options) -> None:
        self.function, self.loans, self.options = function, loans, options
        self.parts: list[Any] = []

    def dispatch(self, request: Request) -> Any:
        """Run the first version that suits, obtaining one if need be. Collective."""
        world, options = worlds.current(), self.options
        # Kept by world, so that its ranks miss together.
        table: dict[Any, list[Version]] = world.caches.setdefault(Activation, {})
        key = (self.function, options.disable, options.cpu, request.block, request.kinds)
        if (known := table.get(key)) is None:
            if len(table) >= MAX_SIGNATURES:
                table.clear()
            known = table[key] = self.prepared(world, request)
        for version in known:
            if (parts := version.arguments(self, request.description)) is not None:
                break
        else:
            known.append(version := self.obtain(world, request))
            parts = version.arguments(self, request.description)
            assert parts is not None
        self.parts = parts
        for k in version.stores:
            self.loans.will_write(parts[k])
        return version.run(self, *parts)

    def prepared(self, world: worlds.World, request: Request) -> list[Version]:
        """The versions that were built for such a call. Collective."""
        if request.block is not None or not hasattr(self.function, "built"):
            return []
        with trace.interval("compile"):
            return [version for version in self.function.built(world) if version.kinds == request.kinds]

    def obtain(self, world: worlds.World, request: Request) -> Version:
        with trace.interval("compile"):
            return versions.obtain(world, self, request)

    def _enter(self, function: Any, names: tuple[str, ...], values: Any, block: Block | None) -> Any:
        description = Description(self.loans, shared=True)
        kinds = tuple(
            [
                description.describe(value, block is not None and k in block[4])
                for k, value in enumerate(values)
            ]
        )
        request = Request(function, names, kinds, description, self.options, block)
        return type(self)(function, self.loans, self.options).dispatch(request)

    def resume(self, function: Any, block: Block, *values: Any) -> Any:
        """Run the rest of a block, compiled for the values that have now arrived."""
        return self._enter(function, (*block[1], *["value"] * len(block[2])), values, block)

    def compiled(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        """Call a function that is not inlined."""
        names, values = scopes.bind_arguments(function, args, keywords)
        return self._enter(function, names, values, None)

    def lookup(self, *path: str | int) -> Any:
        return scopes.lookup(self.function, self.parts, path)

    def constant(self, *path: str | int) -> Buffer:
        return Buffer.wrap(np.array(self.lookup(*path), order="C"))

    def is_contiguous(self, buffer: Buffer) -> bool:
        return self.loans.is_contiguous(buffer)

    def place(self, buffer: Buffer, where: layout.Layout) -> None:
        """Obey a directive."""
        engine.flush()
        buffer.place(where, pin=True)

    def format_of(self, kind: str, argument: Any) -> layout.Format:
        return layout.Format(kind, self._quietly(lambda sizes: np.asarray(sizes).tolist(), argument))

    def _interpret(self, site: Site | None, pure: bool, action: Any, *operands: Any) -> Any:
        if trace.recordings and site is not None:
            action = _timed(site, action)
        return fallback.interpret(self.loans, site, self.options.strict, pure, action, *operands)

    def _quietly(self, action: Any, *operands: Any) -> Any:
        """Let Python read the operands, on every rank."""
        if any(type(item) in HANDLES for item in contents(operands)):
            engine.flush()
            operands = fallback.lent(self.loans, operands, in_place=False)
        return action(*operands)

    def python(self, site: Site, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if hasattr(type(function), "is_compiled"):
            return self.compiled(function, *args, **keywords)
        if function in _STRUCTURAL and not any(type(arg) in HANDLES for arg in args):
            return function(*args, **keywords)
        if getattr(function, "__module__", None) and function.__module__.startswith("hpfpy_runtime"):
            return self._collective(function, args, keywords)
        pure = not isinstance(function, Remote) and scopes.is_pure(function)
        return self._interpret(site, pure, lambda f, a, k: f(*a, **k), function, args, keywords)

    def _collective(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The runtime's own functions, which every rank calls."""
        if function is files.save and len(args) == 2 and not keywords:
            return self.save(*args, **keywords)
        if function.__name__ == "rank":
            raise RuntimeError("all ranks run a compiled function as one: call rt.rank() outside it")
        result = self._quietly(lambda a, k: function(*a, **k), args, keywords)
        return self.loans.adopt_distributed(result) if isinstance(result, DistArray) else result

    def method(self, site: Site, receiver: Any, name: str, /, *args: Any, **keywords: Any) -> Any:
        if (
            type(receiver) in _CONTAINERS
            and name in _KEEPING
            and not (name == "extend" and type(args[0]) in HANDLES)
        ):
            if args and type(args[-1]) in (*HANDLES, tuple, list, dict):
                self.loans.containers[id(receiver)] = receiver
            return getattr(receiver, name)(*args, **keywords)
        sample = np.empty(0) if type(receiver) in HANDLES else receiver
        pure = not isinstance(receiver, Remote) and scopes.is_pure(getattr(sample, name))
        return self._interpret(
            site, pure, lambda r, a, k: getattr(r, name)(*a, **k), receiver, args, keywords
        )

    def operate(self, site: Site, name: str, *operands: Any) -> Any:
        function, first = getattr(operator, name), operands[0]
        if all([type(operand) in _PLAIN for operand in operands]):
            return function(*operands)
        if (
            type(first) in _CONTAINERS
            and name not in ("contains", "eq", "ne")
            and type(operands[1]) not in HANDLES
        ):
            if name in ("setitem", "iadd"):
                self.loans.containers[id(first)] = first
            return function(*operands)
        return self._interpret(site, True, function, *operands)

    def attribute(self, site: Site, value: Any, name: str) -> Any:
        if type(value) not in HANDLES or name in ("shape", "dtype"):
            return getattr(value, name)
        return self._interpret(site, True, getattr, value, name)

    def late_global(self, function: Any, name: str) -> Any:
        return self._interpret(None, False, lambda: scopes.member(function, name))

    def original(self, site: Site, arguments: dict[str, Any]) -> Any:
        """Interpret the whole function."""
        return self._interpret(site, False, lambda given: scopes.call_with(self.function, given), arguments)

    def execute(
        self, site: Site, function: Any, source: str, variables: dict[str, Any], outputs: tuple[str, ...]
    ) -> Any:
        """Interpret a statement, and return the variables named in `outputs`."""
        code, calls = _parsed(source, site)

        def run(given: dict[str, Any]) -> tuple[Any, ...]:
            namespace = scopes.namespace(function) | {
                name: v for name, v in given.items() if v is not UNBOUND
            }
            exec(code, namespace)
            return tuple(namespace.get(name, UNBOUND) for name in outputs)

        return self._interpret(
            site, all(self._is_pure(function, variables, name) for name in calls), run, variables
        )

    @staticmethod
    def _is_pure(function: Any, variables: dict[str, Any], name: str) -> bool:
        first, *rest = name.split(".")
        try:
            value = variables[first] if first in variables else scopes.member(function, first)
            return scopes.is_pure(scopes.lookup(np.empty(0) if type(value) in HANDLES else value, (), rest))
        except (NameError, AttributeError, IndexError):
            return False

    def join(self, site: Site, function: Any, parts: Any, *options: Any) -> Any:
        listed = type(parts) in (list, tuple) and parts and all(type(part) in HANDLES for part in parts)
        joined = views.join(function, parts, *options) if listed else None
        return joined or self._interpret(site, True, function, parts, *options)

    def save(self, path: Any, array: Any) -> None:
        if type(array) not in HANDLES or hasattr(path, "write") or isinstance(path, Remote):
            self._interpret(None, False, np.save, path, array)
            return
        if isinstance(array, View):
            views.copy(views.as_view(whole := Buffer(array.shape, array.dtype)), array)
            array = whole
        engine.flush()
        npy.save_buffer(path, array)

    def load(self, path: Any) -> Any:
        if hasattr(path, "read") or isinstance(path, Remote) or str(path).endswith(".npz"):
            return self._interpret(None, False, np.load, path)
        return npy.load_buffer(path)

    def print(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._quietly(lambda a, k: worlds.current().rank == 0 and print(*a, **k), args, keywords)

    def format(self, *parts: Any) -> str:
        """An f-string, from its literal parts and its (value, conversion, specification) fields."""
        conversions: dict[int, Any] = {
            -1: lambda value: value,
            ord("s"): str,
            ord("r"): repr,
            ord("a"): ascii,
        }
        fields = self._quietly(lambda *given: given, *parts)
        return "".join(f if isinstance(f, str) else format(conversions[f[1]](f[0]), f[2]) for f in fields)

    def interpolate(self, template: str, values: Any) -> Any:
        return self._quietly(operator.mod, template, values)

    def truth(self, value: Any) -> bool:
        return bool(self._quietly(bool, value) if type(value) in HANDLES else value)

    def convert(self, kind: type, value: Any) -> Any:
        return self._quietly(kind, value)

    def index(self, value: Any) -> int:
        return int(self._quietly(operator.index, value))

    def length(self, value: Any) -> int:
        return (
            len(np.empty((*value.shape[:1], 0)[: 2 * len(value.shape)]))
            if type(value) in HANDLES
            else len(value)
        )

    def iterate(self, value: Any) -> Any:
        return iter(value)

    def advance(self, iterator: Any) -> Any:
        return next(iterator, UNBOUND)

    def unpack(self, value: Any, count: int) -> tuple[Any, ...]:
        items = tuple(value)
        if len(items) != count:
            raise ValueError(
                f"{'too many' if len(items) > count else 'not enough'} values to unpack (expected {count})"
            )
        return items


def _timed(site: Site, action: Any) -> Any:
    """`action`, which leaves an event if it turns out to be an interpreted statement."""
    counts = worlds.current().counts
    before = counts.interpreted

    def timed(*operands: Any) -> Any:
        with trace.interval("interpreted", *site[:2]) if counts.interpreted > before else nullcontext():
            return action(*operands)

    return timed


@lru_cache(maxsize=1024)
def _parsed(source: str, site: Site) -> tuple[CodeType, tuple[str, ...]]:
    """The statement's code, and the names of what it calls."""
    tree = ast.parse(source)
    calls = tuple(ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
    return compile(ast.increment_lineno(tree, site[1] - 1), site[0], "exec"), calls
