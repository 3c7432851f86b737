"""In which order loops and tasks run. Tasks are scheduled at call time, by the runtime."""

from hpfpy_runtime.schedule import Schedule, schedule

__all__ = ["Schedule", "schedule"]
