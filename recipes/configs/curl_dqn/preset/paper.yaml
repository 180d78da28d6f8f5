# The Atari setting of a CURL-with-DQN code, whose convolutions end in a global max-pool.
#
# We depart from that code in these ways:
# - The key encoder moves 5% of the way to the online encoder at each update. Theirs moves 95%.
# - The target network is a complete, separate copy. They use the key encoder and the online head.
# - Cosine scores have a temperature of 0.1. With their 1, the loss cannot fall far below chance.
#   `curl.temperature=null` gives the CURL paper's bilinear score.
# - Each sample gets its own shift and intensity. They apply one colour jitter, flip, sharpening,
#   perspective and rotation to the whole batch, and the flips confuse left and right.
ignore_env_file: true
like: shared/paper
env.name: atari
total_frames: 5e7
report_every: 2e5
checkpoint_every: 2e6
variant: reference
env: {num_envs: 5}
network: {layers: [[32, 8, 4], [64, 4, 2], [64, 3, 1]], hidden_sizes: [512], max_pool: true}
actor: {epsilon_start: 0.5, epsilon_end: 0.05, decay_frames: 1e6, steps_per_turn: 1}
replay: {capacity: 5e5, warmup_frames: 1e4, batch_size: 32, alpha: 0}
curl: {optimizer_eps: 1e-5}
learner:
  frames_per_update: 5
  double: false
  distance: squared
  target_every: 500
  lr: 1e-4
  final_lr_factor: 0.0
  optimizer_eps: 1e-5

when:
  env=atari:
    env: {id: Pong, frame_stack: 4, clip_reward: 1}
  env=torchrl:
    env: {id: "trl_explore.envs:Catch"}
