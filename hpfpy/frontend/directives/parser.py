"""The text of one directive to `directives` objects, with every check that needs nothing but that text."""

import ast
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken

from hpfpy.diagnostics import Diagnostic, Span, did_you_mean
from hpfpy.frontend.directives import alignment
from hpfpy.frontend.directives.nodes import (
    RANKS,
    Align,
    Directive,
    Distribute,
    Format,
    Independent,
    OnHome,
    Processors,
    Serial,
    Template,
)
from hpfpy.frontend.syntax.parser import parse_expression
from hpfpy.frontend.syntax.places import MAX_DIRECTIVE_CHARACTERS, Malformed, Place, load_grammar

Parsed = Tree[Token]

FORMS = {
    "PROCESSORS": "PROCESSORS p(*, 2)",
    "TEMPLATE": "TEMPLATE t(n + 1, m)",
    "ALIGN": "ALIGN a(i, j) WITH t(j, i + 1)",
    "REALIGN": "REALIGN a(i, j) WITH t(j, i)",
    "DISTRIBUTE": "DISTRIBUTE a(BLOCK, *) ONTO p` or `DISTRIBUTE (BLOCK, *) :: a, b",
    "REDISTRIBUTE": "REDISTRIBUTE a(*, BLOCK)",
    "DYNAMIC": "DYNAMIC a, b",
    "DIMENSION": "DIMENSION(n, m), TEMPLATE :: t",
    "INDEPENDENT": "INDEPENDENT, NEW(tmp), REDUCTION(s)",
    "ON": "ON HOME(a(i))",
    "SERIAL": "SERIAL",
}
_UNNEEDED = {
    "SHADOW": "halo widths are worked out from the subscripts",
    "INHERIT": "arguments keep the layout that they arrive in",
    "RANGE": "compiled functions accept arguments in any layout",
    "SEQUENCE": "arrays have no storage association",
    "NOSEQUENCE": "arrays have no storage association",
    "NO SEQUENCE": "arrays have no storage association",
    "RESIDENT": "local references are found without it",
    "END RESIDENT": "local references are found without it",
    "PURE": "side effects are found without it",
}
_UNSUPPORTED = {
    "TASK_REGION": "remove it; tasks are derived from the dependences",
    "END TASK_REGION": "remove it; tasks are derived from the dependences",
    "END ON": "put `ON HOME(...)` before each statement or loop that it covers",
    "SUBSET": "to run on some of the ranks, call the function inside `with rt.use(comm):`",
    "EXTRINSIC": "call the routine from Python, and mark that statement `#HPF$ SERIAL`",
    "VIEW": "declare a second grid with PROCESSORS",
}
_HEAD = re.compile(r"\s*((?:end|no)\s+\w+|\w*)", re.IGNORECASE)


@cache
def _parser() -> Lark:
    return load_grammar("directives", propagate_positions=True)


def parse_directive(text: str, origin: Place, span: Callable[[Place], Span]) -> list[Directive | Diagnostic]:
    """Return what `text`, which begins at `origin`, declares, and any warnings. Raise `Malformed`."""
    head = _HEAD.match(text)
    assert head
    word, place = " ".join(head[1].upper().split()), origin.within(text, *head.span(1))
    if word in _UNNEEDED:
        return [Diagnostic(f"{word} is not needed, and is ignored", span(place), _UNNEEDED[word])]
    if word in _UNSUPPORTED:
        raise Malformed(f"{word} is not supported", place, _UNSUPPORTED[word])
    if word in ("NEW", "REDUCTION"):
        raise Malformed(f"{word} is a clause of INDEPENDENT", place, f"write `{FORMS['INDEPENDENT']}`")
    if word not in FORMS:
        hint = did_you_mean(word, [*FORMS, *_UNNEEDED, "ON HOME"]) or f"the directives are {', '.join(FORMS)}"
        raise Malformed(f"unknown directive `{head[1]}`" if word else "expected a directive", place, hint)
    if len(text) > MAX_DIRECTIVE_CHARACTERS:
        message = f"this directive is longer than {MAX_DIRECTIVE_CHARACTERS:,} characters"
        raise Malformed(message, place, "name its long parts as constants")
    try:
        tree = _parser().parse(text)
    except UnexpectedInput as error:
        raise _explain(error, word, text, origin) from None
    return list(_Reader(text, origin, span).read(tree))


