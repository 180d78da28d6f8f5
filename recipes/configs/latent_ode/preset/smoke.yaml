like: shared/ode_smoke
imagine: {frames: 96, num_envs: 4, horizon: 6}

when:
  env=hiv:
    total_frames: 144
    env: {num_envs: 24}
    actor: {steps_per_turn: 1}
