# The values for any env, on cartpole swingup.
like: curious_dreamer/env/gym
total_frames: 8e4
report_every: 4000
eval: {episodes: 16}
learner: {imagine_every: 4}
