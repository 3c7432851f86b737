"""Calibration, and the example profiles."""

from pathlib import Path

import pytest

from hpfpy_runtime.machine import profile
from hpfpy_runtime.machine.cost import Machine, Step
from hpfpy_runtime.machine.profile import Network, Processor, Profile
from hpfpy_runtime.machine.survey import Reading, summarize

EXAMPLES = Path(__file__).parents[1] / "examples" / "machines"


def test_noise_is_levelled_and_real_differences_are_kept():
    shared, fast, slow = Network(1e-6, 1e10), Network(2e-6, 5e9), Network(5e-5, 1e8)
    speeds = [10.0, 10.3, 9.8, 10.1, 10.2, 5.0]
    readings = [
        Reading(rank // 2, 10**9, Processor(speed * 1e9, 1e9 + rank), shared, [fast, fast, slow][rank // 2])
        for rank, speed in enumerate(speeds)
    ]
    nodes, networks = summarize(readings)
    assert [(node.count, [p.count for p in node.processors]) for node in nodes] == [(2, [2]), (1, [1, 1])]
    machine = Machine(Profile(nodes, networks))
    assert machine.weights() == pytest.approx([1, 1, 1, 1, 1, 5 / 10.1])
    assert (machine.link(0, 1), machine.link(0, 2), machine.link(0, 4)) == (shared, fast, slow)


def test_calibrate_starts_its_own_ranks(cli, tmp_path):
    result = cli("calibrate", "-n", 2, "-o", tmp_path / "m.json", "--seconds", 0.2)
    measured = profile.load(tmp_path / "m.json")
    assert measured.ranks == 2 and measured.measured and list(measured.networks) == ["local"]
    assert "arithmetic" in result.stderr and result.stdout.count("HPFPY_MACHINE") == 1


def test_calibrate_under_a_launcher_measures_links_between_nodes(mpi, tmp_path):
    script = "from hpfpy.cli.main import main\nmain()"
    arguments = ("calibrate", "-o", tmp_path / "m.json", "--seconds", 0.1)
    mpi(3, script, *arguments, env={"MPIR_CVAR_NOLOCAL": 1})  # MPICH then takes each rank for a node.
    measured = profile.load(tmp_path / "m.json")
    assert sum(node.count for node in measured.nodes) == 3
    assert all(node.network.startswith("network") for node in measured.nodes)


def test_calibrate_refuses_an_unwritable_output_before_measuring(cli, tmp_path):
    result = cli("calibrate", "-n", 2, "-o", tmp_path / "missing" / "m.json", check=False)
    assert result.returncode == 1 and result.stderr.count("cannot write") == 1
    assert "arithmetic" not in result.stderr and "Traceback" not in result.stderr


def test_examples_show_what_they_say():
    machines = {path.stem: Machine(profile.load(path)) for path in EXAMPLES.glob("*.json")}
    assert machines["cluster"].uniform and machines["cluster"].size > 100_000
    assert machines["workstation"].split(1320) == (240,) * 4 + (90,) * 4
    stencil = Step(operations=5 * 4000, bytes=16 * 4000, messages=2, message_bytes=8 * 4000)
    sizes = machines["mixed"].split(4000, stencil)
    assert all(sizes[:224]) and not any(sizes[224:])
