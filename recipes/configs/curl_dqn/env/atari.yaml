like: dqn/env/atari
