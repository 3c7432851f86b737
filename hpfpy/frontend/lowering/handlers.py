"""Whether a program can go on after an error of the built-in sorts that compiled code raises."""

import ast
import builtins
from functools import lru_cache

from hpfpy.frontend.lowering.liveness import Names, used
from hpfpy_runtime.rewriting.control import own_nodes

_ERRORS = (IndexError, KeyError, ValueError, TypeError, ZeroDivisionError, OverflowError, UnboundLocalError)

# Context managers of libraries, which let all errors pass.
_PASSING = frozenset(
    """
    errstate printoptions load open File Dataset PdfPages TemporaryDirectory closing nullcontext
    catch_warnings redirect_stdout redirect_stderr tqdm trange Progress Profile threadpool_limits
    set_workers Pool ThreadPoolExecutor ProcessPoolExecutor distributed use
    """.split()  # noqa: SIM905
)


def catches(block: ast.stmt, module: ast.Module, variables: Names) -> bool:
    """`block` is a statement of the `module`, as written. The `variables` may hold anything."""
    if isinstance(block, ast.With):
        return not all(_lets_pass(item.context_expr, module, variables) for item in block.items)
    kinds = [handler.type for handler in getattr(block, "handlers", ())]
    names = used(*filter(None, kinds))
    if None in kinds or names & variables or any("LinAlgError" in ast.unparse(k) for k in kinds):
        return True
    classes = (getattr(builtins, name, None) for name in names)
    return any(isinstance(kind, type) and issubclass(e, kind) for kind in classes for e in _ERRORS)


def _lets_pass(manager: ast.expr, module: ast.Module, variables: Names) -> bool:
    callee = getattr(manager, "func", None)
    if isinstance(callee, ast.Name) and callee.id in variables:
        return False
    return _is_passing(getattr(callee, "attr", getattr(callee, "id", "")), module)


@lru_cache(maxsize=64)
def _is_passing(name: str, module: ast.Module) -> bool:
    own = [n for n in ast.walk(module) if isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name == name]
    return all(map(_is_transparent, own)) if own else name in _PASSING


def _is_transparent(definition: ast.FunctionDef | ast.ClassDef) -> bool:
    """Whether it is a class whose `__exit__` returns nothing, or a generator that only tidies up."""
    if isinstance(definition, ast.ClassDef):
        exits = [n for n in definition.body if isinstance(n, ast.FunctionDef) and n.name == "__exit__"]
        results = [n.value for f in exits for n in own_nodes(*f.body) if isinstance(n, ast.Return)]
        return bool(exits) and all(
            r is None or (isinstance(r, ast.Constant) and not r.value) for r in results
        )
    kinds = set(map(type, own_nodes(*definition.body)))
    return ast.Yield in kinds and kinds.isdisjoint({ast.ExceptHandler, ast.With, ast.Return})
