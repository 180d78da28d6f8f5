"""Bonuses, embeddings, augmentations, and the normalising and mixing of rewards."""

from trl_explore.transforms.augmentations import (
    Augmentation,
    RandomCrop,
    RandomIntensity,
    RandomShift,
)
from trl_explore.transforms.counts import EpisodicCountReward
from trl_explore.transforms.cpc import CPCReward
from trl_explore.transforms.disagreement import DisagreementReward
from trl_explore.transforms.distillation import Distillation, NovelDReward, RNDReward
from trl_explore.transforms.dynamics import E3BReward, ICMReward, RIDEReward
from trl_explore.transforms.embedding import CPCTransform, EmbeddingTransform
from trl_explore.transforms.episodic import EpisodicReward
from trl_explore.transforms.influence import SocialInfluenceReward
from trl_explore.transforms.intrinsic import BonusStep, IntrinsicReward
from trl_explore.transforms.latent_ode import LatentODEReward, LatentTracker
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
    "Augmentation",
    "BonusStep",
    "CPCReward",
    "CPCTransform",
    "CountsVisits",
    "DisagreementReward",
    "Distillation",
    "E3BReward",
    "EmbeddingTransform",
    "EpisodicCountReward",
    "EpisodicReward",
    "ICMReward",
    "IntrinsicReward",
    "LatentODEReward",
    "LatentTracker",
    "LatentWorldModelReward",
    "MeanStdNormalizer",
    "MixRewards",
    "NovelDReward",
    "RIDEReward",
    "RNDReward",
    "RandomCrop",
    "RandomIntensity",
    "RandomShift",
    "ReturnNormalizer",
    "RewardNormalizer",
    "RunningMoments",
    "SocialInfluenceReward",
]
