"""Our own tasks, each stepped as one batch of tensors."""
