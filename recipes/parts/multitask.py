"""The multi-task recipe's envs, networks and scores, made from its config."""

import copy
import math
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.envs import EnvBase

from trl_explore.envs import TaskBatch
from trl_explore.modules import MultiTaskQNetwork, QActor
from trl_explore.recipes.configs.multitask_dqn.schema import MultiTaskConfig as Config
from trl_explore.recipes.parts.encoders import own_encoder
from trl_explore.recipes.parts.envs import make_env, stack_frames
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.units import observed_spec, with_reward_scale
from trl_explore.recipes.parts.warm_start import has_checkpoint
from trl_explore.runs import Agent, evaluate, say
from trl_explore.runs.files import as_path
from trl_explore.runs.states import randomness_set_aside
from trl_explore.runs.weights import load_weights, read_weights, renamed
from trl_explore.transforms import NormalizedEncoder, ObservationView
from trl_explore.transforms.keys import action_mask_key


class MultiTaskNetworks(nn.ModuleDict):
    """The Q-network, and if its middle is shared a place for the best one."""

    q_network: MultiTaskQNetwork
    best_shared: nn.Module


def make_tasks(cfg: Config, device: torch.device, eval_episodes: int | None = None) -> EnvBase:
    """Return the training envs, or given the episodes of each task, envs to evaluate in."""
    tasks = {}
    for place, name in enumerate(cfg.task_ids):
        own = cfg.task(place)
        if hasattr(own.env, "frame_stack"):  # They are stacked once the tasks are joined.
            own.env.frame_stack = 1
        if eval_episodes is not None:
            limit = cfg.eval.max_steps or (own.env.max_steps if cfg.env.name != "atari" else None)
            own.eval = replace(cfg.eval, episodes=eval_episodes, max_steps=limit)
            own.env.num_envs = max(own.env.num_envs, 8)
        tasks[name] = make_env(own, device, for_eval=eval_episodes is not None, join=True)
    with as_setting_error("env.id"):
        return stack_frames(TaskBatch(tasks), getattr(cfg.env, "frame_stack", 1))


def make_networks(cfg: Config, env: EnvBase) -> MultiTaskNetworks:
    sizes, base = cfg.network, getattr(env, "base_env", env)
    envs = base.tasks.values() if env is base else [env] * cfg.num_tasks
    own = [x for task in envs if (x := own_encoder(sizes, "network", task))]
    with as_setting_error("network.encoder" if own else "network.layers"):
        network = MultiTaskQNetwork.from_specs(
            [observed_spec(task) for task in envs],
            base.num_actions,
            input_size=sizes.input_size,
            shared_sizes=torch.tensor(sizes.shared_sizes).flatten().tolist(),
            activation=cast(Any, sizes.activation),
            layers=sizes.layers,
            share=sizes.share,
            encoders=own or None,
        )
    network.action_mask_key = action_mask_key(env)
    for place, block in enumerate(network.inputs):
        # It sees the joint observation, whose padding stays zero.
        view = ObservationView(env.full_observation_spec_unbatched["observation"])
        if getattr(cfg.env, "normalize_observations", False) and view.standardizes:
            network.inputs[place] = NormalizedEncoder(view, block)
    with_reward_scale(cfg, network, tasks=cfg.num_tasks)
    best = {"best_shared": copy.deepcopy(network.shared)} if sizes.share else {}
    return MultiTaskNetworks({"q_network": network, **best}).to(env.device)


def load_shared(cfg: Config, networks: MultiTaskNetworks) -> None:
    """Apply ``shared.load``. Call it before making the loss, so the target network has it too."""
    if cfg.shared.load is None or has_checkpoint(cfg):
        return
    with as_setting_error(f"shared.load={cfg.shared.load}"):
        saved = renamed(read_weights(as_path(cfg.shared.load)), {"best_shared": "shared"})
        if not saved:
            raise ValueError("It has no shared block: name a run of multitask_dqn that shares.")
        load_weights(networks.q_network, saved, ["shared"])
    networks.best_shared.load_state_dict(networks.q_network.shared.state_dict())
    say(f"The shared block begins as the best of {cfg.shared.load}.")


def discounts(cfg: Config, rows: int, device: torch.device) -> torch.Tensor:
    """Return the discount of each of ``rows``, which are the tasks in turn."""
    gammas = torch.tensor(cfg.for_each_task(cfg.learner.gamma), dtype=torch.float32, device=device)
    return gammas.repeat(rows // cfg.num_tasks)


def make_agent(
    cfg: Config,
    device: torch.device,
    networks: MultiTaskNetworks | None = None,
    episodes: int | None = None,
) -> Agent:
    """Return the agent that evaluation plays. The tasks share ``eval.episodes``."""
    env = make_tasks(cfg, device, episodes or math.ceil(cfg.eval.episodes / cfg.num_tasks))
    networks = networks or make_networks(cfg, env)
    policy = QActor(networks.q_network, cfg.eval.epsilon, in_keys=["observation", "task"])
    return Agent(policy, env, networks, lambda x: x, discounts(cfg, env.batch_size[0], device))


def score_tasks(cfg: Config, device: torch.device, networks: MultiTaskNetworks) -> TensorDict:
    """Return each task's score on fresh episodes."""
    with randomness_set_aside():
        agent = make_agent(cfg, device, networks, cfg.score.episodes)
        with closing(agent.env):
            gamma = agent.gamma if cfg.score.discounted else None
            episodes = cfg.score.episodes * cfg.num_tasks
            played = evaluate(agent.env, agent.policy, episodes, gamma, record=False)
    scores = played.returns if played.discounted is None else played.discounted
    return TensorDict({f"score_{name}": scores[own].mean() for name, own in played.tasks.items()})
