"""Prioritized double DQN (Mnih et al. 2015; van Hasselt et al. 2016; Schaul et al. 2016).

python recipes/dqn.py                                             # CartPole-v1
python recipes/dqn.py replay.alpha=0 learner.double=false learner.n_step=1
python recipes/dqn.py actor.exploration=boltzmann learner.target_every=1 learner.tau=0.01
python recipes/dqn.py env.id=MountainCar-v0 bonus=rnd
python recipes/dqn.py env=atari env.id=Pong
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.envs import EnvBase

from trl_explore.data import SequenceReplayBuffer
from trl_explore.modules import QActor, QNetwork
from trl_explore.objectives import NStepDQNLoss
from trl_explore.recipes import launch
from trl_explore.recipes.common import (
    USUAL_ENVS,
    BaseAgent,
    BonusChoices,
    BonusConfig,
    BonusLayersConfig,
    ConvNetworkConfig,
    EnvConfig,
    EpsilonEvalConfig,
    OverlapConfig,
    PrefetchingConfig,
    RunConfig,
    Training,
    as_setting_error,
    bonus_losses_and_rates,
    choice,
    clipping_setting,
    convolutions_in,
    count,
    dimension,
    env_choice,
    eps_setting,
    fraction,
    make_bonuses,
    make_scorers,
    normalized,
    num_actions,
    optimizer_keys,
    reinitialize,
    scored_example,
    section,
    setting,
    standardize_on_random_play,
    standardize_setting,
    with_reward_scale,
)
from trl_explore.runs import OPTIMIZERS, GraphCollector, GraphReplay, Optimizer, Pace, Polyak, ramp
from trl_explore.transforms import EpisodeStarts, IntrinsicReward, action_mask_key

_MOST_BYTES_AT_ONCE = 2**22


@dataclass
class NetworkConfig(ConvNetworkConfig):
    hidden_sizes: list[int] = setting([128, 128], "widths of the hidden layers", main=True)
    standardize: bool = standardize_setting(False)
    max_pool: bool = setting(
        False, "for images: keep only each channel's maximum", only="network.encoder=null"
    )


@dataclass
class ActorConfig(OverlapConfig):
    exploration: str = setting(
        "epsilon", "how actions are sampled in training", choices=("epsilon", "boltzmann")
    )
    epsilon_start: float = fraction(
        1.0, "initial probability of a random action", only="actor.exploration=epsilon"
    )
    epsilon_end: float = fraction(
        0.05, "final probability of a random action", only="actor.exploration=epsilon"
    )
    temperature_start: float = setting(
        1.0, "boltzmann: initial temperature", low=0, only="actor.exploration=boltzmann"
    )
    temperature_end: float = setting(
        0.1, "boltzmann: final temperature", low=0, only="actor.exploration=boltzmann"
    )
    decay_frames: int = count(20_000, "frames over which exploration decays, after the warm-up")

    def explore(self, actor: QActor, frames: int, *, is_trained: bool, envs: slice) -> None:
        """Set the exploration for ``frames`` after the warm-up, which is random if untrained."""
        progress = frames / self.decay_frames
        epsilon = ramp(self.epsilon_start, self.epsilon_end, progress)
        if actor.temperature is not None:
            epsilon = 0.0
            actor.temperature[envs] = ramp(self.temperature_start, self.temperature_end, progress)
        actor.epsilon[envs] = epsilon if is_trained or progress >= 0 else 1.0


@dataclass
class ReplayConfig(PrefetchingConfig):
    draw_together: int = setting(
        1, "prioritized: most batches sampled between priority updates", low=1
    )
    batch_size: int = dimension(64, "transitions in a batch", main=True)
    alpha: float = setting(0.6, "priority exponent; 0: uniform replay", low=0)
    beta: float = fraction(0.4, "initial importance exponent")
    final_beta: float = fraction(1.0, "final importance exponent")
    eps: float = setting(0.01, "added to each priority", above=0)
    new_priority: str = setting(
        "max",
        "a new transition's priority: the largest so far, or its TD error",
        choices=("max", "td_error"),
    )


@dataclass
class LearnerConfig:
    frames_per_update: float = setting(4, "steps collected for each update", above=0, main=True)
    gamma: float = fraction(0.99, "the discount factor", main=True)
    n_step: int = dimension(1, "number of rewards in an n-step target", main=True)
    double: bool = setting(True, "whether the online network picks the next action")
    distance: str = setting("huber", "the loss on a TD error", choices=("huber", "squared"))
    target_every: int = setting(100, "learner updates between updates of the target network", low=1)
    tau: float = setting(1.0, "the target network's Polyak rate; 1: a hard copy", above=0, high=1)
    optimizer: str = setting("adam", "the optimiser", choices=OPTIMIZERS)
    lr: float = setting(1e-3, "the Q-network's learning rate", low=0, main=True)
    final_lr_factor: float = fraction(1.0, "the learning rate decays linearly to this share")
    lr_decay_frames: int | None = count(
        None, "frames over which the learning rates decay; null: total_frames"
    )
    optimizer_eps: float = eps_setting(1e-8)
    max_grad_norm: float | None = clipping_setting(None)


@dataclass
class QLearningConfig(RunConfig):
    """The keys that ``curl_dqn`` and ``multitask_dqn`` have too."""

    eval: EpsilonEvalConfig = section(EpsilonEvalConfig)
    network: NetworkConfig = section(NetworkConfig)
    actor: ActorConfig = section(ActorConfig)
    replay: ReplayConfig = section(ReplayConfig)
    learner: LearnerConfig = section(LearnerConfig)

    @property
    def num_tasks(self) -> int:
        return 1

    def task(self, place: int) -> Self:
        """Return this config as that of one task alone."""
        return self

    def check_together(self) -> None:
        super().check_together()
        self.replay.check_holds(self.learner.n_step, "learner.n_step", self.env.num_envs)
        self.replay.check_warms_up(self.total_frames, self.num_tasks)


@dataclass
class ReplayedBonusConfig(BonusConfig):
    max_grad_norm: float | None = clipping_setting(40.0)
    batch_size: int = dimension(16, "sequences in a batch that trains the bonus", main=True)
    length: int = dimension(8, "steps in each of those sequences")
    update_every: int = setting(4, "learner updates for each update of the bonus", low=1)


@dataclass
class Config(QLearningConfig):
    TUNED = "dqn"

    env: EnvConfig = env_choice("gym", *USUAL_ENVS, "catch", "windy", "acrobot")
    bonus: ReplayedBonusConfig = choice("none", BonusChoices(ReplayedBonusConfig))
    encoder: BonusLayersConfig = section(BonusLayersConfig)

    def check_together(self) -> None:
        super().check_together()
        if self.bonus.scales:
            self.replay.check_holds(self.bonus.length, "bonus.length", self.env.num_envs)


class Agent(BaseAgent):
    """The Q-network, and any bonuses."""

    q_network: QNetwork

    def __init__(self, cfg: QLearningConfig, env: EnvBase) -> None:
        super().__init__(cfg, env)
        actions, sizes = num_actions(cfg, env, "DQN"), cfg.network
        width = (sizes.hidden_sizes or [128])[0]
        encoder = sizes.build_encoder(env, None, hidden_size=width, flatten="lone")
        for convolutions in convolutions_in(encoder) if sizes.max_pool else ():
            convolutions.end_in_max_pool()
        encoder = normalized(encoder, env, sizes.observation_keys)
        if sizes.standardize:
            standardize_on_random_play(encoder, env)
        with as_setting_error("network.hidden_sizes"):
            network = QNetwork(
                encoder, actions, sizes.hidden_sizes, action_mask_key=action_mask_key(env)
            )
        self.q_network = with_reward_scale(cfg.env, network.to(env.device))
        if hasattr(cfg, "bonus"):
            self.update(make_bonuses(cfg.bonus, env, cast(Config, cfg).encoder))

    def evaluation_policy(self, env: EnvBase) -> QActor:
        return QActor(self.q_network, self.cfg.eval.epsilon)


def make_q_loss(cfg: QLearningConfig, network: nn.Module, **options: Any) -> NStepDQNLoss:
    learner = cfg.learner
    options = {x: getattr(learner, x) for x in ("gamma", "double", "distance")} | options
    loss = NStepDQNLoss(network, **options)
    loss.set_keys(reward="total_reward")
    return loss.to(next(network.parameters()).device)


def make_buffer(
    cfg: QLearningConfig, env: EnvBase, bonuses: list[IntrinsicReward], **options: Any
) -> SequenceReplayBuffer:
    """Return a buffer in which every step begins a window of ``n_step`` steps."""
    replay, example = cfg.replay, scored_example(env, bonuses)
    # A step's own length, where there is one, sets its discount.
    step_keys = ["action", ("next", "reward"), *([("next", "elapsed")] * ("elapsed" in example))]
    return replay.build(
        env,
        example,
        cfg.num_tasks,
        unroll=1,
        lookahead=cfg.learner.n_step - 1,
        alpha=replay.alpha,
        eps=replay.eps,
        batch_size=replay.batch_size if replay.prefetch else None,
        state_keys=[key for bonus in bonuses for key in bonus.state_keys],
        step_keys=[*step_keys, *(key for bonus in bonuses for key in bonus.step_keys)],
        **options,
    )


def _drawn_together(cfg: QLearningConfig, env: EnvBase) -> int:
    """Uniform samples do not depend on the updates between them, so many are made at once."""
    if cfg.replay.alpha or cfg.replay.prefetch:
        return 1 if cfg.replay.prefetch else cfg.replay.draw_together
    step = TensorDict(seen=env.full_observation_spec_unbatched["observation"].zero())
    window_bytes = 2 * cfg.learner.n_step * step.bytes()
    return max(1, _MOST_BYTES_AT_ONCE // (cfg.replay.batch_size * window_bytes))


class QLearning:
    """The loop of all three DQN recipes. In the envs and in a batch, any tasks take turns.

    Args:
        run: has adopted an agent with a ``q_network``.
        env: the training env, with ``EpisodeStarts``.
        buffer: from :func:`make_buffer`, or with several tasks one for each in :class:`InTurn`.
        q_loss: its ``td_error`` is the priority.
        prepare: gives a batch its rewards, and anything else that the loss reads.
        trained: the networks that ``q_loss`` trains.
        before_update: is called before each update.
        **options: those of :class:`GraphReplay`.
    """

    def __init__(
        self,
        run: Training,
        env: EnvBase,
        buffer: Any,
        q_loss: NStepDQNLoss,
        prepare: Callable[[TensorDictBase], TensorDictBase],
        trained: list[nn.Module],
        before_update: Callable[[], None] = lambda: None,
        **options: Any,
    ) -> None:
        self.run, self.cfg, self.buffer = run, cast(QLearningConfig, run.cfg), buffer
        cfg, learner = self.cfg, self.cfg.learner

        def objective(batch: TensorDictBase) -> TensorDictBase:
            return q_loss(prepare(batch)).set("priority", batch["td_error"][:, 0])

        rates = dict.fromkeys(trained, learner.lr)
        self.optimizer = Optimizer(rates, kind=learner.optimizer, **optimizer_keys(learner))
        options |= {"batch_size": cfg.replay.batch_size * cfg.num_tasks}
        options |= {"together": _drawn_together(cfg, env)}
        self.learning = GraphReplay(buffer, run.accelerator, objective, self.optimizer, **options)
        self.target, ones = Polyak(q_loss, learner.tau), torch.ones(env.batch_size)
        temperature = ones if cfg.actor.exploration == "boltzmann" else None
        self.actor = QActor(run.agent["q_network"], ones, temperature)
        steps = cfg.actor.steps_per_turn
        self.collector = GraphCollector(env, self.actor, run.accelerator, steps, cfg.total_frames)
        self.before_update, self.take = before_update, run.overlapping(self._take, env, cfg.actor)
        self.pace = Pace(cfg.replay.warmup_frames, learner.frames_per_update)
        self.units = run.units(torch.tensor(learner.gamma).double().max().item(), cfg.num_tasks)
        run.track(optimizer=self.optimizer, replay=buffer)
        run.track(target_network=q_loss.target_value_network_params)

    def explore(self) -> None:
        """Set each task's exploration for the frames so far."""
        cfg, is_trained = self.cfg, "q_network" in self.run.loaded
        frames = self.run.frames // cfg.num_tasks - cfg.replay.warmup_frames
        for place in range(cfg.num_tasks):
            own = slice(place, None, cfg.num_tasks)
            cfg.task(place).actor.explore(self.actor, frames, is_trained=is_trained, envs=own)

    def learn_from(self, rollout: TensorDictBase, frozen: nn.Module | None = None) -> None:
        """Store a rollout, and take the updates that are due. They leave ``frozen`` alone."""
        run, replay, learner = self.run, self.cfg.replay, self.cfg.learner
        self.units.update(rollout)
        new_windows = self.learning.extend(rollout)
        self.buffer.sampler.beta = ramp(replay.beta, replay.final_beta, run.fraction_done)
        if replay.alpha and replay.new_priority == "td_error":
            for scores in self.learning.prioritize(new_windows):
                run.checked(scores)
        progress = run.frames / (learner.lr_decay_frames or self.cfg.total_frames)
        self.optimizer.decay(ramp(1, learner.final_lr_factor, progress), frozen=frozen)
        added = rollout.numel() // self.cfg.num_tasks
        self.take(self.pace.updates_due(self.buffer.write_count, added))
        self.explore()

    def _take(self, count: int) -> None:
        run, updates = self.run, self.learning.updates(count)
        for _ in range(count if len(self.buffer) else 0):  # A resume may have left replay out.
            self.before_update()
            run.log(next(updates))
            run.updates += 1
            if run.updates % self.cfg.learner.target_every == 0:
                self.target.step()


