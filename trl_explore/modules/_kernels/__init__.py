"""Fused loops with hand-written gradients: in C++, and in plain torch."""
