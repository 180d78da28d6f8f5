"""Bonuses, and the transforms that normalise, mix and remember rewards."""

from trl_explore.transforms.counts import EpisodicCountReward
from trl_explore.transforms.disagreement import DisagreementReward
from trl_explore.transforms.distillation import Distillation, NovelDReward, RNDReward
from trl_explore.transforms.dynamics import E3BReward, ICMReward, RIDEReward
from trl_explore.transforms.episodic import EpisodicReward
from trl_explore.transforms.influence import SocialInfluenceReward
from trl_explore.transforms.intrinsic import BonusStep, IntrinsicReward
from trl_explore.transforms.memory import AgentMemory
from trl_explore.transforms.mix import MixRewards
from trl_explore.transforms.normalizers import (
    MeanStdNormalizer,
    ReturnNormalizer,
    RewardNormalizer,
    RunningMoments,
)
from trl_explore.transforms.visits import CountsVisits
from trl_explore.transforms.world_model import LatentWorldModelReward

__all__ = [
    "AgentMemory",
    "BonusStep",
    "CountsVisits",
    "DisagreementReward",
    "Distillation",
    "E3BReward",
    "EpisodicCountReward",
    "EpisodicReward",
    "ICMReward",
    "IntrinsicReward",
    "LatentWorldModelReward",
    "MeanStdNormalizer",
    "MixRewards",
    "NovelDReward",
    "RIDEReward",
    "RNDReward",
    "ReturnNormalizer",
    "RewardNormalizer",
    "RunningMoments",
    "SocialInfluenceReward",
]
