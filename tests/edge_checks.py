"""Corners of the edge between Python and compiled code, against CPython, on any number of ranks."""

import collections
import contextlib
import inspect
import io
import itertools
import logging
import math
import operator
import tempfile
import warnings
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import oracle
import pytest
import scipy.ndimage
import scipy.sparse

import hpfpy
import hpfpy_runtime as rt
from hpfpy_runtime.calls import geometry, mirrors, stretches, versions


class Countdown:
    """An iterator need not be iterable."""

    def __init__(self):
        self.left = 3

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return self.left


class Launch:
    def __iter__(self):
        return Countdown()


rest = "a global"


def view_of_all_made_on_one_path(u):
    items = [u, u]
    for _ in range(4):
        u += 1
        if u[0] == 3:
            items[1] = u[:]
    kept = np.broadcast_to(u, u.shape) if u[0] > 0 else u
    return items[1] is u, kept is u, kept.flags.writeable


def python_number_wins_in_a_loop(u):
    single, small = u.astype(np.float32), u.astype(np.uint8)
    for _ in range(3):
        single = single * min(0.1, u.max())
        small = small * max(7, u.argmax())
    return single, small


def running_extremes_have_the_winners_type(u):
    grid, found = np.resize(u, (40, 50)), []
    for high, low in (0.0, 9), (9.0, 0), (5.0, -1.0), (np.nan, np.float32(0)):
        for i in range(40):
            for j in range(50):
                high = max(high, grid[i, j])
                if j % 2:
                    low = min(low, grid[i, j] - 1)
        found.append((high, low))
    return found


def clamped_numbers_have_the_winners_type(u):
    found = []
    for k in range(99):
        found.append(min(max(u[k % 6], 1.0), 4.0) / 2)
    return found


def clamped_number_divides_as_pythons(u):
    out = np.zeros(99)
    for k in range(99):
        out[k] = 1 / max(0.0, u[k % 6] - 1)


def integer_of_either_kind_may_not_fit(u):
    out = np.zeros(99, np.uint8)
    for k in range(99):
        out[k] = np.uint8(k) + (np.uint8(1) if k % 2 else 200 + k)


def short_sorts_own_their_data(u):
    return np.sort(u.reshape(2, 3), axis=1).base is None


def widest_unsigned_is_no_subscript(u):
    keys, total = np.full(40, 2**64 - 1, np.uint64), 0.0
    for i in range(len(keys)):
        total += u[int(keys[i])]
    return total


def grid_of_nothing(u):
    return np.meshgrid(), np.broadcast_arrays(), u + 1


def objects_on_many_axes(u):
    return str(np.empty((1,) * 33, object).tolist()), u + 1


def iterator_without_iter(u):
    return [k for k in Launch()]


def rest_of_a_mapping_is_local(u):
    match {"k": 1}:
        case {**rest}:
            pass
    return rest


def exception_frees_temporaries(u):
    held = Countdown()
    alive = weakref.ref(held)
    try:
        raise KeyError([held])
    except KeyError:
        held = None
    return alive() is None


def resized_in_place(u):
    a = u + 1
    a.resize(9)
    return a + 1


def record_is_a_view(u):
    table = np.zeros(len(u), [("x", "f8"), ("y", "f8")])
    x, first = table["x"], table[0]
    x += u + 1
    return first["x"]


def array_in_a_bytearray(u):
    memory = bytearray(u.nbytes)
    a = np.frombuffer(memory)
    a += 1
    return memory[7]


def conjugate_into_an_argument(u):
    out = u + 5
    u.conj(out)
    return out + 1


def handler_reads_the_counter(u):
    count = 0
    try:
        for i in range(9):
            count += u[i] > 0
    except IndexError:
        return count, i


def new_views_share_memory(u):
    a = np.outer(u, u)
    row = u[1:]
    print()
    return a, a.T, a[1], (u + 1)[::-2], row, row


def whole_after_a_part(u):
    u[::2] += 1
    part = u[::2]
    print(end="")
    part += 1
    print(end="")
    return u * 2


def keys_keep_their_types(u):
    table = {np.int64(1): u + 1}
    table[np.int32(2)] = u + 2
    return [type(key).__name__ for key in table]


def patched_ufunc(u):
    with mock.patch.object(np, "sin", lambda x: 5):
        u += np.sin(u)


def error_keeps_its_context(u):
    try:
        u[9] = 1
    except IndexError as error:
        return error.__suppress_context__


def wrong_subscripts_store_nothing(u):
    k = (u * 2).astype(int)
    with contextlib.suppress(IndexError):
        u[k[4]] = 7
    with contextlib.suppress(IndexError):
        u[:] = u[k[4]]


class Forgiving:
    def __enter__(self):
        pass

    def __exit__(self, *error):
        return True


def a_loop_is_as_far_as_it_got_when_a_manager_swallows_its_error(u):
    i = j = k = -1
    guard = contextlib.suppress(IndexError)
    with contextlib.suppress(IndexError):
        for i in range(len(u)):
            u[i * i] += 1
    with guard:
        for j in range(len(u)):
            u[j * j] += 1
    with Forgiving():
        for k in range(len(u)):
            u[k * k] += 1
    return i, j, k


def an_equal_view_is_another_object(u):
    def either(given):
        return given if u[0] > u[1] else u[::-1]

    print(end="")
    held = [u[::-1]]
    held.sort()
    return either(held[0]), held[0]


