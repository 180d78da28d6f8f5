# One Slurm job for each run. A job that is pre-empted or out of time saves, requeues and resumes.
defaults:
  - submitit_slurm
timeout_min: 240
cpus_per_task: 4
mem_gb: 16
# The warning must leave time to end an iteration and to save replay.
signal_delay_s: 300
max_num_timeout: 100
