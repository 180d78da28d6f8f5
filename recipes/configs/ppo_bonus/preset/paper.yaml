# The PPO and bonus settings of Kovač et al. 2023, arXiv:2307.07871, on our simpler network.
ignore_env_file: true
like: shared/paper
bonus.name: count
total_frames: 5e7
report_every: 2e5
checkpoint_every: 2e6
env: {num_envs: 64}
network: {hidden_size: 2048, standardize: false}
actor: {steps_per_turn: 40}
learner: {chunk_steps: 5, lmbda: 0.99, entropy_coeff: 1e-5, normalize_advantage: false, lr: 1e-4}
bonus:
  scale: 0.1
  normalizer: none
  lr: 1e-4
  optimizer_eps: 1e-8
  max_grad_norm: 40
  hidden_size: 256
  embedding_size: 128
  forward_weight: 10
  inverse_weight: 0.1
  error: norm
  whiten: false
  exponent: 50
  coefficient: 0.05
  tanh: 0.6
encoder: {size: 128}

when:
  # Two value heads have no summed reward.
  learner.value_heads=1:
    learner: {clip_total: 1}
  env=minigrid:
    bonus: {counted: cells}
  env=social:
    bonus: {counted: utterance}
  bonus=count:
    bonus: {scale: 1.0}
  bonus.counted=utterance:
    bonus: {coefficient: 0.25}
  # The model of the peer trains as the policy does.
  bonus=influence:
    learner: {bonus_share: 1.0}
    bonus: {hidden_size: 128, optimizer_eps: 1e-5, max_grad_norm: 0.5}