def items_from_both_ends_of_a_list(u):
    rows = sorted([u + 1, u * 2], key=len)
    total = rows[-1] + rows[0]
    rows[1] = total + 1
    return rows[-1] * 2


def reshaped_in_each_step(u):
    field, kept = u.reshape(2, 3) + 0, None
    for _ in range(len(u)):
        field = (np.roll(field, 1, 1).ravel() * 2).reshape(field.shape)
    for _ in range(len(u)):
        kept = field.ravel() + 1
        field = kept.reshape(field.shape)
    return field, kept


def transposed_back_in_each_step(u):
    field = np.outer(u, u + 1)
    for _ in range(len(u)):
        kept = field.T + 1
        field = kept.T
    for _ in range(len(u)):
        whole = field + 1
        part = whole[:]
    return field, kept, part is whole


def a_row_becomes_a_vector_in_a_helper(u):
    def relaxed(row, steps):
        for k in range(steps):
            row = row * 0.5 + k
        return row

    table = np.outer(u, u)
    return relaxed(table[1], len(u) * 4), relaxed(table[2], int(u[0])), table


def subscripts_that_a_mask_leaves_out_are_not_checked(u):
    k, table = (u * 2 - 3).astype(int), np.outer(u, u)
    inside = k < 6
    table[inside] += table[k[inside]]
    corner = table[k[inside], k[inside]]
    with contextlib.suppress(IndexError):
        corner = u[k[k > 0]]
    return table, corner


def sums_of_indices_are_wrapped_and_divided(u):
    i, j = np.indices((6, 6))
    return (
        u[(i + j) % 6] + 1,
        u[(i + j) // 2] + 1,
        np.roll(np.outer(u, u), 1, 1).ravel()[1:-5].reshape(5, 6) * 2,
    )


def the_last_item_of_a_flattened_matrix(u):
    total = last = 0.0
    for last in np.outer(u, u + 1)[:, 1:].copy().ravel():
        total += last
    return total, last


def bytes_seen_as_truths(u):
    mask = (u * 51).astype(np.uint8).view(bool)
    return mask.sum(), mask * u, mask & (u > 1), mask == (u > 0), ~mask


def an_int_beyond_64_bits_is_stored(u):
    out = np.zeros(2, np.uint64)
    for top in sorted([7, 2**64 - 1]):
        u += 1
        out[0] = top
    return out


def what_is_not_about_elements_survives(u):
    labelled = np.ones(3, np.dtype(float, metadata={"unit": "m"}))
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, float, "w+", shape=(6,))
        part = mapped[1:]
        part += u[1:]
        part.flush()
    return labelled.dtype.metadata["unit"], np.outer(u, u)[::-1].ravel().flags.owndata, np.array(mapped)


def a_product_in_place_keeps_its_shape(u):
    u @= u


