"""The examples in the README and the manual, run page by page as a reader would.

A block marked `file=NAME` is saved, and one marked `from=NAME` must be an excerpt of that file. Other
`python` blocks run on two ranks. In a `console` block, each command must print the lines below it.
`...` stands for any text.
"""

import doctest
import os
import re
import shutil
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)(?: (file|from)=(\S+))?\n(.*?)^```", re.MULTILINE | re.DOTALL)
ENV = {
    "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
    "COLUMNS": 110,
    "HPFPY_FORCE_PARALLEL": None,
}


def assert_matches(expected, actual):
    loosely = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(expected, actual, loosely), f"{expected}\nis not\n{actual}"


@pytest.fixture(scope="module")
def examples(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "examples" / "heat.hpy", folder)
    cli("build", "heat.hpy", cwd=folder)
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_do_what_the_page_says(page, examples, start, mpi, tmp_path):
    shutil.copytree(examples, tmp_path, dirs_exist_ok=True)
    for language, marker, name, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if marker == "file":
            (tmp_path / name).write_text(text, encoding="utf-8")
        elif marker == "from":
            whole = (tmp_path if (tmp_path / name).exists() else ROOT) / name
            assert_matches(f"...{text.strip()}...", whole.read_text(encoding="utf-8"))
        elif language == "python":
            (tmp_path / "example.py").write_text(text, encoding="utf-8")
            mpi(2, "example.py", cwd=tmp_path, env=ENV)
        elif language == "console":
            for command, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
                assert_matches(
                    output, start(["sh", "-c", f"exec 2>&1; {command}"], ENV, tmp_path).finish().stdout
                )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
