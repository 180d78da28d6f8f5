"""Bonuses, and the transforms that normalise, mix and remember rewards."""

from trl_explore.transforms.intrinsic import BonusStep, IntrinsicReward
from trl_explore.transforms.memory import AgentMemory
from trl_explore.transforms.mix import MixRewards
from trl_explore.transforms.normalizers import (
    MeanStdNormalizer,
    ReturnNormalizer,
    RewardNormalizer,
    RunningMoments,
)
from trl_explore.transforms.world_model import LatentWorldModelReward

__all__ = [
    "AgentMemory",
    "BonusStep",
    "IntrinsicReward",
    "LatentWorldModelReward",
    "MeanStdNormalizer",
    "MixRewards",
    "ReturnNormalizer",
    "RewardNormalizer",
    "RunningMoments",
]
