"""Exploration bonuses, self-supervised encoders and world models as TorchRL parts."""

import sys

from trl_explore._moved import MovedModules

sys.meta_path.insert(0, MovedModules())
