"""Static schedules for task graphs, as the runtime makes them for tiles."""

from hpfpy_runtime.schedule import Schedule, schedule

__all__ = ["Schedule", "schedule"]
