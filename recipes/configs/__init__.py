"""The recipes' Hydra configs: typed keys in Python, and their tuned values in YAML."""
