"""What the three DQN recipes make from the keys that they share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.data import SequenceReplayBuffer
from trl_explore.functional.nested import tensors_in
from trl_explore.modules import QActor, QNetwork, learned_encoder
from trl_explore.objectives import NStepDQNLoss
from trl_explore.recipes.configs.shared.network import optimizer_keys
from trl_explore.recipes.configs.shared.q_learning import QLearningConfig as Config
from trl_explore.recipes.parts.bonuses import bonuses_in
from trl_explore.recipes.parts.encoders import convolutions_in, own_encoder
from trl_explore.recipes.parts.envs import num_actions
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.random_play import standardize_on_random_play
from trl_explore.recipes.parts.replay import make_replay
from trl_explore.recipes.parts.units import normalized, observed_spec, with_reward_scale
from trl_explore.runs import Optimizer, Run
from trl_explore.runs.optimizer import ramp
from trl_explore.transforms import IntrinsicReward
from trl_explore.transforms.keys import action_mask_key

Buffers = Sequence[SequenceReplayBuffer]

_MOST_BYTES_AT_ONCE = 2**22


class DQNNetworks(nn.ModuleDict):
    """The Q-network, and any bonuses or CURL's heads."""

    q_network: QNetwork


def make_q_network(cfg: Config, env: EnvBase, *, standardize: bool) -> QNetwork:
    actions, sizes = num_actions(cfg, env, "DQN"), cfg.network
    own = own_encoder(sizes, "network", env)
    width = (sizes.hidden_sizes or [128])[0]
    with as_setting_error("network.layers"):
        encoder = own or learned_encoder(
            observed_spec(env),
            None,
            hidden_size=width,
            layers=sizes.layers,
            lookup=True,
            flatten="lone",
        )
    for convolutions in convolutions_in(encoder) if sizes.max_pool else ():
        convolutions.end_in_max_pool()
    encoder = normalized(encoder, env)
    if standardize:
        standardize_on_random_play(encoder, env)
    with as_setting_error("network.hidden_sizes"):
        network = QNetwork(
            encoder, actions, sizes.hidden_sizes, action_mask_key=action_mask_key(env)
        )
    return with_reward_scale(cfg, network.to(env.device))


def make_q_loss(cfg: Config, network: nn.Module, **options: Any) -> NStepDQNLoss:
    learner = cfg.learner
    options = {x: getattr(learner, x) for x in ("gamma", "double", "distance")} | options
    loss = NStepDQNLoss(network, **options)
    loss.set_keys(reward="total_reward")
    return loss.to(next(network.parameters()).device)


def make_optimizer(cfg: Config, rates: Mapping[nn.Module, float]) -> Optimizer:
    return Optimizer(rates, kind=cfg.learner.optimizer, **optimizer_keys(cfg.learner))


def lr_factor(cfg: Config, frames: int) -> float:
    learner = cfg.learner
    return ramp(1, learner.final_lr_factor, frames / (learner.lr_decay_frames or cfg.total_frames))


# Exploring.


def make_actor(cfg: Config, network: nn.Module, env: EnvBase) -> QActor:
    """Return an actor with settings for each env, which :func:`explore` fills in."""
    ones = torch.ones(env.batch_size)
    return QActor(network, ones, ones if cfg.actor.exploration == "boltzmann" else None)


def explore(
    cfg: Config, actor: QActor, frames: int, *, is_trained: bool, envs: slice = slice(None)
) -> None:
    """Set the exploration for after ``frames``. An untrained agent warms up at random."""
    keys = cfg.actor
    progress = (frames - cfg.replay.warmup_frames) / keys.decay_frames
    epsilon = ramp(keys.epsilon_start, keys.epsilon_end, progress)
    if actor.temperature is not None:
        epsilon = 0.0
        actor.temperature[envs] = ramp(keys.temperature_start, keys.temperature_end, progress)
    actor.epsilon[envs] = epsilon if is_trained or progress >= 0 else 1.0


# Replay.


