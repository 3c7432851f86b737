"""Loops whose hooks gain nothing run as plain Python, unless that takes more gathering than it saves."""

from types import SimpleNamespace

import pytest

from hpfpy_runtime.calls import handover, mirrors, routines


@pytest.mark.parametrize(
    ("apart", "left", "rests"), [(0, 2, True), (80 << 20, 10**6, True), (80 << 20, 2, False)]
)
def test_only_a_long_loop_gathers_large_arrays_to_rest(monkeypatch, apart, left, rests):
    gathers = []
    mirror = SimpleNamespace(nbytes=apart, stale=True, in_place=False)
    monkeypatch.setattr(mirrors, "everyone", lambda: [mirror])
    monkeypatch.setattr(handover, "everything", lambda: gathers.append(apart))
    site = routines.Site(calm=100_000)
    assert (bool(site.burst(0, left)), bool(gathers)) == (rests, rests)
