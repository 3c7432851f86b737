"""The Lark parser against CPython's, and its messages for text that is not Python."""

import ast
import random
import re
import sys
import tokenize
import warnings
from pathlib import Path

import numpy as np
import pytest

from hpfpy.diagnostics import CompileError
from hpfpy.frontend import source
from hpfpy.frontend.syntax import places
from hpfpy.frontend.syntax.parser import parse_module

SNIPPETS = [
    "",
    "# only a comment",
    "x = y = *a, b = 1, -2.5e3j, 0x_ff, 1_0.,; del x, (y), [a, b[0].c],\n",
    "(a): int = 1\nb: 'x'\nc.d: int\nx **= 2; x //= 3; x @= y; x >>= 1",
    "x = a if not b < c <= d is not e else -f ** -g @ h | i ^ j & k << ~l not in m or n and o",
    "a[1:2, ::3, ..., None, :, x:=1, *b]; a[*b]; a[(1, 2)]; a[1,]; a[::]; a[lambda: 1:2]",
    "f(a, *b, c=1, *d, **e,); f(x for x in y); f((x for x in y), z := 1); f()()",
    "[x async for x, in y if a if b for *z, w in x]; {a: b for a in c}; {*a, b}; {**a, 1: 2}; {}; ()",
    "lambda: 0; lambda a, /, b=1, *c, d, e=2, **f: (yield); lambda *, a: a",
    "@a.b(c)\n@(x := y)\nasync def f(a: int, /, b=1, *c: *T, d, **e) -> r:\n"
    "    async with a as b, c: await d ** 2\n    async for i in j: yield from k\n",
    "class A(B, metaclass=M): pass\nclass C():\n    def f(self): return *a, b\n",
    "if a: b;\nelif c:\n    d\n\n  # comment\nelif e: pass\nelse:\n    if f: g\n",
    "while x := f():\n    break\nelse: pass\nfor i, (j, *k) in *a, b:\n    continue\nelse: pass",
    "try: a\nexcept: raise\ntry: a\nexcept* (A, B) as e: raise X from e\nelse: b\nfinally: c\n",
    "with (a as b, c as d.e,): pass\nwith (a, b): pass\nwith (a, b) as c: pass\nwith (a): pass\n"
    "with (a).b, (c): pass\nwith (a := b): pass\nwith (x for x in y): pass\n"
    "with (*a, b): pass\nwith (): pass",
    "import a.b as c, d\nfrom . import e\nfrom ....f.g import (h as i, j,)\nfrom k import *\n"
    "global p, q\nassert a, b",
    "match = case = 1\nmatch(x)\nmatch[x]: int\nmatch -x, *y:\n"
    "    case 1 | -2 | 3 - 4j | 'a' 'b' | a.b: case = 1\n"
    "    case [a, *_] | (a,) if a: pass\n    case {1: None, a.b: (c), **d} as e: pass\n"
    "    case P(x, y=[]), *z:\n        match z:\n            case _: pass\n",
    "x = u'a' \"b\" '''c\n'd''' r'\\d\\'' '\\N{DEGREE SIGN}\\\n'; y = b'\\x00' Rb'\\n'",
    "f'{a}{{}}{b!r:>{w}.{p}f} {c = } {d=:5} {e != f} {g[\"}\"]} {(lambda: 1)()} {h, i}\\n\\N{BULLET}' 'j'\n"
    "rf'\\{a}'; f'''{\n  a + f\"{b}\"}\"'''; f''; f'{a:}'",
    "größe = 'é' + ﬁ + ｘ; Δt = größe.µ(θ=1); नमस्ते = 1",
    "x = 1if a else 2; y = (1 +\n  # remark\n\t2) + \\\n  3\nif a:\n\tb\n\tif c:\n\t\td\n\x0c\ne",
]

