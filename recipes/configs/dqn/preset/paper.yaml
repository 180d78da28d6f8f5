# Proportional prioritized double DQN on Atari (Schaul et al. 2016, arXiv:1511.05952), with the
# values of DeepMind's DQN Zoo.
#
# We depart from that code in these ways:
# - RMSprop adds its epsilon after the square root, so we take the square root of their value.
# - Each action has its own bias in the last layer. Theirs share one.
# - Each priority has `replay.eps` added to it. They make one sample in a thousand uniform.
ignore_env_file: true
like: shared/paper
env.name: atari
total_frames: 5e7
report_every: 2e5
checkpoint_every: 2e6
env: {num_envs: 1}
network: {layers: [[32, 8, 4], [64, 4, 2], [64, 3, 1]], hidden_sizes: [512]}
actor: {epsilon_end: 0.01, decay_frames: 1e6}
replay: {capacity: 1e6, warmup_frames: 5e4, batch_size: 32}
learner:
  target_every: 7500
  optimizer: rmsprop_centered
  # Theirs, 0.01 / 128^2, is under RMSprop's square root, and torch's is outside it.
  optimizer_eps: 7.8125e-4
  lr: 6.25e-5

when:
  env=atari:
    env: {id: Pong, frame_stack: 4, clip_reward: 1}
  env=torchrl:
    env: {id: "trl_explore.envs:Labyrinth"}
