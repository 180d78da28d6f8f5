"""The R2D2 recipe's network, env inputs, exploration and replay, made from its config."""

import functools
from typing import Any

import torch
from torch import nn
from torchrl.envs import EnvBase

from trl_explore.data import CuriousSampler, SequenceReplayBuffer
from trl_explore.modules import (
    RecurrentQActor,
    RecurrentQNetwork,
    epsilon_ladder,
    is_image_spec,
    learned_encoder,
)
from trl_explore.recipes.configs.r2d2_curiosity.schema import R2D2Config
from trl_explore.recipes.parts.bonuses import (
    bonuses_in,
    make_bonuses,
    make_mix,
    self_supervised_encoder,
)
from trl_explore.recipes.parts.encoders import convolutions_in, make_encoder, own_encoder
from trl_explore.recipes.parts.envs import make_env, num_actions
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.random_play import standardize_on_random_play
from trl_explore.recipes.parts.replay import make_replay
from trl_explore.recipes.parts.units import (
    as_the_bonus_sees,
    normalized,
    observed_spec,
    with_reward_scale,
)
from trl_explore.runs import Accelerator, Agent
from trl_explore.runs.actors.worker import Acting
from trl_explore.transforms import AgentMemory, IntrinsicReward
from trl_explore.transforms.keys import action_mask_key


class R2D2Networks(nn.ModuleDict):
    """The Q-network, the bonuses, and any heads of the encoder's loss."""

    q_network: RecurrentQNetwork


def make_networks(cfg: R2D2Config, env: EnvBase, *, standardize: bool) -> R2D2Networks:
    network = _make_q_network(cfg, env, standardize=standardize)
    start_state = "initial" if cfg.bonus.whole_windows else cfg.learner.start_state
    encoder, sizes = None, cfg.encoder
    if sizes.name != "auto":
        seen = as_the_bonus_sees(cfg.bonus, env)[0]
        encoder = make_encoder(sizes, seen, own_encoder(cfg.bonus, "bonus", seen))
    bonuses = make_bonuses(
        cfg.bonus, env, sizes.layers, sizes.size, encoder, start_state=start_state
    )
    _scale_pixels(cfg, self_supervised_encoder(list(bonuses.values())))
    return R2D2Networks({"q_network": network, **bonuses})


def _scale_pixels(cfg: R2D2Config, encoder: nn.Module | None) -> None:
    for convolutions in convolutions_in(encoder) if cfg.network.signed_pixels else ():
        convolutions.use_signed_pixels()


def _make_q_network(cfg: R2D2Config, env: EnvBase, *, standardize: bool) -> RecurrentQNetwork:
    actions, sizes = num_actions(cfg, env, "R2D2"), cfg.network
    own = own_encoder(sizes, "network", env)
    spec, width = observed_spec(env), sizes.input_size
    with as_setting_error("network.layers"):
        encoder = own or learned_encoder(
            spec, width, hidden_size=width, layers=sizes.layers, lookup=True, flatten="lone"
        )
    encoder = normalized(encoder, env)
    _scale_pixels(cfg, encoder)
    if standardize:
        standardize_on_random_play(encoder, env)
    network = RecurrentQNetwork(
        encoder,
        actions,
        input_size=None if is_image_spec(spec) else sizes.input_size,
        hidden_size=sizes.hidden_size,
        head_size=sizes.head_size,
        action_mask_key=action_mask_key(env),
    )
    return with_reward_scale(cfg, network.to(env.device))


def with_agent_inputs(
    cfg: R2D2Config,
    env: EnvBase,
    bonuses: list[IntrinsicReward],
    accelerator: Accelerator | None = None,
    networks: nn.Module | None = None,
) -> EnvBase:
    """The actor scores the bonus too, since the previous total reward is one of its inputs."""
    for bonus in bonuses:
        acting_bonus: Any = bonus.clone()  # Shares the weights and the statistics.
        acting_bonus.update_stats = False
        if accelerator is not None:
            accelerator.watch(acting_bonus)
            acting_bonus.score_step = accelerator.function(acting_bonus.score_step)
        env = env.append_transform(acting_bonus)
    env = env.append_transform(make_mix(cfg, bonuses, networks))
    return env.append_transform(AgentMemory(cfg.network.hidden_size, reward_key="total_reward"))


def make_acting(cfg: R2D2Config, accelerator: Accelerator) -> Acting:
    """Return a remote actor's parts. The learner sends their weights, statistics and epsilons."""
    env = make_env(cfg, accelerator.device, quiet=True)
    networks = make_networks(cfg, env, standardize=False)
    actor, bonuses = RecurrentQActor(networks.q_network, make_epsilon(cfg)), bonuses_in(networks)
    return Acting(
        with_agent_inputs(cfg, env, bonuses, accelerator, networks),
        actor,
        nn.ModuleList([actor, *bonuses]),
    )


def make_agent(
    cfg: R2D2Config, device: torch.device, networks: R2D2Networks | None = None
) -> Agent:
    """Return the agent that evaluation plays. Without ``networks`` it gets untrained ones."""
    env = make_env(cfg, device, for_eval=True)
    networks = networks or make_networks(cfg, env, standardize=False)
    attach = functools.partial(
        with_agent_inputs, cfg, bonuses=bonuses_in(networks), networks=networks
    )
    policy = RecurrentQActor(networks.q_network, cfg.eval.epsilon)
    return Agent(policy, attach(env), networks, attach)


def make_epsilon(cfg: R2D2Config) -> torch.Tensor:
    actor, envs = cfg.actor, cfg.env.num_envs
    if actor.epsilon is not None:
        return torch.full((envs,), actor.epsilon)
    return epsilon_ladder(envs, base=actor.ladder_base, spread=actor.ladder_spread)


def make_buffer(
    cfg: R2D2Config, env: EnvBase, bonuses: list[IntrinsicReward]
) -> SequenceReplayBuffer:
    replay = cfg.replay
    state_keys = ["prev_action", "prev_reward"]
    if cfg.learner.start_state == "stored":
        state_keys.append("recurrent_state")
    state_keys += [key for x in bonuses if x.start_state == "stored" for key in x.state_keys]
    return make_replay(
        cfg,
        env,
        burn_in=replay.burn_in,
        unroll=replay.unroll,
        lookahead=cfg.learner.n_step - 1,
        batch_size=replay.batch_size,
        alpha=replay.alpha,
        beta=replay.beta,
        sampler=None if replay.name == "prioritized" else CuriousSampler(**replay.curiosity()),
        state_keys=state_keys,
        step_keys=[
            "action",
            ("next", "reward"),
            *(key for bonus in bonuses for key in bonus.step_keys),
        ],
    )
