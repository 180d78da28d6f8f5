"""What the scripts share: blocks of keys that build their own objects, and a run's set-up."""

from trl_explore.recipes.common.actors import (
    COLLECTORS,
    CollectorConfig,
    OffPolicyCollectorConfig,
    make_collector,
    make_learners_env,
)
from trl_explore.recipes.common.agent import BaseAgent, num_actions, refuse_action_masks
from trl_explore.recipes.common.bonus_config import (
    BonusChoices,
    BonusConfig,
    BonusLayersConfig,
    bonus_class,
)
from trl_explore.recipes.common.bonuses import (
    bonus_losses_and_rates,
    make_bonuses,
    make_scorers,
    reinitialize,
    scored_example,
    self_supervised_encoder,
    streams_and_factors,
    trained_parts,
    with_the_bonuses_view,
)
from trl_explore.recipes.common.config import (
    OWN_ENVS,
    USUAL_ENVS,
    EpsilonEvalConfig,
    EvalConfig,
    OverlapConfig,
    RunConfig,
    TurnConfig,
    env_choice,
)
from trl_explore.recipes.common.encoders import ENCODERS, EncoderConfig
from trl_explore.recipes.common.envs import EnvConfig, Role
from trl_explore.recipes.common.networks import (
    ConvNetworkConfig,
    EncoderChoice,
    clipping_setting,
    convolutions_in,
    eps_setting,
    has_large_image,
    optimizer_keys,
    standardize_setting,
)
from trl_explore.recipes.common.pretrained import load_encoder, take_sizes_of_loaded
from trl_explore.recipes.common.replay import CuriousReplayConfig, PrefetchingConfig, StorageConfig
from trl_explore.recipes.common.settings import (
    as_setting_error,
    by_name,
    choice,
    count,
    dimension,
    fraction,
    section,
    setting,
)
from trl_explore.recipes.common.training import Training
from trl_explore.recipes.common.units import (
    as_the_bonus_sees,
    normalized,
    observed_spec,
    random_play,
    random_policy,
    reward_scales,
    standardize_on_random_play,
    with_reward_scale,
)
