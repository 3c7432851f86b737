"""What each stage makes of a few programs. HPFPY_UPDATE_GOLDEN=1 rewrites the files: review their diffs."""

import os
from pathlib import Path
from unittest import mock

import pytest

from hpfpy.codegen.library import Library
from hpfpy.emit.module import emit
from hpfpy.report.explanation import machine_for
from hpfpy.report.subjects import Question, subjects
from hpfpy_runtime.plan.chains import ChainPlan
from hpfpy_runtime.program import printing

GOLDEN = Path(__file__).parent / "golden"
CALLS = {"stencil": "relax(float64[60, 40], 2)", "column_sums": "totals(float64[60, 8])"}


def stages(name):
    question = Question(str(GOLDEN / f"{name}.hpy"), [CALLS[name]], frozenset({"time-tile", "overlap"}))
    with subjects(question) as (subject,):
        with mock.patch.object(ChainPlan, "of", autospec=True, side_effect=ChainPlan.of) as planned:
            subject.rehearsal.run(machine_for(3))
        plans = dict.fromkeys(call.args[0] for call in planned.call_args_list)
        host = subject.rehearsal.compiled[0].host.text()
        yield "host.txt", host[: host.index("    def guard(")]
        yield "kernels.txt", "\n".join(subject.rehearsal.library.functions)
        yield "rank1.txt", "\n".join(printing.text(each) for plan in plans for each in plan.of(1).programs)
    with subjects(Question(question.file, question.signatures, numpy=True)) as (subject,):
        emitted = emit(subject.rehearsal, 3, Library(frozenset()), "kernels.so").python
        yield "emitted.txt", emitted[emitted.index("# line") :]


@pytest.mark.parametrize("name", CALLS)
def test_stages_give_the_golden_files(name, monkeypatch):
    monkeypatch.setenv("HPFPY_FORCE_PARALLEL", "1")
    for suffix, text in stages(name):
        path = GOLDEN / f"{name}.{suffix}"
        if os.environ.get("HPFPY_UPDATE_GOLDEN"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8"), path.name
