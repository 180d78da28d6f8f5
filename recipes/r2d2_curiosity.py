"""R2D2 with latent-world-model curiosity (Ermolov and Sebe 2020, arXiv:2010.02302).

python recipes/r2d2_curiosity.py                             # the 4x4 labyrinth
python recipes/r2d2_curiosity.py bonus=none                  # its control
python recipes/r2d2_curiosity.py env=atari env.id=Freeway
python recipes/r2d2_curiosity.py env=gym env.id=CartPole-v1
python recipes/r2d2_curiosity.py collector=ray collector.actors=4
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.data import CuriousSampler, SequenceReplayBuffer
from trl_explore.modules import (
    FlatEncoder,
    RecurrentQActor,
    RecurrentQNetwork,
    epsilon_ladder,
    is_image_spec,
)
from trl_explore.objectives import EncoderLoss, IntrinsicLoss, R2D2Loss
from trl_explore.recipes import launch
from trl_explore.recipes.common import (
    COLLECTORS,
    ENCODERS,
    BaseAgent,
    BonusChoices,
    BonusConfig,
    ConvNetworkConfig,
    CuriousReplayConfig,
    EncoderConfig,
    EpsilonEvalConfig,
    OffPolicyCollectorConfig,
    RunConfig,
    Training,
    TurnConfig,
    as_the_bonus_sees,
    by_name,
    choice,
    clipping_setting,
    convolutions_in,
    count,
    dimension,
    eps_setting,
    fraction,
    load_encoder,
    make_bonuses,
    make_collector,
    make_learners_env,
    make_scorers,
    normalized,
    num_actions,
    observed_spec,
    optimizer_keys,
    reinitialize,
    section,
    self_supervised_encoder,
    setting,
    standardize_on_random_play,
    standardize_setting,
    take_sizes_of_loaded,
    trained_parts,
    with_reward_scale,
    with_the_bonuses_view,
)
from trl_explore.runs import (
    Accelerator,
    Acting,
    GraphReplay,
    Optimizer,
    Pace,
    Polyak,
    SettingError,
    ramp,
    say,
)
from trl_explore.transforms import AgentMemory, IntrinsicReward, action_mask_key


@dataclass
class NetworkConfig(ConvNetworkConfig):
    input_size: int = dimension(32, "width of the layer before the GRU")
    hidden_size: int = dimension(128, "width of the GRU", main=True)
    head_size: int = dimension(128, "width of each dueling head")
    standardize: bool = standardize_setting(True)
    signed_pixels: bool = setting(
        False, "scale pixels to [-1, 1], for lwm's encoder too, unless they are standardised"
    )


@dataclass
class ActorConfig(TurnConfig):
    epsilon: float | None = fraction(
        None, "one epsilon for all envs; null: a different one for each"
    )
    ladder_base: float = fraction(0.4, "the first env's epsilon", only="actor.epsilon=null")
    ladder_spread: float = setting(
        7.0, "the last env's epsilon is ladder_base^(1 + this)", low=0, only="actor.epsilon=null"
    )

    def epsilons(self, envs: int) -> Tensor:
        if self.epsilon is not None:
            return torch.full((envs,), self.epsilon)
        return epsilon_ladder(envs, base=self.ladder_base, spread=self.ladder_spread)


@dataclass
class ReplayConfig(CuriousReplayConfig):
    burn_in: int = setting(
        4, "steps of a window that only warm up the recurrent state", low=0, main=True
    )
    unroll: int = dimension(16, "steps of a window that are learned from", main=True)
    batch_size: int = dimension(32, "windows in a batch", main=True)
    alpha: float = setting(
        0.9,
        "prioritized: the priority exponent; 0: uniform replay",
        low=0,
        only="replay=prioritized",
    )
    beta: float = fraction(0.6, "prioritized: the importance exponent", only="replay=prioritized")


@dataclass
class LearnerConfig:
    frames_per_update: float = setting(64, "steps collected for each update", above=0, main=True)
    gamma: float = fraction(0.99, "the discount factor", main=True)
    n_step: int = dimension(3, "number of rewards in an n-step target", main=True)
    start_state: str = setting(
        "stored", "the recurrent state that a window starts from", choices=("stored", "initial")
    )
    rescale: bool = setting(True, "learn values through R2D2's rescaling")
    tau: float = setting(0.05, "the target network's Polyak rate", above=0, high=1)
    lr: float = setting(1e-3, "the Q-network's learning rate", low=0, main=True)
    final_lr_factor: float = fraction(
        1.0, "learning rates decay linearly to this share of their first values"
    )
    optimizer_eps: float = eps_setting(1e-5)
    max_grad_norm: float | None = clipping_setting(40.0)


@dataclass
class PretrainedBonusConfig(BonusConfig):
    optimizer_eps: float = eps_setting(1e-5)
    max_grad_norm: float | None = clipping_setting(40.0)
    whole_windows: bool = setting(
        False, "start each window from the initial state, and train on its burn-in too"
    )
    sum_over_time: bool = setting(False, "sum the bonus's loss over a window, in place of the mean")
    pretrain_updates: int = count(100, "updates of the bonus after the warm-up", low=0)
    pretrain_batch_size: int = dimension(32, "sequences in a pretraining batch")
    pretrain_length: int = dimension(32, "steps in a pretraining sequence")


@dataclass
class BonusEncoderConfig(EncoderConfig):
    """What a bonus with ``needs_encoder_loss``, such as lwm, runs on.

    Other bonuses take only its layers. ``auto`` is ``wmse`` for images, and for anything else
    the observation itself.
    """

    optimizer_eps: float = eps_setting(1e-5)
    max_grad_norm: float | None = clipping_setting(40.0)
    update_every: int = setting(1, "learner updates for each encoder update", low=1)
    pretrain_updates: int = count(100, "encoder updates after the warm-up", low=0)
    load: str | None = setting(None, "a run folder to load the encoder and its sizes from")
    frozen: bool = setting(False, "do not train the encoder")


_REPLAYS = ("prioritized", "curious", "count", "adversarial", "uniform")


@dataclass
class Config(RunConfig):
    TUNED = "r2d2_curiosity"

    eval: EpsilonEvalConfig = section(EpsilonEvalConfig)
    collector: OffPolicyCollectorConfig = choice(
        "local", by_name(OffPolicyCollectorConfig, COLLECTORS)
    )
    network: NetworkConfig = section(NetworkConfig)
    actor: ActorConfig = section(ActorConfig)
    replay: ReplayConfig = choice(
        "prioritized", by_name(ReplayConfig, _REPLAYS, count_weight=10, unseen=100)
    )
    learner: LearnerConfig = section(LearnerConfig)
    bonus: PretrainedBonusConfig = choice("lwm", BonusChoices(PretrainedBonusConfig))
    encoder: BonusEncoderConfig = choice("auto", by_name(BonusEncoderConfig, ("auto", *ENCODERS)))

    @property
    def loads_from(self) -> str | None:
        return self.init_from or self.encoder.load

    @property
    def window(self) -> int:
        return self.replay.burn_in + self.replay.unroll + self.learner.n_step - 1

    def check_together(self) -> None:
        super().check_together()
        self.collector.check_with(self.env.num_envs)
        envs, replay, encoder = self.env.num_envs, self.replay, self.encoder
        kinds = list(self.bonus.kinds.values())
        if replay.name in ("curious", "adversarial") and not (kinds and kinds[0].is_model_error):
            raise SettingError(
                f"replay={replay.name} follows the error of bonus=lwm's predictor: use that bonus, "
                "with bonus.scale=0 if it should give no reward."
            )
        is_chosen = encoder.name != "auto" or encoder.load is not None
        if is_chosen and kinds and not any(kind.needs_encoder_loss for kind in kinds):
            raise SettingError(
                f"encoder= and encoder.load are for bonus=lwm, and bonus={self.bonus.name} trains "
                "its own: leave them out."
            )
        if encoder.load is not None and self.resume is None:
            take_sizes_of_loaded(encoder, self.bonus)
        if self.bonus.reinit_at and encoder.frozen:
            raise SettingError(
                "bonus.reinit_at would re-initialise a frozen encoder: leave one out."
            )
        encoder.check_together()
        lengths = {"replay.burn_in + replay.unroll + learner.n_step - 1": self.window}
        if self.bonus.name != "none" and self.bonus.pretrain_updates:
            lengths["bonus.pretrain_length"] = self.bonus.pretrain_length
        if encoder.name == "cpc":
            lengths["encoder.length"] = encoder.length
        for source, length in lengths.items():
            replay.check_holds(length, source, envs, stride=replay.unroll)
        replay.check_warms_up(self.total_frames)


class Agent(BaseAgent):
    """The Q-network, the bonuses, and any heads of the loss that trains a bonus's encoder."""

    cfg: Config
    q_network: RecurrentQNetwork
    encoder_loss: EncoderLoss | None

    def __init__(self, cfg: Config, env: EnvBase) -> None:
        super().__init__(cfg, env)
        actions, sizes = num_actions(cfg, env, "R2D2"), cfg.network
        encoder = sizes.build_encoder(
            env, sizes.input_size, hidden_size=sizes.input_size, flatten="lone"
        )
        spec = observed_spec(env, sizes.observation_keys)
        is_embedded = is_image_spec(spec) and not isinstance(encoder, FlatEncoder)
        encoder = self._with_scaled_pixels(
            normalized(encoder, env, sizes.observation_keys), env, sizes.standardize
        )
        network = RecurrentQNetwork(
            encoder,
            actions,
            input_size=None if is_embedded else sizes.input_size,
            hidden_size=sizes.hidden_size,
            head_size=sizes.head_size,
            action_mask_key=action_mask_key(env),
        )
        self.q_network = with_reward_scale(cfg.env, network.to(env.device))

        keys, seen = cfg.encoder, as_the_bonus_sees(env, cfg.bonus.observation_keys)[0]
        own = (
            None if keys.name == "auto" else keys.build(seen, cfg.bonus.own_encoder(seen, "bonus"))
        )
        start = "initial" if cfg.bonus.whole_windows else cfg.learner.start_state
        self.update(make_bonuses(cfg.bonus, env, keys, own, start_state=start))

        loss = None
        if (trained := self_supervised_encoder(self.bonuses)) is not None:
            self._with_scaled_pixels(trained, seen, keys.standardize)
            if not keys.frozen:
                loss = keys.build_loss(seen, trained, select_after=keys.pretrain_updates)
        # Not as a run of `representations` names them, or `init_from=` would take them alone.
        self.update({f"{name}_heads": x for name, x in keys.heads_by_name(loss).items()})
        # Not assigned, or `weights.pt` would hold the encoder twice.
        vars(self)["encoder_loss"] = loss and with_the_bonuses_view(loss, self.bonuses)

    def _with_scaled_pixels(self, encoder: nn.Module, env: EnvBase, standardize: bool) -> nn.Module:
        for convolutions in convolutions_in(encoder) if self.cfg.network.signed_pixels else ():
            convolutions.use_signed_pixels()
        if standardize:
            standardize_on_random_play(encoder, env)
        return encoder

    def _with_inputs(self, env: EnvBase, scorers: list[IntrinsicReward]) -> EnvBase:
        """The actor scores the bonus too, since the previous total reward is one of its inputs."""
        memory = AgentMemory(self.cfg.network.hidden_size, reward_key="total_reward")
        for transform in (*scorers, self.reward_mix(self.bonuses), memory):
            env = env.append_transform(transform)
        return env

    def acting(self, env: EnvBase, accelerator: Accelerator) -> Acting:
        scorers: list[Any] = make_scorers(self.bonuses)
        for scorer in scorers:
            accelerator.watch(scorer)
            scorer.score_step = accelerator.function(scorer.score_step)
        actor = RecurrentQActor(self.q_network, self.cfg.actor.epsilons(self.cfg.env.num_envs))
        return Acting(self._with_inputs(env, scorers), actor, nn.ModuleList([actor, *self.bonuses]))

    def evaluation_policy(self, env: EnvBase) -> RecurrentQActor:
        return RecurrentQActor(self.q_network, self.cfg.eval.epsilon)

    def attach(self, env: EnvBase) -> EnvBase:
        return self._with_inputs(env, [bonus.for_evaluation() for bonus in self.bonuses])


