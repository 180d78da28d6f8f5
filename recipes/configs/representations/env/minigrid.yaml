like: representations/env/gym
