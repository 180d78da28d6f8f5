# The setting of D'Eramo et al.: 50,000 steps of each of three tasks. The default steps four envs of
# each task at once, and scores them less often.
total_frames: 1.5e5
report_every: ${score.every}
env:
  num_envs: 4
  # Random play all but never climbs the mountain in its own 200 steps.
  max_steps: 1000
eval: {episodes: 48, epsilon: 0.0}
actor: {steps_per_turn: 4}
replay: {capacity: 5000, warmup_frames: 100, batch_size: 100, alpha: 0}
# Targets of 2 or 4 steps solve MountainCar sooner, but often leave Acrobot unsolved.
learner: {double: false, n_step: 1}
score: {every: 15000}

when:
  # The paper's own tasks keep its raw units.
  env.id=CartPole-v1,Acrobot-v1,MountainCar-v0:
    env: {normalize_observations: false, normalize_rewards: false}
