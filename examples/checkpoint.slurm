#!/bin/bash
# Runs checkpoint.hpy until shortly before the time limit. Submit it again, with any number of nodes, to go on.
#
#     sbatch checkpoint.slurm [SIZE [STEPS]]
#
# Once, on the login node (docs/clusters.md explains each line):
#     module load openmpi gcc
#     python3 -m venv "$HOME/hpfpy-env" && "$HOME/hpfpy-env/bin/pip" install /path/to/hpfpy
#     "$HOME/hpfpy-env/bin/pip" uninstall -y mpich
#     "$HOME/hpfpy-env/bin/hpfpy" build checkpoint.hpy --cpu x86-64-v3
#
#SBATCH --job-name=heat
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=32
#SBATCH --time=04:00:00
# Five minutes before the limit every rank gets SIGUSR1, and rt.should_stop() turns true.
#SBATCH --signal=USR1@300

set -euo pipefail
module load openmpi

# Under srun all ranks print; --output keeps rank 0's lines apart from the others'.
srun --mpi=pmix --kill-on-bad-exit --output="heat-%j-%t.out" \
    "$HOME/hpfpy-env/bin/python" checkpoint.py "${1:-100000}" "${2:-1000000}"
