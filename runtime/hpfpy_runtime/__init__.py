"""What compiled hpfpy modules run on."""

from hpfpy_runtime.data.creation import distribute as distribute
from hpfpy_runtime.data.creation import from_local as from_local
from hpfpy_runtime.data.creation import fromfunction as fromfunction
from hpfpy_runtime.data.creation import random as random
from hpfpy_runtime.data.creation import zeros as zeros
from hpfpy_runtime.data.distarray import DistArray as DistArray
from hpfpy_runtime.data.npy import load as load
from hpfpy_runtime.data.npy import save as save
from hpfpy_runtime.job import faults as _faults
from hpfpy_runtime.job.stopping import should_stop as should_stop
from hpfpy_runtime.job.world import rank as rank
from hpfpy_runtime.job.world import size as size
from hpfpy_runtime.job.world import stats as stats
from hpfpy_runtime.job.world import use as use
from hpfpy_runtime.machine.clock import clock as clock
from hpfpy_runtime.machine.clock import synchronize as synchronize

_faults.install()
