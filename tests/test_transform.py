"""The scheduling passes: what they remove, and that results survive them at sizes of several blocks."""

import re
from pathlib import Path

import numpy as np
import pytest
from stages import plan_of

from hpfpy import build
from hpfpy.analysis.aliases import find_aliases
from hpfpy.analysis.dependence import accesses
from hpfpy.codegen import prefetch
from hpfpy.ir.nodes import Alloc, For, If, Launch, Op, Tasks
from hpfpy.ir.operations import cost
from hpfpy.ir.walk import blocks, expressions, names, perfect_nest, statements, subexpressions
from hpfpy.transform.inner import prepare
from hpfpy.transform.interchange import is_innermost, is_short

LOOPS = Path(__file__).parent / "kernels" / "loops.hpy"


def planned(name, *args, disable=()):
    return plan_of(LOOPS, name, args, disable)


def on_host(block, kind):
    """The statements of a kind outside kernels, leaving out the serial version of a loop."""
    for s in block:
        if isinstance(s, kind):
            yield s
        elif isinstance(s, If) and "is_small" in getattr(s.condition, "text", ""):
            yield from on_host(s.orelse, kind)
        elif not isinstance(s, Launch):
            yield from (found for inner in blocks(s) for found in on_host(inner, kind))


def ones(*shape):
    return np.ones(shape)


def keys(*shape):
    return np.zeros(shape, np.int64)


@pytest.mark.parametrize(
    ("name", "args", "regions", "arrays"),
    [
        ("chain", (ones(5, 6), ones(5, 6), ones(5, 6)), 1, 0),
        ("softmax", (ones(5, 6),), 1, 1),  # the result
        ("two_sums", (ones(9), ones(9)), 1, 0),  # and so one collective
        ("in_place", (ones(9),), 2, 1),  # must read everything before it stores
        ("swapped", (ones(9), ones(9), 3), 1, 0),
        ("components", (ones(3, 5, 6),), 1, 0),
        ("thomas", (ones(5, 6), ones(5, 6), ones(5, 6)), 1, 0),
        ("escape", (ones(5, 6) * 1j, 3), 1, 1),  # the result
        ("pivot_step", (ones(5, 5), 2), 2, 1),  # a row
        ("fluxes", (ones(5, 6), ones(5, 6)), 1, 0),
        ("smoothed_product", (ones(5, 6), ones(5, 6), ones(5, 6)), 1, 0),
        ("smoothed_exponential", (ones(5, 6), ones(5, 6), ones(5, 6)), 2, 1),  # too dear to repeat
        ("both_ends", (ones(5), keys(9), keys(9), ones(5)), 1, 0),
        ("dear_store", (ones(5), keys(9), ones(9)), 2, 1),  # so that threads can share the first
        ("carried", (ones(9), 3), 4, 3),  # none in the loop
        ("carried_twice", (ones(9), 3), 4, 3),  # two names for one array
        ("added_then_raised", (ones(5), keys(9), keys(9), ones(5)), 2, 0),  # these do not commute
        ("reshaped", (ones(5, 6), 3), 1, 1),
        ("looked_up_where", (ones(9, 7), keys(9), ones(5, 7)), 1, 0),
    ],
)
def test_temporaries_and_passes_over_memory(name, args, regions, arrays):
    body = planned(name, *args)
    assert (len(list(on_host(body, Launch))), len(list(on_host(body, Alloc)))) == (regions, arrays)


@pytest.mark.parametrize(
    ("name", "shape", "pipelines"),
    [("both_solves", (5, 6), 4), ("solves_of_components", (2, 5, 6), 8), ("solves_in_planes", (5, 6, 7), 0)],
)
def test_sweeps_stay_apart_to_be_pipelined_if_they_leave_no_axis_to_split(name, shape, pipelines):
    body = planned(name, ones(*shape), ones(*shape), ones(*shape))
    assert len(list(on_host(body, Tasks))) == pipelines


@pytest.mark.parametrize(
    ("name", "tables"), [("group_means", 1), ("groups_by_masks", 5), ("groups_by_loops", 2)]
)
def test_a_loop_over_groups_looks_up_what_one_pass_has_totalled(name, tables):
    allocs = on_host(planned(name, ones(9, 5), keys(9), 4), Alloc)
    assert len({s.buffer for s in allocs if s.buffer.name.startswith("by_group")}) == tables


