"""Bonuses, embeddings, augmentations, and the normalising and mixing of rewards."""

from trl_explore.modules.standardizer import NormalizedEncoder, ObservationView, RunningMoments
from trl_explore.transforms.augmentations import (
    RandomCrop,
    RandomIntensity,
    RandomOverlay,
    RandomShift,
)
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.core import BonusStep, Option
from trl_explore.transforms.bonuses.count import EpisodicCountReward
from trl_explore.transforms.bonuses.cpc import CPCReward
from trl_explore.transforms.bonuses.deir import DEIRReward
from trl_explore.transforms.bonuses.disagreement import DisagreementReward
from trl_explore.transforms.bonuses.e3b import E3BReward
from trl_explore.transforms.bonuses.episodic import EpisodicReward
from trl_explore.transforms.bonuses.etd import ETDReward
from trl_explore.transforms.bonuses.features import FeatureCountReward
from trl_explore.transforms.bonuses.icm import ICMReward
from trl_explore.transforms.bonuses.influence import SocialInfluenceReward
from trl_explore.transforms.bonuses.lwm import LatentWorldModelReward
from trl_explore.transforms.bonuses.maxinfo import MaxInfoReward
from trl_explore.transforms.bonuses.ngu import NGUReward
from trl_explore.transforms.bonuses.noveld import NovelDReward
from trl_explore.transforms.bonuses.ode import LatentODEReward
from trl_explore.transforms.bonuses.re3 import RE3Reward
from trl_explore.transforms.bonuses.ride import RIDEReward
from trl_explore.transforms.bonuses.rnd import RNDReward
from trl_explore.transforms.embedding import CPCTransform, EmbeddingTransform
from trl_explore.transforms.keys import action_mask_key, gates_of
from trl_explore.transforms.networks import Sizes, embed_fixed
from trl_explore.transforms.normalizers import (
    MeanStdNormalizer,
    ReturnNormalizer,
    RewardScale,
)
from trl_explore.transforms.rewards import MixRewards, NStepReturns
from trl_explore.transforms.trackers import AgentMemory, EpisodeStarts, LatentTracker

__all__ = [
    "AgentMemory",
    "BonusStep",
    "CPCReward",
    "CPCTransform",
    "DEIRReward",
    "DisagreementReward",
    "E3BReward",
    "ETDReward",
    "EmbeddingTransform",
    "EpisodeStarts",
    "EpisodicCountReward",
    "EpisodicReward",
    "FeatureCountReward",
    "ICMReward",
    "IntrinsicReward",
    "LatentODEReward",
    "LatentTracker",
    "LatentWorldModelReward",
    "MaxInfoReward",
    "MeanStdNormalizer",
    "MixRewards",
    "NGUReward",
    "NStepReturns",
    "NormalizedEncoder",
    "NovelDReward",
    "ObservationView",
    "Option",
    "RE3Reward",
    "RIDEReward",
    "RNDReward",
    "RandomCrop",
    "RandomIntensity",
    "RandomOverlay",
    "RandomShift",
    "ReturnNormalizer",
    "RewardScale",
    "RunningMoments",
    "Sizes",
    "SocialInfluenceReward",
    "action_mask_key",
    "embed_fixed",
    "gates_of",
]
