"""Grids of two and three axes: rank programs for many ranks without MPI, and real runs on a few."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

from hpfpy.benchmarks import simgrid
from hpfpy.report.explanation import machine_for, report
from hpfpy.report.subjects import Question, subjects
from hpfpy_runtime.data.mapping import GridAxis, ranks_at
from hpfpy_runtime.plan.chains import ChainPlan
from hpfpy_runtime.plan.demand import Demands
from hpfpy_runtime.program import operations as ops
from hpfpy_runtime.program import verify

SOURCE = Path(__file__).parent / "kernels" / "grids.hpy"


def planned(signature, ranks, **dists):
    """The report of a dry run, and the plans of its chains."""
    with (
        subjects(Question(str(SOURCE), [signature], dists=dists)) as (subject,),
        mock.patch.object(ChainPlan, "of", autospec=True, side_effect=ChainPlan.of) as of,
    ):
        found = report(subject.rehearsal, machine_for(ranks))
    return found, list(dict.fromkeys(call.args[0] for call in of.call_args_list))


def operations(plan, rank):
    return [op for program in plan.of(rank, calls=False).programs for op in program.operations]


def test_ranks_are_found_by_their_places_on_different_grids():
    places = [(GridAxis(6, 4), {1, 3}), (GridAxis(1, 3), {2}), (GridAxis(2, 12), {4, 5, 9})]
    expected = [rank for rank in range(24) if all(grid.place(rank) in at for grid, at in places)]
    assert expected and sorted(ranks_at(places, 24)) == expected


def test_a_stencil_that_arrives_in_rows_uses_all_of_4096_ranks_and_plans_for_few():
    with mock.patch.object(Demands, "_propagate", autospec=True, side_effect=Demands._propagate) as asked:
        found, plans = planned("relax(float64[512, 512, 512], 200)", 4096)
    partition = plans[-1].last.partition
    assert len(partition.split) > 1 and all(partition.share(r, plans[-1].last.space) for r in (0, 2000))
    assert found.total("reorganizations") == 1
    assert asked.call_count < 4096 * len(plans) / 8


@pytest.mark.parametrize(
    ("signature", "ranks", "dists"),
    [
        ("relax(float64[24, 24, 24], 300)", 48, {}),
        ("spectrum(complex128[16, 16, 512])", 64, {}),
        ("square(float64[16384, 16384])", 24, {}),
        ("sums(float64[300000, 60], float64[4000, 450000])", 44, {"b": "BLOCK, BLOCK"}),
        ("relax(float64[400, 90, 90], 2)", 20, {"u": "CYCLIC(2), *, *"}),
    ],
)
def test_all_ranks_agree_on_their_messages(signature, ranks, dists):
    for plan in planned(signature, ranks, **dists)[1]:
        verify.check([plan.of(rank, calls=False).programs for rank in range(ranks)])


def test_sums_take_a_logarithmic_number_of_rounds():
    _, plans = planned("sums(float64[30000000, 60], float64[409600, 450000])", 4096)
    summing = [plan for plan in plans if plan.sums]
    assert {each.private.layout is None for plan in summing for each in plan.sums} == {True, False}
    for plan in summing:
        assert 12 <= sum(isinstance(op, ops.Send) for op in operations(plan, 0)) <= 2 * 12


def test_transposes_are_collectives():
    _, plans = planned("spectrum(complex128[1024, 1024, 1024])", 512)
    kinds = {type(op) for plan in plans for op in operations(plan, 7)}
    assert ops.AllToAll in kinds and ops.Send not in kinds


def test_a_gather_is_planned_without_asking_every_rank():
    with mock.patch.object(Demands, "_propagate", autospec=True, side_effect=Demands._propagate) as asked:
        found, _ = planned("gather(float64[1000000000], int64[1000000000])", 4096)
    assert 0 < found.total("bytes") < 8e9 / 4 and asked.call_count < 100


@pytest.mark.skipif(not shutil.which("smpirun"), reason="SimGrid is not installed")
def test_simgrid_replays_a_factorization(tmp_path):
    (row,) = simgrid.replay("lu", 4096, 1, 25, tmp_path / "traces")
    assert row["messages"] > 1000 and 0.8 < row["ratio"] < 1.25


def test_real_runs_on_grids_match_numpy(mpi):
    for ranks in 1, 12:  # The first compiles, which many ranks would wait for.
        mpi(ranks, Path(__file__).parent / "grid_checks.py", timeout=300)
