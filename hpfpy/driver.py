"""The pipeline: from a function and the kinds of its arguments to Python and C."""

from dataclasses import dataclass, replace

from hpfpy.analysis.aliases import Aliases, find_aliases
from hpfpy.analysis.parallel import mark_independent
from hpfpy.analysis.scalars import recognize_updates
from hpfpy.codegen.host import emit_version
from hpfpy.codegen.library import Library
from hpfpy.decomposition.layouts import choose_layouts
from hpfpy.decomposition.regions import form_regions
from hpfpy.frontend.lower import lower
from hpfpy.frontend.syntax import deep_recursion
from hpfpy.ir.nodes import Block, Function, Place
from hpfpy.ir.walk import statements
from hpfpy.scheduling.cleanup import clean
from hpfpy.scheduling.fusion import fuse
from hpfpy.scheduling.interchange import interchange
from hpfpy.scheduling.temporaries import contract_temporaries, substitute_temporaries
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
        body = clean(function.body)
        aliases = find_aliases(body)
        disable = request.options.disable
        body = _schedule(function, body, aliases, disable)
        body = form_regions(body, aliases, disable)
        return replace(function, body=choose_layouts(body, aliases, disable)), aliases


def _schedule(function: Function, body: Block, aliases: Aliases, disable: frozenset[str]) -> Block:
    # Substitution exposes updates, and fusion needs to know both them and which loops are independent.
    body = clean(substitute_temporaries(body, aliases)) if "fuse" not in disable else body
    body = mark_independent(recognize_updates(body, function.reducible), aliases)
    body = interchange(body, aliases)
    if "fuse" not in disable:
        inner_axes = any(isinstance(s, Place) and any(s.axes) for s in statements(body))
        body = contract_temporaries(fuse(body, aliases, whole_nests=inner_axes), aliases)
    return clean(body)


def compile_version(request: Request, library: Library, binder: str) -> Compiled:
    function, aliases = plan(request)
    with deep_recursion():
        return Compiled(function, emit_version(function, aliases, library, binder, request))
