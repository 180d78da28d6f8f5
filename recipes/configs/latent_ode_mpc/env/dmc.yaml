# Holding each action makes a plan of 16 decisions last for 0.8 seconds.
like: latent_ode_mpc/env/gym
env: {id: acrobot_swingup, action_repeat: 5}
