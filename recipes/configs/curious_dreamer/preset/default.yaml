# Each env's own values, from ../env, and those of the model of tiles, which were tuned on Craftax.
when:
  model=tiles:
    # Each step is learned from alone, so short windows make a batch more varied.
    replay: {count_weight: 10, unseen: 20, batch_size: 128, length: 2}
    learner:
      train_ratio: 8
      horizon: 8
      actor_lr: 1e-3
      gamma: 0.97
      lmbda: 0.75
      entropy_coeff: 1e-3
      # Crafting does nothing for most of the training, and must still be tried when it would work.
      barrier_coeff: 0.003
      observation_weight: 0.2
