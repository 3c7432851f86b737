"""`hpfpy explain`, `.explain()`, `hpfpy predict` and `run --profile`."""

import json
import math
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import hpfpy
from hpfpy.cli.main import hpfpy as command
from hpfpy.report import explanation, pictures, subjects
from hpfpy_runtime.data import layout, trace
from hpfpy_runtime.machine import hardware

EXAMPLES = Path(__file__).parents[1] / "examples"
HEAT = EXAMPLES / "heat.hpy"

PROGRAMS = """
import numpy as np

def relax(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u.mean()

def swapped(u, steps):
    v = u.copy()
    for step in range(steps):
        v[1:-1] = u[:-2] + u[2:]
        u, v = v, u
        if step % 7 == 3:
            u[:] = u.T * 0.1
    return u

def sweeps(u, steps):  # <script>alert("&")</script>
    for _ in range(steps):
        for i in range(1, u.shape[0]):
            u[i] -= 0.5 * u[i - 1]
        for j in range(1, u.shape[1]):
            u[:, j] -= 0.5 * u[:, j - 1]
    return u.sum(axis=0)

def wavefront(u, steps):
    for i in range(1, u.shape[0]):
        for j in range(1, u.shape[1]):
            u[i, j] = 0.5 * (u[i - 1, j] + u[i, j - 1])

def solved(u, steps):
    x = np.linalg.eigvals(u).real
    return u @ x
"""

COMPARISON = """
import sys, warnings
import numpy as np, hpfpy_runtime as rt
from mpi4py import MPI
import programs

warnings.simplefilter("ignore")
values = np.random.default_rng(0).random((23, 23))
for name in ("relax", "swapped", "sweeps", "wavefront", "solved"):
    for place in (np.copy, rt.distribute, lambda a: rt.distribute(a, "CYCLIC(2), BLOCK")):
        function, u = getattr(programs, name), place(values)
        told = function.explain(u, 41)
        with rt.stats() as s:
            function(u, 41)
        counted = MPI.COMM_WORLD.allreduce(np.array([s.bytes, s.messages])).tolist()
        assert told.report.exact == (name != "solved"), told
        if told.report.exact:
            assert [told.bytes, told.messages] == counted, (counted, told)
            assert told.reorganizations == s.reorganizations, (s, told)
        assert told.bytes or (name, place) == ("wavefront", np.copy)
"""


@pytest.fixture
def programs(tmp_path):
    (tmp_path / "programs.hpy").write_text(PROGRAMS)
    return tmp_path / "programs.hpy"


def ask(*words, status=0):
    result = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    assert bool(result.exit_code) == bool(status), result.output
    return result.stderr if status else result.stdout


def report_on(path, signature, ranks, budget=math.inf):
    with subjects.subjects(subjects.Question(str(path), [signature])) as (subject,):
        return explanation.report(subject.rehearsal, explanation.machine_for(ranks), budget)


def test_predicted_traffic_is_what_stats_counts(cli, programs):
    (driver := programs.with_name("driver.py")).write_text(COMPARISON)
    cli("run", "-n", 3, driver, timeout=300)


def test_a_billion_steps_on_terabytes_cost_nothing():
    signature = "relax(float64[1000000, 1000000], 1000000000)"
    document = json.loads(
        ask("explain", HEAT, "-n", 4, "--json", "--signature", signature, "--disable", "time-tile")
    )
    (call,) = document["calls"]
    assert document["version"] == 1 and call["exact"]
    # Three cuts, each crossed both ways by the interior of a row.
    assert call["bytes"] == 10**9 * 6 * 8 * 999_998
    assert {(pair["from"], pair["to"]) for pair in call["traffic"]} == {(k, k + 1) for k in range(3)} | {
        (k + 1, k) for k in range(3)
    }
    sweep = next(line for line in call["lines"] if line["line"] == 7)
    assert (sweep["form"], sweep["layouts"]["u"]) == ("parallel", "BLOCK, *")
    assert sweep["memory"] >= 8e12 / 4


def test_a_sampled_loop_is_close_and_says_so(programs):
    signature = "swapped(float64[600, 600], 3000)"
    whole, sampled = report_on(programs, signature, 2), report_on(programs, signature, 2, budget=4000)
    assert whole.exact and not sampled.exact and list(sampled.doubts) == [11]
    assert sampled.total("bytes") == pytest.approx(whole.total("bytes"), rel=0.25)


