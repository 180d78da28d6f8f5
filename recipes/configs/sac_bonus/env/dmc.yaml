like: sac_bonus/env/gym
total_frames: 1.5e5  # With each action repeated, 300,000 steps of the simulator.
