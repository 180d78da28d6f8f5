# One setting for all tasks, tuned on CartPole and MountainCar.
like: shared/own_env
total_frames: 1e5
report_every: 5000
env: {num_envs: 16}
eval: {epsilon: 0.0}
actor: {epsilon_end: 0.03, decay_frames: 2e4, steps_per_turn: 8}
replay: {capacity: 1e5, warmup_frames: 2000, batch_size: 64, draw_together: 4}
learner:
  frames_per_update: 8
  # With a shorter view ahead, the cart drifts off the track after about 400 steps.
  gamma: 0.995
  n_step: 20
  lr: 2e-3
  final_lr_factor: 0.0
  distance: squared
bonus: {scale: 0.1, clip: 10, hidden_size: 64, embedding_size: 32, resolution: 0.1}

when:
  # A step's normalised reward may be 0.03. A bonus above that rewards the agent for avoiding the goal.
  env=gym,torchrl,envpool,gymnax,craftax,minihack:
    bonus: {scale: 0.01}
  # Centred, a bonus that comes on every step gives no such reason.
  env=gym,torchrl,envpool,gymnax,craftax,minihack bonus=rnd,icm,disagreement:
    bonus: {normalizer: mean_std}
