"""Recurrent PPO with any exploration bonus (Schulman et al. 2017; Kovač et al. 2023).

python recipes/ppo_bonus.py                                      # MiniGrid's DoorKey-8x8
python recipes/ppo_bonus.py env.id=MiniGrid-KeyCorridorS3R3-v0
python recipes/ppo_bonus.py bonus=none                           # the control
python recipes/ppo_bonus.py env=social bonus=influence
python recipes/ppo_bonus.py env=gym env.id=MountainCar-v0
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import Compose, EnvBase, InitTracker

from trl_explore import runs
from trl_explore.envs import Labyrinth
from trl_explore.functional import leaves
from trl_explore.modules import ActorCritic, PolicyActor, heads_for, init_orthogonal, limit_std
from trl_explore.objectives import MultiHeadPPOLoss, RewardStream, StreamGAE
from trl_explore.recipes import launch
from trl_explore.recipes.common import (
    COLLECTORS,
    USUAL_ENVS,
    BaseAgent,
    BonusChoices,
    BonusConfig,
    BonusLayersConfig,
    CollectorConfig,
    ConvNetworkConfig,
    EnvConfig,
    EvalConfig,
    Role,
    RunConfig,
    Training,
    TurnConfig,
    as_setting_error,
    bonus_losses_and_rates,
    by_name,
    choice,
    clipping_setting,
    convolutions_in,
    count,
    dimension,
    env_choice,
    eps_setting,
    fraction,
    make_bonuses,
    make_collector,
    make_learners_env,
    normalized,
    optimizer_keys,
    reinitialize,
    reward_scales,
    section,
    setting,
    standardize_on_random_play,
    standardize_setting,
    streams_and_factors,
    with_reward_scale,
)
from trl_explore.runs import Accelerator, Acting, Optimizer, SettingError, ramp
from trl_explore.transforms import AgentMemory, MixRewards, action_mask_key, gates_of


@dataclass
class NetworkConfig(ConvNetworkConfig):
    recurrent: bool = setting(True, "whether the network has a GRU")
    input_size: int = dimension(128, "width of the observation's features")
    hidden_size: int = dimension(128, "width of the GRU", main=True)
    head_size: int = dimension(64, "width of the policy's and the values' hidden layer")
    standardize: bool = standardize_setting(True)
    presence: bool = setting(
        False, "for grids: also read which kinds of cell are in view", only="network.encoder=null"
    )
    layer_norm: bool = setting(
        False, "normalise the encoder's linear layers", only="network.encoder=null"
    )
    local_contrast: bool = setting(
        False, "for images: amplify small, faint objects", only="network.encoder=null"
    )


@dataclass
class LearnerConfig:
    chunk_steps: int = setting(16, "number of steps to backpropagate through", low=1)
    minibatches: int = setting(4, "number of minibatches in an epoch", low=1, main=True)
    epochs: int = setting(4, "number of passes over each rollout", low=1, main=True)
    bonus_share: float = setting(
        0.25, "share of a minibatch that the bonus trains on", above=0, high=1
    )
    gamma: float = fraction(0.99, "the discount factor", main=True)
    lmbda: float = fraction(0.95, "GAE's lambda")
    extrinsic_weight: float = setting(
        1.0, "weight of the task's reward; 0: learn from the bonus alone", main=True
    )
    clip_total: float | None = setting(
        None, "with one value head: clip the summed reward to this size", above=0
    )
    value_heads: int = setting(
        1, "number of value heads; with 2, the bonus has its own", low=1, high=2
    )
    bonus_gamma: float = fraction(
        0.99, "with two value heads: the bonus's discount", only="learner.value_heads=2"
    )
    bonus_episodic: bool = setting(
        False,
        "with two value heads: the bonus's return ends with the episode",
        only="learner.value_heads=2",
    )
    clip_epsilon: float = setting(0.2, "PPO's clipping range for the probability ratio", above=0)
    clip_value: float | None = setting(
        0.2, "clipping range for the value; null: no clipping", above=0
    )
    entropy_coeff: float = setting(0.01, "the entropy's weight", low=0, main=True)
    barrier_coeff: float = setting(
        0.0, "weight of a log barrier that keeps every discrete action possible", low=0
    )
    max_std: float | None = setting(
        None, "largest standard deviation of a continuous action; null: any", above=0
    )
    critic_coeff: float = setting(0.5, "the value loss's weight", low=0)
    normalize_advantage: bool = setting(True, "standardise each minibatch's advantages")
    advantage_floor: float = setting(
        0.0,
        "advantages are divided by at least this share of the values' size",
        low=0,
        only="learner.normalize_advantage=true",
    )
    lr: float = setting(1e-3, "the policy's learning rate", low=0, main=True)
    final_lr_factor: float = fraction(
        1.0, "learning rates decay linearly to this share of their first values"
    )
    lr_decay_frames: int | None = count(
        None, "frames over which the learning rates decay; null: total_frames"
    )
    optimizer_eps: float = eps_setting(1e-5)
    max_grad_norm: float | None = clipping_setting(0.5)


@dataclass
class PPOBonusConfig(BonusConfig):
    HAS_POLICY = True

    optimizer_eps: float = eps_setting(1e-5)
    max_grad_norm: float | None = clipping_setting(0.5)


@dataclass
class PPOEvalConfig(EvalConfig):
    greedy: bool = setting(False, "take the likeliest action in place of a sample", resumable=True)


@dataclass
class Config(RunConfig):
    TUNED = "ppo_bonus"

    env: EnvConfig = env_choice("minigrid", *USUAL_ENVS, "social")
    eval: PPOEvalConfig = section(PPOEvalConfig)
    collector: CollectorConfig = choice("local", by_name(CollectorConfig, COLLECTORS))
    network: NetworkConfig = section(NetworkConfig)
    actor: TurnConfig = section(TurnConfig, steps_per_turn=64)
    learner: LearnerConfig = section(LearnerConfig)
    bonus: PPOBonusConfig = choice("count", BonusChoices(PPOBonusConfig))
    encoder: BonusLayersConfig = section(BonusLayersConfig)

    def check_together(self) -> None:
        super().check_together()
        self.collector.check_with(self.env.num_envs)
        learner, envs, steps = self.learner, self.env.num_envs, self.actor.steps_per_turn
        if steps % learner.chunk_steps:
            raise SettingError(
                f"learner.chunk_steps={learner.chunk_steps} must divide "
                f"actor.steps_per_turn={steps}."
            )
        chunks = envs * steps // learner.chunk_steps
        if chunks % learner.minibatches:
            raise SettingError(
                f"learner.minibatches={learner.minibatches} must divide a rollout's {chunks} "
                "chunks, which are env.num_envs * actor.steps_per_turn / learner.chunk_steps."
            )
        if learner.extrinsic_weight == 0 and not self.bonus.scales:
            raise SettingError(
                "learner.extrinsic_weight=0 with bonus=none leaves no reward at all."
            )
        if learner.value_heads == 2 and learner.clip_total is not None:
            raise SettingError(
                "learner.clip_total needs learner.value_heads=1, which sums rewards."
            )

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        sized_by_encoder = any(kind.needs_encoder_loss for kind in self.bonus.kinds.values())
        if sized_by_encoder and self.encoder.size == self.bonus.embedding_size:
            unused.pop("bonus.embedding_size", None)  # The default preset ties the two.
        return unused


class Agent(BaseAgent):
    """The policy with its values, and the bonuses."""

    cfg: Config
    actor_critic: ActorCritic

    def __init__(self, cfg: Config, env: EnvBase) -> None:
        super().__init__(cfg, env)
        sizes, width = cfg.network, cfg.network.input_size
        options = {"presence": sizes.presence, "layer_norm": sizes.layer_norm}
        encoder = sizes.build_encoder(env, width, hidden_size=width, **options)
        if sizes.encoder is None:
            init_orthogonal(encoder)
        encoder = normalized(encoder, env, sizes.observation_keys)
        for convolutions in convolutions_in(encoder):
            convolutions.local_contrast = sizes.local_contrast
        if sizes.standardize:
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
        self.actor_critic = with_reward_scale(cfg.env, network.to(env.device))
        self.update(make_bonuses(cfg.bonus, env, cfg.encoder))

    @classmethod
    def make_env(cls, cfg: Config, device: torch.device, role: Role = "learner") -> EnvBase:
        return cfg.env.build(cfg, device, role, joint_actions=False)

    def attach(self, env: EnvBase) -> EnvBase:
        sizes = self.cfg.network
        memory = AgentMemory(sizes.hidden_size) if sizes.recurrent else InitTracker()
        return env.append_transform(memory)

    def acting(self, env: EnvBase, accelerator: Accelerator) -> Acting:
        """It needs no bonus, since the learner scores whole rollouts."""
        return Acting(self.attach(env), PolicyActor(self.actor_critic), self.actor_critic)

    def evaluation_policy(self, env: EnvBase) -> PolicyActor:
        return PolicyActor(self.actor_critic, greedy=self.cfg.eval.greedy)

    def to_evaluate(self, env: EnvBase) -> runs.Agent:
        if isinstance(env, Labyrinth) and self.bonuses:  # For the picture of its route.
            env = env.append_transform(self.bonuses[0].for_evaluation())
        return super().to_evaluate(env)


def make_rewards(cfg: Config, agent: Agent) -> tuple[Compose, list[RewardStream]]:
    """Return what writes each value head's reward into a rollout, and those streams."""
    learner, (bonus_keys, factors) = cfg.learner, streams_and_factors(cfg.bonus, agent.bonuses)
    of_the_task: Any = {"clip_streams": cfg.env.clip_streams, "scales": reward_scales(agent)}
    if learner.value_heads == 1 or not agent.bonuses:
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