def make_buffer(cfg: Config, env: EnvBase, bonuses: list[IntrinsicReward]) -> SequenceReplayBuffer:
    replay, state_keys = cfg.replay, ["prev_action", "prev_reward"]
    if cfg.learner.start_state == "stored":
        state_keys.append("recurrent_state")
    state_keys += [key for x in bonuses if x.start_state == "stored" for key in x.state_keys]
    return replay.build(
        env,
        burn_in=replay.burn_in,
        unroll=replay.unroll,
        lookahead=cfg.learner.n_step - 1,
        batch_size=replay.batch_size,
        alpha=replay.alpha,
        beta=replay.beta,
        sampler=None if replay.name == "prioritized" else CuriousSampler(**replay.curiosity()),
        state_keys=state_keys,
        step_keys=["action", ("next", "reward"), *(k for x in bonuses for k in x.step_keys)],
    )


def train(cfg: Config) -> dict[str, Any]:
    run, learner, replay = Training(cfg), cfg.learner, cfg.replay
    is_local = cfg.collector.name == "local"

    # The env and the networks.
    env = make_learners_env(Agent, cfg, run.device)
    run.adopt(agent := Agent(cfg, env))
    network, bonuses, encoder_loss = agent.q_network, agent.bonuses, agent.encoder_loss
    if cfg.encoder.load is not None and bonuses and not run.has_checkpoint:
        load_encoder(cfg.encoder, agent, encoder_loss)
    acting = agent.acting(env, run.accelerator)
    epsilon = acting.policy.epsilon
    if "q_network" not in run.loaded:
        epsilon.fill_(1)  # An untrained agent plays at random in the warm-up.

    # The losses.
    q_loss = R2D2Loss(
        network,
        gamma=learner.gamma,
        n_step=learner.n_step,
        burn_in=replay.burn_in,
        start_state=cast(Any, learner.start_state),
        rescale=learner.rescale,
        max_truncations=env.max_steps and math.ceil(cfg.window / env.max_steps),
        skip_excess=True,  # A resume, or a new actor, truncates episodes too.
    )
    # The network reads the plain sum, as it does when acting. Only its targets are balanced.
    q_loss.set_keys(reward="balanced_reward", input_reward="total_reward")
    mix, balanced = agent.reward_mix(bonuses), agent.reward_mix(bonuses, "balanced_reward")
    balance = run.balance(cfg.bonus, [balanced], "q_network")
    burn_in = 0 if cfg.bonus.whole_windows else replay.burn_in
    loss_of = functools.partial(IntrinsicLoss, rescore=True, sum_over_time=cfg.bonus.sum_over_time)
    bonus_losses = [loss_of(bonus, burn_in=burn_in) for bonus in bonuses]

    def objective(batch: TensorDictBase) -> TensorDictBase:
        losses = TensorDict()
        for bonus_loss in bonus_losses:  # One pass gives both its loss and the fresh bonus.
            losses.update(bonus_loss(batch))
        losses.update(q_loss(balanced(mix(batch))))
        if replay.name in ("curious", "adversarial"):  # The predictor's mean error.
            errors = batch["next", "intrinsic_reward_raw"][:, replay.burn_in :][:, : replay.unroll]
            return losses.set("priority", errors.mean((1, 2)))
        return losses.set("priority", batch["td_error"][:, 0])

    optimizer = Optimizer({network: learner.lr}, **optimizer_keys(learner))
    optimizer.add(dict.fromkeys(trained_parts(bonuses), cfg.bonus.lr), **optimizer_keys(cfg.bonus))
    if encoder_loss is not None:
        optimizer.add({encoder_loss: cfg.encoder.lr}, **optimizer_keys(cfg.encoder))
        encoder_loss.restart()
        update_encoder = run.accelerator.update(encoder_loss, optimizer, encoder_loss.after_update)

    # Replay and the collector.
    buffer, move_target = make_buffer(cfg, acting.env, bonuses), Polyak(q_loss, learner.tau).step
    learning = GraphReplay(
        buffer,
        run.accelerator,
        objective,
        optimizer,
        move_target,
        batch_size=replay.batch_size,
        is_unbroken=is_local,
    )
    scorers = [x for x in acting.env.modules() if isinstance(x, IntrinsicReward)]
    collector = make_collector(run, agent, acting)
    # What a remote actor adds to a lifelong count is lost, so the learner counts for them all.
    counters = [] if is_local else make_scorers([x for x in bonuses if getattr(x, "lasting", 0)])
    pace, units = Pace(replay.warmup_frames, learner.frames_per_update), run.units(learner.gamma)
    run.track(optimizer=optimizer, replay=buffer, epsilon=epsilon)
    run.track(target_network=q_loss.target_network_params)

    def train_encoder(updates: int) -> None:
        if encoder_loss is not None:
            for _ in range(updates):
                run.log(update_encoder(cfg.encoder.sample(buffer)))

    def pretrain_bonuses(updates: int) -> None:
        # Uncompiled: these few batches have a shape of their own.
        shape = cfg.bonus.pretrain_batch_size, cfg.bonus.pretrain_length
        for loss in map(loss_of, bonuses):
            for _ in range(updates):
                results = run.checked(loss(buffer.sample_sequences(*shape).to(run.device)))
                if terms := [x for name, x in results.items() if name.startswith("loss_")]:
                    optimizer.minimize(torch.stack(terms).sum())

    if encoder_loss is not None:
        # Attaching a bonus put its encoder in eval mode. A later switch would compile it again.
        encoder_loss.train()

    # The loop.
    with run.collecting(collector):
        for rollout in run.rollouts():
            for counter in counters:
                counter.follow(rollout.copy())
            units.update(rollout)
            run.log(balance.update(rollout, run.fraction_done))
            if run.just_passed(cfg.bonus.reinit_at):
                reinitialize(scorers, optimizer, encoder_loss)
            new_windows, stored = learning.extend(rollout), buffer.write_count
            if stored < replay.warmup_frames:
                continue
            if run.updates == 0:
                say("The warm-up is over. Pretraining, and starting to learn.")
                train_encoder(cfg.encoder.pretrain_updates)
                pretrain_bonuses(cfg.bonus.pretrain_updates)
                epsilon.copy_(cfg.actor.epsilons(cfg.env.num_envs))
            if replay.name == "prioritized" and replay.alpha:  # Each gets its own TD error.
                was_warm = stored - rollout.numel() >= replay.warmup_frames
                for scores in learning.prioritize(new_windows if was_warm else buffer.indices()):
                    run.checked(scores)
            optimizer.decay(ramp(1, learner.final_lr_factor, run.fraction_done))
            for results in learning.updates(pace.updates_due(stored, rollout.numel())):
                run.log(results)
                if run.updates % cfg.encoder.update_every == 0:
                    train_encoder(1)
                run.updates += 1
        return run.finish()


if __name__ == "__main__":
    launch(__name__)
