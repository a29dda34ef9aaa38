#!/bin/bash
#SBATCH --job-name=suft
#SBATCH --ntasks=1
#SBATCH --output=slurm_logs/suft_%j.txt
#SBATCH --error=slurm_errors/suft_%j.txt

root=$(git rev-parse --show-toplevel)
result=success
PYTHONPATH=$root python "$root/sota-implementations/suft/suft_dqn.py" \
  logger.backend=wandb \
  logger.project_name="torchrl-example-check-$(git rev-parse --short HEAD)" \
  logger.group_name=suft || result=error
echo "suft_${SLURM_JOB_ID}=$result" >> report.log
