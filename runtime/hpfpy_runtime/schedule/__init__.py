"""Static schedules for task graphs, after PYRROS (Yang and Gerasoulis, 1992).

A task receives, runs without interruption, then sends. An edge's delay is paid only between processors.
"""

from hpfpy_runtime.schedule.scheduler import METHODS, Schedule, schedule

__all__ = ["METHODS", "Schedule", "schedule"]
