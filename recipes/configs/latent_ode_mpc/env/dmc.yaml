# Holding each action makes a plan of twelve decisions last for 0.6 seconds.
like: latent_ode_mpc/env/gym
env: {id: acrobot_swingup, action_repeat: 5}
