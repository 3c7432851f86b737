"""Ctrl-C in a script: a KeyboardInterrupt as under Python, or else a prompt end."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import time
from types import FrameType

from hpfpy_runtime.calls import controller
from hpfpy_runtime.calls.session import session

GRACE_SECONDS = 2.0
"""How long a kernel, or a stretch that the ranks are in the midst of, may keep Python from hearing of it."""

_delivered: list[None] = []


def listen() -> None:
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        return
    signal.signal(signal.SIGINT, _interrupt)
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    _thread.start_new_thread(_watch, (heard,))


def _interrupt(number: int = 0, frame: FrameType | None = None) -> None:
    is_shared = controller.is_in_charge()
    if (session.busy and (is_shared or session.stepwise)) or (is_shared and not controller.is_leading()):
        session.postponed.append(_interrupt)
        return
    _delivered.append(None)
    raise KeyboardInterrupt


def _watch(heard: int) -> None:
    count = 0
    while numbers := os.read(heard, 1):
        if numbers[0] == signal.SIGINT and signal.getsignal(signal.SIGINT) is _interrupt:
            time.sleep(GRACE_SECONDS)
            if len(_delivered) == count:
                with contextlib.suppress(Exception):
                    sys.stdout.flush()
                os.write(2, b"KeyboardInterrupt\n")
                os._exit(128 + signal.SIGINT)
            count = len(_delivered)
