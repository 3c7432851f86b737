"""Reading directives: their forms, the statements that they belong to, and mistakes in them."""

import ast
import contextlib
import dataclasses
import random
import re

import pytest

from hpfpy.diagnostics import CompileError
from hpfpy.frontend import source
from hpfpy.frontend.names import check_names


def show(value):
    if isinstance(value, ast.AST):
        return ast.unparse(value)
    if isinstance(value, tuple):
        return f"[{', '.join(map(show, value))}]"
    if dataclasses.is_dataclass(value):
        fields = [show(getattr(value, f.name)) for f in dataclasses.fields(value) if f.name != "span"]
        return f"{type(value).__name__.removeprefix('Align') or 'Align'}({', '.join(fields)})"
    return str(value)


def parse(directive):
    return source.parse(f"#HPF$ {directive}\nfor i in x: pass\n", "f.hpy")


FORMS = {
    "PROCESSORS p(*, 2), Q(n // 2)": "Processors(p, [None, 2]) Processors(Q, [n // 2])",
    "processors :: p(number_of_processors())": "Processors(p, [None])",
    "TEMPLATE t(n + 1, max(a.shape[0], m))": "Template(t, [n + 1, max(a.shape[0], m)])",
    "DISTRIBUTE a(BLOCK, *) ONTO p": "Distribute([a], [Format(BLOCK, None), Format(*, None)], p, False)",
    "Distribute (cyclic(k)) onto onto :: a, On": "Distribute([a, On], [Format(CYCLIC, k)], onto, False)",
    "DISTRIBUTE a(BLOCK(4)), b *(CYCLIC)  ! why": "Distribute([a], [Format(BLOCK, 4)], None, False) "
    "Distribute([b], [Format(CYCLIC, None)], None, False)",
    "DISTRIBUTE ONTO p :: a, b": "Distribute([a, b], None, p, False)",
    "DISTRIBUTE a ONTO p, b * ONTO *q": "Distribute([a], None, p, False) Distribute([b], None, q, False)",
    "DISTRIBUTE onto(BLOCK) ONTO *, b * ONTO *": "Distribute([onto], [Format(BLOCK, None)], None, False)",
    "DISTRIBUTE *(CYCLIC) ONTO * :: a": "Distribute([a], [Format(CYCLIC, None)], None, False)",
    "TEMPLATE t(4 * Number_Of_Processors( ))": "Template(t, [4 * NUMBER_OF_PROCESSORS()])",
    "ALIGN a(:, i, :) WITH t(1:n:2, i, k:)": "Align(a, [_0, i, _2], t, "
    "[Subscript(0, 2, 1), Subscript(1, 1, 0), Subscript(2, 1, k)], False)",
    "ALIGN WITH t(n - 1:0:-1, ::2) :: a": "Align(a, [_0, _1], t, "
    "[Subscript(0, -1, n - 1), Subscript(1, 2, 0)], False)",
    "REDISTRIBUTE a(GEN_BLOCK(3, 0))  # why": "Distribute([a], [Format(GEN_BLOCK, (3, 0))], None, True)",
    "DISTRIBUTE a(GEN_BLOCK([3, n]))": "Distribute([a], [Format(GEN_BLOCK, [3, n])], None, False)",
    "DYNAMIC, TEMPLATE, DIMENSION(n), DISTRIBUTE(BLOCK) :: t": "Template(t, [n]) "
    "Distribute([t], [Format(BLOCK, None)], None, False)",
    "ALIGN a(i, j) WITH t(j, i + 1)": "Align(a, [i, j], t, [Subscript(1, 1, 0), Subscript(0, 1, 1)], False)",
    "ALIGN a(i, *) WITH t(*, n - 2*(i - 1), 3)": "Align(a, [i, None], t, "
    "[None, Subscript(0, -2, n - -2), Subscript(None, 0, 3)], False)",
    "ALIGN a(*, :) WITH t(:, *)": "Align(a, [None, _1], t, [Subscript(1, 1, 0), None], False)",
    "REALIGN (i) WITH t(i*k) :: a": "Align(a, [i], t, [Subscript(0, k, 0)], True)",
    "ALIGN WITH t :: a, b": "Align(a, None, t, None, False) Align(b, None, t, None, False)",
    "INDEPENDENT": "Independent([], [])",
    "independent, new(t, new), &\n  # hpf$ & reduction(s), REDUCTION(+: m)": "Independent([t, new], [s, m])",
    "ON HOME(a(i + 1, :))": "OnHome(a[i + 1, :])",
    "on home (a[i])": "OnHome(a[i])",
    "SERIAL": "Serial()",
    "DYNAMIC a, b": "",
}


