# Ermolov and Sebe 2020, arXiv:2010.02302.
#
# The authors' script leaves the bonus's scale to the command line, so Freeway's is our own. We
# depart from their code in these ways:
# - The bonus scores the true last observation. They reward, and train on, the jump to the next
#   episode.
# - Each window's predictor loss has its own importance weight. Theirs broadcast, and only rescale
#   it.
# - A new window's priority includes the bonus. They include it only in later priorities.
# - The normaliser tracks a mean and a variance without initial bias, guards against zero, and is
#   also updated by new windows. They average the standard deviations of the training batches.
# - The predictor has a ReLU before its GRU on every env. They have one only in the labyrinth.
# - The predictor's state restarts with each episode. In their labyrinth it carries on within a
#   window.
# - Windows begin every `replay.unroll` steps. Under uniform replay, theirs begin at any step.
# - The agent starts an Atari game itself. They press FIRE after each reset.
# - An encoder that `encoder=` names has orthogonal initial weights. Theirs have torch's default
#   ones, as `encoder=auto` does here.
# - W-MSE has a ridge, and a term that makes up for it, and shifts repeat the image's edge.
#   Identical frames crash theirs, and shifts wrap around.
# - CPC leaves out an episode's last step, where theirs predicts across resets. Until IIC's best
#   head is chosen we use the first, where they output zeros.
ignore_env_file: true
like: shared/paper
network: {layers: [[32, 8, 4], [64, 4, 2], [64, 3, 1]], standardize: false, signed_pixels: true}
learner: {optimizer_eps: 1e-3}
bonus: {optimizer_eps: 1e-8, max_grad_norm: null, whole_windows: true, pretrain_length: 100}
encoder: {layers: [[32, 8, 4], [64, 4, 2], [64, 3, 1]], optimizer_eps: 1e-8, max_grad_norm: null}

when:
  # The paper has no Gymnasium or MiniGrid setting, so those take its labyrinth's.
  env=labyrinth,gym,torchrl,minigrid:
    total_frames: 1e6
    env: {num_envs: 8}
    eval: {episodes: 128, epsilon: 0.01}
    actor: {epsilon: 0.01, steps_per_turn: 4}
    network: {input_size: 32, hidden_size: 128, head_size: 128}
    replay: {capacity: 1e5, warmup_frames: 1e4, burn_in: 16, unroll: 32, batch_size: 32, alpha: 0}
    learner: {frames_per_update: 32, n_step: 1, start_state: initial, tau: 0.05, lr: 5e-4}
    bonus: {momentum: 0.99, pretrain_updates: 1000, pretrain_batch_size: 64}
  env=labyrinth:
    env: {max_steps: 1000}
    eval: {max_steps: 1000}
  env=torchrl:
    env: {id: "trl_explore.envs:Labyrinth"}
  # Only the observation itself is in [0, 1], and not an encoder's output.
  env=labyrinth env.pixels=False encoder=auto encoder.load=null bonus.encoder=null:
    bonus: {prediction: sigmoid}
  # The paper has no such maze. Without this, the embedding holds only the episode's colours.
  env=labyrinth env.pixels=True:
    encoder: {colour_jitter: 0.5}
  env=atari:
    total_frames: 12.5e6
    report_every: 1e5
    checkpoint_every: 1e6
    env: {num_envs: 128, max_steps: 10000}
    eval: {episodes: 128, epsilon: 0.001}
    actor: {steps_per_turn: 1}
    network: {input_size: 512, hidden_size: 512, head_size: 512}
    replay: {capacity: 1e6, warmup_frames: 4e5, burn_in: 40, unroll: 80, batch_size: 16}
    learner: {frames_per_update: 128, n_step: 5, tau: 0.005, lr: 1e-4}
    bonus:
      clip: 10
      momentum: 0.999
      input_size: 128
      hidden_size: 256
      sum_over_time: true
      pretrain_updates: 5000
      pretrain_batch_size: 16
    encoder: {pretrain_updates: 10000}
  env=atari env.id=Freeway,ALE/Freeway-v5:
    bonus: {scale: 0.01}
  # The authors have no ridge. This one only keeps identical frames finite.
  encoder=auto,wmse:
    encoder: {ridge: 1e-4}
  encoder=cpc:
    encoder: {batch_size: 1024, length: 32, context_size: 512}