def test_roots_are_not_taken_only_to_be_compared(tmp_path):
    path = tmp_path / "rings.hpy"
    path.write_text(
        'import numpy as np\ndef f(z: "complex128[:]", x: "float32[:]", r: float):\n'
        "    return (abs(z) < r) & (2 * r >= np.sqrt(x)) | (x**0.5 > 3)\n"
    )
    build.build(path, tmp_path)
    kernels = (tmp_path / "rings_kernels.c").read_text().partition("/* The kernels. */")[2]
    assert "hp_least_square" in kernels and not re.search("builtin_sqrt|hp_absolute", kernels)


def test_a_running_maximum_of_either_type_is_a_reduction():
    (launch,) = on_host(planned("largest_size", ones(9)), Launch)
    assert launch.dims and [op for _, op in launch.results] == ["greatest"]


def test_without_fusion_each_operation_is_a_pass():
    body = planned("chain", ones(5, 6), ones(5, 6), ones(5, 6), disable=["fuse"])
    assert len(list(on_host(body, Launch))) == 10


@pytest.mark.parametrize(("name", "count", "axis"), [("column_order", 2, 1), ("skewed_order", 1, 0)])
def test_interchange_gives_unit_stride_only_where_it_is_legal(name, count, axis):
    nest = next(
        s for s in statements(planned(name, *(ones(5, 6) for _ in range(count)))) if isinstance(s, For)
    )
    loops, (store,) = perfect_nest(nest)
    assert loops[-1].index in names(store.target.indices[axis])


@pytest.mark.parametrize(
    ("name", "args", "arrays"),
    [
        ("both_ends", (ones(5), keys(9), keys(9), ones(5)), ["change", "change", "u", "u"]),
        ("by_name", (ones(5), keys(9, 2), ones(5)), ["change", "u"]),
        ("while_listed", (ones(5), keys(9), ones(500)), []),  # looking ahead would read past `keys`
    ],
)
def test_elements_behind_index_arrays_are_prefetched_where_that_is_safe(name, args, arrays):
    (loop,) = (s for s in statements(planned(name, *args)) if isinstance(s, For))
    assert sorted(element.buffer.name for element in prefetch.scattered(loop)) == arrays


def test_a_dear_loop_touches_no_bytes():
    (launch,) = on_host(planned("dear_under_masks", ones(5, 6), ones(5, 6) > 0, ones(5, 6) > 0), Launch)
    loops = (s for s in statements(prepare(launch, find_aliases((launch,)))) if isinstance(s, For))
    dear = [s for s in loops if is_innermost(s) and cost(*expressions(s.body)) > 100]
    assert dear and all(a.buffer.element.kind != "b" for a in accesses(tuple(dear)))


def test_a_short_loop_is_not_unrolled_if_it_is_dear():
    loops = [s for s in statements(planned("dear_in_short_rows", ones(99, 12))) if isinstance(s, For)]
    assert not any(is_short(s) and cost(*expressions(s.body)) > 100 for s in loops)


def test_a_batch_of_lines_runs_in_vectors_along_the_lines():
    (launch,) = on_host(planned("batch_of_lines", ones(3, 40, 50), ones(3, 40), 70), Launch)
    loops = (s for s in statements(prepare(launch, find_aliases((launch,)))) if isinstance(s, For))
    dear = [s for s in loops if is_innermost(s) and cost(*expressions(s.body)) > 4]
    assert dear and all(s.index not in names(*a.element.indices[:-1]) for s in dear for a in accesses(s.body))


def test_arrays_that_one_mask_thins_are_known_to_be_equally_long():
    found = accesses(planned("thinned_together", ones(50, 2, 3), ones(50), 70))
    parts = subexpressions(*(index for access in found for index in access.element.indices))
    divisors = [e.args[1] for e in parts if isinstance(e, Op) and e.name in ("floor_divide", "remainder")]
    assert divisors and not names(*divisors)


