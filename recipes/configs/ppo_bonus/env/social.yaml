total_frames: 5e5
report_every: 10240
checkpoint_every: 5e5
env: {num_envs: 256}
eval: {episodes: 512}
network: {input_size: 64, hidden_size: 64}
actor: {steps_per_turn: 40}
learner: {chunk_steps: 20, entropy_coeff: 0.05}
bonus:
  scale: 0.002
  balance_classes: true
  counted: utterance
  exponent: 50
  hidden_size: 32
  embedding_size: 32
  lr: 3e-3

when:
  bonus=count:
    bonus: {scale: 0.5}
  # Influence is never negative. Unless it is centred, the agent learns to put off the task's end.
  bonus=influence:
    bonus: {scale: 0.01, normalizer: mean_std}
