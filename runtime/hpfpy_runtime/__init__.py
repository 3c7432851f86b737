"""What compiled hpfpy modules run on."""

from hpfpy_runtime.job import faults as _faults
from hpfpy_runtime.job.stopping import should_stop as should_stop
from hpfpy_runtime.job.world import rank as rank
from hpfpy_runtime.job.world import size as size
from hpfpy_runtime.job.world import stats as stats
from hpfpy_runtime.job.world import use as use
from hpfpy_runtime.machine.clock import clock as clock
from hpfpy_runtime.machine.clock import synchronize as synchronize

_faults.install()
