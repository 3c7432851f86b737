"""Declared types: of parameters, from their annotations, and of arguments, from `--signature`."""

import ast
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpfpy.diagnostics import CompileError, Diagnostic, did_you_mean
from hpfpy.frontend.source import Source
from hpfpy.frontend.syntax.parser import parse_expression
from hpfpy.frontend.syntax.places import Malformed, Place, deep_recursion

Extent = str | int | None

_PYTHON_TYPES = {"bool": bool, "int": int, "float": float, "complex": complex}
_DTYPES = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float32", "float64", "complex64", "complex128"),
)
_NUMPY_ALIASES = {"bool_": "bool", "bool": "bool", "double": "float64", "single": "float32", "intp": "int64"}
_OTHER_SPELLINGS = {
    "double": "float64",
    "real": "float64",
    "integer": "int64",
    "logical": "bool",
    "f8": "float64",
}
_TYPE = re.compile(r"\s*(?:(np|numpy)\.)?(\w+)\s*(?:\[(.*)\])?\s*", re.DOTALL)
_FORM = 'write a type such as "float64", "float64[:, :]" or "int32[n, 3]"'


@dataclass(frozen=True, slots=True)
class Declared:
    """A Python scalar type or a NumPy dtype. An array has extents: names, numbers, or None for `:`."""

    dtype: type | np.dtype[Any]
    extents: tuple[Extent, ...] | None = None


class _BadType(ValueError):
    def __init__(self, message: str, hint: str) -> None:
        super().__init__(f"{message}; {hint}")
        self.message = message
        self.hint = hint


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[ast.arg]:
    """Return the parameters that take one argument each, in order."""
    return [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]


def declared(source: Source, function: ast.FunctionDef) -> dict[str, Declared]:
    """Return the parameters that are annotated with one of our types. Raise `CompileError` for wrong ones."""
    types, errors = {}, []
    for parameter in parameters(function):
        if parameter.annotation is None:
            continue
        try:
            if found := _annotation(parameter.annotation, source.tree):
                types[parameter.arg] = found
        except _BadType as error:
            errors.append(Diagnostic(error.message, source.span(parameter.annotation), error.hint))
    if errors:
        raise CompileError(*errors)
    return types


def parse_signature(text: str) -> tuple[str, tuple[Any, ...]]:
    """Read `relax(float64[4000, 4000], 500)` as a name and arguments, each a `Declared` or a Python value."""
    try:
        with deep_recursion():
            match parse_expression(text, Place(1, 0, 1, 0)):
                case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                    return name, tuple(map(_argument, arguments))
                case ast.Call(func=ast.Name()):
                    reason = "give the arguments in order, without their names"
                case _:
                    reason = "expected a call, such as relax(float64[4000, 4000], 500)"
    except Malformed as error:
        reason = f"{error.message}; expected a call, such as relax(float64[4000, 4000], 500)"
    except _BadType as error:
        reason = str(error)
    raise ValueError(f"cannot read the signature {text!r}: {reason}")


def _argument(node: ast.expr) -> Any:
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        return _parse_type(ast.unparse(node))
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        hint = "write a type such as float64[100, 100], or a value such as 500"
        raise _BadType(f"`{ast.unparse(node)}` is neither a type nor a literal", hint) from None


def _annotation(node: ast.expr, module: ast.Module) -> Declared | None:
    """Return what an annotation declares, or None if it is some other Python type."""
    match node:
        case ast.Name(id=name) if name in _PYTHON_TYPES:
            return Declared(_PYTHON_TYPES[name])
        case ast.Name(id=name) if name in _DTYPES:
            return Declared(np.dtype(name))
        case ast.Attribute(value=ast.Name(id="np" | "numpy"), attr=name) if name in (
            *_DTYPES,
            *_NUMPY_ALIASES,
        ):
            return Declared(np.dtype(_NUMPY_ALIASES.get(name, name)))
        case ast.Subscript(value=element) if _annotation(element, module):
            written = ast.unparse(node).removeprefix("np.").removeprefix("numpy.")
            raise _BadType("an array type must be in quotes", f'write "{written}"')
        case ast.Constant(value=str(text)):
            try:
                return _parse_type(text)
            except _BadType:
                if not _is_python_type(text, module):
                    raise
    return None


def _is_python_type(text: str, module: ast.Module) -> bool:
    """Tell a quoted Python annotation, such as "np.ndarray" or "int | None", from a misspelt type."""
    head = re.match(r"\s*(?:(?:np|numpy)\.)?(\w*)\s*(.?)", text)
    assert head
    if head[1] in (*_PYTHON_TYPES, *_DTYPES):
        return head[2] == "|" or text.rstrip().endswith("None")
    if text.lstrip().startswith(("np.", "numpy.")):
        return head[2] != "[" and hasattr(np, head[1]) or head[1] in ("ndarray", "typing", "dtype")
    known = {
        "None",
        "object",
        "str",
        "bytes",
        "list",
        "tuple",
        "dict",
        "set",
        "frozenset",
        "slice",
        "range",
        "type",
    }
    for node in ast.walk(module):
        match node:
            case ast.alias(name=name, asname=alias):
                known.add(alias or name.partition(".")[0])
            case ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
                known.add(name)
    return head[1] in known


def _parse_type(text: str) -> Declared:
    parts = _TYPE.fullmatch(text)
    if not parts:
        raise _BadType(f"cannot read the type `{text}`", _FORM)
    prefix, name, extents = parts.groups()
    name = _NUMPY_ALIASES.get(name, name) if prefix or name == "bool_" else name
    if name not in (*_PYTHON_TYPES, *_DTYPES):
        listed = "the dtypes are bool, int8-64, uint8-64, float32, float64, complex64 and complex128"
        if name in ("float16", "float128", "longdouble", "complex256"):
            raise _BadType(f"`{name}` is not supported", listed)
        guess = did_you_mean(_OTHER_SPELLINGS.get(name.lower(), name), (*_PYTHON_TYPES, *_DTYPES))
        raise _BadType(f"unknown type `{name}`", guess or listed)
    if extents is None:
        return Declared(_PYTHON_TYPES[name] if name in _PYTHON_TYPES and not prefix else np.dtype(name))
    listed_extents = [] if extents.strip() in ("", "()") else extents.strip().removesuffix(",").split(",")
    return Declared(np.dtype(name), tuple(_extent(extent.strip()) for extent in listed_extents))


def _extent(text: str) -> Extent:
    if text == ":":
        return None
    if text.isidentifier():
        return unicodedata.normalize("NFKC", text)
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    raise _BadType(f"invalid extent `{text}`", "an extent is a name, a whole number, or `:` for any size")