SCRIPT = """
import runpy, sys
import numpy as np
sys.path.insert(0, {tests!r})
import oracle

def random(*shape):
    return np.random.default_rng(sum(shape)).random(shape)

def integers(*shape):
    return (100 * random(*shape)).astype(np.int64)

def mesh(n):
    left, right = np.random.default_rng(0).integers(-n, n, (2, 999))
    return integers(n), left, right, integers(n)

def with_nan(n):
    x = random(n)
    x[n // 3] = np.nan
    return x

def around(r):
    with np.errstate(all="ignore"):
        near = np.square(r) + np.arange(-5, 6) * np.spacing(np.square(r))
        x = np.append(near, [-1, -0.0, 5e-324, 1e308, np.inf, np.nan])
        return x, np.array([0, r, np.nextafter(r, 0), r / 2, 2 * r, 1e-310, 1e300, np.nan]) + 0j, r

CARRIED = ("carried", "carried_twice", "carried_and_kept")
GROUPS = ("groups_by_masks", "groups_by_loops")
CASES = [
    ("components", lambda: (random(3, 9, 37),), 1e-14),
    ("column_order", lambda: (random(9, 37), random(9, 37) + 1), 0),
    ("skewed_order", lambda: (random(9, 37),), 0),
    ("product_by_loops", lambda: (integers(5, 7), integers(7, 301), integers(5, 301)), 0),
    ("row_solves", lambda: (random(61, 19), np.zeros((61, 19))), 0),
    ("column_solves", lambda: (random(7, 21, 5), 3), 0),
    ("iterated", lambda: (random(5, 1801), 9), 0),
    ("transposed", lambda: (random(71, 101), np.zeros((101, 71))), 0),
    ("gram", lambda: (random(77, 41), np.zeros((77, 77))), 1e-14),
    *(("wrapped", lambda m=m, s=s: (random(5, m), s), 0) for m, s in ((3, 1), (50, -7), (50, 124))),
    ("swapped", lambda: (random(99), np.zeros(99), 11), 0),
    ("both_solves", lambda: (random(131, 141), random(131, 141) + 3, random(131, 141)), 0),
    ("escape", lambda: (random(5, 301) * 1j - random(301), 9), 0),
    ("normal_equations", lambda: (random(23, 901), random(901)), 1e-14),
    ("pairs", lambda: (random(151, 2),), 1e-13),
    ("pivot_step", lambda: (integers(37, 37) - 9, 5), 0),
    *(("divided", lambda steps=steps: (random(5), 0.0, steps), 0) for steps in (0, 2)),
    # One running sum would be off by 1e-11.
    *(("total", lambda x=x: (np.full((300_000, 5), x),), 1e-13) for x in (0.1, 0.1 + 0.3j)),
    *(("planes", lambda n=n: (random(n, 5, 203), random(n, 5, 203)), 0) for n in (8, 9)),
    ("fluxes", lambda: (random(7, 203), np.zeros((7, 203))), 0),
    *(("flattened", lambda m=m: (random(9, m), random(9 * m)), 0) for m in (1, 37)),
    ("logistic", lambda: (random(201, 5), random(5)), 1e-14),
    ("group_means", lambda: (random(201, 5), integers(201) % 3, 4), 1e-14),
    *(("looked_up", lambda n=n: (random(n), integers(301) - 50, random(301)), 1e-15) for n in (50, 49)),
    ("group_statistics", lambda: (random(201), integers(201) % 9 - 2, 5), 1e-14),
    *((name, lambda: (random(201, 5), integers(201) % 9 - 2, 4), 1e-14) for name in GROUPS),
    ("smoothed_product", lambda: (random(7, 203), random(7, 203) - 1, np.zeros((7, 203))), 0),
    *(("within", lambda r=r: around(r), 0) for r in (2.0, 0.1, 3e-200, 1e200, 0.0, -1.0, np.inf, np.nan)),
    ("sparse_rows", lambda: (np.array([0, 3, 3, 40, 41]), random(41), random(43)), 1e-14),
    *((name, lambda n=n: mesh(n), 0) for name in ("both_ends", "added_then_raised") for n in (7, 140_000)),
    ("border", lambda: (random(7, 6), 0.75), 0),
    ("extremes", lambda: (random(9001),), 0),
    ("extremes", lambda: (with_nan(9001),), 0),
    ("row_extremes", lambda: (with_nan(3 * 41).reshape(3, 41).astype(np.float32) - 0.5,), 0),
    ("row_extremes", lambda: (-with_nan(2 * 41).reshape(2, 41),), 0),
    *(("kept", lambda limit=limit: (random(1027), limit), 0) for limit in (-1.0, 1.9, 3.0)),
    ("deposited", lambda: (random(1027), np.zeros(13)), 1e-13),
    ("whole_parts", lambda: (np.append(random(99) * 4 - 2, [0.5625, 0.25, -2.0]),), 0),
    ("relabelled", lambda: (integers(301).astype(np.int8) % 3, random(301)), 0),
    *((name, lambda: (random(3, 101) - 0.1, 40), 0) for name in ("until_small", "revived")),
    ("wide", lambda: (random(10, 11, 609), random(2, 3, 601)), 0),
    *((name, lambda n=n: (random(301), n), 1e-12) for name in CARRIED for n in (0, 5)),
    *(("whole_rows", lambda m=m: (random(4, 9, 7), random(5, 10, m), random(9, 7)), 0) for m in (7, 8)),
    ("reshaped", lambda: (random(7, 9), 3), 0),
    *(("looked_up_where", lambda n=n: (random(99, 7), integers(99) - 50, random(n, 7)), 0) for n in (50, 9)),
    ("where_wet", lambda: (np.append(-random(200), random(101) * 3 - 1), random(301)), 1e-14),
    ("coordinates", lambda: (random(101, 3), random(101, 3) + 1), 0),
    ("copied_before_it_is_scaled", lambda: (random(301), 3), 1e-12),
    ("stores_around_a_sum", lambda: (random(8, 30), np.arange(8)), 1e-12),
    ("adds_or_reads", lambda: (random(6, 30),), 1e-12),
    *(("divides_if_it_can", lambda m=m: (random(4, m), random(30)), 0) for m in (0, 7)),
    ("sweep_that_breaks", lambda: (random(40, 50) - 0.05,), 1e-12),
    ("groups_dealt_out", lambda: (random(301), integers(301), random(7)), 1e-12),
    ("groups_under_two_names", lambda: (random(301), integers(301), random(40), random(40)), 1e-12),
    ("groups_of_floats", lambda: (integers(301) + 2.0**54, 2**54), 0),
    ("running_maximum", lambda: (with_nan(901),), 0),
    ("dear_under_masks", lambda: (random(9, 601), random(9, 601) > 0.3, random(9, 601) < 0.6), 1e-13),
    ("dear_in_short_rows", lambda: (random(301, 12),), 1e-13),
    ("small_axes", lambda: (random(3, 3, 301), random(301, 3), random(301, 7, 8), random(8)), 1e-14),
    *(("batch_of_lines", lambda m=m: (random(3, m, 37), random(3, m), 5), 1e-14) for m in (1, 19)),
    ("thinned_together", lambda: (random(301, 2, 3), random(301), 4), 1e-14),
    ("row_products", lambda: (np.tile([1e20, 1e-20], (9, 500)),), 1e-12),
    ("single_sums", lambda: (random(23, 901).astype(np.float32),), 1e-6),
]
compiled, reference = oracle.load(sys.argv[1]), runpy.run_path(sys.argv[2])
oracle.run_all(
    (name, lambda: oracle.check(getattr(compiled, name), reference[name], make, tolerance))
    for name, make, tolerance in CASES
)
# A walk through a distributed array gathers it once it has fetched enough single elements.
walk = compiled.trail, reference["trail"], lambda: (random(40, 60), 3000)
assert oracle.check(*walk, dist=lambda ndim: "BLOCK, *").messages < 200
"""


@pytest.mark.parametrize("ranks", [1, 3])
def test_transformed_loops_match_numpy(mpi, tmp_path, ranks):
    mpi(ranks, SCRIPT.format(tests=str(LOOPS.parents[1])), build.build(LOOPS, tmp_path), LOOPS)
