"""The PPO recipe's networks, rewards and minibatches, made from its config."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.envs import Compose, EnvBase, InitTracker

from trl_explore.envs import Labyrinth
from trl_explore.modules import ActorCritic, PolicyActor, heads_for, learned_encoder
from trl_explore.modules.head import init_orthogonal
from trl_explore.objectives import RewardStream
from trl_explore.recipes.configs.ppo_bonus.schema import PPOConfig
from trl_explore.recipes.parts.bonuses import bonuses_in, make_bonuses, streams_and_factors
from trl_explore.recipes.parts.encoders import own_encoder
from trl_explore.recipes.parts.envs import make_env
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.random_play import standardize_on_random_play
from trl_explore.recipes.parts.units import (
    normalized,
    observed_spec,
    reward_scales,
    with_reward_scale,
)
from trl_explore.runs import Accelerator, Agent
from trl_explore.runs.actors.worker import Acting
from trl_explore.transforms import AgentMemory, IntrinsicReward, MixRewards
from trl_explore.transforms.keys import action_mask_key, gates_of


class PPONetworks(nn.ModuleDict):
    """The policy with its values, and the bonuses."""

    actor_critic: ActorCritic
    bonus: IntrinsicReward


def make_networks(cfg: PPOConfig, env: EnvBase, *, standardize: bool) -> PPONetworks:
    sizes, spec = cfg.network, observed_spec(env)
    encoder: nn.Module | None = own_encoder(sizes, "network", env)
    if encoder is None:
        with as_setting_error("network.layers"):
            encoder = learned_encoder(
                spec,
                sizes.input_size,
                hidden_size=sizes.input_size,
                layers=sizes.layers,
                lookup=True,
                presence=sizes.presence,
                layer_norm=sizes.layer_norm,
            )
        init_orthogonal(encoder)
    encoder = normalized(encoder, env)
    if standardize:
        standardize_on_random_play(encoder, env)
    with as_setting_error("env.id"):
        heads = heads_for(env.action_spec_unbatched, gates_of(env))
    network = ActorCritic(
        encoder,
        heads,
        hidden_size=sizes.hidden_size if sizes.recurrent else 0,
        head_size=sizes.head_size,
        num_values=cfg.learner.value_heads if cfg.bonus.scales else 1,
        action_mask_key=action_mask_key(env),
    )
    bonuses = make_bonuses(cfg.bonus, env, cfg.encoder.layers, cfg.encoder.size)
    return PPONetworks({"actor_critic": with_reward_scale(cfg, network.to(env.device)), **bonuses})


def with_memory(cfg: PPOConfig, env: EnvBase) -> EnvBase:
    recurrent = cfg.network.recurrent
    return env.append_transform(
        AgentMemory(cfg.network.hidden_size) if recurrent else InitTracker()
    )


def make_acting(cfg: PPOConfig, accelerator: Accelerator) -> Acting:
    """Return a remote actor's parts. It needs no bonus, since the learner scores whole rollouts."""
    env = make_env(cfg, accelerator.device, joint_actions=False, quiet=True)
    network = make_networks(cfg, env, standardize=False).actor_critic
    return Acting(with_memory(cfg, env), PolicyActor(network), network)


def make_agent(cfg: PPOConfig, device: torch.device, networks: PPONetworks | None = None) -> Agent:
    """Return the agent that evaluation plays. Without ``networks`` it gets untrained ones."""
    env = make_env(cfg, device, for_eval=True, joint_actions=False)
    networks = networks or make_networks(cfg, env, standardize=False)
    if isinstance(env, Labyrinth) and bonuses_in(networks):  # For the picture of its route.
        shown = networks.bonus.clone()
        shown.update_stats = False
        env = env.append_transform(shown)
    policy = PolicyActor(networks.actor_critic, greedy=cfg.eval.greedy)
    return Agent(policy, with_memory(cfg, env), networks, functools.partial(with_memory, cfg))


def make_rewards(
    cfg: PPOConfig, bonuses: list[IntrinsicReward], networks: nn.Module | None = None
) -> tuple[Compose, list[RewardStream]]:
    """Return what writes each value head's reward into a rollout, and those streams."""
    learner, (bonus_keys, factors) = cfg.learner, streams_and_factors(cfg, bonuses)
    of_the_task: Any = {"clip_streams": cfg.env.clip_streams, "scales": reward_scales(networks)}
    if learner.value_heads == 1 or not bonuses:
        weights = {"reward": learner.extrinsic_weight} | dict.fromkeys(bonus_keys, 1.0)
        mix = MixRewards(weights, clip=learner.clip_total, factors=factors, **of_the_task)
        return Compose(mix), [RewardStream("total_reward", learner.gamma)]
    mixes = (
        MixRewards(["reward"], "task_reward", **of_the_task),
        MixRewards(bonus_keys, "bonus_reward", factors=factors),
    )
    # With nothing to value, the second head's own errors would still move the advantages.
    weight = float(any(x for name, x in cfg.bonus.scales.items() if name != cfg.bonus.times))
    return Compose(*mixes), [
        RewardStream("task_reward", learner.gamma, learner.extrinsic_weight),
        RewardStream("bonus_reward", learner.bonus_gamma, weight, episodic=learner.bonus_episodic),
    ]


def minibatches(cfg: PPOConfig, rollout: TensorDictBase) -> Iterator[TensorDictBase]:
    """Cut a rollout into chunks, and deal them out at random, once for each epoch."""
    chunks = rollout.reshape(-1, cfg.learner.chunk_steps)
    # A reset changes the order of a rollout's keys, and the update would be compiled again.
    columns = {key: chunks.get(key) for key in sorted(chunks.keys(True, True), key=str)}
    device = chunks["action"].device  # A rollout from a GPU names no device of its own.
    for _ in range(cfg.learner.epochs):
        if device.type == "cpu":
            order = torch.randperm(len(chunks), device=device)
        else:  # torch does not promise that a CUDA graph can hold `randperm`.
            order = torch.rand(len(chunks), device=device).argsort()
        for rows in order.chunk(cfg.learner.minibatches):
            values = {key: column.index_select(0, rows) for key, column in columns.items()}
            yield TensorDict(values, [len(rows), chunks.shape[1]], device)
