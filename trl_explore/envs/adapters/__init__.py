"""Other libraries' simulators as batched TorchRL envs."""