@pytest.mark.parametrize("text", FORMS)
def test_forms(text):
    parsed = parse(text)
    assert " ".join(show(item) for items in parsed.directives.values() for item in items) == FORMS[text]
    assert not parsed.warnings


def test_short_forms_place_arrays(mpi):
    script = """
        import hpfpy, hpfpy_runtime as rt

        @hpfpy.jit(strict=True)
        def place(a, b, c, n):
            #HPF$ PROCESSORS p(NUMBER_OF_PROCESSORS() // 2, 2)
            #HPF$ DISTRIBUTE ONTO p :: a
            #HPF$ TEMPLATE t(2 * n)
            #HPF$ DISTRIBUTE t(BLOCK) ONTO *
            #HPF$ ALIGN b(:) WITH t(n - 1:0:-1)
            #HPF$ DISTRIBUTE c(CYCLIC(max(n // NUMBER_OF_PROCESSORS(), 1)))
            a += 1
            b += 2
            c += 3

        a, b, c = rt.zeros((4, 4, 3)), rt.zeros(8), rt.zeros(20)
        place(a, b, c, 8)
        assert (a.dist, a.local.shape, c.dist) == ("BLOCK, BLOCK, *", (2, 2, 3), "CYCLIC(2)")
        assert list(range(8))[b.local_slices[0]] == [[4, 5, 6, 7], [0, 1, 2, 3], [], []][rt.rank()]
        assert (a.gather() == 1).all() and (b.gather() == 2).all() and (c.gather() == 3).all()
    """
    mpi(4, script, env={"HPFPY_CFLAGS": "-O0"})


def test_directives_belong_to_the_statement_after_them_or_end_their_block():
    parsed = source.parse(
        """\
#HPF$ TEMPLATE before_def(1)
@decorator
def f():
    #HPF$ TEMPLATE before_docstring(1)
    '''
    #HPF$ in a string
    #'''
    for i in x:
#HPF$ TEMPLATE unindented(1)
        if a:
            b
            #HPF$ TEMPLATE ends_if(1)
        elif c:
            d

        #HPF$ TEMPLATE ends_for(1)
        #HPF$ TEMPLATE also_ends_for(1)
    #HPF$ TEMPLATE before_return(1)
    return
#HPF$ TEMPLATE ends_module(1)
""",
        "f.hpy",
    )
    function, last = parsed.tree.body
    _, loop, result = function.body
    branch, loop_end = loop.body
    assert {statement: [item.name for item in items] for statement, items in parsed.directives.items()} == {
        function: ["before_def"],
        loop: ["before_docstring"],
        branch: ["unindented"],
        branch.body[1]: ["ends_if"],
        loop_end: ["ends_for", "also_ends_for"],
        result: ["before_return"],
        last: ["ends_module"],
    }
    assert all(isinstance(carrier, ast.Pass) for carrier in (branch.body[1], loop_end, last))