def train(cfg: Config) -> dict[str, Any]:
    run = Training(cfg)

    # The env and the networks.
    env = Agent.make_env(cfg, run.device)
    run.adopt(agent := Agent(cfg, env))
    network, bonuses, scorers = agent.q_network, agent.bonuses, make_scorers(agent.bonuses)
    add_bonuses, mix = run.following(scorers), agent.reward_mix(bonuses)
    balance = run.balance(cfg.bonus, [mix], "q_network")

    # The losses. Each sample's bonus is scored again, with the present weights.
    def with_rewards(batch: TensorDictBase) -> TensorDictBase:
        for bonus in bonuses:
            bonus(batch)
        return mix(batch)

    def bonus_objective(sequences: TensorDictBase) -> TensorDictBase:
        return TensorDict({k: x for loss in bonus_losses for k, x in loss(sequences).items()})

    q_loss, bonus_optimizer = make_q_loss(cfg, network), None
    bonus_losses, bonus_rates = bonus_losses_and_rates(bonuses, cfg.bonus.lr)
    if bonus_rates:
        bonus_optimizer = Optimizer(bonus_rates, **optimizer_keys(cfg.bonus))
        update_bonuses = run.accelerator.update(bonus_objective, bonus_optimizer)
        run.track(bonus_optimizer=bonus_optimizer)

    def train_bonuses() -> None:
        if bonus_rates and run.updates % cfg.bonus.update_every == 0:
            run.log(update_bonuses(buffer.sample_sequences(cfg.bonus.batch_size, cfg.bonus.length)))

    # The loop.
    env = env.append_transform(EpisodeStarts())
    buffer = make_buffer(cfg, env, bonuses)
    q_learning = QLearning(run, env, buffer, q_loss, with_rewards, [network], train_bonuses)
    with run.collecting(q_learning.collector):
        q_learning.explore()
        for rollout in run.rollouts(add_bonuses):
            if bonuses and run.just_passed(cfg.bonus.reinit_at):
                reinitialize(scorers, bonus_optimizer)
            run.log(balance.update(rollout, run.fraction_done))
            q_learning.learn_from(rollout)
        return run.finish()


if __name__ == "__main__":
    launch(__name__)
