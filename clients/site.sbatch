#!/usr/bin/env bash
# One site for one run, as a Slurm job. Never run by this project's tests: they have no Slurm.
#   sbatch site.sbatch KIT IMAGES
# The node must reach the server. If it is requeued, the site rejoins with the state in KIT/state.
#SBATCH --job-name=fl-sim-site
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail
exec fl-sim site "${1:?the kit}" --data "${2:?the images}" --once
