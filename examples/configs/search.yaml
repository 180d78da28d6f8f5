# Optuna looks for the learning rate and the entropy weight with the highest return.
#
# pip install hydra-optuna-sweeper
# trl-explore ppo_bonus -m --config-dir examples/configs --config-name search out=runs/search
defaults:
  - override /env: gym
  - override /bonus: none
  - override /hydra/sweeper: optuna

total_frames: 2e4
env: {id: CartPole-v1}
hydra:
  sweeper:
    n_trials: 12
    n_jobs: 2  # Trials that run side by side.
    sampler: {seed: 0, n_startup_trials: 4}
    params:
      learner.lr: tag(log, interval(1e-5, 1e-2))
      learner.entropy_coeff: tag(log, interval(1e-4, 1e-1))
