"""What unknown code has been given is remembered, for as long as it lives."""

import gc

from hpfpy_runtime.calls import handover
from hpfpy_runtime.calls.session import session


def test_the_collector_may_run_while_kept_objects_are_pruned(monkeypatch):
    monkeypatch.setattr(session, "kept", {})
    monkeypatch.setattr(handover, "has_privacy", lambda: True)
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        functions = [lambda: None for _ in range(5000)]
        for function in functions:
            function.cycle = function
        handover.keep(functions)
        del functions, function
        gc.set_threshold(gc.get_count()[0] + 1000)
        handover.prune()
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert not session.kept