def test_table_names_assumptions_dependences_and_fallbacks(programs):
    assert "Assumed: u = float64[2000, 2000], steps = 10" in ask("explain", HEAT)
    table = " ".join(
        ask(
            "explain",
            programs,
            "--signature",
            "solved(float64[50, 50], 1)",
            "--signature",
            "sweeps(float64[900, 900], 2)",
        )
        .replace("|", "")
        .split()
    )
    assert "interpreted" in table and "`np.linalg.eigvals` is not compiled" in table
    assert re.search(r"serial: .*writes u\[", table)


def test_explaining_has_no_effects(tmp_path, capsys):
    @hpfpy.jit
    def busy(u, log, path):
        u.sort()
        noise = np.random.rand(3)
        while u.max() > 1e-9:
            u *= 0.5
            log.append(noise[0])
        print("over")
        np.savetxt(path, u)

    u, log, state = np.arange(9.0)[::-1].copy(), [1.0], np.random.get_state()[1:3]
    told = busy.explain(u, log, str(tmp_path / "u.txt"), ranks=2)
    assert "on 2 ranks" in told and "100 rounds" in told and "ends here" not in told
    assert (u[0], log, capsys.readouterr().out, list(tmp_path.iterdir())) == (8, [1.0], "", [])
    np.testing.assert_equal(np.random.get_state()[1:3], state)


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_a_page_does_not_replace_a_source_in_any_letter_case(programs):
    (source := programs.with_name("MINE.HPY")).write_text("mine")
    words = ("explain", programs, "--signature", "sweeps(float64[900, 900], 2)", "--html", source)
    assert "left alone" in ask(*words, status=1) and source.read_text() == "mine"


def test_page_is_self_contained_and_escapes_the_source(programs):
    page = programs.with_name("page.html")
    ask("explain", programs, "--signature", "sweeps(float64[900, 900], 2)", "--html", page)
    tags = Tags(page.read_text()).found
    assert "&lt;script&gt;" in page.read_text()
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & set(attributes)]
    labels = {attributes["aria-label"].split()[0] for tag, attributes in tags if tag == "svg"}
    assert labels >= {"owners", "regions", "traffic"}


def test_pictures_show_owners_and_idle_time():
    picture, _ = pictures.owners(layout.parse("BLOCK, CYCLIC(2)", (4, 4), 4))
    assert re.findall(r"\[(.*?)\] on rank (\d)", picture) == [
        ("0:2, 0:2", "0"),
        ("0:2, 2:4", "1"),
        ("2:4, 0:2", "2"),
        ("2:4, 2:4", "3"),
    ]
    tasks = (trace.Task(0, 0, 3, True), trace.Task(1, 3, 4, True))
    chart = pictures.gantt(trace.Schedule("", 1, (), tasks, trace.Traffic()), 2)
    assert re.findall(r"\d+% idle", chart) == ["25% idle", "75% idle"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], '--signature "solved('),
        (["--signature", "relx(float64[9, 9], 1)"], "did you mean `relax`"),
        (["--signature", "relax(float64[9, 9])"], "lacks its argument `steps`"),
        (["--signature", "relax(float64[9, 9], 1, 2)"], "too many"),
        (["--signature", "relax(float64[9, 9], 1)", "--dist", "v=BLOCK"], "not a parameter"),
        (["--signature", "relax(float64[9, 9], 1)", "--dist", "u=BLOK, *"], "cannot read 'BLOK'"),
    ],
)
def test_a_wrong_question_gets_advice(programs, words, message):
    assert message in ask("explain", programs, *words, status=1)


def test_predict_leaves_out_nodes_on_a_slow_network(tmp_path):
    question = [
        "--signature",
        "relax(float64[8000, 8000], 64)",
        "--machine",
        EXAMPLES / "machines" / "mixed.json",
    ]
    plot = tmp_path / "plot.svg"
    (call,) = json.loads(ask("predict", HEAT, *question, "-n", "1,32,320", "--json", "--plot", plot))["calls"]
    one, some, _ = call["rows"]
    assert one["efficiency"] == 1 and some["seconds"] < one["seconds"] / 16
    assert not any(part["busy"] for part in call["best"]["split"] if part["node"] == "old")
    assert call["threaded"]["threads"] > 1 and call["threaded"]["seconds"] < one["seconds"] / 16
    assert "no code" in call["accelerators"]["note"] and "<svg" in plot.read_text()