def make_scorers(bonuses: Sequence[IntrinsicReward]) -> nn.ModuleList:
    """Return what follows the rollouts, to write the state and the factors that replay keeps.

    They share the bonuses' weights, and keep the envs' episodic memory out of ``weights.pt``.
    """
    scorers = [bonus.clone() for bonus in bonuses]
    for scorer in scorers:
        scorer.update_stats = False  # Rescoring on replay moves them.
    return nn.ModuleList(scorers)


def make_buffer(
    cfg: Config, env: EnvBase, bonuses: Sequence[IntrinsicReward] = (), **options: Any
) -> SequenceReplayBuffer:
    """Return a buffer in which every step begins a window of ``n_step`` steps."""
    replay, example = cfg.replay, env.fake_tensordict().unsqueeze(1)
    example["is_init"].fill_(True)
    for scorer in bonuses_in(make_scorers(bonuses)):
        scorer.follow(example)
    # A step's own length, where there is one, sets its discount.
    step_keys = ["action", ("next", "reward"), *([("next", "elapsed")] * ("elapsed" in example))]
    return make_replay(
        cfg,
        env,
        example[:, 0],
        cfg.num_tasks,
        unroll=1,
        lookahead=cfg.learner.n_step - 1,
        alpha=replay.alpha,
        eps=replay.eps,
        batch_size=replay.batch_size if replay.prefetch else None,
        state_keys=[key for bonus in bonuses for key in bonus.state_keys],
        step_keys=[*step_keys, *(k for x in bonuses for k in x.step_keys)],
        **options,
    )


def remember(
    cfg: Config,
    run: Run,
    buffers: Buffers,
    rollout: TensorDictBase,
    objective: Callable[[TensorDictBase], TensorDictBase],
) -> None:
    """Store a rollout, give its transitions their first priority, and anneal ``beta``."""
    replay, count = cfg.replay, len(buffers)
    for place, buffer in enumerate(buffers):
        new = buffer.extend(rollout[place::count] if count > 1 else rollout)  # The same in each.
        buffer.sampler.beta = ramp(replay.beta, replay.final_beta, run.fraction_done)
    if replay.alpha and replay.new_priority == "td_error" and len(new):
        for index in new.split(4 * replay.batch_size):
            batch = _in_turn([buffer[index] for buffer in buffers]).to(run.accelerator.device)
            with torch.no_grad():
                reprioritize(cfg, buffers, batch, run.checked(objective(batch))["td_error"])


def _in_turn(batches: list[TensorDictBase]) -> TensorDictBase:
    return torch.stack(batches, dim=1).flatten(0, 1) if len(batches) > 1 else batches[0]


def draw_together(cfg: Config, example: TensorDictBase | None) -> int:
    """Uniform samples do not depend on the updates between them, so many are made at once."""
    if cfg.replay.alpha or cfg.replay.prefetch or example is None:
        return 1 if cfg.replay.prefetch else cfg.replay.draw_together
    step_bytes = sum(entry[0].nbytes for entry in tensors_in(example["observation"]))
    window_bytes = 2 * cfg.learner.n_step * step_bytes
    return max(1, _MOST_BYTES_AT_ONCE // (cfg.replay.batch_size * window_bytes))


def replay_batches(
    cfg: Config, buffers: Buffers, count: int, learn: Callable[[TensorDictBase], Tensor]
) -> None:
    """Pass ``count`` batches to ``learn``, and the TD errors that it returns to replay.

    A batch's rows come from the buffers in turn.
    """
    size, together = cfg.replay.batch_size, draw_together(cfg, buffers[0].storage.example)
    for done in range(0, count, together):
        rows = _in_turn([buffer.sample(size * min(together, count - done)) for buffer in buffers])
        errors = [learn(x) for x in (rows.split(size * len(buffers)) if together > 1 else [rows])]
        reprioritize(cfg, buffers, rows, torch.cat(errors))


def reprioritize(cfg: Config, buffers: Buffers, batch: TensorDictBase, td_error: Tensor) -> None:
    """Give each buffer the errors of its own rows."""
    for place, buffer in enumerate(buffers if cfg.replay.alpha else ()):
        own = slice(place, None, len(buffers))
        buffer.update_priority(batch["index"][own, 0], td_error[own])
