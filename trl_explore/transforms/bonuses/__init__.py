"""Exploration bonuses: two base classes, and a file for each method."""

from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.count import EpisodicCountReward
from trl_explore.transforms.bonuses.cpc import CPCReward
from trl_explore.transforms.bonuses.deir import DEIRReward
from trl_explore.transforms.bonuses.disagreement import DisagreementReward
from trl_explore.transforms.bonuses.e3b import E3BReward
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

# Short names, which a recipe takes in place of `module:Class`.
BONUSES: dict[str, type[IntrinsicReward]] = {
    "lwm": LatentWorldModelReward,
    "rnd": RNDReward,
    "ride": RIDEReward,
    "icm": ICMReward,
    "noveld": NovelDReward,
    "e3b": E3BReward,
    "etd": ETDReward,
    "deir": DEIRReward,
    "ngu": NGUReward,
    "re3": RE3Reward,
    "disagreement": DisagreementReward,
    "maxinfo": MaxInfoReward,
    "cpc": CPCReward,
    "ode": LatentODEReward,
    "count": EpisodicCountReward,
    "features": FeatureCountReward,
    "influence": SocialInfluenceReward,
}