def test_predictions_price_strides_and_inline_functions(tmp_path):
    def seconds(value, **rates):
        source, machine = tmp_path / "k.hpy", tmp_path / "m.json"
        source.write_text(f"import numpy as np\ndef k(a, b):\n    b[:] = {value}\n")
        node = {"local_network": "link", "processors": [{"flops": 2e10, "bandwidth": 1e10, **rates}]}
        networks = {"link": {"latency": 1e-6, "bandwidth": 1e9}}
        machine.write_text(json.dumps({"version": 1, "nodes": [node], "networks": networks}))
        question = ["--signature", "k(float64[4000, 4000], float64[4000, 4000])", "--machine", machine]
        (call,) = json.loads(ask("predict", source, *question, "-n", 1, "--json"))["calls"]
        return call["rows"][0]["seconds"]

    assert seconds("a.T") > 1.2 * seconds("a")
    assert seconds("np.exp(a)", transcendentals=1e6) == seconds("np.exp(a)")
    assert seconds("np.sin(a)", transcendentals=1e6) == pytest.approx(4000**2 / 1e6, rel=0.01)


def test_kernels_are_timed_only_on_the_processor_at_hand(tmp_path):
    def line(name, source=HEAT, signature="relax(float64[500, 500], 64)"):
        processor = {"name": name, "flops": 1e10, "bandwidth": 1e10}
        node = {"local_network": "link", "processors": [processor]}
        networks = {"link": {"latency": 1e-6, "bandwidth": 1e9}}
        (path := tmp_path / "m.json").write_text(
            json.dumps({"version": 1, "nodes": [node], "networks": networks})
        )
        question = ["--signature", signature, "--machine", path, "-n", 2]
        return ask("explain", source, *question)

    assert "timed here" in line(hardware.cpu_name()) and "timed here" not in line("another")
    (endless := tmp_path / "k.hpy").write_text(
        "def k(a):\n    for i in range(len(a)):\n        while a[i] < 1:\n            a[i] *= a[i]\n"
    )
    assert "timed here" not in line(hardware.cpu_name(), endless, "k(float64[100000])")


def test_predict_reaches_100000_ranks():
    table = ask("predict", HEAT, "--signature", "relax(float64[400000, 400000], 10)", "-n", "100000")
    assert re.search(r"^100,000 .*%", table, re.MULTILINE) and "Best:" in table


def test_a_signature_must_fit_the_annotations():
    assert "must be an array float64" in ask("explain", HEAT, "--signature", "relax(int8[9, 9], 1)", status=1)


@pytest.mark.parametrize("action", ["predict", "run"])
def test_a_wrong_profile_is_named(cli, tmp_path, action):
    (tmp_path / "m.json").write_text('{"version": 1, "nodez": []}')
    result = cli(
        action, "-n", 1, shutil.copy(HEAT, tmp_path), env={"HPFPY_MACHINE": tmp_path / "m.json"}, check=False
    )
    assert result.returncode == 1 and "`nodez`" in result.stderr and "Traceback" not in result.stderr


def test_run_explains_and_profiles(cli, tmp_path):
    (tmp_path / "heat.hpy").write_text(HEAT.read_text().replace("2000", "60").replace("500", "9"))
    result = cli("run", "-n", 2, "--explain", "--profile", "heat.hpy", cwd=tmp_path)
    assert float(result.stdout) > 0
    assert (
        result.stderr.count("relax(float64[60, 60], 9) on 2 ranks") == result.stderr.count("imbalance") == 1
    )
    assert re.search(r"^heat.hpy:7 .*% +u\[1:-1", result.stderr, re.MULTILINE)
    events = [
        e for e in json.loads((tmp_path / "heat.trace.json").read_text())["traceEvents"] if e["ph"] == "X"
    ]
    calls = {e["pid"]: (e["ts"], e["ts"] + e["dur"]) for e in events if e["cat"] == "call"}
    assert {e["cat"] for e in events} >= {"compute", "wait"} and len(calls) == 2
    assert all(calls[e["pid"]][0] <= e["ts"] <= e["ts"] + e["dur"] <= calls[e["pid"]][1] for e in events)
    # The ranks exchange data within the call, so on a common clock their calls overlap.
    assert max(start for start, _ in calls.values()) < min(end for _, end in calls.values())
