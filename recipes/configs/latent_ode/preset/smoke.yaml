defaults:
  - /latent_ode/smoke@_here_
  - _self_
total_frames: "${by:${env.name},{hiv:144},192}"
env: {num_envs: "${by:${env.name},{hiv:24},4}"}
actor: {steps_per_turn: "${by:${env.name},{hiv:1},4}"}
imagine: {frames: "${by:${oc.select:env.id,own},{Pendulum-v1:0},96}", num_envs: 4, horizon: 6}