# With the first version that takes them.
NEWER = [
    ((3, 12), 'f"{d["k"]} {f"{f"{x:{"<"}{w}}"}"} {"\\n".join(y)} {"}"!r } {a:{b:{c}}}" "z"'),
    ((3, 12), 'f"{a # it\'s a remark }\n + b\n}"; rf"\\{"\\""}\\""; 1 if"{"else f"""{"""a"""}" """'),
    ((3, 12), "type A = int; type = 1; type(x)\nif a: type type[T, *U, **V,] = T | list[int]\ntype.x = type"),
    ((3, 12), "@d\nasync def f[T: (a, b), U: c](x: T) -> U: pass\nclass C[T](B[T]): pass\nclass D[*T]: pass"),
    ((3, 13), "def f[T: a = b, *U = *c, **V = [d]](): pass\ntype A[*T = e] = T"),
    ((3, 14), "try: a\nexcept A, B.c: b\nexcept C,: c\ntry: a\nexcept* A, B,: b"),
    ((3, 14), "t'a{ b }{c!r:>{w}} {d = }' Rt'\\{e[t'{f}']}'; t''"),
]
SNIPPETS += [text for version, text in NEWER if sys.version_info >= version]


def dump(tree):
    """Print a tree with its positions, apart from those in f-strings, which CPython 3.11 gets wrong."""
    for string in [node for node in ast.walk(tree) if type(node).__name__ in ("JoinedStr", "TemplateStr")]:
        for part in [part for value in string.values for part in ast.walk(value)]:
            places.Place(0, 0, 0, 0).mark(part)
            if type(part).__name__ == "Interpolation":  # Early releases of 3.14 drop the space.
                part.str = part.str.rstrip()
        # Later versions leave empty constants in, or out, differently.
        string.values = [value for value in string.values if getattr(value, "value", None) != ""]
    return ast.dump(tree, include_attributes=True)


def refusal(text):
    with pytest.raises(CompileError) as caught:
        source.parse(text, "f.hpy")
    return caught.value


@pytest.mark.parametrize("text", SNIPPETS, ids=range(len(SNIPPETS)))
def test_every_construct_matches_cpython(text):
    with warnings.catch_warnings(action="ignore"):
        assert dump(parse_module(text)[0]) == dump(ast.parse(text))


@pytest.mark.parametrize(("version", "text"), NEWER, ids=range(len(NEWER)))
def test_newer_syntax_is_taken_or_blamed_on_the_version(version, text):
    if sys.version_info >= version:
        assert source.parse(text, "f.hpy").tree.body
    else:
        assert f"Python 3.{sys.version_info.minor} cannot read this" in refusal(text).diagnostics[0].message


def test_a_field_may_hold_the_quotes_of_its_string():
    assert ast.dump(parse_module('f"{d["k"]}#" + "x"')[0]) == ast.dump(ast.parse("f'{d[\"k\"]}#' + 'x'"))


def test_numpy_sources_match_cpython():
    files = sorted(path for path in Path(np.__file__).parent.rglob("*.py") if path.stat().st_size < 40_000)
    for path in random.Random(0).sample(files, 40):
        with tokenize.open(path) as stream:
            expected = ast.parse(stream.read())
        assert dump(source.read(path).tree) == dump(expected), path


def mutate(text, rng):
    pieces = re.findall(r"\w+|\s+|.", text)
    at = rng.randrange(len(pieces))
    others = re.findall(r"\w+|\s+|.", rng.choice(SNIPPETS[2:]))
    pieces[at : at + rng.randrange(3)] = rng.sample(others, rng.randrange(2))
    return "".join(pieces)


def test_damaged_text_is_refused_exactly_when_cpython_refuses_it():
    rng = random.Random(0)
    for _ in range(1000):
        text = mutate(rng.choice(SNIPPETS[2:]), rng)
        try:
            actual = dump(parse_module(text)[0])
        except places.Malformed:
            actual = None
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = dump(ast.parse(text))
        except SyntaxError:
            expected = None
        if expected is None and actual and sys.version_info < (3, 14):
            assert "cannot read this" in refusal(text).diagnostics[0].message, text
        elif actual is None and expected:  # CPython leaves `f"{*a}"` to its code generator.
            with pytest.raises(SyntaxError):
                compile(text, "f.hpy", "exec")
        else:
            assert actual == expected, text