def many_axes(u):
    return u[:1].reshape((1,) * 40)[u[:1] > -1].ndim, np.ones((len(u) // 6,) * 40).sum(axis=0).ndim


def frame_begins_at_its_definition(u):
    print(end="")
    return inspect.currentframe().f_code.co_firstlineno


def broadcast_array_warns_when_written(u):
    stretched, _ = np.broadcast_arrays(u[:1] + 1, u)
    with warnings.catch_warnings(record=True, action="always") as caught:
        stretched.fill(0)
    return [warning.category.__name__ for warning in caught if warning.category is DeprecationWarning]


class Quiet:
    def __enter__(self):
        return self

    def __exit__(self, *error):
        return True


def any_handler_sees_what_came_before(u):
    errors, k, first, second = (IndexError,), (u * 2).astype(int), 0, 0
    try:
        first = u.sum()
        u[k] = 0
    except errors as error:
        words = str(error).partition(" for ")[0]
    with Quiet():
        second = u.max()
        u[k[5]] = 0
    return first, second, words[-16:]


def closure_outlives_an_error(u):
    def fail(kept):
        kept.append(lambda: total)
        total = u.sum()
        u[int(total)] = 0

    with contextlib.suppress(IndexError):
        fail(kept := [])
    return kept[0]()


class Ticker:
    count = 0

    @property
    def next(self):
        self.count += 1
        return self.count


def property_stores_within_a_statement(u):
    ticker = Ticker()
    for k in range(len(u)):
        u[k] = ticker.count * 10 + ticker.next


class Odd(collections.namedtuple("Odd", "x y")):
    def __iter__(self):
        return iter((5.0, 6.0))


def containers_behave_as_they_would(u):
    x, _ = Odd(1.0, 2.0)
    fields = {"a": u * x}
    with contextlib.suppress(RuntimeError):
        for key in fields:
            fields[key + "b"] = u + 1
        fields["finished"] = u
    return fields, np.squeeze(u) is u


def poles_and_overflow(u):
    def each(function):
        for k in range(len(u)):
            u[k] = abs(function(k))

    functions = [lambda k: math.gamma(k), lambda k: math.pow(k, -1), lambda k: complex(k) ** -1]
    kinds = []
    for function in [*functions, lambda k: (k + 9.0) ** 400]:
        try:
            each(function)
        except (ValueError, ArithmeticError) as error:
            kinds.append(type(error).__name__)
    u[:] = 0
    return kinds


def library_stores_by_keyword(u):
    w = u * 2
    np.copyto(w, src=list("123456"), casting="unsafe")
    return w + 1


def views_that_name_no_owner(u):
    w = u * 2
    with np.nditer(w, op_flags=["readwrite"]) as elements:
        for element in elements:
            element[...] = element + w.sum()
            w *= 0.5
    return w


def one_view_is_read_only(u):
    part = u[1:]
    part.flags.writeable = False
    return part[1:], u[2:], part + u[1:]


def check_messages_are_numpys():
    def wrong(u, k):
        return u[k] + u[:2] if k else u + u[:2]

    for k in (0, 9) if rt.size() == 1 else ():
        errors = [oracle.outcome(f, [np.arange(6.0), k])[1] for f in (hpfpy.jit(wrong), wrong)]
        assert repr(errors[0]) == repr(errors[1]), errors


def constructor_that_raises(a):
    class Broken:
        def __init__(self):
            raise RuntimeError

    try:
        Broken()
    except RuntimeError:
        with contextlib.nullcontext(a * 2) as b, contextlib.nullcontext(3) as c:
            return b + c, a.dtype == float, -a.dtype.itemsize


def resized_array_of_objects(a):
    b = np.ones(3, object)
    b.resize(5)
    return a * 2, b.tolist()


def arguments_wider_than_64_bits(a):
    return np.roll(a, 2**100), np.clip(a.astype(np.int32), -(2**200), 3)


def powers_of_complex_zero(a):
    with np.errstate(all="ignore"):
        z = (a * 0j) ** np.array([0, -1, -1.5, 1j, 1 + 1j, 2])
    return z.real + 0, z.imag + 0


def places_of_truths_that_are_bytes(a):
    mask = (a * 3 % 4).astype(np.uint8).view(bool)
    return a[mask], np.flatnonzero(mask), mask.sum()


def sign_of_a_constant_nan(a):
    a[1], a[2] = -np.nan, np.nan
    return np.signbit(a)


class Tally:
    count = 0

    def tick(self):
        self.count += 1
        return self.count


def assigned_before_a_test_fails(a, box):
    box.count += 1
    if a[0] < 0:
        a += 3
    elif a[int(a[5]) + 1] > 0:
        a += 2


def assigned_by_a_helper_of_a_failing_statement(a, box):
    a[0] = box.tick() + a[int(a[5]) + 1]


def assigned_before_another_target_fails(a, box):
    box.count, a[int(a[5]) + 1] = 4, 5


def assigned_in_the_head_of_a_failing_loop(a, box):
    for k in range(box.tick()):
        a[k] += a[int(a[5]) + 1]


def check_assignments_outlast_an_error():
    for function in (f for name, f in globals().items() if name.startswith("assigned_")):
        a, box = np.arange(6.0), Tally()
        with pytest.raises(IndexError):
            hpfpy.jit(function)(a, box)
        assert box.count == (4 if function is assigned_before_another_target_fails else 1), function


def decaying(a, rounds):
    """It keeps an array of its own, and yields in a branch."""
    b = a.copy()
    for k in range(rounds):
        b *= 0.5
        if k % 3:
            yield b, k
    yield b[::-1], -1


def sums_what_is_generated(a):
    total, last = np.zeros(6), 0
    for count, (b, k) in enumerate(decaying(a, 40), start=2):
        total += count * b + k
        b[0] = 1
        last = count
    return total, last, b


def leaves_a_generator_early(a):
    for b, k in decaying(a, 40):
        if k > 4:
            break
        a += b
    return a, b


def gain_by_day(a, hour):
    return a * 2 if hour % 3 else 1.5


def holds_an_array_or_a_number(a):
    total = np.zeros(6, np.float32)
    for hour in range(40):
        sun = a * hour if hour % 4 else 0.25
        total += sun
        if hour > 9:
            total -= 1
            gain = a * 2
        else:
            gain = 2
        total += np.maximum(sun, gain)
    return total


def chooses_an_array_or_a_number_inside_an_expression(a):
    total = np.zeros(6, np.float32)
    for hour in range(40):
        sun = a * hour if hour % 4 else 0.25
        total += np.maximum(sun, (a if hour > 9 else 2) * gain_by_day(a, hour))
    return total


def recomputes_invariants(a):
    b, bins = a + 1, np.arange(6) % 3
    for k in range(30):
        damping = np.exp(-b / 7)
        a = a * damping + np.bincount(bins, a)[bins] / np.log(b + 1).sum()
        if k == 20:
            damping[:] = 0
        a += np.floor(np.sqrt(b) * 8 / (b + 3)) + damping
    return a.round(6)


def has_invariants_in_a_loop_of_no_rounds(a):
    b, total = a[:0], 0.0
    for k in range(len(b)):
        total += np.exp(a * b[0]).sum() * k
    return total


def check_generators_and_forks_compile_whole():
    for function in (sums_what_is_generated, holds_an_array_or_a_number):
        with mock.patch.object(stretches, "run", wraps=stretches.run) as runs:
            oracle.check(hpfpy.jit(function), function, lambda: [np.arange(6.0)])
        assert runs.call_count <= 2, (function, runs.call_count)


def check_stores_before_a_check_that_fails():
    def read_only(a, b, n):
        a += 1
        np.broadcast_to(b, b.shape)[...] += a

    def divides(a, b, n):
        a += 1
        b += a * (1 // n)

    def subscripts(a, b, n):
        a += 1
        b += a * (1.0, 2.0)[n + 2]

    for function in (read_only, divides, subscripts):
        a, b = np.zeros(30), np.zeros(30)
        with pytest.raises((ValueError, ZeroDivisionError, IndexError)):
            hpfpy.jit(function)(a, b, 0)
        assert (a.sum(), b.sum()) == (30, 0), function


def check_state_when_a_library_fails():
    def handles(a, box, fail):
        tried = 0
        try:
            tried += 1
            fail(a)
        except ValueError:
            return tried

    def passes_on(a, box, fail):
        box.count += 1
        a += 1
        failed = fail(a + 0)
        a *= 2
        return failed

    for fail in (
        lambda a: np.linalg.cholesky(-a),
        lambda a: np.linalg.solve(a, a),
        lambda a: np.partition(a, len(a)),
        lambda a: np.fft.fft(a, len(a) - 6),
        lambda a: np.random.poisson(-a),
        lambda a: np.random.randint(len(a), len(a), 5),
    ):
        a, box = np.zeros((6, 6)), Tally()
        assert hpfpy.jit(handles)(a + 1, box, fail) == 1
        with pytest.raises(ValueError):
            hpfpy.jit(passes_on)(a, box, fail)
        assert (box.count, a.sum()) == (Tally().count + 1, 36)


def check_what_compiling_leaves_on_one_rank():
    """An attempt that is given up may have read other arrays, or in another order."""
    spare, obtain = np.ones(3), versions.obtain

    def update(a, b):
        a += 1
        b *= 2

    def meddling(request, suits):
        for array in (spare, *reversed(request.inputs.variables.values())):
            mirrors.locate(array, {})
        return obtain(request, suits)

    with mock.patch.object(versions, "obtain", meddling):
        oracle.check(hpfpy.jit(update), update, lambda: [np.arange(9.0), np.arange(30.0)])


def check_a_base_that_is_its_own():
    class Exporter:
        """As Cython's arrays are."""

        base = property(lambda self: self)

        def __init__(self):
            self.held = np.arange(3.0)
            self.__array_interface__ = self.held.__array_interface__

    a = np.asarray(Exporter())
    assert geometry.owner_of(a[1:]) is a


def resizes_strings(a):
    words = np.array([str(a[1]), "b"], dtype="T")
    words.resize(len(a) - 3)
    return words.tolist()


def passes_a_keyword_that_is_no_string(a):
    return a + 1, dict(**{(0, 1): 2})


def keeps_tables_of_functions(a):
    counts, rows = collections.Counter(), collections.defaultdict(list)
    totals = collections.defaultdict(lambda: a.sum())
    for k in range(3):
        a *= 2
        counts[check] += a[1]
        rows[check].append(a + k)
        totals[k] += 1
    return counts[check], rows[check], dict(totals), k in {*counts, 2.0}


def unpacks_wide_integers_that_keep_changing(a):
    found = []
    for (wide,) in iter([(3**k,) for k in range(50, 60)]):
        a += 1
        found.append(wide % 1000 if wide > 0 else a.sum())
    return found, a


def notices_subscripts_that_do_not_matter(a):
    def skips(w, places):
        for k in range(len(places)):
            row = w[places[k]]
            if places[k].max() > 5:
                continue
            places[k] = row

    def stores(w, places):
        found = w[places]
        a[:3] = -1
        return found + 1

    def folded(test, w, places):
        return sum(test(w, k) for k in range(places.max()))

    tests = [
        lambda w, k: w[k] in (),
        lambda w, k: w[k] is None,
        lambda w, k: w[k].ndim,
        lambda w, k: len((w[k],)),
        lambda w, k: (w[k], 1)[1],
        lambda w, k: int(w[k]) * 0,
        lambda w, k: np.isnan(w[k]),
        lambda w, k: np.isfinite(w[np.arange(k)]).sum(),
    ]
    raised = []
    for function in (skips, stores, *(partial(folded, test) for test in tests)):
        try:
            function(np.arange(6), np.array([[0, 1], [2, 9]] * 9))
        except IndexError:
            raised.append(a.sum())
    return raised


def shares_arrays_that_a_library_got_in_a_tuple(a):
    data = a * 2
    matrix = scipy.sparse.csr_matrix((data, np.arange(6), np.arange(7)))
    data += 1
    return matrix.sum()


def reads_arrays_for_the_bounds_of_a_slice(a):
    class Cursor:
        def __index__(self):
            return int(counts[0])

    counts, cursor, words = a * 0, Cursor(), np.array(list("abcdef"))
    counts += 2
    return words[cursor:].tolist()


def check_fields_of_a_structured_array_are_compiled():
    def drift(bodies, steps):
        for _ in range(steps):
            bodies["v"] -= 0.1 * bodies["x"] / bodies["mass"][:, None]
            bodies["x"] = bodies["x"] + 0.1 * bodies["v"]
            bodies["hits"][bodies["x"][:, 0] < 0] += 1
        return bodies["x"], bodies["hits"].sum()

    def make(align):
        bodies = np.ones(9, np.dtype([("hits", "i2"), ("x", "f8", 2), ("v", "f8", 2), ("mass", "f4")], align))
        bodies["mass"] = np.arange(1, 10)
        return [bodies, 30]

    for align in True, False:
        oracle.check(hpfpy.jit(drift), drift, partial(make, align))


def check_a_loop_that_carries_rows_of_a_new_array_is_one_stretch():
    def orbit(x, v, steps):
        for _ in range(steps):
            x, v = np.stack([x, v]) + 0.1 * np.stack([v, -x])
        return x, v

    with mock.patch.object(stretches, "run", wraps=stretches.run) as run:
        oracle.check(compiled := hpfpy.jit(orbit), orbit, lambda: [np.arange(5.0), np.ones(5), 40])
    assert run.call_count == 1 or rt.rank()
    for steps in 0, 1:
        oracle.check(
            compiled, orbit, lambda steps=steps: [np.arange(5.0), np.ones(5), steps], interpreted=None
        )


def check_a_loop_that_transposes_and_back_is_one_stretch():
    def alternate(field):
        for _ in range(len(field) * 20):
            field = (field.T * 2).T
        return field

    with mock.patch.object(stretches, "run", wraps=stretches.run) as run:
        oracle.check(hpfpy.jit(alternate), alternate, lambda: [np.arange(6.0).reshape(2, 3)])
    assert run.call_count == 1 or rt.rank()


def check_the_length_of_a_string_needs_one_version():
    def ramp(text):
        return np.arange(len(text)) * 0.5

    compiled = hpfpy.jit(ramp)
    with mock.patch.object(versions, "obtain", wraps=versions.obtain) as obtain:
        for count in range(2, 8):
            oracle.check(compiled, ramp, lambda count=count: ["é" * count])
    assert obtain.call_count <= 1


def number_from_the_arm_that_stays(u):
    for k in range(len(u)):
        if u[k] < 1:
            continue
        else:
            rate = 2 * u[k]
        u[k] += rate
    return u


def array_from_the_arm_that_stays(u):
    def checked(x):
        if x.min() < -5:
            raise ValueError("out of range")
        else:
            return 2 * x

    for k in range(len(u)):
        if u[k] >= 0:
            flux = u * u[k]
        else:
            break
        u[k] += flux.max() % 3
        u += checked(u) % 2
    return u


def number_from_the_arm_that_is_compiled(u):
    for k in range(len(u)):
        if u[k] < 0:
            print("negative at", k)
            root = 0.0
        else:
            root = np.sqrt(u[k])
        u[k] = root + 0.5 * u[k - 1]
    return u


def progress_before_a_missing_key(u):
    mass, done = dict.fromkeys(range(99), 1.0), 0
    v = np.resize(u, 100)
    try:
        for k in range(100):
            v[k] = v[k - 1] * v[k] % 7 * v[k - 2] % 5 + mass[k]
            done += 1
    except KeyError:
        return done


def keeps_a_list_that_some_turns_make(v):
    for k in range(100):
        v = v + 1
        if k % 7 == 3:
            latest = [v[0], k]
    return latest


def check_a_number_of_either_kind_keeps_pythons_errors():
    def invert(u, first):
        for k in range(len(u)):
            u[k] = 1 / (first if k == 3 else u[k])

    def store(u, first):
        small = np.zeros(len(u), np.uint8)
        for k in range(len(u)):
            small[k] = int(first) + 300 if k == 3 else np.int64(k)

    def square(u, first):
        for k in range(len(u)):
            x = 2**40 + int(first) if k == 3 else np.int64(k)
            u[k] = x * x
        return u

    def total(u, first):
        x = 1
        for k in range(len(u)):
            x = (np.int64(k) if u[k] < first else x) + 2**62
        return x

    def beside_a_float(u, first):
        for k in range(len(u)):
            u[k], first = 2.0, 2**60 + k if k == 3 else first
        return first

    for function in invert, store:
        oracle.check(hpfpy.jit(function), function, lambda: [np.ones(6), 0.0], interpreted=None)
    for function in square, total, beside_a_float:
        with contextlib.suppress(OverflowError):
            oracle.assert_same(hpfpy.jit(function)(np.ones(6), 0.0), function(np.ones(6), 0.0))


def check_python_ints_do_not_wrap():
    def small_sum(h, table):
        return sum((int(x) + int(x)) % 1000 + 1 for x in h)

    def comparison(h, table):
        return sum((int(h[i]) * int(h[i]) > 0) + i % 2 for i in range(len(h)))

    def subscript(h, table):
        for x in h:
            table[(int(x) + int(x)) % 1000] += 1
        return table

    def constant(h, table):
        filled = np.full(len(h), 2**63 + 5, np.uint64)
        return sum(int(x) % 1000 for x in filled)

    def probe(h, table):
        for i in range(len(h)):
            table[(int(h[i]) + i) % 1000] += 1
        return table

    for function in small_sum, comparison, subscript, constant, probe:
        for h in np.full(20, 2**62 + 2**31 + 1), np.full(20, 2**63 - 2), np.full(20, 2**63 + 5, np.uint64):
            with contextlib.suppress(OverflowError):
                oracle.assert_same(hpfpy.jit(function)(h, np.zeros(1000)), function(h, np.zeros(1000)))


def is_seen_by_a_filter_and_a_stream(a):
    def note(_):
        seen.append(t[-1])

    class Stream:
        def write(self, text):
            seen.append(t[-1])

    t, seen, log = a * 2, [], logging.Logger("edge")
    log.addFilter(note)
    t += 1
    log.warning("step")
    with contextlib.redirect_stdout(Stream()):
        t += 1
        print()
    return seen


def lies_in_other_objects(a):
    stream = io.BytesIO(a.tobytes())
    t = np.frombuffer(stream.getbuffer())
    t += 1
    return stream.getvalue(), np.ctypeslib.as_ctypes(a * 2)[3]


def is_written_by_unbound_methods(a):
    t, rows = a * 0.3, a.reshape(2, 3) * 2
    np.ndarray.round(t, out=t)
    sorting = map(np.ndarray.sort, rows)
    rows *= -1
    list(sorting)
    return t + 1, rows + 1


def methods_of_ufuncs_and_scalars_write(u):
    made = [u + k for k in range(6)]
    np.power.at(made[0], [1, 1], 2)
    np.hypot.accumulate(u, 0, None, made[1])
    np.hypot.reduce(np.outer(u, u), out=made[2])
    np.add.reduceat(u, [0, 2, 1, 3, 5, 4], out=made[3])
    np.logaddexp.outer(u, 1.0, out=made[4])
    np.float64(2).clip(u, None, out=made[5])
    return [a * 2 for a in made]


def check_scratch_for_axes_that_trade_their_lengths_stays_small():
    room = rt.engine.Room()
    assert max(math.prod(room.scratch((4096 >> k, 1 << k), float).shape) for k in range(13)) <= 4 * 4096


def check_broadcast_arrays_draw_no_warning_and_results_stay_read_only():
    def product(a, b):
        return a * b, (a * 2)[b > 0].imag

    with warnings.catch_warnings(action="error", category=FutureWarning):
        whole, zeros = hpfpy.jit(product)(*np.broadcast_arrays(np.arange(3.0), np.arange(4.0)[:, None]))
    assert whole.sum() == 18 and not zeros.flags.writeable


def containers_look_into_arrays(u):
    row, names = [0, 0, 0], {}
    row[1:] = (u * 2 + 1)[4:]
    pairs = [dict([(u * 3 + 1)[:2]])]
    names.update([(u * 4 + 1)[:2]])
    names |= [(u * 5 + 2)[:2]]
    k = np.zeros((), int)
    k += (u > 4).sum()
    letter = "abcd"[k]
    k += (u > 4).sum()
    return row, pairs, names, letter, [10, 20, 30].pop(k)


def field_of_objects_is_shown(u):
    table = np.zeros(1, [("k", "i8"), ("u", object)])
    table["u"][0] = t = u * 2
    t += 3
    return str(table)


def libraries_call_what_writes(u):
    a, b, c, d = np.outer(9 - u, 1 - u), 9 - u, 8 - u, 7 - u
    np.apply_along_axis(np.ndarray.sort, axis=1, arr=a)
    np.ma.MaskedArray.sort(np.ma.array(b))
    sums = itertools.accumulate([c, d], operator.iadd)
    c += 1
    for _ in sums:
        pass
    return a * 2, b * 2, c * 2


def check_changes_inside_arguments_reach_every_rank():
    def change(u, masked, lil, csr, ragged, state, curve, table, flat, raw):
        t = u * 2 + 1
        masked *= t
        masked[0] = np.ma.masked
        lil[0, :] = t
        csr.data = csr.data * t[1]
        ragged[0] += t
        ragged[1] = "gone"
        vars(state)["u"][:] = t
        curve.coef[:] = t
        table["t"] = t
        flat += t
        flat.resize((2, 3))
        raw[0] = int(t[2])

    def seen(function):
        u = np.arange(6.0)
        given = [
            np.ma.array(u + 1, mask=u > 3),
            scipy.sparse.lil_array((6, 6)),
            scipy.sparse.csr_array(np.eye(6)),
        ]
        given += [np.array([u + 2, u[:2] + 3], object), SimpleNamespace(u=u + 4), np.polynomial.Polynomial(u)]
        given += [collections.UserDict(), u + 5, bytearray(2)]
        function(u, *given)
        return [repr(item.toarray() if scipy.sparse.issparse(item) else item) for item in given]

    assert seen(hpfpy.jit(change)) == seen(change)


def check_interleaved_rows_with_a_temporary_each():
    def backward(beta, seen, p):
        for t in range(len(seen) - 2, -1, -1):
            beta[t] = (seen[t + 1] * beta[t + 1] / 3) @ p.T

    def make():
        return map(np.random.default_rng(0).random, [(20, 60, 3), (20, 60, 3), (3, 3)])

    oracle.check(hpfpy.jit(backward), backward, lambda: list(make()), 1e-12)


def check_overlapping_arguments():
    """The second argument gets the first a larger mirror, and a later call needs no other version."""

    def add_column(column, a):
        a += column
        return a.sum()

    def make():
        return (a := np.arange(16.0).reshape(4, 4))[:, 1], a

    oracle.check(compiled := hpfpy.jit(add_column), add_column, make)
    with mock.patch.object(versions, "obtain", side_effect=AssertionError("compiled again")):
        oracle.check(compiled, add_column, make)


def check_growing_lists_and_rows_need_few_versions():
    def walk(table):
        path = [table[0] + 0]
        for k in range(1, len(table)):
            path.append(path[-1] * 0.5 + table[k])
        return path

    with mock.patch.object(versions, "obtain", wraps=versions.obtain) as obtain:
        oracle.check(hpfpy.jit(walk), walk, lambda: [np.arange(80.0).reshape(20, 4)], interpreted=None)
    places = collections.Counter(call.args[0].position for call in obtain.call_args_list)
    assert max(places.values(), default=0) <= 2, places


def check_time_that_becomes_a_numpy_scalar_needs_one_version():
    def march(u, t, hits):
        while t < 9:
            if hits % 4 == 0:
                print(repr(t), repr(hits))
            u = u * 0.5 + 1
            t += u.min()
            hits += (u > 0).sum()
        return u, repr(t), repr(hits)

    compiled = hpfpy.jit(march)
    with mock.patch.object(versions, "obtain", wraps=versions.obtain) as obtain:
        for t in (0.0, np.float64(0), 10.0, np.float64(10)):
            oracle.check(compiled, march, lambda t=t: [np.arange(6.0), t, 2], interpreted=None)
    assert [call.args[0].position for call in obtain.call_args_list].count(0) <= 1


def check_keys_come_in_the_order_of_their_first_stores():
    def restored(u, d):
        d["p"], d["q"] = u * 2, u * 3
        for _ in range(20):
            d["p"] = d["p"] * 0.5 + d["q"]
        return list(d)

    def by_arm(u, d):
        if u.sum() < 0:
            d["a"], d["b"] = 1, 2
        else:
            d["b"], d["a"] = 3, 4
        return u * 2

    def by_turn(u, d):
        for k in range(20):
            u += 1
            if u[0] > 5:
                d["late"] = k
            d["early"] = k

    def as_attributes(u, d):
        d["own"].a, d["own"].b = u.sum(), u.max()
        if u[0] < 1:
            d["own"].a = 0.0

    for function in (restored, by_arm, by_turn, as_attributes):
        make = lambda: [np.arange(6.0), {"own": SimpleNamespace()}]  # noqa: E731
        oracle.check(hpfpy.jit(function), function, make, interpreted=None)


class Damped:
    damping, table = 0.5, np.zeros(6)


def check_only_a_store_hides_the_attribute_of_a_class():
    def step(u, own):
        if u.max() > 100:
            own.damping = own.damping / 2
        u *= own.damping
        own.table *= 1

    oracle.check(hpfpy.jit(step), step, lambda: [np.arange(6.0), Damped()], interpreted=None)


def check_a_warning_that_is_an_error_ends_the_loop():
    def relax(u):
        for k in range(200):
            u += 0.001 * u[u > 0.1 * k].mean()

    for options in ({}, {"message": "Mean of"}, {"module": ".*"}):
        arrays = np.ones(6), np.ones(6)
        for function, u in zip((relax, hpfpy.jit(relax)), arrays, strict=True):
            with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeWarning, match="Mean of"):
                warnings.filterwarnings("error", category=RuntimeWarning, **options)
                function(u)
        np.testing.assert_allclose(*arrays)


def check_rows_are_chosen_by_their_number():
    def without_row(a, n):
        return np.delete(a, n, 0)

    oracle.check(
        hpfpy.jit(without_row), without_row, lambda: [np.arange(42, dtype=np.uint8).reshape(7, 6), 3]
    )


def check_a_list_holds_arrays_and_not_their_values():
    def step(u):
        u *= 0.9
        return u

    def summed(u, n):
        return sum([step(u) for _ in range(n)])

    def stacked(u, n):
        return np.array([[step(u), 2 * u] for _ in range(n)])

    def nested(u, n):
        return np.array([[u for _ in range(n + 0 * len(step(u)))] for _ in range(n)])

    for function in (summed, stacked, nested):
        oracle.check(hpfpy.jit(function), function, lambda: [np.arange(6.0), 70], 1e-13, interpreted=None)


def check_a_square_overflows_as_pythons_does():
    def orbit(out, x, c):
        for k in range(len(out)):
            x = x**2 + c
            out[k] = abs(x)

    for start, c in ((0.0, 0.3), (0j, 0.6), (0.0, -1.0), (math.inf, 0.0)):
        oracle.check(hpfpy.jit(orbit), orbit, lambda start=start, c=c: [np.zeros(99), start, c])


def shape_of_what_may_have_two_names(u):
    a = np.sin(u) * 0
    b = a if u[1] > 0 else a + 1
    a.shape = (2, -1)
    return a + 1, b + 1


def a_new_array_in_fortran_order_owns_its_data(u):
    table = np.zeros((6, 4), order="F")
    table += u[:, None]
    return table.flags.owndata


def whole_quantiles_of_infinities(u):
    rows = np.stack([u / (u != 2), -1 / (u != 3)])
    return np.quantile(rows, 1, axis=1), np.quantile(rows, [0, 1], axis=1)


def long_filter_of_integers(u):
    return scipy.ndimage.convolve(np.repeat((u * 41 + 13).astype(int), 12), np.ones(30) / 30)


def check_changes_by_indirect_ways_reach_every_rank():
    class Base:
        steps = 0

        def step(self):
            self.v *= 3
            Base.steps += 1

    class Model(Base):
        def step(self):
            super().step()

        def __iadd__(self, amount):
            self.w += amount
            return self

    class Fields(dict):
        pass

    class History(list):
        pass

    @contextlib.contextmanager
    def doubled():
        shared[:] *= 2
        yield

    def count(*, seen=[]):  # noqa: B006
        count.calls += 1
        seen.append(1)

    @hpfpy.jit
    def run(model, fields, history):
        model.step()
        model += 1
        with doubled():
            fields.u *= 4
        history.append(1.0)
        count()

    model, fields, history, count.calls = Model(), Fields(), History(), 0
    shared, model.v, model.w, fields.u = (np.ones(6) for _ in range(4))
    run(model, fields, history)
    assert [a[0] for a in (shared, model.v, model.w, fields.u)] == [2, 3, 2, 4]
    assert (Base.steps, history, count.calls, count.__kwdefaults__) == (1, [1.0], 1, {"seen": [1]})


def a_variable_is_converted_in_place(a):
    whole, single, own, seen = 0.0, 0.0, 0.0, np.zeros(99)
    for k in range(99):
        whole, single, own = whole + a[1] / 4, single + a[1] / 3, own + a[2]
        if k % 7 == 0:
            whole = np.int64(whole)
            single = np.float32(single)
            own = float(own)
        seen[k] = whole + single
    return whole, single, own, seen


def a_single_is_reset_to_pythons_zero(a):
    u = np.linspace(0, 1, 999, dtype=np.float32)
    dt, since = u.max() / 100, 0.0
    for _ in range(205):
        u[1:-1] += dt * u[2:]
        since += dt
        if since >= 0.1:
            since = 0.0
    return since


def casts_of_pythons_numbers_wrap(a):
    n, a[:] = len(a) * 99, a + 1
    return (
        np.arange(n).astype(np.uint8)[-1],
        np.int64(-n).astype(np.uint64),
        np.full(n, n / 2).astype("i1")[0],
    )


def a_list_grows_in_an_endless_range(a):
    def halvings(x):
        errors = []
        for _ in range(2**63 - 1):
            x = x / 2
            errors.append(x)
            if x < 1e-3:
                break
        return sum(errors)

    out = np.zeros(99)
    for k in range(99):
        out[k] = halvings(a[k % 6])
    return out


def negative_integers_meet_unsigned_sums(a):
    image, out, best = (a[:, None] * a).astype(np.uint8), np.zeros((4, 99)), -1
    for k in range(99):
        out[0, k] = image[k % 6].sum() if k % 2 else -1
    for k in range(99):
        out[1, k] = min(image[k % 6].sum(), k - 50)
    for k in range(99):
        value = -k
        if k % 3:
            value = image[k % 6].sum()
        out[2, k] = value
    for k in range(99):
        out[3, k] = (image[1].sum(), -2)[k % 2]
    for k in range(99):
        best = max(best, image[k % 6].sum())
    return out, best


def large_integers_meet_floats(a):
    out = np.zeros(99, np.int64)
    for k in range(99):
        out[k] = (3 if a[k % 6] > 2 else 0.0) * (2**58 + k) + (2**60 + 1, 0.0)[int(a[k % 6] < 3)]
    return out


def narrow_points_of_a_series(a):
    return np.polynomial.chebyshev.chebval((a * 50).astype(np.uint8), a)


def check_axes_of_one_element_decide_the_order():
    def contract(a, b):
        return np.einsum("mij,mkj->kmi", a, b), np.einsum("mij,mkj,k->jik", a, b, b[0, :, 0], optimize=True)

    def multiply(a, b):
        return a @ b

    for count in (9, 1):
        make = partial(lambda n: [np.ones((9, 13, 4)), np.ones((n, 5, 4))], count)
        oracle.check(hpfpy.jit(contract), contract, make, interpreted=None)
        make = partial(lambda n: [np.ones((2, n, 12, 12), order="F"), np.ones((9, 12, 12))], count)
        oracle.check(hpfpy.jit(multiply), multiply, make, interpreted=None)


def check_objects_that_share_their_dict_are_two():
    class Slotted:
        __slots__ = ("x",)

    class Open(Slotted):
        pass

    def compare(p, q, a):
        for k in range(len(a)):
            a[k] = p is q
        return a

    def count(p, q, a):
        for k in range(len(a)):
            p.x += 1
            a[k] = q.x
        return a, p.x, q.x

    def pair(kind, is_one):
        p, q = kind(), kind()
        p.x, q.x, q.__dict__ = 1.0, 1.0, p.__dict__
        return p, p if is_one else q, np.zeros(4)

    for function in compare, count:
        compiled = hpfpy.jit(function)
        for case in (type("Plain", (), {}), True), (type("Plain", (), {}), False), (Open, False):
            oracle.assert_same(compiled(*pair(*case)), function(*pair(*case)))


def check_reshaping_keeps_errors_and_order():
    def given(a, p, q):
        return a.reshape(p, q) + 1

    def rolled(a):
        n, m, k = a.shape
        return np.roll(a.reshape(m * k, -1).reshape(-1).reshape(2, -1, n * m), 1, 2)

    def windows(a):
        return np.lib.stride_tricks.sliding_window_view(a, 2, axis=0).reshape(-1, 2) + 1

    for function, cases in {
        given: [((6, 4), -6, -4), ((0, 4), -1, 0), ((6, 4), -2, 8)],
        rolled: [((4, 6, 4),)],
        windows: [((6, 4),), ((6, 1),)],
    }.items():
        compiled = hpfpy.jit(function)
        for case in cases:
            oracle.check(compiled, function, lambda c=case: [np.ones(c[0]), *c[1:]], interpreted=None)


def index_that_outlives_its_loop(a):
    for step in range(1, len(a), 2):
        if a[step] > 4:
            break
        a[step - 1 : step + 1] += step
    for k in range(int(a[0] / 0.5)):
        a[k] = step
    return step, k


def sum_of_an_int_or_an_int64(a):
    table, t = {"k": a.astype(int)}, 0
    return t + max(3, table["k"][1]) + t


def check(function):
    oracle.check(hpfpy.jit(function), function, lambda: [np.arange(6.0)], interpreted=None)


if __name__ == "__main__":
    cases = [f for f in list(globals().values()) if getattr(f, "__code__", None) and f.__module__ == __name__]
    oracle.run_all(
        (f.__name__, f if f.__name__.startswith("check") else partial(check, f))
        for f in cases
        if f is not check and not f.__name__.startswith("assigned_")
    )
