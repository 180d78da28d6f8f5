like: multitask_dqn/env/gym
