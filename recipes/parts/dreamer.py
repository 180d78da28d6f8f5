"""The Dreamer recipe's env, networks, losses and reports, made from its config."""

import functools
from dataclasses import fields
from pathlib import Path

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.envs import EnvBase
from torchrl.modules import symexp

from trl_explore.data import CuriousSampler, SequenceReplayBuffer
from trl_explore.envs import ChangingRoom
from trl_explore.envs.adapters.split_images import SplitImages
from trl_explore.modules import (
    DreamerActor,
    DreamerBehaviour,
    DreamerSizes,
    DreamerWorldModel,
    LatentEnsemble,
)
from trl_explore.modules.dreamer.world_model import VectorModel
from trl_explore.objectives import DreamerBehaviourLoss, DreamerModelLoss, dreamer_open_loop
from trl_explore.recipes.configs.curious_dreamer.schema import DreamerConfig as Config
from trl_explore.recipes.parts.envs import make_env, refuse_action_masks
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.random_play import random_play
from trl_explore.recipes.parts.replay import make_replay
from trl_explore.recipes.parts.units import with_reward_scale
from trl_explore.runs import Agent
from trl_explore.runs.plots import save_predictions_gif
from trl_explore.runs.states import randomness_set_aside
from trl_explore.transforms import AgentMemory

_CONTEXT = 5  # The steps that the model sees before it predicts.


class DreamerNetworks(nn.ModuleDict):
    """The last two are Plan2Explore's."""

    world: DreamerWorldModel
    task: DreamerBehaviour
    explorer: DreamerBehaviour
    ensemble: LatentEnsemble


def make_dreamer_env(
    cfg: Config, device: torch.device, *, for_eval: bool = False
) -> tuple[EnvBase, list[str]]:
    """Return the env, and the keys of its observations."""
    env = make_env(cfg, device, for_eval=for_eval)
    refuse_action_masks(cfg, env, "Dreamer")
    if (apart := SplitImages.of(env)) is None:
        return env, ["observation"]
    return env.append_transform(apart), apart.keys


def make_networks(cfg: Config, env: EnvBase, keys: list[str]) -> DreamerNetworks:
    sizes = DreamerSizes(**{x.name: getattr(cfg.model, x.name) for x in fields(DreamerSizes)})
    with as_setting_error("env"):
        world = DreamerWorldModel.from_env(env, sizes, keys)
    behaviour = functools.partial(DreamerBehaviour, world, actor_scale=cfg.model.actor_scale)
    networks = DreamerNetworks(
        {"world": with_reward_scale(cfg, world, most=1), "task": behaviour()}
    )
    if cfg.behaviour == "plan2explore":
        networks.explorer = behaviour(list(cfg.explore.weights))
        networks.ensemble = LatentEnsemble(world, cfg.explore.members)
    return networks


def standardize_vectors(world: DreamerWorldModel, env: EnvBase) -> None:
    vectors = {key: sense for key, sense in world.senses.items() if isinstance(sense, VectorModel)}
    if vectors:
        play = random_play(env)
        for key, sense in vectors.items():
            sense.standardize_on(play[world.observation_keys[key]])


def make_model_loss(cfg: Config, networks: DreamerNetworks) -> DreamerModelLoss:
    keys = ("observation_weight", "dynamics_weight", "representation_weight", "free_nats", "gamma")
    critic = networks.task.critics["reward"] if cfg.replay.name == "td" else None
    loss = DreamerModelLoss(
        networks.world, critic=critic, **{x: getattr(cfg.learner, x) for x in keys}
    )
    loss.set_keys(reward="total_reward")
    return loss


def make_behaviour_losses(
    cfg: Config, networks: DreamerNetworks
) -> dict[str, DreamerBehaviourLoss]:
    """Return each behaviour's loss, by the suffix of the metrics that it logs."""
    keys = ["horizon", "imagine_every", "gamma", "lmbda", "entropy_coeff", "tau"]
    keys += ["gradient", "continues"]
    world, options = networks.world, {key: getattr(cfg.learner, key) for key in keys}
    losses = {"": DreamerBehaviourLoss(world, networks.task, **options)}
    if "explorer" in networks:
        options |= {"weights": cfg.explore.weights, "ensemble": networks.ensemble}
        losses["_explorer"] = DreamerBehaviourLoss(world, networks.explorer, **options)
    return losses


def behaviour_rates(cfg: Config, networks: DreamerNetworks) -> dict[nn.Module, float]:
    rates: dict[nn.Module, float]
    rates = {networks.ensemble: cfg.explore.lr} if "ensemble" in networks else {}
    for behaviour in networks.values():
        if isinstance(behaviour, DreamerBehaviour):
            rates[behaviour.actor] = cfg.learner.actor_lr
            rates |= {x.online: cfg.learner.critic_lr for x in behaviour.critics.values()}
    return rates


def make_buffer(cfg: Config, env: EnvBase, keys: list[str]) -> SequenceReplayBuffer:
    """Return a buffer in which every step ends a window, and carries that window's priority."""
    return make_replay(
        cfg,
        env,
        burn_in=cfg.replay.length - 1,
        unroll=1,
        batch_size=cfg.replay.batch_size,
        sampler=CuriousSampler(**cfg.replay.curiosity()),
        observation_keys=keys,
        step_keys=["action", ("next", "reward")],
    )


def make_agent(cfg: Config, device: torch.device, networks: DreamerNetworks | None = None) -> Agent:
    """Return the task's behaviour, which samples its actions in evaluation too."""
    env, keys = make_dreamer_env(cfg, device, for_eval=True)
    networks = networks or make_networks(cfg, env, keys)

    def attach(other: EnvBase) -> EnvBase:
        return other.append_transform(AgentMemory(networks.world.sizes.state))

    return Agent(DreamerActor(networks.world, networks.task), attach(env), networks, attach)


def save_open_loop(world: DreamerWorldModel, buffer: SequenceReplayBuffer, folder: Path) -> None:
    """Draw the truth, the open-loop prediction and the error, for six windows of replay."""
    if len(buffer):
        windows = buffer[buffer.indices()[torch.linspace(0.5, 1, 6).mul(len(buffer) - 1).long()]]
        drawn = dreamer_open_loop(world, windows.to(world.two_hot.bins.device), _CONTEXT)
        for key, (truth, prediction) in drawn.items():
            save_predictions_gif(
                folder / f"predictions{key.removeprefix('observation').removeprefix('pixels')}.gif",
                truth,
                prediction,
                _CONTEXT,
            )


def new_object_error(world: DreamerWorldModel) -> TensorDictBase:
    """Return the squared error of the ball's plane, one step ahead, on held-out episodes.

    They are the same at every call. Predicting an empty room scores 1.
    """
    with randomness_set_aside():
        torch.manual_seed(2**62 + 1)  # No run has this seed.
        room = ChangingRoom(256, change_at=0, device=world.two_hot.bins.device)
        truth, prediction = dreamer_open_loop(world, room.rollout(_CONTEXT + 1), _CONTEXT)[
            "observation"
        ]
    error = (symexp(prediction) - symexp(truth)) * world.senses["observation"].scale.std
    ball = error[:, -1].chunk(2, -1)[1]
    return TensorDict(new_object_error=ball.square().sum(1).mean())
