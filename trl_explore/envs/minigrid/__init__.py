"""MiniGrid's tasks as one batch, stepped in torch, in the `minigrid` package or in EnvPool."""
