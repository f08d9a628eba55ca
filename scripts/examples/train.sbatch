#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
set -e

# One rank for each task.
ringcoll run scripts/examples/train_digits.py
# Two ranks on each node.
ringcoll torchrun --nnodes 2 --nproc-per-node 2 scripts/examples/ddp_digits.py --steps 20