def dealt(cfg: Config, rollout: TensorDictBase) -> Iterator[TensorDictBase]:
    """Cut a rollout into chunks, and deal out their rows at random, once for each epoch."""
    chunks = rollout.reshape(-1, cfg.learner.chunk_steps)
    device = chunks["action"].device  # A rollout from a GPU names no device of its own.
    for _ in range(cfg.learner.epochs):
        if device.type == "cpu":
            order = torch.randperm(len(chunks), device=device)
        else:  # torch does not promise that a CUDA graph can hold `randperm`.
            order = torch.rand(len(chunks), device=device).argsort()
        for rows in order.chunk(cfg.learner.minibatches):
            yield TensorDict(chunks=chunks, rows=rows)


def minibatch(hand: TensorDictBase) -> TensorDictBase:
    """Pick the rows that were dealt. Inside the update's graph, only columns in use are copied."""
    rows, chunks = hand["rows"], hand["chunks"]
    values = {key: column.index_select(0, rows) for key, column in leaves(chunks).items()}
    return TensorDict(values, values["action"].shape[:2], rows.device)


def train(cfg: Config) -> dict[str, Any]:
    run, learner = Training(cfg), cfg.learner

    # The env and the networks.
    env = make_learners_env(Agent, cfg, run.device)
    run.adopt(agent := Agent(cfg, env))
    network = agent.actor_critic
    # Clones share the weights, and keep the envs' episodic memory out of `weights.pt`.
    scorers = [bonus.clone() for bonus in agent.bonuses]

    # The losses.
    mix, streams = make_rewards(cfg, agent)
    mix, advantages = mix.to(run.device), StreamGAE(network, streams, lmbda=learner.lmbda)
    ppo_loss = MultiHeadPPOLoss(
        network,
        clip_epsilon=learner.clip_epsilon,
        clip_value=learner.clip_value,
        entropy_coeff=learner.entropy_coeff,
        barrier_coeff=learner.barrier_coeff,
        critic_coeff=learner.critic_coeff,
        normalize_advantage=learner.normalize_advantage,
        advantage_floor=learner.advantage_floor,
    ).to(run.device)
    weights = {"exploring": [ppo_loss.entropy_coeff], "searching": [ppo_loss.barrier_coeff]}
    balance = run.balance(cfg.bonus, list(mix), "actor_critic", least_steps=0, **weights)
    bonus_losses, bonus_rates = bonus_losses_and_rates(agent.bonuses, cfg.bonus.lr)

    def objective(batch: TensorDictBase) -> TensorDictBase:
        """Each entry named ``loss_*`` is minimised, and every single number is logged."""
        losses, share = ppo_loss(batch), batch[: math.ceil(learner.bonus_share * len(batch))]
        for bonus_loss in bonus_losses:
            losses.update(bonus_loss(share))
        return losses

    optimizer = Optimizer({network: learner.lr}, **optimizer_keys(learner))
    optimizer.add(bonus_rates, **optimizer_keys(cfg.bonus))
    update = run.accelerator.update(lambda hand: objective(minibatch(hand)), optimizer)

    # On a GPU, each of these is one CUDA graph.
    add_bonuses = run.following(scorers)
    add_advantages = run.captured(lambda rollout: advantages(mix(rollout)))
    learn = run.captured_updates(lambda rollout: map(update, dealt(cfg, rollout)))

    # The loop.
    collector = make_collector(run, agent, agent.acting(env, run.accelerator))
    units = run.units(learner.gamma)
    run.track(optimizer=optimizer)
    with run.collecting(collector):
        for rollout in run.rollouts(add_bonuses):
            frames = run.frames - rollout.numel()
            progress = frames / (learner.lr_decay_frames or cfg.total_frames)
            optimizer.decay(ramp(1, learner.final_lr_factor, progress))
            if run.just_passed(cfg.bonus.reinit_at):
                reinitialize(scorers, optimizer)
            units.update_rewards(rollout)
            run.log(balance.update(rollout, run.fraction_done))
            for results in learn(add_advantages(rollout)):
                run.log(results)
                run.updates += 1
            if learner.max_std is not None:
                limit_std(network, learner.max_std)
            units.update_observations(rollout)  # Last, so that each first ratio was 1.
        return run.finish()


if __name__ == "__main__":
    launch(__name__)
