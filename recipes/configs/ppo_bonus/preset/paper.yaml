# The PPO and bonus settings of Kovač et al. 2023, arXiv:2307.07871, on our simpler network.
#
# Its count takes cells on MiniGrid, utterances in the social task, and whole observations
# elsewhere. We depart from the paper's code in these ways:
# - The network is a small encoder and a GRU. Theirs has FiLM blocks, a dialogue encoder and an
#   LSTM.
# - Symbolic codes are one-hot, and RND and RIDE embed them with an MLP. Their bonuses divide them
#   by 255, and have three convolutions.
# - An episode's last step gets its bonus, and a time limit is not a termination.
# - The value loss is counted once. They repeat it for each head, so steps with speech weigh double.
# - Chunks keep their boundaries and stored states in every epoch. Theirs shift on alternate epochs,
#   and states are written back.
# - Bonuses train with Adam on PPO's minibatches, with losses that are averaged over time. Their RND
#   and RIDE take one RMSprop step a rollout, with an epsilon of 0.01, on a loss that is summed.
# - A bonus's networks share one cap on their gradient norm. Each of their RIDE's three has its own.
# - `bonus.coefficient` is the reward for a new key. They divide that by the rollout's length.
# - The model of the peer has its own encoder, and a GRU that does not read our current action.
#   Theirs shares the policy's embedding, and runs an LSTM for each action.
# - The dynamics models read the whole action. Their RIDE reads only the movement.
# - Classes are balanced by weighting the examples. They drop examples at random.
# - The bonus is re-initialised at `bonus.reinit_at`. They do so in a curriculum's second phase.
ignore_env_file: true
like: shared/paper
bonus.name: count
total_frames: 5e7
report_every: 2e5
checkpoint_every: 2e6
env: {num_envs: 64}
network: {hidden_size: 2048, standardize: false, local_contrast: false}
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
