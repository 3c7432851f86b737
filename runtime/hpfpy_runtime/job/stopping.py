"""SIGUSR1, a batch system's warning that time is running out."""

import signal
import threading
from types import FrameType

from hpfpy_runtime.job import agreement, world


class _Listener:
    """A signal handler that remembers the signal, and passes it on to the handler it replaced."""

    def __init__(self) -> None:
        self.heard = False
        self._replaced: object = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.heard = True
        replaced, self._replaced = self._replaced, None  # it may pass the signal back here
        try:
            if callable(replaced):
                replaced(number, frame)
        finally:
            self._replaced = replaced

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            replaced = signal.signal(signal.SIGUSR1, self)
            signal.siginterrupt(signal.SIGUSR1, False)
            if replaced is not self:
                self._replaced = replaced


_listener = _Listener()
listen = _listener.listen


def should_stop() -> bool:
    """Whether any rank has received SIGUSR1. Collective: all ranks get the same answer."""
    ranks = world.current()
    if signal.getsignal(signal.SIGUSR1) is not _listener:
        listen()
    if ranks.size == 1 or ranks.comm is None:
        return _listener.heard
    return agreement.any_rank(ranks, "rt.should_stop()", _listener.heard)
