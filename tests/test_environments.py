"""Programs as other systems have them: newer Pythons, other places for NumPy, and file names in capitals."""

import sys
from pathlib import Path

import numpy as np
import pytest

QUICK = {"HPFPY_CFLAGS": "-O0", "HPFPY_DEBUG": 1}

# Each ends in a call of `show`, with something that must be compiled.
SHOW = """
import sys, numpy as np

def show(function):
    u = np.arange(40.0)
    print(function(u, 2), u[-1], function.__annotations__.keys())
"""

NEWER = {
    "deferred annotations, by import": (
        (3, 11),
        "from __future__ import annotations\n"
        + SHOW
        + """
limit: Later = 3

def scale(u: "float64[:]", k: Later) -> Later:
    def inner(x: Later) -> Later:
        return x * k
    factor: Unknown = limit
    u[1:] = inner(u[:-1]) * factor
    return u.sum()

class Later: ...

show(scale)
print(__annotations__)
""",
    ),
    "type parameters and inlined comprehensions": (
        (3, 12),
        SHOW
        + """
type Field[T] = dict[str, T]
d = {"k": 1}

class Box[T]:
    def twice[S](self, u: S) -> S:
        u *= 2

def scale[T: float](u, k: T) -> T:
    type Local = list[T]
    parts = [u[i::2].sum() for i in range(k)]
    i = len([k for k in "abc"])
    Box().twice(u)
    u[1:] = u[:-1] * k + i
    return f"{d["k"]} {u.sum()} {parts} {Local.__name__} {T.__bound__}"

squares = [x * x for x in range(3)]
show(scale)
print(Field.__value__, squares, "x" in globals())
""",
    ),
    "deferred annotations and template strings": (
        (3, 14),
        SHOW
        + """
limit: Later = 3

def scale(u: "float64[:]", k: Later) -> Later:
    def inner(x: Later) -> Later:
        return x * k
    u[1:] = inner(u[:-1]) * limit
    try:
        text = t"{u} and {u.sum():.1f}"
    except KeyError, ValueError:
        pass
    return text.values[0][-1], text.values[1], inner.__annotations__

class Later:
    field: Missing = 1

show(scale)
print(sys.modules[__name__].__annotations__)
""",
    ),
}


@pytest.mark.parametrize("name", NEWER)
@pytest.mark.parametrize("file", ["script.py", "script.hpy"])
def test_newer_python_runs_as_it_does_alone(start, cli, tmp_path, name, file):
    needs, text = NEWER[name]
    if sys.version_info < needs:
        pytest.skip(f"needs Python {needs}")
    (tmp_path / file).write_text(text)
    expected = start([sys.executable, file], cwd=tmp_path).finish().stdout
    assert cli("run", "-n", 2, file, cwd=tmp_path, env=QUICK).stdout == expected


def test_annotations_of_a_jit_function_are_not_evaluated(start, tmp_path):
    (tmp_path / "script.py").write_text(
        ("from __future__ import annotations\n" if sys.version_info < (3, 14) else "")
        + "import numpy as np, hpfpy\n"
        "@hpfpy.jit(strict=True)\n"
        "def total(u: Undefined, k: int = 1) -> Undefined:\n"
        "    return u.sum() * k\n"
        "print(total(np.ones(5), k=2), 'line' in total.explain(np.ones(5)))\n"
    )
    assert start([sys.executable, "script.py"], QUICK, tmp_path).finish().stdout == "10.0 True\n"


def test_numpy_is_a_library_wherever_it_lies(start, tmp_path):
    (tmp_path / "site").mkdir()
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / "site" / folder.name).symlink_to(folder)
    (tmp_path / "script.py").write_text(
        "import numpy as np, hpfpy\n"
        "assert 'site-packages' not in np.__file__\n"
        "@hpfpy.jit(strict=True)\n"
        "def total(u):\n"
        "    return np.roll(u, 1)[0] + np.ones(3).sum() + np.identity(2).sum()\n"
        "print(total(np.arange(5.0)))\n"
    )
    env = QUICK | {"PYTHONPATH": tmp_path / "site"}
    assert start([sys.executable, "script.py"], env, tmp_path).finish().stdout == "9.0\n"


def test_a_file_name_may_be_in_capitals(start, cli, tmp_path):
    (tmp_path / "HEAT.HPY").write_text(
        'import numpy as np\ndef total(u: "float64[:]"):\n    return u.sum()\n'
        'if __name__ == "__main__":\n    print(total(np.ones(4)))\n'
    )
    (tmp_path / "driver.py").write_text("import HEAT, numpy\nprint(HEAT.total(numpy.ones(3)))\n")
    assert cli("run", "HEAT.HPY", cwd=tmp_path, env=QUICK).stdout == "4.0\n"
    assert cli("run", "driver.py", cwd=tmp_path, env=QUICK).stdout == "3.0\n"
    assert "u.sum()" in cli("explain", "HEAT.HPY", "--signature", "total(float64[9])", cwd=tmp_path).stdout
    cli("build", "HEAT.HPY", cwd=tmp_path, env=QUICK)
    assert start([sys.executable, "HEAT.py"], QUICK, tmp_path).finish().stdout == "4.0\n"
