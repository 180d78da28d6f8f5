# The settings of D'Eramo et al. 2020, where they differ from each env's own values.
when:
  env=gym,torchrl:
    env: {num_envs: 1}
    actor: {steps_per_turn: 1}
    score: {every: 3000}
  env=atari:
    total_frames: 1.5e8
    report_every: 7.5e5
    network: {layers: [[32, 8, 4], [64, 4, 2], [64, 3, 1]], shared_sizes: 512}
    actor: {decay_frames: 1e6}
    replay: {capacity: 5e5, warmup_frames: 5e4}
    learner: {frames_per_update: 4, target_every: 2500}
    score: {every: 7.5e5}
