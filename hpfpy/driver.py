"""The pipeline: from a function and the kinds of its arguments to Python and C."""

from dataclasses import dataclass, replace

from hpfpy.analysis.aliases import Aliases, find_aliases
from hpfpy.analysis.induction import close_forms
from hpfpy.codegen.host import emit_version
from hpfpy.codegen.library import Library
from hpfpy.decomposition.chunks import split_scans
from hpfpy.decomposition.layouts import choose_layouts
from hpfpy.decomposition.regions import form_regions
from hpfpy.frontend.lowering.lower import lower
from hpfpy.frontend.numpy.warnings import issue_warnings
from hpfpy.frontend.syntax.places import deep_recursion
from hpfpy.ir.naming import renumber
from hpfpy.ir.nodes import Function
from hpfpy.transform.cleanup import clean
from hpfpy.transform.passes import optimize_loops
from hpfpy_runtime.calls.versions import Request


@dataclass(frozen=True)
class Compiled:
    """`python` defines the binder of the version; `function` is the program that it was printed from."""

    function: Function
    python: str


def plan(request: Request) -> tuple[Function, Aliases]:
    """The function as host code and regions."""
    with deep_recursion():
        function = lower(request)
        body = close_forms(clean(issue_warnings(function.body)))
        aliases = find_aliases(body)
        disable = request.options.disable
        body = renumber(function, optimize_loops(function, body, aliases, disable))
        aliases = find_aliases(body)
        body = split_scans(form_regions(body, aliases, disable), aliases)
        return replace(function, body=choose_layouts(body, function.parameters, aliases, disable)), aliases


def compile_version(request: Request, library: Library, binder: str) -> Compiled:
    function, aliases = plan(request)
    with deep_recursion():
        return Compiled(function, emit_version(function, aliases, library, binder, request))