def test_spans_count_characters_also_inside_f_strings():
    text = 'é = f"""ü{alpha}\n  {beta:{gamma}}""" + δέλτα\n'
    parsed = source.parse(text, "f.py", first_line=10)
    names = [node for node in ast.walk(parsed.tree) if isinstance(node, ast.Name)]
    assert len(names) == 5
    for name in names:
        span = parsed.span(name)
        assert text.split("\n")[span.line - 10][span.column : span.end_column] == name.id


CLEAN = 'def f(größe):\n    """Two\n    lines."""\n    #HPF$ DISTRIBUTE größe(BLOCK)\n    return größe\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.rstrip().encode(),
        CLEAN.replace("    ", "\t").replace("\tlines", "    lines").encode(),
        f"\f\n\f{CLEAN}\f".encode(),
        f"# coding: latin-1\n{CLEAN}".encode("latin-1"),
        CLEAN.replace("ö", "o\u0308").encode(),
    ],
    ids=["crlf", "cr", "bom", "no-newline", "tabs", "form-feeds", "latin-1", "decomposed"],
)
def test_other_ways_to_save_a_file_read_the_same(tmp_path, data):
    (tmp_path / "f.hpy").write_bytes(data)
    parsed = source.read(tmp_path / "f.hpy")
    assert ast.dump(parsed.tree) == ast.dump(ast.parse(CLEAN))
    [(statement, [directive])] = parsed.directives.items()
    assert isinstance(statement, ast.Return) and directive.names == ("größe",)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"a = 1\nb = 2\nc = 'caf\xe9'\n", ":3:9: error: this is not valid UTF-8"),
        ("a = 1\n".encode("utf-16"), ":1:1: error: this is not valid UTF-8"),
        ("a = 1\n".encode("utf-16-le"), ":1:2: error: the source contains a NUL"),
        (b"# coding: klingon\n", ":1:1: error: the declared encoding does not fit"),
        (b"# coding: hex\n", ":1:1: error: the declared encoding does not fit"),
    ],
)
def test_undecodable_files_are_located(tmp_path, data, expected):
    (tmp_path / "f.hpy").write_bytes(data)
    with pytest.raises(CompileError, match=expected) as caught:
        source.read(tmp_path / "f.hpy")
    assert "UTF-8" in caught.value.diagnostics[0].help


