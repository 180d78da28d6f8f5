"""Exploration bonuses, self-supervised encoders and world models as TorchRL parts."""
