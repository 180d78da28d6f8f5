# Holding each action makes a plan of ten decisions last for half a second.
like: latent_ode_mpc/env/gym
env: {id: acrobot_swingup, action_repeat: 5}