@pytest.mark.parametrize(
    ("text", "marked", "words"),
    [
        ("DISTRUBUTE a(BLOCK)", "DISTRUBUTE", "did you mean `DISTRIBUTE`"),
        ("DISTRIBUTE é(BLOCK, &\n#HPF$ BLOK)", "BLOK", "did you mean `BLOCK`"),
        ("DISTRIBUTE a(BLOCK) ONT p", "ONT", "did you mean `ONTO`"),
        ("DISTRIBUTE a(BLOCK, :)", ":", "DISTRIBUTE a(BLOCK, *)"),
        ("DISTRIBUTE a(BLOCK", "", "never closed"),
        ("DISTRIBUTE a(CYCLIC(0))", "0", "at least 1"),
        ("DISTRIBUTE a(BLOCK(n / 2))", "n / 2", "`//`"),
        ("DISTRIBUTE a(BLOCK(2.5))", "2.5", "integer"),
        ("DISTRIBUTE a(GEN_BLOCK([4, -1]))", "-1", "at least 0"),
        ("DISTRIBUTE a(GEN_BLOCK)", "GEN_BLOCK", "needs the sizes"),
        ("DISTRIBUTE a(INDIRECT(m))", "INDIRECT(m)", "not supported"),
        ("TASK_REGION", "TASK_REGION", "not supported"),
        ("PROCESSORS p(0)", "0", "at least 1"),
        ("TEMPLATE t(0:n)", "0:n", "indices start at 0"),
        ("TEMPLATE t(n m)", "m", "operator"),
        ("TEMPLATE t", "t", "no extents"),
        ("ALIGN a(i) WITH t(i*i)", "i*i", "not linear"),
        ("ALIGN a(i) WITH t(i // 2)", "i // 2", "not linear"),
        ("ALIGN a(i, j) WITH t(i + j)", "i + j", "one dummy"),
        ("ALIGN a(i) WITH t(i, i + 1)", "i + 1", "two subscripts"),
        ("ALIGN a(i + 1) WITH t(i)", "i + 1", "must be a name"),
        ("ALIGN a(:, :) WITH t(:)", "ALIGN a(:, :) WITH t(:)", "numbers of `:`"),
        ("ALIGN a(1:n) WITH t(:)", "1:n", "on the target"),
        ("ALIGN a(:) WITH t(::-1)", "::-1", "first index"),
        ("ALIGN a(:) WITH t(1:n:0)", "0", "stride"),
        ("ALIGN a(:, i) WITH t(i:n, i)", "i:n", "dummy `i`"),
        ("TEMPLATE t(NUMBER_OF_PROCESSORS(1))", "NUMBER_OF_PROCESSORS(1)", "no arguments"),
        ("ALIGN a WITH a", "a", "itself"),
        ("INDEPENDENT, REDUCE(s)", "REDUCE", "did you mean `REDUCTION`"),
        ("INDEPENDENT, NEW(s), REDUCTION(s)", "s", "both"),
        ("SERIAL &", "#HPF$ SERIAL &", "nothing continues"),
        ("", "", "expected a directive"),
    ],
)
def test_mistakes_are_marked(text, marked, words):
    with pytest.raises(CompileError) as caught:
        parse(text)
    [error] = caught.value.diagnostics
    assert (
        f"#HPF$ {text}".split("\n")[error.span.line - 1][error.span.column : error.span.end_column] == marked
    )
    assert words in f"{error.message} {error.help}"


def test_misplaced_directives_are_reported_together():
    text = "x = 1  #HPF$ SERIAL\n#HPF$ INDEPENDENT\nwhile x: f(\n#HPF$ SERIAL\n)\n#HPF$ ON HOME(x)\n"
    with pytest.raises(CompileError) as caught:
        source.parse(text, "f.hpy")
    assert [(error.span.line, error.message) for error in caught.value.diagnostics] == [
        (1, "a directive cannot follow code on the same line"),
        (2, "INDEPENDENT must come before a `for` loop"),
        (4, "a directive cannot stand inside brackets"),
        (6, "ON HOME must come before a statement"),
    ]


def test_unneeded_directives_and_near_misses_are_warnings():
    text = "#HPF$ SHADOW a(1:1)\n#HPF$ no sequence\n#HPF DISTRIBUTE a(BLOCK)\n# HPF on a cluster\nx = 1\n"
    parsed = source.parse(text, "f.hpy")
    assert not parsed.directives
    assert [warning.render("warning").split("\n")[0] for warning in parsed.warnings] == [
        "f.hpy:1:7: warning: SHADOW is not needed, and is ignored",
        "f.hpy:2:7: warning: NO SEQUENCE is not needed, and is ignored",
        "f.hpy:3:1: warning: this comment is not a directive",
    ]


def test_damaged_directives_raise_nothing_but_compile_errors():
    rng = random.Random(0)
    pieces = [re.findall(r"\w+|::|\s+|.", text) for text in FORMS]
    spare = [*sum(pieces, []), *"'\"{}\\é“\t", "yield", "None", "1.5"]
    for _ in range(1500):
        text = list(rng.choice(pieces))
        at = rng.randrange(len(text))
        text[at : at + rng.randrange(4)] = rng.sample(spare, rng.randrange(3))
        with contextlib.suppress(CompileError):
            check_names(parse("".join(text)))
