"""What compiled hpfpy modules run on."""

from hpfpy_runtime.job.world import rank as rank
from hpfpy_runtime.job.world import size as size
from hpfpy_runtime.job.world import stats as stats
from hpfpy_runtime.job.world import use as use
