# D'Eramo et al. 2020. `total_frames` and `score.every` are for three tasks.
#
# The values are those of https://github.com/carloderamo/shared, from which we depart in two ways:
# - Each task is scored on `score.episodes` whole episodes. They play a fixed number of steps.
# - Every Gymnasium task has a time limit of 1,000 steps. They give each task its own.
ignore_env_file: true
like: shared/paper
report_every: ${score.every}
env: {num_envs: 1}
replay: {alpha: 0}
learner: {double: false}

when:
  env=gym,torchrl:
    total_frames: 1.5e5
    env: {max_steps: 1000}
    eval: {episodes: 48, epsilon: 0.0}
    actor: {steps_per_turn: 1}
    replay: {capacity: 5000, warmup_frames: 100, batch_size: 100}
    score: {every: 3000}
  env=atari:
    total_frames: 1.5e8
    checkpoint_every: ${score.every}
    env: {frame_stack: 4, clip_reward: 1}
    eval: {epsilon: 0.05}
    network: {layers: [[32, 8, 4], [64, 4, 2], [64, 3, 1]], shared_sizes: 512}
    actor: {epsilon_end: 0.1, decay_frames: 1e6}
    replay: {capacity: 5e5, warmup_frames: 5e4, batch_size: 32}
    learner: {frames_per_update: 4, target_every: 2500, lr: 2.5e-4}
    score: {every: 7.5e5, discounted: false}
