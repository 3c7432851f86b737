"""What the choice of layouts makes whole programs send. Tile graphs are off, so sweeps must reorganize."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
from oracle import load
from stages import plan_of

import hpfpy_runtime as rt
from hpfpy import build
from hpfpy.decomposition.phases import launches
from hpfpy_runtime.data import trace
from hpfpy_runtime.job import world

SOURCE = Path(__file__).parent / "kernels" / "layouts.hpy"
N, RANKS = 1024, 4
TRANSPOSITION = 8 * N * N * (RANKS - 1) / RANKS


def compiled(path, directory, *disable):
    build.build(path, output=directory, disable=frozenset({"tasks", *disable}))
    return load(directory / f"{path.stem}.py")


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return compiled(SOURCE, tmp_path_factory.mktemp("layouts"))


def dry_run(function, *arguments, ranks=RANKS):
    """Arrays are given as (shape, distribution). Returns the events, and the bytes in transpositions."""
    with world.pretend(ranks), rt.distributed():
        values = [rt.zeros(a[0], float, a[1]) if isinstance(a, tuple) else a for a in arguments]
        with trace.record() as events:
            function(*values)
    sent = sum(sum(event.traffic.pairs.values()) for event in events if isinstance(event, trace.Transfer))
    return events, sent / TRANSPOSITION


def per_step(function, *arrays):
    return (dry_run(function, *arrays, 12)[1] - dry_run(function, *arrays, 4)[1]) / 8


ROWS, COLUMNS, TILES, CYCLIC = (
    ((N, N), dist) for dist in ("BLOCK, *", "*, BLOCK", "BLOCK, BLOCK", "CYCLIC, *")
)


@pytest.mark.parametrize(
    "arrays",
    [(ROWS,) * 3, (COLUMNS, ROWS, ROWS), (TILES,) * 3, (ROWS, CYCLIC, TILES), (np.ones((N, N)),) * 3],
)
def test_a_loop_that_a_fixed_layout_serves_moves_only_halos(module, arrays):
    arrays = [a.copy() if isinstance(a, np.ndarray) else a for a in arrays]
    assert per_step(module.twisted, *arrays) < 0.03


def test_only_the_arrays_in_the_minority_are_turned(module):
    assert dry_run(module.twisted, COLUMNS, ROWS, COLUMNS, 3)[1] < 0.1
    assert 1 <= dry_run(module.twisted, ROWS, ROWS, ROWS, 3)[1] < 1.1


def test_reversed_and_strided_arrays_are_aligned(module):
    assert per_step(module.reversed_and_strided, ((2 * N * N,), "BLOCK"), ((N * N,), "BLOCK")) < 0.001


@pytest.mark.parametrize("start", [ROWS, COLUMNS, TILES])
def test_sweeps_along_both_axes_reorganize_twice_a_step_and_leave_dead_scratch(module, start):
    assert per_step(module.sweeps, start) < 2.03


def test_the_fewest_arrays_move_before_a_sweep(module):
    assert dry_run(module.fan_out, ROWS)[1] == pytest.approx(1, abs=0.01)
    assert dry_run(module.fan_in, ROWS, ROWS, ROWS)[1] == pytest.approx(1, abs=0.01)
    assert dry_run(module.fan_in, *(np.ones((N, N)) for _ in range(3)))[1] == 0


def test_a_directive_orients_the_arrays_that_feed_it(module):
    assert dry_run(module.directed, np.ones((N, N)))[1] == 0


def test_sums_are_split_only_where_that_moves_less(module):
    assert dry_run(module.convolve, ROWS, np.ones((5, 5)))[1] < 0.03
    assert dry_run(module.gram, ((N * N // 16, 16), "BLOCK, *"))[1] < 0.01


@pytest.mark.parametrize(
    ("start", "ranks", "steps", "axes"),
    [(None, 4, 8, 1), (None, 256, 1, 2), (ROWS, 64, 1, 1), (ROWS, 256, 200, 2), (ROWS, 4, 200, 1)],
)
def test_thin_slabs_give_way_to_a_grid_if_the_steps_repay_the_move(module, start, ranks, steps, axes):
    arrays = [start or np.ones((N, N)) for _ in range(3)]
    events, _ = dry_run(module.twisted, *arrays, steps, ranks=ranks)
    last = [event for event in events if isinstance(event, trace.Launch)][-2]
    assert {len(operand.layout.mapping.split) for operand in last.operands} == {axes}


def test_without_merging_nothing_is_gathered_for_its_own_sake(tmp_path):
    apart = compiled(SOURCE, tmp_path, "merge")
    assert per_step(apart.twisted, ROWS, ROWS, ROWS) < 1


def planned(name, count, *disable):
    body = plan_of(SOURCE, name, [np.ones((9, 9)) for _ in range(count)], {"tasks", "fuse", *disable})
    return [launch for launch, *_ in launches(body) if launch.dims]


def test_independent_regions_with_one_decomposition_come_together():
    def order(*disable):
        lines = [launch.span.line for launch in planned("interleaved", 4, *disable)]
        return [sorted(lines).index(line) for line in lines]

    assert order() == [0, 2, 1, 3]  # The last reads what the second writes.
    assert order("merge") == [0, 1, 2, 3]


def test_shrinking_work_is_dealt_cyclically():
    assert planned("eliminate", 1)[-1].cyclic and not planned("fan_out", 1)[0].cyclic


STATEMENTS = {
    "add": "{0} += {1}",
    "turn": "{0} += {1}.T",
    "down": "for i in range(1, len({0})): {0}[i] += {0}[i - 1]",
    "across": "for j in range(1, len({0})): {0}[:, j] += {0}[:, j - 1]",
}


def fewest_moves(program):
    """Per step, over every choice of an axis for each statement. A copy lasts until its array is written."""

    def moves(axes):
        held = {name: {0, 1} for name in "abc"}
        for _ in range(2):
            count = 0
            for (kind, target, operand), axis in zip(program, axes, strict=True):
                operands = {"add": {operand: axis}, "turn": {operand: 1 - axis}}.get(kind, {})
                for name, wanted in ({target: axis} | operands).items():
                    count += wanted not in held[name]
                    held[name].add(wanted)
                held[target] = {axis}
        return count

    options = ({"down": [1], "across": [0]}.get(kind, [0, 1]) for kind, _, _ in program)
    return min(map(moves, itertools.product(*options)))


def test_random_loops_move_no_more_than_exhaustive_search_allows(tmp_path):
    rng = random.Random(0)
    programs = [[(rng.choice([*STATEMENTS]), *rng.sample("abc", 2)) for _ in range(6)] for _ in range(8)]
    lines = []
    for number, program in enumerate(programs):
        lines += [f"def loop{number}(a, b, c, steps):", "    for _ in range(steps):"]
        lines += ["        " + STATEMENTS[kind].format(*arrays) for kind, *arrays in program]
    (tmp_path / "loops.hpy").write_text("\n".join(lines) + "\n")
    loops = compiled(tmp_path / "loops.hpy", tmp_path, "fuse")
    found = [
        round(per_step(getattr(loops, f"loop{k}"), ROWS, COLUMNS, ROWS), 1) for k in range(len(programs))
    ]
    assert found == list(map(fewest_moves, programs))


@pytest.mark.parametrize("ranks", [3, 8])
def test_results_survive_the_choices(module, mpi, ranks):
    script = f"""
        import runpy, sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import numpy as np
        import oracle

        ours, theirs = oracle.load({module.__file__!r}), runpy.run_path({str(SOURCE)!r})
        square, wide = (37, 37), (13, 17)
        calls = {{
            "twisted": (square, square, square, 3),
            "reversed_and_strided": ((46,), (23,), 3),
            "sweeps": (wide, 2),
            "fan_out": (wide,),
            "directed": (wide,),
            "convolve": ((29, 11), (3, 2)),
            "gram": ((4001, 3),),
            "interleaved": (wide, wide, wide, wide),
            "eliminate": ((7, 7),),
        }}

        def check(name, first):
            def make():
                rng = np.random.default_rng(0)
                return [rng.random(a) if isinstance(a, tuple) else a for a in calls[name]]

            dist = first and (lambda ndim: ", ".join([first, "*"][:ndim]))
            oracle.check(getattr(ours, name), theirs[name], make, 1e-13, dist=dist)

        kinds = (None, "BLOCK", "CYCLIC(2)") if {ranks} < 8 else (None,)
        names = calls if {ranks} < 8 else ["twisted"]
        oracle.run_all((f"{{n}} {{k}}", lambda n=n, k=k: check(n, k)) for n in names for k in kinds)
    """
    mpi(ranks, script)