@pytest.mark.parametrize(
    ("text", "where", "message", "hint"),
    [
        ("x = “a”", "1:5", "LEFT DOUBLE QUOTATION MARK", 'write "'),
        ("é = a − b", "1:7", "MINUS SIGN", "write -"),
        ("x =\u00a01", "1:4", "NO-BREAK SPACE", "ordinary space"),
        ("!HPF$ SERIAL", "1:1", "must be a Python comment", "#HPF$"),
        ("x = f(1,\ny = 2\n", "1:6", "never closed", "`)`"),
        ("x = a[1)", "1:8", "does not match the `[`", "`]`"),
        ("x = 1)", "1:6", "closes nothing", "remove"),
        ("x = 'a\n", "1:5", "not closed", "'"),
        ('x = """a\n\n', "1:5", "never closed", '"""'),
        ("x = 1 + \\ \n 2", "1:9", "stray", "last character"),
        ("for i in x\n    pass", "1:11", "expected `:`", "colon"),
        ("if x:\npass", "2:1", "expected an indented block after the `if` on line 1", "indent"),
        ("def f():\n", "1:9", "expected an indented block", "pass"),
        ("x = 1\n  y = 2", "2:3", "unexpected indentation", "line this up"),
        ("if x:\n    a\n  b", "3:3", "matches no enclosing block", "line it up"),
        ("if x:\n\ta\n        b", "3:9", "tabs and spaces", "spaces"),
        ("try:\n    a\nb", "3:1", "`try` is incomplete", "except"),
        ("if x = 1: pass", "1:6", "unexpected `=`", "=="),
        ("lambda = 2", "1:8", "unexpected `=`", "keyword"),
        ("print 'a'", "1:7", "unexpected string", "print(...)"),
        ("x = a && b", "1:8", "unexpected `&`", "`and`"),
        ("x = 2 y", "1:7", "unexpected `y`", "operator"),
        ("x = 1 +\n2", "1:8", "ends too early", "parentheses"),
        ("a(i) = 1", "1:1", "cannot assign to a call", "square brackets"),
        ("x = 012", "1:5", "invalid number", "leading zeros"),
        ("x = 'C:\\Users'", "1:5", "invalid string", "raw string"),
        ("x = f'{a +}'", "1:11", "invalid syntax", "missing"),
        ("x = f'{a' + 'b'\ny = 1", "1:7", "field is never closed", "`}`"),
        ("x = f'{a}", "1:6", "not closed", "'"),
        ("x = f'{ }'", "1:9", "empty", "expression"),
        ("f(a=1, b)", "1:8", "positional argument follows", "move"),
        ("def f(a=1, b): pass", "1:12", "no default", "default"),
        ("é = 1; return é", "1:8", "outside function", "into a function"),
        ("def f():\n    break", "2:5", "outside loop", "loop"),
        ("def f(a, a): pass", "1:10", "duplicate argument", "own name"),
        ("match x:\n    case 1 + 2: pass", "2:10", "cannot compute", "literal"),
    ],
)
def test_mistakes_get_a_place_and_a_hint(text, where, message, hint):
    [diagnostic] = refusal(text).diagnostics
    assert str(diagnostic.span) == f"f.hpy:{where}"
    assert message in diagnostic.message
    assert hint in diagnostic.help


def test_the_caret_stands_under_the_mistake_despite_tabs_and_wide_characters():
    assert refusal("if x:\n\t温度 = 1 oops\n").render().split("\n") == [
        "f.hpy:2:9: error: invalid syntax: unexpected `oops`",
        "  |",
        "2 |     温度 = 1 oops",
        "  |              ^^^^",
        "  = help: an operator, a comma or a colon is missing before it",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (places.MAX_CHARACTERS + 1), "longer than"),
        ("x = " + "(" * 5000 + ")" * 5000, "brackets are nested"),
        ("".join(" " * depth + "if x:\n" for depth in range(90)), "blocks are nested"),
        ("x = a" + " + a" * 3000, "chained"),
        ("x = " + "-" * 3000 + "a", "chained"),
        ("x = a" + ".b" * 3000, "chained"),
        ("x = " + "f'{" * 3000, "nested too deeply"),
        ("if a: pass\n" + "elif a: pass\n" * 1100, "chained"),
    ],
    ids=["size", "brackets", "blocks", "sum", "signs", "attributes", "fields", "elif"],
)
def test_limits_are_refusals(text, message):
    error = refusal(text)
    assert message in error.diagnostics[0].message
    assert len(error.render()) < 600


def test_a_tree_at_the_depth_limit_is_safe_to_recurse_over():
    text = "x = a" + " + a" * (places.MAX_DEPTH - 2)
    tree = source.parse(text, "f.hpy").tree
    with places.deep_recursion():
        assert ast.unparse(tree) == text


def test_grammar_tables_are_cached_and_an_unwritable_cache_does_no_harm(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for directory in ("cache", "cache", "file"):
        monkeypatch.setattr(places.platformdirs, "user_cache_path", lambda _, name=directory: tmp_path / name)
        assert places.load_grammar("directives").parse("serial").data == "serial"
    assert len(list((tmp_path / "cache" / "grammar").iterdir())) == 1