def _explain(error: UnexpectedInput, word: str, text: str, origin: Place) -> Malformed:
    hint = f"the form is `{FORMS[word]}`"
    if isinstance(error, UnexpectedToken) and error.token.type == "$END":
        end = len(text.rstrip())
        unclosed = text.count("(") > text.count(")")
        message = f"a `(` in {word} is never closed" if unclosed else f"{word} is incomplete"
        return Malformed(message, origin.within(text, end, end), hint)
    start = error.pos_in_stream or 0
    found = re.findall(r"\w+|::|\S", text[start:])[0]
    place = origin.within(text, start, start + len(found))
    if found.upper() in ("SHADOW", "INHERIT", "RANGE", "BEGIN"):
        return Malformed(f"`{found}` is not needed here", place, "remove it")
    keywords = (
        ["ONTO"] if "DISTRIBUTE" in word else ["WITH"] if "ALIGN" in word else ["HOME"] * (word == "ON")
    )
    if found.upper() not in keywords and (guess := did_you_mean(found, keywords)):
        hint = guess
    return Malformed(f"unexpected `{found}` in {word}", place, hint)


class _Reader:
    """Turns the parse tree of one directive into objects."""

    def __init__(self, text: str, origin: Place, span: Callable[[Place], Span]) -> None:
        self.text = text
        self.origin = origin
        self.span_at = span
        self.whole = origin.within(text, len(text) - len(text.lstrip()), len(text.rstrip()))
        self.span = span(self.whole)

    def read(self, tree: Parsed) -> Iterator[Directive | Diagnostic]:
        parts: list[Any] = tree.children
        match tree.data:
            case "processors" | "templates":
                for entity in parts[0].children:
                    yield self.declaration(tree.data, *entity.children)
            case "distributions":
                for name, distribution in (part.children for part in parts[1:]):
                    yield from self.distribute(parts[0], [name], distribution)
            case "alignments":
                for name, dummies, target in (part.children for part in parts[1:]):
                    yield self.align(parts[0], name, dummies, target)
            case "combined":
                yield from self.combined(parts[:-1], [entity.children for entity in parts[-1].children])
            case "independent":
                yield self.independent(parts)
            case "on_home":
                yield OnHome(self.reference(parts[0], parts[1]), self.span)
                for clause in parts[2:]:
                    yield self.unneeded_clause(clause.children[0])
            case "serial":
                yield Serial(self.span)

    def combined(self, attributes: list[Any], entities: list[list[Any]]) -> Iterator[Directive]:
        """Read `attribute, ... :: entity, ...`. Declarations come first, so that the rest can use them."""
        shape = next((part.children[0] for part in attributes if part.data == "dimension"), None)
        declared = [part.data for part in attributes if part.data in ("processors", "templates")]
        if not declared and (extents := shape or next((own for _, own in entities if own), None)):
            hint = "arrays get their shape from Python; put the formats before the `::`"
            raise Malformed("only a TEMPLATE or PROCESSORS takes extents", self.place(extents), hint)
        for kind in declared:
            yield from (self.declaration(kind, name, own or shape) for name, own in entities)
        for part in attributes:
            if part.data == "distributions":
                yield from self.distribute(part.children[0], [name for name, _ in entities], part.children[1])
            elif part.data == "alignments":
                yield from (self.align(part.children[0], name, *part.children[1:]) for name, _ in entities)

    def declaration(self, kind: str, name: Token, shape: Parsed | None) -> Processors | Template:
        form = FORMS["PROCESSORS" if kind == "processors" else "TEMPLATE"]
        if shape is None:
            raise Malformed(f"`{name}` has no extents", self.place(name), f"the form is `{form}`")
        if kind == "templates":
            extents = tuple(self.size(part, "a template's extent", 0) for part in shape.children)
            return Template(self.name(name), extents, self.span)
        free = ("*", ":", RANKS)
        grid = [
            None if self.spelled(p).upper() in free else self.size(p, "a grid's extent", 1)
            for p in shape.children
        ]
        return Processors(self.name(name), tuple(grid), self.span)

    def distribute(self, word: Token, names: list[Token], distribution: Any) -> Iterator[Distribute]:
        *listed, onto = distribution.children
        formats = tuple(map(self.format, listed[0].children)) if listed else None
        grid = self.name(onto.children[0]) if onto and onto.children else None
        if formats or grid:
            yield Distribute(
                tuple(map(self.name, names)), formats, grid, word.upper() == "REDISTRIBUTE", self.span
            )

    def format(self, tree: Any) -> Format:
        kind, place = tree.children[0].upper(), self.place(tree)
        arguments = tree.children[1].children if kind != "*" and tree.children[1] else []
        argument = None
        if kind == "INDIRECT":
            hint = "renumber the elements so that each rank's are contiguous, and use GEN_BLOCK"
            raise Malformed("INDIRECT is not supported", place, hint)
        if kind not in ("BLOCK", "CYCLIC", "GEN_BLOCK", "*"):
            hint = "the formats are BLOCK, BLOCK(m), CYCLIC, CYCLIC(k), GEN_BLOCK(sizes) and *"
            hint = did_you_mean(kind, ("BLOCK", "CYCLIC", "GEN_BLOCK")) or hint
            raise Malformed(f"unknown distribution format `{tree.children[0]}`", place, hint)
        if kind == "GEN_BLOCK":
            argument = self.block_sizes(arguments, place)
        elif len(arguments) > 1:
            hint = f"give each axis its own format: `({kind}(2), {kind}(4))`"
            raise Malformed(f"{kind} takes one block size", place, hint)
        elif arguments:
            argument = self.size(arguments[0], "a block size", 1)
        return Format(kind, argument, self.span_at(place))

    def block_sizes(self, arguments: list[Any], place: Place) -> ast.expr:
        if not arguments:
            raise Malformed("GEN_BLOCK needs the sizes of its blocks", place, "write `GEN_BLOCK([3, 5, 2])`")
        sizes = [self.expression(argument) for argument in arguments]
        listed = len(sizes) > 1 or alignment.integer(sizes[0]) is not None
        result = place.mark(ast.Tuple(sizes, ast.Load())) if listed else sizes[0]
        for size in result.elts if isinstance(result, ast.Tuple | ast.List) else ():
            _check_size(size, "a block size", 0)
        return result

    def align(self, word: Token, name: Token, source: Parsed | None, target: Any) -> Align:
        aligned, anchor = self.name(name), self.name(target.children[0])
        if aligned == anchor:
            hint = "align it with another array or a template"
            raise Malformed(f"`{aligned}` is aligned with itself", self.place(target.children[0]), hint)
        sides = self.entries(source), self.entries(target.children[1])
        dummies, subscripts = alignment.resolve(*sides, self.whole, self.span_at)
        for subscript in filter(None, subscripts or ()):
            for term in (subscript.scale, subscript.offset):
                _check_size(term, "a subscript of ALIGN", None)
        return Align(aligned, dummies, anchor, subscripts, self.span, word.upper() == "REALIGN")

    def independent(self, clauses: list[Any]) -> Independent:
        listed: dict[str, str] = {}
        for word, variables in (clause.children for clause in clauses):
            kind, form = word.upper(), f"the form is `{FORMS['INDEPENDENT']}`"
            if kind not in ("NEW", "REDUCTION"):
                hint = did_you_mean(kind, ("NEW", "REDUCTION")) or form
                raise Malformed(f"unknown clause `{word}` of INDEPENDENT", self.place(word), hint)
            if variables is None:
                raise Malformed(f"{kind} lists no variables", self.place(word), form)
            # An operator, as in `REDUCTION(+: s)`, only repeats what the loop's updates say.
            for name in variables.children[1:]:
                if listed.setdefault(self.name(name), kind) != kind:
                    hint = "keep REDUCTION if its value is needed after the loop, and NEW if not"
                    raise Malformed(f"`{name}` is both NEW and a REDUCTION", self.place(name), hint)
        new = tuple(name for name in listed if listed[name] == "NEW")
        return Independent(new, tuple(name for name in listed if name not in new), self.span)

    def unneeded_clause(self, word: Token) -> Diagnostic:
        if word.upper() not in ("RESIDENT", "NEW"):
            hint = "ON HOME covers the one statement or loop after it, and takes no clauses"
            raise Malformed(f"unexpected `{word}` in ON HOME", self.place(word), hint)
        message = f"{word.upper()} is not needed here, and is ignored"
        return Diagnostic(message, self.span_at(self.place(word)), "remove it")

    def reference(self, name: Token, subscripts: Parsed | None) -> ast.expr:
        """Read `a(i, :)` as Python's `a[i, :]`, in place so that positions hold."""
        text = str(name)
        if subscripts:
            first, last = subscripts.meta.start_pos, subscripts.meta.end_pos
            text = f"{self.text[name.start_pos : first]}[{self.text[first + 1 : last - 1]}]"
        return parse_expression(text, self.place(name))

    def entries(self, tree: Parsed | None) -> list[alignment.Entry] | None:
        return None if tree is None else [self.entry(part) for part in tree.children]

    def entry(self, tree: Any) -> alignment.Entry:
        text = self.spelled(tree)
        if text == "*":
            return (text, self.place(tree))
        return self.triplet(tree) if _has_colon(tree) else self.expression(tree)

    def triplet(self, tree: Any) -> alignment.Entry:
        """Read `first:last:stride` as a Python slice, in place so that positions hold."""
        start = tree.meta.start_pos - 2
        found = parse_expression(f"_[{self.spelled(tree)}]", self.origin.within(self.text, start, start))
        assert isinstance(found, ast.Subscript)
        triplet = _Intrinsics().visit(found.slice)
        if not isinstance(triplet, ast.Slice):
            raise Malformed("this is not a triplet", self.place(tree), "write `first:last:stride`")
        return triplet if triplet.lower or triplet.upper or triplet.step else (":", self.place(tree))

    def size(self, tree: Any, what: str, least: int) -> ast.expr:
        return _check_size(self.expression(tree), what, least)

    def expression(self, tree: Parsed) -> ast.expr:
        if self.spelled(tree) == "*":
            raise Malformed("`*` cannot stand here", self.place(tree), "write a number or an expression")
        if _has_colon(tree):
            hint = "indices start at 0: give an extent such as `n`"
            raise Malformed("bounds are not supported", self.place(tree), hint)
        found: ast.expr = _Intrinsics().visit(parse_expression(self.spelled(tree), self.place(tree)))
        return found

    def name(self, token: Token) -> str:
        if not token.isidentifier():
            raise Malformed(f"`{token}` is not a name", self.place(token), "remove the stray character")
        return unicodedata.normalize("NFKC", token.value)

    def spelled(self, tree: Any) -> str:
        return self.text[tree.meta.start_pos : tree.meta.end_pos]

    def place(self, part: Any) -> Place:
        extent: Any = part if isinstance(part, Token) else part.meta
        return self.origin.within(self.text, extent.start_pos, extent.end_pos)


class _Intrinsics(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name) or f"{node.func.id.upper()}()" != RANKS:
            return self.generic_visit(node)
        if node.args or node.keywords:
            raise Malformed(
                f"{RANKS} takes no arguments", node, "the ranks have no shape until PROCESSORS gives one"
            )
        return ast.copy_location(ast.Name(RANKS, ast.Load()), node)


def _has_colon(tree: Parsed) -> bool:
    return any(isinstance(part, Token) and part[0] not in "'\"" and ":" in part for part in tree.children)


def _check_size(node: ast.expr, what: str, least: int | None) -> ast.expr:
    """Refuse an expression that plainly is no integer, or is below `least`."""
    value = alignment.integer(node)
    if value is not None and least is not None and value < least:
        raise Malformed(f"{what} must be at least {least}, not {value}", node, f"write {least} or more")
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        raise Malformed(f"{what} must be an integer", node, "divide with `//`")
    if isinstance(node, ast.Constant | ast.Tuple | ast.List) and value is None:
        raise Malformed(f"{what} must be an integer", node, "write a whole number, a name or an expression")
    return node
