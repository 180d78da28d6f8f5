like: shared/ode_small_tasks
# 1,200 episodes of 50 decisions. A step of this simulator costs about the same for any number of envs.
total_frames: 6e4
env: {num_envs: 1200, max_steps: 50}
actor: {steps_per_turn: 5}
eval: {max_steps: "${env.max_steps}"}
policy: {gamma: 0.995, reward_scale: 1e-5}

when:
  model=none:
    env: {num_envs: 100}
