like: dqn/env/catch
