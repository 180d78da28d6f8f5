"""The recipes' configs. Each has a folder with its typed keys, and its tuned values in YAML."""
