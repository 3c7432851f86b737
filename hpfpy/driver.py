"""The pipeline: from the IR of a stretch to Python and C."""

from dataclasses import dataclass, replace

from hpfpy.analysis.aliases import Aliases, find_aliases
from hpfpy.analysis.induction import close_forms
from hpfpy.codegen.direct.whole import shortcut_text
from hpfpy.codegen.host import HostCode
from hpfpy.codegen.library import Library
from hpfpy.decomposition.chunks import split_scans
from hpfpy.decomposition.layouts import choose_layouts
from hpfpy.decomposition.regions import form_regions
from hpfpy.frontend.lowering.lower import Stretch
from hpfpy.frontend.numpy.warnings import issue_warnings
from hpfpy.frontend.syntax.places import deep_recursion
from hpfpy.ir.naming import renumber
from hpfpy.ir.nodes import Function
from hpfpy.transform.cleanup import clean
from hpfpy.transform.passes import optimize_loops
from hpfpy.transform.tags import sink_tags


@dataclass(frozen=True)
class Compiled:
    """`host` has the binder of the version; `function` is the program that it was printed from."""

    function: Function
    host: HostCode


def plan(function: Function, disable: frozenset[str]) -> tuple[Function, Aliases]:
    """The function as host code and regions."""
    with deep_recursion():
        body = close_forms(sink_tags(clean(issue_warnings(function.body))))
        aliases = find_aliases(body)
        body = renumber(function, optimize_loops(function, body, aliases, disable))
        aliases = find_aliases(body)
        body = split_scans(form_regions(body, aliases, disable), aliases)
        return replace(function, body=choose_layouts(body, function.parameters, aliases, disable)), aliases


def compile_version(stretch: Stretch, library: Library, disable: frozenset[str]) -> Compiled:
    function, aliases = plan(stretch.function, disable)
    with deep_recursion():
        host = HostCode(replace(stretch, function=function), aliases, library, "symbolic" not in disable)
        return Compiled(function, host)


def compile_shortcut(stretch: Stretch, library: Library, disable: frozenset[str]) -> str | None:
    """The text of its binder, if it can have one. It has no use for layouts or tiles."""
    function, aliases = plan(stretch.function, disable | {"merge", "tasks"})
    with deep_recursion():
        return shortcut_text(replace(stretch, function=function), aliases, library)
