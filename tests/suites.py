"""Run NumPy's and CPython's own tests, where they are installed, with each test function under `hpfpy.jit`.

A test that fails is a fault, unless it fails without hpfpy too, or suites.toml gives a reason.
"""

import argparse
import fnmatch
import importlib.util
import inspect
import os
import random
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter, defaultdict
from pathlib import Path
from types import FunctionType, MethodType
from unittest import mock

import oracle
import pytest

import hpfpy
from hpfpy_runtime.calls import stretches
from hpfpy_runtime.rewriting import sources

CPYTHON = """
    scope global listcomps setcomps dictcomps named_expressions
    generators generator_stop yield_from iter iterlen enumerate
    exceptions exception_variations raise except_star with
    class super property augassign richcmp keywordonlyarg positional_only_arg grammar patma
"""
REASONS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())

# NumPy's conftest.py would change the process for good, and its slow tests build extensions or fill memory.
OPTIONS = ["-c", os.devnull, "--noconftest", "--assert=plain", "--import-mode=append", "-m", "not slow"]
OPTIONS += ["-p", "no:cacheprovider", "-p", "no:xdist", "-qq", "--disable-warnings", "--tb=no", "-rN"]


def installed():
    """The file of each module of tests, by the name that suites.toml has for it."""
    numpy = Path(importlib.util.find_spec("numpy").origin).parent
    files = [file for part in ("lib", "_core") for file in sorted((numpy / part / "tests").glob("test_*.py"))]
    found = {f"numpy.{file.parts[-3]}.{file.stem}": file for file in files}
    python = Path(os.__file__).with_name("test")
    found |= {f"cpython.test_{name}": python / f"test_{name}.py" for name in CPYTHON.split()}
    return {name: file for name, file in found.items() if file.exists()}


def reason_for(name):
    function = name.partition("[")[0]
    listed = (key for key, entry in REASONS.items() for p in entry["tests"] if fnmatch.fnmatch(function, p))
    return next(listed, None)


class Jitting:
    """A plugin of pytest. `failures` has the failed tests with their reports, and `counts` the others."""

    def __init__(self, modules, options):
        self.names, self.options = {file: name for name, file in modules.items()}, options
        self.counts, self.failures, self.stretches = Counter(), {}, 0

    def name(self, item):
        return f"{self.names[item.path]}::{item.nodeid.partition('::')[2]}"

    def pytest_collectreport(self, report):
        if report.failed:
            print(report.longrepr, file=sys.__stdout__)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        cases = defaultdict(list)
        for item in items:
            if self.is_plain(item) and any(fnmatch.fnmatch(self.name(item), p) for p in self.options.tests):
                cases[self.name(item).partition("[")[0]].append(item)
        items.clear()
        for name, found in cases.items():
            chance = random.Random(f"{self.options.seed} {name}")
            if chance.random() < self.options.share:
                items += chance.sample(found, min(len(found), self.options.cases))

    def is_plain(self, item):
        """Of a decorated test, only the decorator's wrapper would be compiled."""
        function = inspect.unwrap(item.function)
        is_same = function is item.function and not hasattr(function, "hypothesis")
        return is_same and isinstance(function, FunctionType) and function.__name__ != "<lambda>"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        if REASONS.get(reason_for(self.name(item)), {}).get("skip"):
            pytest.fail("not run")
        compiled = hpfpy.jit(item.function)
        item.obj = MethodType(compiled, item.obj.__self__) if inspect.ismethod(item.obj) else compiled
        run, self.stretches = stretches.run, 0

        def counted(*args):
            self.stretches += 1
            return run(*args)

        with mock.patch.object(stretches, "run", counted):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        name = self.name(item)
        if report.failed and name not in self.failures:
            self.failures[name] = item
            if not reason_for(name):
                details = call.excinfo.getrepr(style="native") if call.excinfo else report.longrepr
                print(f"\n{name}\n{str(details)[-1200:]}", file=sys.__stdout__, flush=True)
        elif report.skipped:
            self.counts["skipped"] += 1
        elif report.when == "call" and name not in self.failures:
            self.counts.update({"passed": 1, "of those ran compiled code": bool(self.stretches)})
        return report


def fail_anyway(items):
    """The names of those that fail in a process without hpfpy."""
    tests = {f"{item.path}::{item.nodeid.partition('::')[2]}": name for name, item in items.items()}
    if not tests:
        return set()
    command = [sys.executable, "-m", "pytest", *OPTIONS, "--rootdir=/", "-rfE", *tests]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return {name for test, name in tests.items() if any(f"{test[1:]} " in f"{line} " for line in lines)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", default=["*"], help="patterns such as 'numpy.lib.*::*Roll*'")
    parser.add_argument("--share", type=float, default=1.0, help="of the test functions")
    parser.add_argument("--cases", type=int, default=3, help="the most sets of parameters for a function")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--own", action="store_true", help="treat the tests' helpers as the user's code")
    options = parser.parse_args()
    options.tests = [pattern if "::" in pattern else f"{pattern}::*" for pattern in options.tests]
    wanted = [pattern.partition("::")[0] for pattern in options.tests]
    modules = {n: file for n, file in installed().items() if any(fnmatch.fnmatch(n, p) for p in wanted)}
    if not modules:
        sys.exit("no such tests are installed")
    if options.own:
        is_library, files = sources._is_library, set(map(str, modules.values()))
        sources._is_library = lambda name, file: file not in files and is_library(name, file)
    oracle.in_one_piece().start()
    plugin = Jitting(modules, options)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        status = pytest.main([*OPTIONS, "--capture=sys", *map(str, modules.values())], [plugin])
        unlisted = {name: item for name, item in plugin.failures.items() if not reason_for(name)}
        anyway = fail_anyway(unlisted)
    faults = [name for name in unlisted if name not in anyway]
    plugin.counts.update(f"failed as listed ({reason_for(n)})" for n in plugin.failures if n not in unlisted)
    plugin.counts.update({"failed without hpfpy too": len(anyway), "faults": len(faults)})
    print(*(f"{count:6} {what}" for what, count in plugin.counts.items()), *faults, sep="\n")
    sys.exit(bool(faults) or status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED))


if __name__ == "__main__":
    main()
