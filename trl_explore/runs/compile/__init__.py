"""Compiling a training loop's steps, and capturing them as CUDA graphs."""
