like: sac_bonus/env/gym
